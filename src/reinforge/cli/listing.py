"""Describes the settings, for `reinforge options` and for the manual's reference."""

import ast
import inspect
import json
import textwrap
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from reinforge.algorithms import Auto
from reinforge.algorithms.common.base import Algorithm, algorithm_class
from reinforge.core.parts import Part
from reinforge.core.registry import Kind, registered
from reinforge.core.schedules import Schedule
from reinforge.core.settings import Settings
from reinforge.storage import trackers  # noqa: F401 - registers their names
from reinforge.training.experiment import Experiment

# The library fills in these arguments of a part's constructor.
_SUPPLIED = {"size", "layers", "action_size", "spaces", "space", "inputs", "policy", "network", "noisy"}
_SUPPLIED |= {"parameters", "max_grad_norm", "observation_space"}
_KINDS: list[Kind] = ["connector", "body", "optimizer", "memory", "distribution", "exploration", "callback", "tracker"]


def shown(value: Any) -> str:
    """Returns a setting's default as a user would write it."""
    if value is inspect.Parameter.empty:
        return "required"
    if isinstance(value, Algorithm):
        value = value.label.lower()
    elif isinstance(value, Settings):
        value = value.model_dump(mode="json", exclude_unset=True)
    if isinstance(value, Part):
        value = value.write()
    return json.dumps(value).replace('"', "")


@cache
def attribute_docstrings(owner: type) -> dict[str, str]:
    """Returns the docstring under each annotated attribute of a class. It parses the source, which takes a while."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    except (OSError, TypeError):  # A class from a notebook's cell has no source.
        return {}
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = inspect.cleandoc(text)
    return docstrings


def help_of(model: type[Settings], name: str) -> str:
    """Returns a setting's help text. A subclass that only changes the default inherits the text."""
    for base in model.__mro__:
        if issubclass(base, Settings) and name in base.model_fields:
            text = attribute_docstrings(base).get(name) or base.model_fields[name].description
            if text:
                return text
    return ""


def types_in(annotation: Any) -> Iterator[Any]:
    """Yields an annotation and every type within it."""
    yield annotation
    for inner in get_args(annotation):
        yield from types_in(inner)


def words_in(annotation: Any) -> list[str]:
    """Returns the words from which a setting is chosen. A single word is only an alternative to a number."""
    words = [word for inner in types_in(annotation) if get_origin(inner) is Literal for word in get_args(inner)]
    return words if len(words) > 1 else []


def group_of(field: FieldInfo) -> type[Settings] | None:
    """Returns the class of a setting that has settings of its own, such as `network`."""
    for inner in types_in(field.annotation):
        if inspect.isclass(inner) and issubclass(inner, Settings) and inner not in (Schedule, Algorithm):
            return inner
    return None


def settings_of_part(factory: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the parameters of a part's constructor that a user may set."""
    return [
        parameter for parameter in inspect.signature(factory).parameters.values() if parameter.name not in _SUPPLIED
    ]


def _settings(model: type[Settings], prefix: str) -> Iterator[str]:
    for name, field in model.model_fields.items():
        text = help_of(model, name)
        group = group_of(field)
        if group:
            if field.default is None and text:
                yield f"{prefix}{name}: null\n    {text}"
            keyed = ".NAME" if get_origin(field.annotation) is dict else ""
            if not (prefix and name == "network"):
                yield from _settings(group, f"{prefix}{name}{keyed}.")
            continue
        if field.is_required():
            default = "(required)"
        else:
            default = shown(field.default)
        words = words_in(field.annotation)
        if words:
            text += f" One of: {', '.join(words)}."
        yield f"{prefix}{name}: {default}\n{textwrap.fill(text, 100, initial_indent='    ', subsequent_indent='    ')}"


def _parts(kind: Kind) -> Iterator[str]:
    for name, factory in registered(kind).items():
        own = ", ".join(f"{parameter.name}: {shown(parameter.default)}" for parameter in settings_of_part(factory))
        yield f"    {name} ({own})" if own else f"    {name}"


def describe(algorithm: str | None) -> str:
    """Returns the text of `reinforge options`, for one algorithm or else for an experiment."""
    if algorithm is not None:
        model = algorithm_class(algorithm)
        title = f"{model.__name__}: {inspect.getdoc(model)}"
        schedule = "A rate or coefficient may be a schedule instead, with these settings:"
        lines = [title, "", *_settings(model, "algorithm."), "", schedule, *_settings(Schedule, "")]
        # The defaults that `auto` inherits are not those that it chooses.
        return title if model is Auto else "\n".join(lines)
    lines = [*_settings(Experiment, ""), ""]
    lines.append(f"Algorithms, each with `reinforge options NAME`: {', '.join(sorted(registered('algorithm')))}")
    for kind in _KINDS:
        lines += [f"Each {kind}, with its settings:", *_parts(kind)]
    return "\n".join(lines)
