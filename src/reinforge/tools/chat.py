"""Lets a human chat with a language model, in the terminal."""

import json
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any

from reinforge.core.errors import InputError
from reinforge.language.envs.tools import Tools
from reinforge.policy import Actor
from reinforge.tools.lineup import Lineup


def _show(speaker: str, text: str) -> None:
    """A model's text must not control the terminal."""
    print(f"{speaker}: " + "".join(own if own.isprintable() or own in "\n\t" else ascii(own)[1:-1] for own in text))


def _answer(actor: Actor, tools: Tools | None, typed: str) -> None:
    reply = actor.act(typed)
    for _ in range(tools.limits.max_tool_turns if tools else 0):
        if not (tools and (reply.tool_calls or reply.is_malformed)):
            break
        results = tools.start(reply)()
        for call in reply.tool_calls:
            _show("call", json.dumps(call, ensure_ascii=False))
        _show("tool", results)
        reply = actor.act(results)
    _show("model", reply)


def chat(lineup: Lineup, env_args: Mapping[str, Any], seed: int | None, style: Mapping[str, Any]) -> None:
    """Answers each line that is typed. The run's env runs the tools, if it has any. `style` has an actor's keywords."""
    (policy,) = lineup.policies.values()
    actor = policy.actor(seed=seed, **style)
    with ExitStack() as resources, suppress(EOFError):
        tools = None
        if policy.spec.agent.tools and lineup.experiment.env:
            env = resources.enter_context(closing(lineup.experiment.source(env_args).make()))
            env.reset(seed=seed)
            tools = Tools.of(env)
        print("An empty line starts a new conversation, and Ctrl-D ends the chat.")
        while True:
            typed = input("you> ")
            if not typed.strip():
                actor.reset()
                continue
            try:
                _answer(actor, tools, typed)
            except InputError as error:
                print(f"error: {error}")
    print()
