"""Reads a model's calls of tools. How it writes them is found by letting its chat template write some."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

from reinforge.core.errors import SettingsError
from reinforge.language.chat_template import ANSWER, ChatTemplate
from reinforge.language.messages import Message, assistant, tool_call, user
from reinforge.language.template_text import with_plain_tools

Schemas = Sequence[Mapping[str, Any]]

_NAME = "reinforge_tool"
_DESCRIPTION = "REINFORGE_DESCRIPTION"
_RESULT = "REINFORGE_RESULT"
_KEYS = "reinforge_a", "reinforge_b"
_PARAMETERS = {
    "type": "object",
    "properties": {_KEYS[0]: {"type": "string", "description": "A."}, _KEYS[1]: {"type": "array", "description": "B."}},
    "required": [_KEYS[0]],
}
_TRIAL = [{"type": "function", "function": {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}}]
_WORD = r"[\w.-]+"
_TAG = r"<[^<>]+>|\[/?[A-Z_]+\]"
# A call that is one JSON object: what precedes it, the keys of its name and its arguments, and its end.
_OBJECT = rf'(.*)\{{\s*"(\w+)":\s*"{_NAME}",\s*"(\w+)":\s*\{{[^{{}}]*{ANSWER}("\}}\s*\}})'


def _calling(*arguments: Mapping[str, Any]) -> Message:
    return assistant("") | {"tool_calls": [tool_call(_NAME, own) for own in arguments]}


BEFORE_RESULTS = user("Hello"), _calling({_KEYS[0]: ANSWER})
"""Messages that a template lets results follow."""


def _loosely(text: str) -> str:
    """Returns a pattern for the text in which white space may vary."""
    return r"\s*" + r"\s*".join(map(re.escape, text.split()))


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """Text within tags has no quotes, so only the schema tells 7 from "7"."""
    if "string" in schema.get("type", ()):
        return text
    with suppress(ValueError):
        return json.loads(text)
    return {"True": True, "False": False, "None": None}.get(text, text)


class CallFormat(NamedTuple):
    """The patterns of a turn with calls."""

    opening: re.Pattern[str]
    """What shows that the model means to call a tool."""
    head: re.Pattern[str]
    """One call, up to its arguments. Its group is the tool's name."""
    closing: re.Pattern[str]
    """What follows a call's arguments."""
    argument: re.Pattern[str] | None = None
    """One argument within tags, with its name and its value as groups. Without it, the arguments are JSON."""
    keys: tuple[str, str] | None = None
    """The keys of the name and the arguments, if a call is one JSON object. `head` then ends with its brace."""

    def _call(self, head: re.Match[str], schemas: Mapping[str, Any]) -> tuple[str, Any, int]:
        """Returns a call's name, its arguments and its end. `schemas` has each tool's parameters."""
        text = head.string
        end = head.end()
        if self.argument:
            arguments = {}
            properties = schemas.get(head[1], {}).get("properties", {})
            while found := self.argument.match(text, end):
                arguments[found[1]] = _typed(found[2], properties.get(found[1], {}))
                end = found.end()
            return head[1], arguments, end
        if not self.keys:
            return head[1], *json.JSONDecoder().raw_decode(text, end)
        decoded, end = json.JSONDecoder().raw_decode(text, end - 1)
        name, arguments = map(decoded.get, self.keys)
        if len(decoded) != 2 or not isinstance(name, str) or not re.fullmatch(_WORD, name):
            raise ValueError("the object is no call")
        return name, arguments, end

    def read(self, text: str, tools: Schemas) -> Message | None:
        """Returns a turn as the assistant's message, or None if it has a call that is malformed."""
        # A call that the model only thinks about is none.
        after_thought = text.rfind("</think>") + 1
        opened = self.opening.search(text, after_thought)
        if opened is None or "<think>" in text[after_thought : opened.start()]:
            return assistant(text)
        parameters = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
        calls: list[dict[str, Any]] = []
        end = opened.start()
        while found := self.head.search(text, end):
            if len(self.opening.findall(text, end, found.end())) > 1:
                return None
            try:
                name, arguments, end = self._call(found, parameters)
            except (ValueError, RecursionError):
                return None
            closed = self.closing.match(text, end)
            if not (closed and isinstance(arguments, dict)):
                return None
            end = closed.end()
            calls.append(tool_call(name, arguments))
        if not calls or self.opening.search(text, end):
            return None
        return assistant(text[: opened.start()] + text[end:].rstrip()) | {"tool_calls": calls}


def _shared(first: str, second: str) -> str:
    return commonprefix([first, second])  # noqa: RUF071 - these are texts, not paths.


def _written(template: ChatTemplate, message: Message, turn_end: str) -> str:
    """Returns what the model would write for the message."""
    whole = template.after_question(message)
    plain = template.after_question(assistant(ANSWER))
    return re.split(turn_end, whole.removeprefix(_shared(whole, plain)))[0]


def _guess(template: ChatTemplate, turn_end: str) -> CallFormat | None:
    arguments = dict.fromkeys(_KEYS, ANSWER)
    before, _, after = _written(template, _calling(arguments), turn_end).partition(_NAME)
    before = before.lstrip()
    tag = re.match(_TAG, before)
    opens_with = tag[0] if tag else before
    opening = re.compile(_loosely(opens_with))
    ending = after.rpartition(ANSWER)[2]
    of_each = ending
    with suppress(SettingsError, IndexError):  # Some templates take only one call.
        between = _written(template, _calling(arguments, arguments), turn_end).split(_NAME)[1]
        before = _shared(before[::-1], between[::-1])[::-1] or before
        # The last call may be followed by more than the others. A tag that only starts alike is no part of those.
        of_each = re.sub(r"<[^>]*$", "", _shared(ending, between.rpartition(ANSWER)[2]))
    head = _loosely(before) + rf"\s*({_WORD})"

    def closing_after(last_value: str) -> re.Pattern[str]:
        each = _loosely(of_each.removeprefix(last_value))
        return re.compile(f"{each}(?:{_loosely(ending.removeprefix(of_each))})?")

    as_json = re.match(rf'(.*?)\{{\s*"{_KEYS[0]}"', after, re.DOTALL)
    as_object = re.match(_OBJECT, before + _NAME + after, re.DOTALL)
    if as_object:
        lead, name_key, arguments_key, braces = as_object.groups()
        # The keys of an object may come in either order.
        first_key = rf'(?=\s*(?:"{name_key}"\s*:\s*"|"{arguments_key}"\s*:\s*\{{))'
        if not tag:
            opening = re.compile(_loosely(opens_with.rpartition("{")[0] + " {") + first_key)
        up_to_brace = re.compile(_loosely(lead + " {") + first_key)
        return CallFormat(opening, up_to_brace, closing_after(braces), keys=(name_key, arguments_key))
    if as_json and before:
        return CallFormat(opening, re.compile(head + _loosely(as_json[1]) + r"\s*"), closing_after('"}'))
    pair = f"(<[^<]*){_KEYS[0]}(.*){ANSWER}(.+)"
    in_tags = re.match(rf"(.*){pair}\2{_KEYS[1]}\3{ANSWER}", after, re.DOTALL)
    if not (in_tags and before):
        return None
    after_name, before_key, after_key, after_value = in_tags.groups()
    # Only a line break of the template's own is no part of the value.
    opens = r"\n?" * after_key.endswith("\n")
    closes = r"\n?" * after_value.startswith("\n") + re.escape(after_value.strip())
    argument = re.compile(rf"{_loosely(before_key)}({_WORD}){_loosely(after_key)}{opens}(.*?){closes}", re.DOTALL)
    return CallFormat(opening, re.compile(head + _loosely(after_name)), closing_after(after_value.rstrip()), argument)


def _around_results(template: ChatTemplate, turn_end: str) -> str | None:
    """Returns the template's text from the end of a call to the next turn, if it shows the result there."""
    result = {"role": "tool", "name": _NAME, "content": _RESULT}
    text = template.render([*BEFORE_RESULTS, result], asks=True)
    found = re.search(f"{ANSWER}.*?({turn_end}).*{_RESULT}.*", text, re.DOTALL)
    return text[found.start(1) :] if found and _DESCRIPTION in text else None


class Tooling(NamedTuple):
    """A template that offers tools, with the format of its calls."""

    template: ChatTemplate
    source: str
    calls: CallFormat


def tooling(template: ChatTemplate, source: str, tools: Schemas, turn_end: str, has_channels: bool) -> Tooling:
    """Uses the template's own way to call tools if what it writes reads back the same, and otherwise a plain one.

    A model with channels does not write its calls as its template shows them afterwards.
    """
    sources = [with_plain_tools(source, results_as_user) for results_as_user in (False, True)]
    if not has_channels:
        sources.insert(0, source)
    call = _calling({_KEYS[0]: '7\n"é"', _KEYS[1]: [1, 2.5]})
    for own in sources:
        trial = template.with_tools(own, _TRIAL)
        with suppress(SettingsError):
            calls = _guess(trial, turn_end)
            around = _around_results(trial, turn_end)
            if calls and around and calls.read(_written(trial, call, turn_end).lstrip(), _TRIAL) == call:
                return Tooling(template.with_tools(own, tools, around), own, calls)
    raise SettingsError(
        "tools: the model's chat template cannot offer any, not even in a system prompt. Choose another model."
    )
