"""Reads and writes settings as YAML, within the limits on size and nesting."""

import io
import math
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.representer import RoundTripRepresenter

from reinforge.core import limits
from reinforge.core.errors import SettingsError


class _Constructor(SafeConstructor):
    pass


class _Representer(RoundTripRepresenter):
    pass


# Tuples get a tag of their own, since an env may treat a tuple differently from a list.
_Constructor.add_constructor("!tuple", lambda reader, node: tuple(reader.construct_sequence(node, deep=True)))
_Representer.add_representer(tuple, lambda writer, value: writer.represent_sequence("!tuple", value, flow_style=True))
# Outside double quotes, YAML would turn a character such as U+0085 into a space.
_Representer.add_representer(
    str,
    lambda writer, text: writer.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"'),
)
# A date stays text, as YAML 1.2 has it, however it is spelled.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _whitespace_hint(source: str | bytes, line: int) -> str:
    """Returns a hint if the faulty line, or the one before, has a tab or no-break space where YAML needs a space."""
    if isinstance(source, str):
        text = source
    else:
        text = source.decode(errors="replace")
    lines = text.splitlines()
    for at in (line, line - 1):
        for blank, name in (("\t", "tab"), ("\u00a0", "no-break space")):
            if 0 <= at < len(lines) and blank in lines[at]:
                return f". Line {at + 1} has a {name}, where YAML needs ordinary spaces"
    return ""


def _check_limits(source: str | bytes, origin: str) -> None:
    """Raises if the YAML is nested too deeply, or if its aliases expand to too many values.

    It reads only the parser's events, since building the values would recurse, and using them would expand the aliases.
    """
    sizes: dict[str, float] = {}
    opened: list[tuple[str, float]] = []
    values = 0.0
    aliased = 0.0
    setting = ""
    for event in YAML(typ="safe", pure=True).parse(source):
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, values))
            # An alias inside its own anchor never ends.
            sizes[event.anchor] = math.inf
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        elif isinstance(event, events.AliasEvent):
            size = sizes.get(event.anchor, 1)
            values += size
            aliased += size
        elif isinstance(event, events.ScalarEvent):
            values += 1
            sizes[event.anchor] = 1
            if len(opened) == 1:
                setting = f", in {event.value:.50}"
        if len(opened) > limits.NESTING or aliased > limits.ALIASED_VALUES:
            if len(opened) > limits.NESTING:
                problem = f"is nested deeper than the limit of {limits.NESTING} levels"
            else:
                problem = f"aliases repeat more than the limit of {limits.ALIASED_VALUES:,} values"
            raise SettingsError(f"{origin}, line {event.start_mark.line + 1}{setting}: {problem}.")


def parse_yaml(source: str | bytes, origin: str) -> Any:
    """Parses YAML 1.2, in which `3e-4` is a number and `no` is a string."""
    try:
        _check_limits(source, origin)
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _Constructor
        return yaml.load(source)
    except MarkedYAMLError as error:
        line = error.problem_mark.line
        context = error.context_mark
        opened = ""
        if context and context.line != line:
            opened = f" ({error.context} from line {context.line + 1})"
        raise SettingsError(
            f"{origin}, line {line + 1}: {error.problem}{opened}{_whitespace_hint(source, line)}"
        ) from None
    except (YAMLError, ValueError) as error:
        raise SettingsError(f"{origin} is not valid YAML: {error}") from None


def read_settings(path: Path) -> dict[str, Any]:
    """Returns the settings in a YAML file. Raises if it is too large, or holds anything but a mapping."""
    try:
        limits.refuse_above(str(path), path.stat().st_size, limits.FILE_BYTES, " bytes")
        settings = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(settings, dict):
        raise SettingsError(f"{path} should hold lines of `setting: value`, such as `env: CartPole-v1`")
    return {str(key): value for key, value in settings.items()}


def yaml_text(settings: Any) -> str:
    yaml = YAML()
    text = io.StringIO()
    yaml.Representer = _Representer
    # Folding a long line can change the spaces in it.
    yaml.width = sys.maxsize
    yaml.dump(settings, text)
    return text.getvalue()
