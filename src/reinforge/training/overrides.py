"""Makes an `Experiment` out of an earlier one, or out of a run's config, and some changes."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from reinforge.core.errors import SettingsError
from reinforge.core.merge import merge
from reinforge.core.settings import InvalidSettings, Problem, problems_of
from reinforge.envs.external import EXTERNAL
from reinforge.envs.registry import with_env_named
from reinforge.storage.folder import RunFolder
from reinforge.training.experiment import Experiment

logger = logging.getLogger("reinforge")


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    changes = with_env_named(changes)
    if "evaluation" in changes:
        changes = {**changes, "evaluation": with_env_named(changes["evaluation"])}
    if base.get("env") == EXTERNAL and changes.get("env", EXTERNAL) != EXTERNAL:
        # These arguments describe the server, and mean nothing to an env.
        changes = {"env_args": {}, **changes}
    return merge(base, changes)


def overridden(experiment: Experiment, changes: Mapping[str, Any]) -> Experiment:
    """Returns the experiment after the changes, without the settings that these have made pointless."""
    settings = _merged(experiment.given, changes)
    for name, change in changes.items():
        if isinstance(change, Mapping) and name in experiment.given:
            _leave_out_pointless(name, settings[name], change)
    return Experiment(**settings)


def stored_experiment(folder: RunFolder, **changes: Any) -> Experiment:
    """Returns the settings of a run, with those of the changes that are not None."""
    given = {name: value for name, value in changes.items() if value is not None}
    settings = _merged(folder.read_experiment(), {"run_dir": folder.path} | given)
    try:
        return Experiment(**settings)
    except SettingsError as error:
        blames_changes = isinstance(error, InvalidSettings) and all(
            path and path[0] in with_env_named(given) for path, _ in error.problems
        )
        if blames_changes:
            raise
        raise SettingsError(f"{folder.config}: {error}") from error.__cause__


def _problems_in(name: str, group: Any) -> list[Problem]:
    """Returns what is wrong with one of an experiment's groups, taken alone."""
    field = Experiment.model_fields[name]
    annotation: Any = Annotated[field.annotation, None, *field.metadata]
    try:
        TypeAdapter(annotation).validate_python(group)
    except ValidationError as error:
        return problems_of(error)
    return []


def _inherited(group: Any, change: Any, path: tuple[str | int, ...]) -> tuple[dict[str, Any], list[str]] | None:
    """Returns the first setting on the path that the change has not named, as its group and its own path."""
    for depth, key in enumerate(path):
        if not (isinstance(group, dict) and isinstance(change, Mapping) and key in group):
            return None
        if key not in change:
            return group, [str(key) for key in path[: depth + 1]]
        group = group[key]
        change = change[key]
    return None


def _leave_out_pointless(name: str, group: Any, change: Mapping[str, Any]) -> None:
    """A change can switch off what other settings are about, as `memory: None` does for `window`."""
    while problems := _problems_in(name, group):
        found = [_inherited(group, change, path) for path, _ in problems]
        for inherited, (_, reason) in zip(found, problems, strict=True):
            if inherited is None or None in found:
                return
            owner, path = inherited
            logger.warning(f"{name}.{'.'.join(path)} is left out, as it {reason}.")
            owner.pop(path[-1], None)
