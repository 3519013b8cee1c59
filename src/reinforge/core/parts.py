"""A part is an exchangeable piece that the settings name, with the keywords of its constructor."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import ConfigDict, PlainSerializer, PlainValidator, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from reinforge.core.errors import SettingsError
from reinforge.core.registry import Kind, find, name_of, write_function
from reinforge.core.settings import InvalidSettings, problems_of, refuse_unknown, under


def read_named(given: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the name and the settings in a bare name or in `{name: ..., key: value}`. A missing name is None."""
    if not isinstance(given, Mapping):
        return given, {}
    settings = dict(given)
    name = settings.pop("name", None)
    return name, settings


def write_named(name: str, settings: Mapping[str, Any]) -> str | dict[str, Any]:
    """Undoes `read_named`."""
    return {"name": name, **settings} if settings else name


@dataclass(frozen=True)
class Part:
    """A part's name and the keyword settings of its constructor."""

    kind: Kind
    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, kind: Kind, given: Any) -> "Part":
        """Reads a setting that is a name, a class, a function, or `{name: ..., setting: value}`."""
        if isinstance(given, Part):
            return given
        name, settings = read_named(given)
        if inspect.isclass(name) or inspect.isfunction(name):
            name = name_of(kind, name)
        if not isinstance(name, str):
            raise ValueError(
                f"should be a name, a class (not an instance), or {{name: ..., setting: value}}, but is {given!r}"
            )
        return cls(kind, name, to_jsonable_python(settings, inf_nan_mode="constants"))

    def write(self) -> str | dict[str, Any]:
        """Returns the part as it is stored, which `read` takes."""
        return write_named(self.name, self.settings)

    def takes(self, setting: str) -> bool:
        """Returns whether the part's constructor has a parameter of this name."""
        return setting in inspect.signature(find(self.kind, self.name)).parameters

    def build(self, subject: object = None, *, trust_code: bool = True, **offered: Any) -> Any:
        """Calls the part's constructor with its settings.

        `subject` is passed first if the constructor requires such an argument. Values in `offered` are passed only if
        the constructor names them.
        """
        factory = find(self.kind, self.name, trust_code)
        signature = inspect.signature(factory)
        named = {
            name: parameter
            for name, parameter in signature.parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        first = next(iter(named.values()), None)
        arguments = []
        if (
            subject is not None
            and first
            and first.default is first.empty
            and first.name not in {*self.settings, *offered}
        ):
            arguments.append(subject)
            del named[first.name]
        with under(self.kind):
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
                refuse_unknown(self.settings, named, self.name)
            keywords = {name: value for name, value in offered.items() if name in named}
            keywords |= {name: _validated(named.get(name), value) for name, value in self.settings.items()}
            required = [name for name, parameter in named.items() if parameter.default is parameter.empty]
            missing = [name for name in required if name not in keywords]
            if missing:
                raise InvalidSettings([((name,), f"{self.name} requires this setting") for name in missing])
        try:
            return factory(*arguments, **keywords)
        except TypeError as error:
            message = f"{self.kind}: building {self.name} raised TypeError: {error}."
            if arguments:
                message += f" Its first argument was given {subject!r:.200}."
            raise SettingsError(message) from error


def _validated(parameter: inspect.Parameter | None, value: Any) -> Any:
    if parameter is None or parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
        return value
    # The type is wrapped in a tuple because pydantic rejects a config for a bare model type.
    boxed: Any = tuple.__class_getitem__(parameter.annotation)
    try:
        return TypeAdapter(boxed, config=ConfigDict(arbitrary_types_allowed=True)).validate_python((value,))[0]
    except ValidationError as error:
        raise InvalidSettings([((parameter.name, *path[1:]), text) for path, text in problems_of(error)]) from None


def _read_function(given: Any) -> Any:
    if not callable(given) and not (isinstance(given, str) and ":" in given):
        raise ValueError(f"should be a function or module:name, but is {given!r}")
    return given


def _reader(kind: Kind) -> PlainValidator:
    return PlainValidator(lambda given: Part.read(kind, given))


_WRITER = PlainSerializer(lambda part: part.write())
EncoderPart = Annotated[Part, _reader("encoder"), _WRITER]
BodyPart = Annotated[Part, _reader("body"), _WRITER]
OptimizerPart = Annotated[Part, _reader("optimizer"), _WRITER]
LossPart = Annotated[Part, _reader("loss"), _WRITER]
MemoryPart = Annotated[Part, _reader("memory"), _WRITER]
HeadPart = Annotated[Part, _reader("head"), _WRITER]
DistributionPart = Annotated[Part, _reader("distribution"), _WRITER]
ConnectorPart = Annotated[Part, _reader("connector"), _WRITER]
ExplorationPart = Annotated[Part, _reader("exploration"), _WRITER]
Function = Annotated[str | Callable[..., Any], PlainValidator(_read_function), PlainSerializer(write_function)]
TrackerPart = Annotated[Part, _reader("tracker"), _WRITER]
