"""Lines of Jinja that go in front of a chat template, to give it defaults or a way to call tools."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_OFFER = """
{%- if tools -%}
  {%- set offer = namespace(text='You can call these tools:\\n') -%}
  {%- for tool in tools -%}
    {%- set offer.text = offer.text ~ (tool.function | tojson) ~ '\\n' -%}
  {%- endfor -%}
  {%- set offer.text = offer.text ~ 'Call one as <tool_call>{"name": ..., "arguments": {...}}</tool_call>' -%}
  {%- if messages[0].role == 'system' -%}
    {%- set messages = [{'role': 'system', 'content': messages[0].content ~ '\\n\\n' ~ offer.text}] + messages[1:] -%}
  {%- else -%}
    {%- set messages = [{'role': 'system', 'content': offer.text}] + messages -%}
  {%- endif -%}
  {%- set tools = none -%}
{%- endif -%}
{%- set plain = namespace(messages=[], text='') -%}
{%- for message in messages -%}
  {%- if message.tool_calls -%}
    {%- set plain.text = message.content or '' -%}
    {%- for call in message.tool_calls -%}
      {%- set written = {'name': call.function.name, 'arguments': call.function.arguments} | tojson -%}
      {%- set plain.text = plain.text ~ '<tool_call>' ~ written ~ '</tool_call>' -%}
    {%- endfor -%}
    {%- set plain.messages = plain.messages + [{'role': 'assistant', 'content': plain.text}] -%}
  {%- elif message.role == 'tool' and results_as_user -%}
    {%- set plain.text = '<tool_response>' ~ message.content ~ '</tool_response>' -%}
    {%- if not loop.first and loop.previtem.role == 'tool' -%}
      {%- set plain.text = plain.messages[-1].content ~ plain.text -%}
      {%- set plain.messages = plain.messages[:-1] -%}
    {%- endif -%}
    {%- set plain.messages = plain.messages + [{'role': 'user', 'content': plain.text}] -%}
  {%- else -%}
    {%- set plain.messages = plain.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = plain.messages -%}
"""
# The empty output keeps Jinja from trimming a line break at the start of what follows.
_JOINT = "{{ '' }}"


def literal(value: Any) -> str:
    """Returns a value of JSON as an expression. Jinja reads JSON's strings, so a user's text stays text."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(key)}: {literal(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def with_plain_tools(source: str, results_as_user: bool) -> str:
    """Returns a template that offers tools in the system prompt, and writes a call as JSON within `<tool_call>`."""
    return f"{{%- set results_as_user = {literal(results_as_user)} -%}}{_OFFER}{_JOINT}{source}"


def with_defaults(
    source: str, system_prompt: str | None, tools: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]
) -> str:
    """Returns a template that uses these wherever it is given no others."""
    lines = []
    if system_prompt:
        first = literal([{"role": "system", "content": system_prompt}])
        lines.append(f"{{%- set messages = messages if messages[0].role == 'system' else {first} + messages -%}}")
    if tools:
        lines.append(f"{{%- set tools = tools or {literal(tools)} -%}}")
    for name, value in arguments.items():
        lines.append(f"{{%- set {name} = {name} if {name} is defined else {literal(value)} -%}}")
    return "".join(lines) + _JOINT + source


def joining_texts(start: str) -> str:
    """Returns the template of a model that has none, whose texts follow `start` and each other."""
    return (
        f"{{{{ {literal(start)} }}}}"
        "{% for message in messages %}{{ message['content'] }}{{ '\\n' if loop.first }}{% endfor %}"
    )
