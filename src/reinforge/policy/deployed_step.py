"""One captured step of a deployed policy. It keeps nothing of an actor, so all actors of the policy share it."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn

from reinforge.capture import Noise
from reinforge.capture.named import CapturedDictFunction, NamedTape, Tensors, to_arrays
from reinforge.core.errors import CheckpointError
from reinforge.policy.acting import Acting
from reinforge.policy.actor_inputs import InputReader
from reinforge.policy.decision import reasons_of
from reinforge.policy.exploration import Greedy, Sample
from reinforge.policy.module_watch import GLOBAL_HOOKS, ModuleWatch
from reinforge.policy.network import PolicyNetwork
from reinforge.policy.resizing import at_sizes
from reinforge.policy.values import CRITIC_MEMORY, ValueFunction, value_function
from reinforge.spaces import ActionWriter
from reinforge.spaces.leaves import Arrays

NOISE = "noise"
"""The input and output that holds the state of an exploring actor's random numbers."""
_SIZES_KEPT = 32


class StepKind(NamedTuple):
    """What a step computes."""

    explore: bool
    values: bool
    """Whether it may run the critic."""
    explain: bool = False
    """Whether its outputs include the numbers behind the action, as `reasons_of` names them."""
    tempered: bool = False
    """Whether its inputs include each agent's temperature."""


def _critic_for(policy: PolicyNetwork, kind: StepKind) -> ValueFunction | None:
    # A critic with memory must see every step. Any other runs only when a value is asked for.
    is_needed = kind.explain or policy.spec.network.for_critic().memory is not None
    try:
        return value_function(policy, with_critic=kind.values) if is_needed else None
    except CheckpointError:  # Only the critic needs code that is not trusted, so the actor can do without it.
        return None


class DeployedStep:
    """Maps columns and state to the env's action by leaf and the next state, all as [rows, ...] under their names."""

    def __init__(self, policy: PolicyNetwork, kind: StepKind) -> None:
        self.policy = policy
        self.declared_critic = policy.deployed_critic
        self.reader = InputReader(policy.spec, policy.connectors.reads_reward)
        self.writer = ActionWriter(policy.spec.agent)
        self._kind = kind
        self._lock = policy.shared_steps.lock
        self._resized = lru_cache(_SIZES_KEPT)(lambda sizes: at_sizes(policy, dict(sizes)))
        self._critic = _critic_for(policy, kind)
        self._captured = CapturedDictFunction(
            self._step, "the actor", "auto", policy.device, self._reads, vigilant=True, real_time=True
        )
        self._take_policy()

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets a copy of an actor use the step of the policy's copy."""
        return deployed_step, (self.policy, self._kind)

    def _reads(self) -> list[Any]:
        return [self.policy, self._critic, *(hook for hooks in GLOBAL_HOOKS for hook in hooks.values())]

    def _take_policy(self) -> None:
        """Sets up acting for the policy as it is now, and watches the modules that a step runs."""
        policy = self.policy
        self._acting = Acting(policy, Sample() if self._kind.explore else Greedy(), Noise(0))
        self._tapes: dict[int, NamedTape] = {}
        """The tapes that need no further check, by their number of rows."""
        parts: list[nn.Module] = [*policy.connectors.for_acting, *policy.actor_parts.values()]
        if self._critic is not None and policy.critic is not None:
            parts.append(policy.critic)
        self._watch = ModuleWatch([policy, policy.connectors, *(module for part in parts for module in part.modules())])

    def _follow_changes(self, whole: bool = False) -> None:
        """Drops all that was made from the policy, if that has changed since."""
        if self._watch.has_changed(whole):
            self._take_policy()
            self._resized.cache_clear()
            self._captured.positional.outdate("a tensor, a layer or an attribute of the policy")

    def initial_state(self) -> Arrays:
        """Returns one agent's state at the start of its episode."""
        with self._lock:
            # This is asked once for each new actor, which can afford a closer look at the policy than a step can.
            for step in self.policy.shared_steps.by_kind.values():
                step._follow_changes(whole=True)
            initial = to_arrays(self._acting.initial_state)
            if self._critic is not None:
                initial |= to_arrays(self._critic.initial_state())
            return initial

    def at_sizes(self, sizes: Mapping[str, int]) -> "DeployedStep":
        """Returns the step for sets of these sizes."""
        with self._lock:
            self._follow_changes()
            return deployed_step(self._resized(tuple(sizes.items())), self._kind)

    def explaining(self) -> "DeployedStep":
        """Returns the step that also gives the numbers behind the action."""
        return deployed_step(self.policy, self._kind._replace(explain=True))

    def run(self, inputs: Arrays, rows: int) -> Arrays:
        """Replays the step, and first records it if these shapes are new."""
        with self._lock:
            self._follow_changes()
            tape = self._tapes.get(rows)
            if tape is not None:
                return tape.run(inputs)
            # The recording outlasts the caller's block, and the policy was trained to act in float32.
            with torch.autocast(self.policy.device.type, enabled=False), torch.inference_mode(False):
                outputs = self._captured(inputs)
            tape = self._captured.trusted_tape(inputs)
            if tape is not None:
                self._tapes[rows] = tape
            return outputs

    @torch.no_grad()
    def _step(self, inputs: Tensors) -> Tensors:
        acting = self._acting
        head = self.policy.head
        explore = self._kind.explore
        explain = self._kind.explain
        device = self.policy.device
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        if explore:
            acting.noise.state = inputs.pop(NOISE).clone()
        acted, features, distribution = acting.step(inputs)
        outputs = {name: acted[f"env/{name}"] for name in head.by_leaf}
        outputs |= {name: acted[f"next/{name}"] for name in acting.initial_state}
        if explore:
            outputs[NOISE] = acting.noise.state
        value = None
        if self._critic is not None and (explain or CRITIC_MEMORY in inputs):
            value, critic_state = self._critic(inputs, acted, features, distribution)
            outputs |= critic_state
        if explain:
            outputs |= reasons_of(distribution, head, acted, explore, value)
        return outputs


def deployed_step(policy: PolicyNetwork, kind: StepKind) -> DeployedStep:
    """Returns the step of this kind that the policy's actors share."""
    shared = policy.shared_steps
    key = kind, policy.device
    with shared.lock:
        step: DeployedStep | None = shared.by_kind.get(key)
        # Learners in other processes send a new critic with each update.
        if step is None or step.declared_critic is not policy.deployed_critic:
            step = DeployedStep(policy, kind)
            shared.by_kind[key] = step
    return step
