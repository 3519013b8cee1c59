"""The registry of exchangeable parts, which settings give by registered name, as `module:name` or as a class."""

import importlib
import inspect
import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar, get_args

import cloudpickle
from pydantic import ConfigDict, PlainSerializer, PlainValidator, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.core.scripts import main_module
from reinforge.core.settings import InvalidSettings, problems_of, refuse_unknown, suggestion, under

Kind = Literal[
    "algorithm",
    "encoder",
    "body",
    "memory",
    "head",
    "distribution",
    "connector",
    "exploration",
    "optimizer",
    "loss",
    "callback",
    "tracker",
]
Factory = TypeVar("Factory", bound=Callable[..., Any])

_registered: dict[str, dict[str, Callable[..., Any]]] = defaultdict(dict)
# Classes that were passed as objects, by path. One that was defined inside a function cannot be imported again.
_passed: dict[str, Callable[..., Any]] = {}
_used: dict[str, Callable[..., Any]] = {}


def register(kind: Kind, name: str) -> Callable[[Factory], Factory]:
    """Returns a class decorator that registers a part under `name`.

    Settings can then use the name, and `load` accepts it without `trust_code`.
    """
    if kind not in get_args(Kind):
        raise SettingsError(f"'{kind}' is not a kind of part. {suggestion(kind, get_args(Kind))}")

    def add(factory: Factory) -> Factory:
        taken = _registered[kind].get(name)
        if taken is not None and path_of(taken) != path_of(factory):
            raise SettingsError(f"the {kind} name '{name}' is taken by {path_of(taken)}")
        _registered[kind][name] = factory
        return factory

    return add


def registered(kind: Kind) -> Mapping[str, Callable[..., Any]]:
    return _registered[kind]


def path_of(target: object) -> str:
    """Returns the object's path as `module:name`. The path contains a `<` if the object cannot be imported."""
    name = getattr(target, "__qualname__", f"<{type(target).__name__}>")
    owner = getattr(target, "__self__", None)
    if inspect.ismethod(target) and not inspect.isclass(owner):
        name = f"<method {name}>"
    return f"{getattr(target, '__module__', '')}:{name}"


def import_path(path: str) -> Any:
    module, _, name = path.partition(":")
    if "<" in name:
        raise SettingsError(f"{path} cannot be imported, as it was not defined at the top level of a module")
    if not all(word.isidentifier() for word in module.split(".")) or module.endswith(".py"):
        raise SettingsError(f"{path} should name a module, not a file, as in {PurePath(module).stem}:{name}")
    try:
        target = main_module(name) if module == "__main__" else importlib.import_module(module)
        for attribute in name.split("."):
            target = getattr(target, attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(f"cannot import {path}: {error}") from error
    return target


def _read_function(given: Any) -> Any:
    if not callable(given) and not (isinstance(given, str) and ":" in given):
        raise ValueError(f"should be a function or module:name, but is {given!r}")
    return given


def write_function(function: Any) -> Any:
    """Returns a function's path, and remembers it so that this process finds it even if it cannot be imported."""
    if function is None or isinstance(function, str | tuple):
        return function
    path = stem = path_of(function)
    # Lambdas of one scope, and classes from one factory, have the same path, so they are numbered.
    for count in itertools.count(2):
        if "<" not in path or _passed.get(path, function) is function:
            break
        path = f"{stem}<{count}>"
    _passed[path] = function
    return path


def find_function(given: str | Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(given, str):
        return given
    _used[given] = _passed.get(given) or import_path(given)
    return _used[given]


Catalog = list[tuple[str | None, str, bytes]]


def catalog() -> Catalog:
    """Returns the user's parts and functions, pickled for `adopt` in another process.

    Each entry has the part's kind, or None if it is named by its path.
    """
    named = [(kind, name, it) for kind, factories in _registered.items() for name, it in factories.items()]
    entries: Catalog = []
    # Each is pickled separately, since one that cannot be pickled may belong to another run. If this run does need it,
    # the other process reports it as missing.
    for kind, name, factory in [*named, *((None, path, it) for path, it in _used.items())]:
        if not path_of(factory).startswith("reinforge."):
            with suppress(TypeError, pickle.PicklingError):
                entries.append((kind, name, cloudpickle.dumps(factory)))
    return entries


def adopt(entries: Catalog) -> None:
    """Registers the entries that `catalog` returned in another process."""
    for kind, name, pickled in entries:
        with suppress(ImportError, AttributeError):
            (_passed if kind is None else _registered[kind])[name] = pickle.loads(pickled)


def name_of(kind: Kind, factory: Callable[..., Any]) -> str:
    for name, candidate in _registered[kind].items():
        if candidate is factory:
            return name
    return str(write_function(factory))


def find(kind: Kind, name: str, trust_code: bool = True) -> Callable[..., Any]:
    if name in _registered[kind]:
        return _registered[kind][name]
    if ":" not in name:
        raise SettingsError(
            f"there is no {kind} named '{name}'. {suggestion(name, _registered[kind])} "
            "Your own is given as module:name, or by a name that is registered before it is used."
        )
    if not trust_code:
        raise CheckpointError(f"the policy's {kind} is the code {name}. Pass trust_code=True to import and run it.")
    return find_function(name)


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
        return write_named(self.name, self.settings)

    def takes(self, setting: str) -> bool:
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
            if missing := [name for name, it in named.items() if it.default is it.empty and name not in keywords]:
                raise InvalidSettings([((name,), f"{self.name} requires this setting") for name in missing])
        try:
            return factory(*arguments, **keywords)
        except TypeError as error:
            given = f" Its first argument was given {subject!r:.200}." if arguments else ""
            raise SettingsError(f"{self.kind}: building {self.name} raised TypeError: {error}.{given}") from error


def _validated(parameter: inspect.Parameter | None, value: Any) -> Any:
    if parameter is None or parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
        return value
    # The type is wrapped in a tuple because pydantic rejects a config for a bare model type.
    boxed: Any = tuple.__class_getitem__(parameter.annotation)
    try:
        return TypeAdapter(boxed, config=ConfigDict(arbitrary_types_allowed=True)).validate_python((value,))[0]
    except ValidationError as error:
        raise InvalidSettings([((parameter.name, *path[1:]), text) for path, text in problems_of(error)]) from None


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
