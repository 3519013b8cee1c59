"""From command-line words to an experiment."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reinforge.errors import SettingsError
from reinforge.experiment import Experiment
from reinforge.presets import PRESETS
from reinforge.storage.files import parse_yaml, read_settings

_SHORT_FOR = {"dataset": "path", "init_from": "path"}


def read_steps(text: str | None) -> Any:
    return None if text is None else parse_yaml(text, "--steps")


def assign(settings: dict[str, Any], path: str, value: Any) -> None:
    """Sets a dotted path. A bare name, as in `algorithm: ppo`, is short for `{name: ppo}`, and keeps its settings."""
    *parents, last = path.split(".")
    for key in parents:
        group = settings.get(key)
        if group is True:
            group = {}
        if group is not None and not isinstance(group, str | dict):
            raise SettingsError(f"{path}: {key} is {group!r}, which has no settings inside. Give all of {key} anew.")
        settings[key] = {_SHORT_FOR.get(key, "name"): group} if isinstance(group, str) else dict(group or {})
        settings = settings[key]
    if isinstance(value, str) and isinstance(settings.get(last), dict) and "env_args" not in parents:
        value = settings[last] | {_SHORT_FOR.get(last, "name"): value}
    settings[last] = value


def experiment_from(source: str, overrides: Sequence[str], flags: Mapping[str, Any]) -> Experiment:
    """Flags override the file, and `setting=value` words override both."""
    if re.match(r"[\w.]+=", source) and not Path(source).is_file():
        # Learning from a dataset needs no env.
        return _with_overrides({}, [source, *overrides], flags)
    is_file = Path(source).suffix.lower() in (".yaml", ".yml", ".json") or Path(source).is_file()
    file = Path(source) if is_file else PRESETS.get(source)
    return _with_overrides(read_settings(file) if file else {"env": source}, overrides, flags)


def _with_overrides(settings: dict[str, Any], overrides: Sequence[str], flags: Mapping[str, Any]) -> Experiment:
    for name, value in flags.items():
        if value is not None:
            assign(settings, name, value)
    for word in overrides:
        path, equals, text = word.partition("=")
        if not equals or not path:
            raise SettingsError(f"'{word}' should have the form setting=value, as in algorithm.learning_rate=1e-3")
        assign(settings, path, text if path == "run_dir" else parse_yaml(text, f"the value of {path}"))
    return Experiment(**settings)
