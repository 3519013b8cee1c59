"""The one rule by which changes are merged into settings: of a file, a preset, an `Experiment` or a stored run."""

from collections.abc import Mapping
from typing import Any, get_args

from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.core.registry import Kind, path_of, registered
from reinforge.core.settings import Settings

_ENV_ARGS = "env_args"
# A lone word in the place of one of these groups is its path. For any other group, it is its name.
_SHORT_FOR = {"dataset": "path", "init_from": "path"}
# The user chooses the keys of these, so an empty dict empties them.
_TABLES = {_ENV_ARGS, "policies", "sets", "pointers", "baseline", "opponents", "constraints"}
_DEFAULT_NAMES = {"algorithm": "ppo"}


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings after the changes, and leaves both arguments as they are.

    - A dict changes only the settings that it names, unless it has another `name` than the group.
    - A dotted key, such as `algorithm.gamma`, changes that one setting.
    - Any other value replaces the setting. So does the value of an env's argument, which belongs to the env.
    """
    merged = dict(base)
    for key, value in changes.items():
        if "." in str(key):
            _set(merged, key, value)
        else:
            merged |= _changed_group(merged | {"env": base.get("env")}, changes, [key])
    return merged


def with_word(base: Mapping[str, Any], path: str, value: Any) -> dict[str, Any]:
    """Merges one `path=value` of a command.

    There, a lone word for a group is short for its name or path, and `{}` takes the place of a new, empty group.
    """
    if isinstance(value, dict) and not value:
        base = merge(base, {path: None})
    keys = path.split(".")
    old: Any = base
    for key in keys:
        old = old.get(key) if isinstance(old, Mapping) else None
    if isinstance(value, str) and isinstance(old, Mapping) and _ENV_ARGS not in keys and keys[-1] not in _TABLES:
        path += f".{_SHORT_FOR.get(keys[-1], 'name')}"
    return merge(base, {path: value})


def _as_group(key: str, value: Any) -> dict[str, Any] | None:
    """Returns the dict of settings that a value stands for, or None if it has none inside."""
    if isinstance(value, Settings):
        return value.as_group()
    if isinstance(value, Part):
        return {"name": value.name, **value.settings}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str) and key != "env" and key not in _TABLES:
        return {_SHORT_FOR.get(key, "name"): value}
    if value is None or value is True:
        return {}
    return None


def _plain_name(name: Any) -> str:
    """Returns the same word for a part, whether it is given by its name or as a class."""
    if isinstance(name, str):
        return name.lower()
    for kind in get_args(Kind):
        for own, factory in registered(kind).items():
            if factory is name:
                return own.lower()
    return path_of(name).lower()


def _changed(key: str, old: Any, new: Any) -> Any:
    """Returns one setting's value after a change."""
    group = _as_group(key, old)
    if not isinstance(new, Mapping) or not group or (key in _TABLES and not new):
        return new
    if key == _ENV_ARGS:
        return group | dict(new)
    old_name = group.get("name", _DEFAULT_NAMES.get(key))
    if (
        "name" in new
        and old_name is not None
        and key not in _TABLES
        and _plain_name(new["name"]) != _plain_name(old_name)
    ):
        return new
    return group | _changed_group(group, new, list(new))


def _changed_group(group: Mapping[str, Any], changes: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
    """Returns the new values of these settings of a group."""
    changed = {key: _changed(key, group.get(key), changes[key]) for key in keys}
    if _ENV_ARGS in changed and changes.get("env", group.get("env")) != group.get("env"):
        # Arguments that come with another env are all that it gets.
        changed[_ENV_ARGS] = changes[_ENV_ARGS]
    return changed


def _set(settings: dict[str, Any], path: str, value: Any) -> None:
    """Changes the setting at a dotted path, in copies of the groups on the way to it."""
    *parents, last = path.split(".")
    for key in parents:
        old = settings.get(key)
        group = _as_group(key, old)
        if group is None:
            raise SettingsError(f"{path}: {key} is {old!r}, which has no settings inside. Give all of {key} anew.")
        settings[key] = group
        settings = group
    settings[last] = value if _ENV_ARGS in parents else _changed(last, settings.get(last), value)
