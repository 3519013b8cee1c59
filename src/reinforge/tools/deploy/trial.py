"""Checks that an exported policy acts as the actor does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from reinforge.capture import Noise
from reinforge.core.errors import ReinforgeError
from reinforge.policy import Actor, NetworkPolicy
from reinforge.policy.forms import OneAgent, form_for
from reinforge.policy.network_stepper import NetworkStepper
from reinforge.policy.networks.continuous import Continuous
from reinforge.spaces.leaves import Array, Arrays, Leaf
from reinforge.spaces.ragged import all_padded, stacked
from reinforge.spaces.values import pick
from reinforge.tools.deploy.reasons import as_outputs
from reinforge.tools.deploy.step import START, OneStep, kind_of

_TOLERANCE = 1e-4


def _actions_of(act: Callable[..., Any], policy: NetworkPolicy, rows: list[Arrays]) -> list[Any]:
    agent = policy.spec.agent
    observations = [agent.observation_from(row) for row in rows]
    rewards = [float(row["reward"]) for row in rows]
    infos = [{"action_mask": row["mask"]} if agent.mask else None for row in rows]
    if not policy.team:
        return [act(observations[0], rewards[0], infos[0])]

    def by_member(values: list[Any]) -> dict[str, Any]:
        return dict(zip(policy.spec.agents, values, strict=True))

    return list(act(by_member(observations), by_member(rewards), by_member(infos)).values())


def _scale_of(policy: NetworkPolicy, leaf: Leaf, wanted: Array) -> Array:
    """Returns the size against which an error in each element of an action is measured."""
    scale: Array = np.ones_like(wanted)
    if leaf.dtype.kind == "f":
        scale = np.maximum(scale, np.abs(wanted))
    marginal = policy.head.by_leaf[leaf.name]
    if isinstance(marginal, Continuous):
        # The network's rounding is stretched to the bounds with the action, also where that is near 0.
        scale = np.maximum(scale, marginal.radius.numpy().reshape(marginal.shape))
    return scale


class Trial:
    """An episode's rows, with the actions that the actor takes on them. `origin` says where the rows come from."""

    def __init__(self, policy: NetworkPolicy, rows: list[Arrays], origin: str, with_reasons: bool = False) -> None:
        # The file takes and gives a dataset's words as their indices.
        if policy.team:
            form = form_for(policy.spec, None)
        else:
            form = OneAgent(in_words=False)
        actor = Actor(NetworkStepper(policy, form, explore=False, noise=Noise(0), values=with_reasons))
        members = range(policy.team.members if policy.team else 1)
        # The members of a team each get another of the rows.
        self._rows = [[rows[(index + member) % len(rows)] for member in members] for index in range(len(rows))]
        self._actions = [_actions_of(actor.act, policy, own) for own in self._rows]
        self._reasons: list[Arrays] = []
        if with_reasons and not policy.team:
            actor.reset()
            self._reasons = [as_outputs(*_actions_of(actor.decide, policy, own)) for own in self._rows]
        self._origin = origin

    def check(self, step: OneStep, run: Callable[[Arrays], Arrays]) -> str:
        """Raises unless `run`, which is the exported step, takes the actor's actions. Returns how close it comes."""
        difference = self._largest_difference(step, run)
        if difference > _TOLERANCE:
            problem = f"the exported policy is {difference:.3g} off the actor on {self._origin}, so it was not written."
            if step.float32:
                problem += " Float32 may be too coarse for its observations or actions."
            raise ReinforgeError(problem)
        return f"Over {self._origin} ({len(self._rows)} steps) it is within {difference:.1g} of the actor."

    def _largest_difference(self, step: OneStep, run: Callable[[Arrays], Arrays]) -> float:
        """The exported step keeps its own memory."""
        largest = 0.0
        count = step.rows if step.has_fixed_batch else 1
        feed = {name: example.numpy()[:count] for name, example in step.example.items()}
        for index, (rows, actions) in enumerate(zip(self._rows, self._actions, strict=True)):
            # A single agent's row fills the whole of a fixed batch.
            own = rows * (count // len(rows))
            names = own[0].keys() & {*feed, "mask"}
            known = all_padded({name: stacked([row[name] for row in own], name in step.item_axes) for name in names})
            known |= {"action_mask": known.get("mask"), START: np.full(count, index == 0)}
            feed |= {name: np.asarray(known[name], blank.dtype) for name, blank in feed.items() if name in known}
            outputs = run(feed)
            feed |= {name.removeprefix("next_"): outputs[name] for name in outputs if kind_of(name) == "next_state"}
            for leaf in step.policy.spec.agent.action_leaves:
                wanted = np.array([pick(action, leaf.path) for action in actions], np.float64)
                error = np.abs(outputs[leaf.name] - wanted)
                if leaf.dtype == np.float16:
                    # The actor rounds its action to this. A float32 file does not, and another may round the other way.
                    error -= np.spacing(np.abs(wanted).astype(np.float16))
                error /= _scale_of(step.policy, leaf, wanted)
                largest = max(largest, float(np.nan_to_num(error, nan=np.inf).max()))
            for name in step.reasons.names:
                wanted = self._reasons[index][name]
                error = np.abs(outputs[name] - wanted) / np.maximum(np.abs(wanted), step.reasons.scale_of(name))
                largest = max(largest, float(np.nan_to_num(error, nan=np.inf).max()))
        return largest
