"""Runs the tools that an env offers, which are the functions in its attribute `tools`."""

import inspect
import json
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

import gymnasium as gym

from reinforge.core import limits
from reinforge.core.errors import SettingsError
from reinforge.core.extras import need
from reinforge.core.settings import Count, Positive, Settings
from reinforge.language.envs.waiting import TimeIsUp, call_within, in_background, result_within
from reinforge.language.messages import Conversation, Message, Reply

MAX_TOOL_TURNS = 8
TOOL_TIMEOUT = 30.0
_BYTES_OF_A_CHARACTER = 4


class _Limits(Settings):
    max_tool_turns: Count = MAX_TOOL_TURNS
    tool_timeout: Positive = TOOL_TIMEOUT


def _schema(tool: Any) -> dict[str, Any]:
    """Transformers writes it, so that a model sees the form that it was trained on."""
    utilities = need("transformers.utils", "language", "a tool")
    name = getattr(tool, "__name__", None)
    if not callable(tool) or not str(name).isidentifier() or name is None:
        raise SettingsError(f"tools: should be functions with names, but one is {tool!r:.80}")
    try:
        schema: dict[str, Any] = utilities.get_json_schema(tool)
    except Exception as error:  # Its errors share no base class.
        raise SettingsError(
            f"tools: {name} needs type hints, and a docstring that describes each parameter under `Args:`. {error}"
        ) from None
    return schema


def checked_schemas(given: Any) -> tuple[dict[str, Any], ...]:
    """Returns the tools of a dataset's row or of a request. A ValueError gives the rest of a sentence."""
    if isinstance(given, str):
        try:
            given = json.loads(given or "[]")
        except ValueError:
            raise ValueError("has `tools` that are not JSON") from None
    schemas = []
    for tool in given if isinstance(given, list | tuple) else filter(None, [given]):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError(f"has a tool without a name: {tool!r:.80}")
        parameters = function.get("parameters", {})
        properties = parameters.get("properties", {}) if isinstance(parameters, Mapping) else None
        if not isinstance(properties, Mapping) or not all(isinstance(own, Mapping) for own in properties.values()):
            raise ValueError(f"has a tool whose parameters are no JSON schema: {parameters!r:.80}")
        schemas.append({"type": "function", "function": function})
    return tuple(schemas)


class ToolResults(Conversation):
    """The observation after a turn that called tools. The env itself has taken no step."""

    errors = 0


class Tools:
    """An env's tools. Whatever goes wrong in a call becomes its result, which the model can learn from."""

    def __init__(self, env: Any) -> None:
        tools = list(env.get_wrapper_attr("tools"))
        self.schemas = tuple(map(_schema, tools))
        self._by_name: dict[str, Callable[..., Any]] = {tool.__name__: tool for tool in tools}
        if len(self._by_name) < len(tools):
            raise SettingsError("tools: two of them have the same name")
        given = filter(env.has_wrapper_attr, _Limits.model_fields)
        self.limits = _Limits(**{name: env.get_wrapper_attr(name) for name in given})

    @classmethod
    def of(cls, env: Any) -> Self | None:
        """Returns the tools of an env that has any. A list of anything but functions means something else."""
        tools = env.get_wrapper_attr("tools") if env.has_wrapper_attr("tools") else None
        return cls(env) if isinstance(tools, list | tuple) and any(map(callable, tools)) else None

    def _start(self, call: Mapping[str, Any]) -> Future[Any]:
        """A plain function is done on return. Async ones run side by side."""
        future: Future[Any] = Future()
        try:
            if call["name"] not in self._by_name:
                raise LookupError(f"there is no tool {call['name']}. The tools are {', '.join(self._by_name)}")
            result = call_within(self.limits.tool_timeout, partial(self._by_name[call["name"]], **call["arguments"]))
            if inspect.isawaitable(result):
                return in_background(result)
            future.set_result(result)
        except (Exception, SystemExit, TimeIsUp) as error:
            future.set_exception(error)
        return future

    def start(self, reply: Reply) -> Callable[[], ToolResults]:
        """Starts the calls of a turn, and returns a function that waits for their results."""
        started = [(call["name"], self._start(call)) for call in reply.tool_calls]
        deadline = time.monotonic() + self.limits.tool_timeout
        return partial(self._finish, started, deadline)

    def _finish(self, started: list[tuple[str, Future[Any]]], deadline: float) -> ToolResults:
        if not started:
            results = ToolResults.of([{"role": "tool", "name": "", "content": "Error: the tool call is malformed."}])
            results.errors = 1
            return results
        longest = limits.ITEMS["text"] // (_BYTES_OF_A_CHARACTER * len(started)) - 1
        messages: list[Message] = []
        errors = 0
        for name, future in started:
            try:
                content = str(result_within(max(deadline - time.monotonic(), 0), future))
            except TimeIsUp:
                content = f"Error: there was no result within {self.limits.tool_timeout:g} seconds."
                errors += 1
            except (Exception, SystemExit) as error:
                content = f"Error: {type(error).__name__}: {error}"
                errors += 1
            messages.append({"role": "tool", "name": name, "content": content[:longest]})
        results = ToolResults.of(messages)
        results.errors = errors
        return results


class ToolUse(gym.Wrapper[Any, Any, Any, Any]):
    """Answers the turns that call tools. The env gets the next turn that calls none, with all those before it."""

    def __init__(self, env: gym.Env[Any, Any], tools: Tools) -> None:
        super().__init__(env)
        self._tools = tools
        self._turns: list[tuple[Reply, ToolResults]] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._turns = []
        return self.env.reset(seed=seed, options=options)

    def start(self, reply: Reply) -> Callable[[], Any] | None:
        """Starts a turn's calls, and returns a function that ends the step. It is None if the env must answer."""
        if not (reply.tool_calls or reply.is_malformed) or len(self._turns) >= self._tools.limits.max_tool_turns:
            return None
        finish = self._tools.start(reply)

        def step() -> Any:
            self._turns.append((reply, finish()))
            return self._turns[-1][1], 0.0, False, False, {}

        return step

    def whole(self, reply: Reply) -> Reply:
        """Returns the action for the env."""
        turns = self._turns
        self._turns = []
        messages = [message for turn in turns for part in turn for message in part.messages]
        tokens = None
        if reply.tokens is not None:
            tokens = [token for own, _ in turns for token in own.tokens or ()] + reply.tokens
        return Reply.of(reply, messages + reply.messages, tokens)

    def step(self, action: Any) -> Any:
        finish = self.start(action)
        return finish() if finish else self.env.step(self.whole(action))
