"""Experiments whose scores are measured, one YAML file each."""

from pathlib import Path
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.core.settings import suggestion
from reinforge.storage.yaml_form import read_settings
from reinforge.training.experiment import Experiment
from reinforge.training.overrides import overridden

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def preset_file(name: str) -> Path:
    if name not in PRESETS:
        raise SettingsError(f"there is no preset named '{name}'. {suggestion(name, PRESETS)}")
    return PRESETS[name]


def preset(name: str, **settings: Any) -> Experiment:
    """A shipped experiment. The keywords change its settings, and a dict changes only those that it names."""
    return overridden(Experiment(**read_settings(preset_file(name))), settings)
