"""Builds the text that `reinforge options` prints."""

import inspect
import json
import textwrap
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from reinforge.algorithms.common.base import Algorithm, algorithm_class
from reinforge.core.parts import Kind, Part, registered
from reinforge.core.schedules import Schedule
from reinforge.core.settings import Settings
from reinforge.storage import trackers  # noqa: F401 - registers their names
from reinforge.training.experiment import Experiment

# Constructor arguments that the library fills in.
_SUPPLIED = {"size", "layers", "action_size", "spaces", "space", "inputs", "policy"}


def _shown(value: Any) -> str:
    if value is inspect.Parameter.empty:
        return "required"
    if isinstance(value, Settings):
        value = value.model_dump(mode="json", exclude_unset=True)
    return json.dumps(value.write() if isinstance(value, Part) else value).replace('"', "")


def _help(model: type[Settings], name: str) -> str:
    """Returns a setting's help text. A subclass that only changes the default inherits the text."""
    fields = [base.model_fields.get(name) for base in model.__mro__ if issubclass(base, Settings)]
    return next((field.description for field in fields if field and field.description), "")


def _groups(annotation: Any) -> Iterator[type[Settings]]:
    if inspect.isclass(annotation) and issubclass(annotation, Settings) and annotation not in (Schedule, Algorithm):
        yield annotation
    for inner in get_args(annotation):
        yield from _groups(inner)


def _settings(model: type[Settings], prefix: str) -> Iterator[str]:
    for name, field in model.model_fields.items():
        kinds = [field.annotation, *get_args(field.annotation)]
        group = next(_groups(field.annotation), None)
        if group and field.default is None and (text := _help(model, name)):
            yield f"{prefix}{name}: null\n    {text}"
        if group:
            keyed = ".NAME" if get_origin(field.annotation) is dict else ""
            if not (prefix and name == "network"):
                yield from _settings(group, f"{prefix}{name}{keyed}.")
            continue
        default = (
            "(required)"
            if field.is_required()
            else "ppo"
            if name == "algorithm" and not prefix
            else _shown(field.default)
        )
        words = [it for kind in kinds for it in get_args(kind) if isinstance(it, str)]
        text = _help(model, name) + (f" One of: {', '.join(words)}." if words else "")
        yield f"{prefix}{name}: {default}\n{textwrap.fill(text, 100, initial_indent='    ', subsequent_indent='    ')}"


def _parts(kind: Kind) -> Iterator[str]:
    for name, factory in registered(kind).items():
        parameters = inspect.signature(factory).parameters.values()
        own = [it for it in parameters if it.name not in _SUPPLIED]
        yield f"    {name}" + (f" ({', '.join(f'{it.name}: {_shown(it.default)}' for it in own)})" if own else "")


def describe(algorithm: str | None) -> str:
    if algorithm is not None:
        model = algorithm_class(algorithm)
        schedule = "A rate or coefficient may be a schedule instead, with these settings:"
        lines = [f"{model.__name__}: {inspect.getdoc(model)}", "", *_settings(model, "algorithm."), "", schedule]
        return "\n".join([*lines, *_settings(Schedule, "")])
    lines = [*_settings(Experiment, ""), ""]
    lines.append(f"Algorithms, each with `reinforge options NAME`: {', '.join(sorted(registered('algorithm')))}")
    kinds: list[Kind] = ["connector", "memory", "distribution", "exploration", "callback", "tracker"]
    for kind in kinds:
        lines += [f"Each {kind}, with its settings:", *_parts(kind)]
    return "\n".join(lines)
