"""The base of all settings models, and the wording of their errors."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from reinforge.core.errors import SettingsError
from reinforge.core.limits import WHOLE_NUMBER, refuse_deep
from reinforge.core.other_names import hint_for

Problem = tuple[tuple[str | int, ...], str]


class InvalidSettings(SettingsError, ValueError):
    """A list of problems with settings, each with the path of its setting.

    It is a ValueError so that an enclosing pydantic model catches it and extends the paths.
    """

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(problems)
        self.problems = problems

    @classmethod
    def at(cls, setting: str, text: str) -> Self:
        """Returns one problem, with the setting that has this dotted name."""
        return cls([(tuple(setting.split(".")), text)])

    def under(self, *path: str) -> "InvalidSettings":
        """Returns the same problems, with this path in front of each."""
        return InvalidSettings([((*path, *own), text) for own, text in self.problems])

    def __str__(self) -> str:
        return "\n".join(f"{'.'.join(map(str, path))}: {text}" if path else text for path, text in self.problems)


@contextmanager
def under(*path: str) -> Iterator[None]:
    """Puts this path in front of the settings that the block refuses."""
    try:
        yield
    except InvalidSettings as error:
        raise error.under(*path) from None


def problems_of(error: ValidationError) -> list[Problem]:
    """Returns pydantic's errors in this library's wording, each with the path of its setting."""
    problems: list[Problem] = []
    for detail in error.errors():
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, InvalidSettings):
            problems += [((*detail["loc"], *path), text) for path, text in cause.problems]
        elif cause is not None:
            problems.append((detail["loc"], str(cause)))
        elif detail["type"] == "missing":
            problems.append((detail["loc"], "this setting is required"))
        else:
            message = detail["msg"].replace("Input should", "should").replace("valid tuple", "list, as in [64, 64]")
            problems.append((detail["loc"], f"{message}, but is {detail['input']!r:.200}"))
    return problems


def suggestion(word: object, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest choice, or lists all of them if none is near."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(str(word), choices, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    if choices:
        return f"Choose from: {', '.join(choices)}."
    return "There are none to choose from."


def refuse_unknown(given: Iterable[Any], known: Iterable[str], owner: str) -> None:
    """Raises for each given key that is no known setting of `owner`, with a hint at what was meant."""
    known = list(known)
    unknown = [key for key in given if key not in known]
    if unknown:
        hints = {key: hint_for(key) or suggestion(key, known) for key in unknown}
        raise InvalidSettings([((key,), f"not a setting of {owner}. {hint}") for key, hint in hints.items()])


def not_bool(value: Any) -> Any:
    """Returns the value, unless it is a flag or a whole number above the limit, for which it raises."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, but is {str(value).lower()}")
    if isinstance(value, int) and value > WHOLE_NUMBER:
        raise ValueError(f"is above the limit of {WHOLE_NUMBER}")
    return value


def listed(given: Any) -> Any:
    """Lets a single item stand for a list of one."""
    return given if isinstance(given, list | tuple) else [given]


def from_switch(given: Any) -> Any:
    """Reads `true` as the default settings, and `false` as none."""
    if given is True:
        return {}
    if given is False:
        return None
    return given


Count = Annotated[int, Field(ge=1), BeforeValidator(not_bool)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(not_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(not_bool)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(not_bool)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(not_bool)]


class Settings(BaseModel):
    """The base class of immutable, validated settings. A field's docstring is its help in `reinforge options`."""

    model_config = ConfigDict(
        frozen=True,
        ser_json_inf_nan="constants",
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
    )

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InvalidSettings(problems_of(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            refuse_deep(given)
            refuse_unknown(given, cls.model_fields, cls.__name__)
        return given

    @property
    def given(self) -> dict[str, Any]:
        """The settings that were given, and not left at their defaults."""
        return {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}

    def as_group(self) -> dict[str, Any]:
        """Returns the dict that stands for these settings when changes are merged into them."""
        return self.given

    def changed(self, **changes: Any) -> Self:
        """Returns a validated copy, in which these values replace the old ones."""
        return type(self)(**self.given | changes)

    def with_defaults(self, **defaults: Any) -> Self:
        """Returns a copy that has these values for the settings that were not given."""
        return self.changed(**{name: value for name, value in defaults.items() if name not in self.model_fields_set})

    def refuse_changed(self, names: Iterable[str], reason: str) -> None:
        """Raises if any of these settings differs from its default.

        It is used for settings that would have no effect.
        """
        fields = type(self).model_fields
        changed = [name for name in names if getattr(self, name) != fields[name].default]
        if changed:
            raise InvalidSettings([((name,), reason) for name in changed])


def dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values of nested settings by their dotted names."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
