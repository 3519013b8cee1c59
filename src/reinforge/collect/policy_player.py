"""Runs one policy for all the agents that it plays: it keeps their state, chooses actions and records their rows."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from reinforge.capture import Engine, Noise
from reinforge.capture.function import Capture
from reinforge.capture.named import CapturedDictFunction, engine_of, power_of_two, to_arrays
from reinforge.capture.tape import Tape
from reinforge.collect.player import AgentBatch, Player, padding_for
from reinforge.collect.rollout import RolloutBuilder
from reinforge.core.errors import EnvError, SettingsError
from reinforge.data.table import Table
from reinforge.envs.unroll import Segment, Wiring
from reinforge.policy import NetworkPolicy
from reinforge.policy.acting import Acting
from reinforge.policy.attributes import attributes_of, changed_attributes, set_attributes
from reinforge.policy.exploration import Exploration
from reinforge.policy.networks.team import PRESENT
from reinforge.policy.unsaved import UnsavedState
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.mask_forms import element_counts
from reinforge.spaces.masks import MaskReader


def _padded(step: CapturedDictFunction, inputs: Arrays, agents: AgentBatch) -> Arrays:
    if agents.padding is None:
        return step(inputs)
    outputs = step({name: column.take(agents.padding, axis=0) for name, column in inputs.items()})
    return {name: column[: len(agents.slot)] for name, column in outputs.items()}


def _in_teams(step: CapturedDictFunction, inputs: Arrays, agents: AgentBatch, members: Array) -> Arrays:
    """Gives each env one row for each member of the team, and returns the results for the agents that are there."""
    envs, team = np.unique(agents.identity[:, 1], return_inverse=True)
    member = np.searchsorted(members, agents.identity[:, 2]).clip(max=len(members) - 1)
    if (members[member] != agents.identity[:, 2]).any():
        raise SettingsError("algorithm: MAT needs the agents that it was built for, all in `possible_agents`")
    places = team * len(members) + member
    rows = np.full(power_of_two(len(envs)) * len(members), -1)
    rows[places] = np.arange(len(places))
    outputs = step({name: column.take(rows, axis=0) for name, column in inputs.items()} | {PRESENT: rows >= 0})
    return {name: column.take(places, axis=0) for name, column in outputs.items()}


class RolloutSettings(NamedTuple):
    """What is needed to record the rollouts of a policy that learns."""

    gamma: float
    num_envs: int
    """The number of envs in all runners together."""
    extras: tuple[str, ...] = ()
    """The columns to record besides the policy's inputs."""


class PolicyPlayer(Player):
    """A player that acts by a policy. With `learning`, it also records rollouts."""

    needs_each_step = False
    """Whether `act` must be called for every step of this rollout, so that no unroller may take its place."""

    def __init__(
        self,
        policy: NetworkPolicy,
        exploration: Exploration,
        seed: int,
        engine: Engine,
        learning: RolloutSettings | None = None,
    ) -> None:
        self.policy = policy
        self._exploration = exploration.to(policy.device)
        self._initial_attributes = attributes_of(exploration)
        self._unsaved = UnsavedState(exploration)
        self._version = 0
        self._noise = Noise(seed).to(policy.device)
        acting = Acting(policy, exploration, self._noise, learning.num_envs if learning else None)
        self.acting = acting
        self._act = CapturedDictFunction(acting, "acting", engine, policy.device, lambda: (policy, exploration))
        self._observe = CapturedDictFunction(
            acting.observe, "connectors", engine, policy.device, lambda: [policy.connectors]
        )
        self._masks = MaskReader(policy.spec.agent) if policy.spec.agent.mask else None
        self._observes = policy.connectors.observes
        self._initial = {name: value.numpy(force=True) for name, value in acting.initial_state.items()}
        self.state = {name: value[None].copy() for name, value in self._initial.items()}
        """Each agent's memory, and the state of its connectors and exploration, by slot."""
        self._env_actions = [f"env/{name}" for name in policy.head.by_leaf]

        members = np.array(sorted(policy.spec.agents.values()))
        self._arranged = partial(_in_teams, members=members) if policy.team else _padded
        self._from_env = [name for name in acting.input_names if not (policy.team and name == PRESENT)]
        choices = {leaf.name: sum(element_counts(leaf.space)) for leaf in policy.spec.agent.action_leaves}
        self._reach = [(target, choices[name]) for name, target in policy.spec.pointers.items() if target.is_ragged]
        """Each collection of varying size that an action points into, with that action's number of choices."""

        memories = list(policy.initial_memory(critic=True))
        self._stored = [*policy.input_names, *policy.spec.critic_spaces, *memories]
        self._unstored = [name for name in self.state if name not in memories]
        self._builder: RolloutBuilder | None = None
        self._blanks: Arrays = {}
        if learning:
            self._stored += learning.extras
            self._builder = RolloutBuilder(self._stored, learning.gamma)
            self._blanks = {name: np.zeros_like(value.numpy(force=True)) for name, value in acting.example().items()}
        self.recorded_columns = [*self._stored, *self._blanks] if learning else []

    @property
    def engine(self) -> str:
        return engine_of([self._act, self._observe])

    def restart(self, seed: int) -> None:
        """Makes it play as a new player with this seed would, but keeps its recordings."""
        self._noise.load_state_dict(Noise(seed).state_dict())
        # A user's module may learn the state with which an episode starts.
        initial = self.policy.connectors.initial_state() | self.policy.initial_memory(critic=self.acting.training)
        self._initial |= to_arrays(initial)

    def begin(self, steps: int, fraction: float, version: int) -> dict[str, float]:
        self._version = version
        return {name: float(value) for name, value in self._exploration.begin(steps, fraction, self._noise).items()}

    def join(self, slots: list[int]) -> None:
        for name, initial in self._initial.items():
            needed = max(slots) + 1
            if needed > len(self.state[name]):
                self.state[name] = np.resize(self.state[name], (power_of_two(needed), *initial.shape))
            self.state[name][slots] = initial

    def _inputs(self, agents: AgentBatch, columns: Arrays) -> Arrays:
        inputs = {name: columns[name] for name in self._from_env}
        if "reward" in inputs:
            inputs["reward"] = inputs["reward"].astype(np.float32)
        for name, values in self.state.items():
            if name in columns:
                inputs[name] = columns[name]
            else:
                inputs[name] = values.take(agents.slot, axis=0)
        return inputs

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        inputs = self._inputs(agents, columns)
        for collection, choices in self._reach:
            count = max(map(len, columns[str(collection.exists)]))
            if count > choices:
                raise EnvError(
                    f"{collection.name} has {count} items, but the action that points at them has only {choices} "
                    "choices. Make that Discrete space as large as the most items."
                )
        outputs = self._arranged(self._act, inputs | {"world": agents.identity[:, 1]}, agents)
        for name, values in self.state.items():
            values[agents.slot] = outputs.pop(f"next/{name}")
        if self._builder is not None:
            for name in self._unstored:
                del inputs[name]
            self._builder.acted.append({"identity": agents.identity, **columns, **inputs, **outputs})
        return [outputs[name] for name in self._env_actions]

    def own_inputs(self, agents: AgentBatch) -> Arrays:
        """Returns the inputs of acting that do not come from the env: the agents' state and their envs' indices."""
        state = {name: values.take(agents.slot, axis=0) for name, values in self.state.items()}
        return state | {"world": agents.identity[:, 1]}

    def capture_for(self, inputs: Arrays) -> Capture | None:
        """Returns the capture of acting on these inputs, if it may be replayed without `act`."""
        if "reward" in self._act.inputs:
            inputs = inputs | {"reward": inputs["reward"].astype(np.float32)}
        return self._act.positional.capture_for(inputs[name] for name in self._act.inputs)

    def replaying(self, capture: Capture, times: int) -> AbstractContextManager[Tape]:
        """Returns a context that lends out the capture's tape for this many replays."""
        return self._act.positional.replaying(capture, times)

    @property
    def wiring(self) -> Wiring:
        """What the inputs and outputs of the acting tape mean."""
        recorded = ["reward", *self.recorded_columns]
        return Wiring(self._act.inputs, self._act.outputs, self._env_actions, recorded, self._initial)

    def record(self, slots: Array, identity: Array, segment: Segment) -> None:
        """Adds steps on which `acting` was called elsewhere. `identity` is that of each row, as [steps * envs, 4]."""
        for name, values in segment.state.items():
            self.state[name][slots] = values
        if self._builder is None:
            return
        rows = {name: column.reshape(len(identity), *column.shape[2:]) for name, column in segment.rows.items()}
        self._builder.acted.append({"identity": identity} | rows)
        ended = segment.ended
        if len(ended):
            agents = AgentBatch(slots[ended % len(slots)], identity[ended], padding_for(len(ended), len(identity)))
            self.finish(agents, segment.finals)

    def _unacted(self, agents: AgentBatch, columns: Arrays) -> Arrays:
        inputs = self._inputs(agents, columns)
        changed = _padded(self._observe, inputs, agents) if self._observes else {}
        return {"identity": agents.identity, **columns, **inputs, **changed}

    def finish(self, agents: AgentBatch, columns: Arrays) -> None:
        if self._builder is not None:
            if self._masks is not None:
                columns = columns | {"mask": self._masks.filled(columns["mask"])}
            self._builder.finished.append(self._unacted(agents, columns))

    def flush(self, ready: list[tuple[AgentBatch, Arrays]], unfinished: Array) -> Table | None:
        if self._builder is None:
            return None
        return self._builder.flush([self._unacted(*rows) for rows in ready], unfinished, self._version, self._blanks)

    def state_dict(self) -> dict[str, Any]:
        self._unsaved.refuse_if_changed(self._exploration)
        return {
            "noise": self._noise.state_dict(),
            "exploration": self._exploration.state_dict(),
            "attributes": changed_attributes(self._exploration, self._initial_attributes),
            "state": self.state,
            "builder": self._builder.state_dict() if self._builder else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._noise.load_state_dict(state["noise"])
        self._exploration.load_state_dict(state["exploration"])
        set_attributes(self._exploration, state["attributes"])
        self.state = {name: state["state"][name].copy() for name in self.state}
        if self._builder is not None:
            self._builder.load_state_dict(state["builder"])
