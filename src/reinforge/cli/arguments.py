"""Turns command-line arguments into settings."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.core.limits import refuse_deep
from reinforge.core.merge import with_word
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.presets import PRESETS
from reinforge.storage.yaml_form import parse_yaml, read_settings
from reinforge.training.experiment import Experiment


def read_steps(text: str | None) -> Any:
    return None if text is None else parse_yaml(text, "--steps")


def read_word(word: str) -> tuple[str, Any]:
    """Returns the dotted name and the value of a word `setting=value`."""
    path, equals, text = word.partition("=")
    if not equals or not path:
        raise SettingsError(f"'{word}' should have the form setting=value, as in algorithm.learning_rate=1e-3")
    # A lone comma, as for a decimal mark, is not valid YAML.
    if path == "run_dir" or text == ",":
        return path, text
    return path, parse_yaml(text, f"the value of {path}")


def _is_dataset(file: str) -> bool:
    settings = DatasetSettings(path=file)
    return settings.is_log or (settings.is_table and not file.endswith(".txt"))


def settings_from(source: str, overrides: Sequence[str], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings from an env, file or preset. Flags override those, and `setting=value` overrides both."""
    settings: dict[str, Any] = {"env": source}
    if re.match(r"[\w.]+=", source) and not Path(source).is_file():
        # Learning from a dataset needs no env.
        settings = {}
        overrides = [source, *overrides]
    elif Path(source).is_file() and _is_dataset(source):
        settings = {"dataset": source}
    elif Path(source).suffix.lower() in (".yaml", ".yml", ".json") or Path(source).is_file():
        settings = read_settings(Path(source))
    elif source in PRESETS:
        settings = read_settings(PRESETS[source])
    return with_words(settings, overrides, flags)


def with_words(settings: dict[str, Any], overrides: Sequence[str], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings after the flags that were given, and then after the words `setting=value`."""
    given = [(name, value) for name, value in flags.items() if value is not None]
    for path, value in [*given, *map(read_word, overrides)]:
        settings = with_word(settings, path, value)
    refuse_deep(settings)
    return settings


def experiment_from(source: str, overrides: Sequence[str], flags: Mapping[str, Any]) -> Experiment:
    return Experiment(**settings_from(source, overrides, flags))
