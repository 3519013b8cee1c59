"""Runs one policy for all the agents that it plays: it keeps their state, chooses actions and records their rows."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from reinforge.capture import Engine, Noise
from reinforge.capture.function import Capture
from reinforge.capture.named import CapturedDictFunction, engine_of, power_of_two
from reinforge.capture.tape import Tape
from reinforge.collect.rollout import RolloutBuilder
from reinforge.core.errors import EnvError, SettingsError
from reinforge.data.table import Table
from reinforge.envs.unroll import Wiring
from reinforge.policy import Policy
from reinforge.policy.acting import Acting
from reinforge.policy.attributes import attributes_of, changed_attributes, set_attributes
from reinforge.policy.exploration import Exploration
from reinforge.policy.networks.team import PRESENT
from reinforge.policy.unsaved import UnsavedState
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.mask_forms import element_counts
from reinforge.spaces.masks import MaskReader


class AgentBatch(NamedTuple):
    """Says which agent each row of a batch belongs to."""

    slot: Array
    identity: Array
    """Each row's `stream`, `world`, `agent` and `game` columns, as [rows, 4]."""
    padding: Array | None
    """Row indices that pad the batch to one of a few sizes, since each size is captured by itself."""


def padding_for(count: int, num_envs: int) -> Array | None:
    size = count if count % num_envs == 0 else power_of_two(count)
    return None if size == count else np.arange(size).clip(max=count - 1)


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
    places, rows = team * len(members) + member, np.full(power_of_two(len(envs)) * len(members), -1)
    rows[places] = np.arange(len(places))
    outputs = step({name: column.take(rows, axis=0) for name, column in inputs.items()} | {PRESENT: rows >= 0})
    return {name: column.take(places, axis=0) for name, column in outputs.items()}


class Player:
    """Chooses actions for some of a runner's agents. A player that keeps no state needs to define only `act`."""

    @property
    def engine(self) -> str:
        """A player without a network must not make the runner count as eager."""
        return "captured"

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        """Returns the actions for the env, as one array for each leaf of the action space."""
        raise NotImplementedError

    def join(self, slots: list[int]) -> None:
        """Tells the player that the agents in these slots start a trajectory."""

    def finish(self, agents: AgentBatch, columns: Arrays) -> None:
        """Gives the player the final rows of these agents' trajectories."""

    def flush(self, ready: list[tuple[AgentBatch, Arrays]], unfinished: Array) -> Table | None:
        """Returns the rows since the last flush as a table, if the player records any."""
        return None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class RolloutSettings(NamedTuple):
    """What is needed to record the rollouts of a policy that learns."""

    gamma: float
    num_envs: int
    """The number of envs in all runners together."""
    extras: tuple[str, ...] = ()
    """The columns to record besides the policy's inputs."""


class PolicyPlayer(Player):
    """A player that acts by a policy. With `learning`, it also records rollouts."""

    def __init__(
        self,
        policy: Policy,
        exploration: Exploration,
        seed: int,
        engine: Engine,
        learning: RolloutSettings | None = None,
    ) -> None:
        self.policy, self._exploration = policy, exploration.to(policy.device)
        self._initial_attributes, self._unsaved = attributes_of(exploration), UnsavedState(exploration)
        self._version = 0
        self._noise = Noise(seed).to(policy.device)
        self.acting = acting = Acting(policy, exploration, self._noise, learning.num_envs if learning else None)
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
        choices = {it.name: sum(element_counts(it.space)) for it in policy.spec.agent.action_leaves}
        self._reach = [(it, choices[name]) for name, it in policy.spec.pointers.items() if it.is_ragged]

        memories = list(policy.initial_memory(critic=True))
        self._stored = [
            *policy.input_names,
            *policy.spec.critic_spaces,
            *memories,
            *(learning.extras if learning else ()),
        ]
        self._unstored = [name for name in self.state if name not in memories]
        self._builder = RolloutBuilder(self._stored, learning.gamma) if learning else None
        example = acting.example() if learning else {}
        self._blanks = {name: np.zeros_like(value.numpy(force=True)) for name, value in example.items()}
        self.recorded_columns = [*self._stored, *self._blanks]

    @property
    def engine(self) -> str:
        return engine_of([self._act, self._observe])

    def begin(self, steps: int, fraction: float, version: int) -> dict[str, float]:
        """Prepares the exploration for a rollout with this version of the weights, and returns its metrics."""
        self._version = version
        return {name: float(it) for name, it in self._exploration.begin(steps, fraction, self._noise).items()}

    def join(self, slots: list[int]) -> None:
        for name, initial in self._initial.items():
            if (needed := max(slots) + 1) > len(self.state[name]):
                self.state[name] = np.resize(self.state[name], (power_of_two(needed), *initial.shape))
            self.state[name][slots] = initial

    def _inputs(self, agents: AgentBatch, columns: Arrays) -> Arrays:
        inputs = {name: columns[name] for name in self._from_env}
        if "reward" in inputs:
            inputs["reward"] = inputs["reward"].astype(np.float32)
        for name, values in self.state.items():
            inputs[name] = columns[name] if name in columns else values.take(agents.slot, axis=0)
        return inputs

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        inputs = self._inputs(agents, columns)
        for collection, choices in self._reach:
            if (count := max(map(len, columns[str(collection.exists)]))) > choices:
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

    def tape_state(self, agents: AgentBatch) -> Arrays:
        """Returns the inputs of acting that do not come from the env."""
        state = {name: values.take(agents.slot, axis=0) for name, values in self.state.items()}
        return state | {"world": agents.identity[:, 1]}

    def capture_for(self, inputs: Arrays) -> Capture | None:
        """Returns the capture of acting on these inputs, if it may be replayed without `act`."""
        if "reward" in self._act.inputs:
            inputs = inputs | {"reward": inputs["reward"].astype(np.float32)}
        return self._act.positional.capture_for(inputs[name] for name in self._act.inputs)

    def replaying(self, capture: Capture, times: int) -> AbstractContextManager[Tape]:
        return self._act.positional.replaying(capture, times)

    @property
    def wiring(self) -> Wiring:
        recorded = ["reward", *self.recorded_columns]
        return Wiring(self._act.inputs, self._act.outputs, self._env_actions, recorded, self._initial)

    def record(self, rows: Arrays) -> None:
        """Adds rows to the rollout on which `acting` was called elsewhere."""
        assert self._builder is not None
        self._builder.acted.append(rows)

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
            "agents": self.state,
            "recorder": self._builder and self._builder.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._noise.load_state_dict(state["noise"])
        self._exploration.load_state_dict(state["exploration"])
        set_attributes(self._exploration, state.get("attributes", {}))
        self.state = {name: state["agents"][name].copy() for name in self.state}
        if self._builder is not None:
            self._builder.load_state_dict(state["recorder"])
