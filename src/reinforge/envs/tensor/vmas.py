"""The adapter for VMAS, which steps a batch of multi-agent envs on tensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from reinforge.capture.named import to_arrays
from reinforge.core.errors import ReinforgeError
from reinforge.core.seeding import derive_seed
from reinforge.envs.adapter import Adapter, NewAgent, Rows, StepResult
from reinforge.envs.attributes import set_attributes
from reinforge.envs.episodes import BatchLedger, Episode, joint_episode
from reinforge.envs.errors import env_error
from reinforge.envs.info import EnvInfo
from reinforge.envs.lasting import Kept, LastingState
from reinforge.envs.multi.apis import Game, Turn
from reinforge.envs.multi.groups import AgentGroups
from reinforge.envs.opening import EnvOptions
from reinforge.envs.restoring import report_unsaved
from reinforge.envs.tensor.checks import as_gymnasium, batch_of, read_observation
from reinforge.spaces import SpaceViolation
from reinforge.spaces.leaves import Array, Space
from reinforge.spaces.values import check_rewards, info_of, numbers_in


class _Agents(Game):
    """The agents' names and spaces, in the form that `AgentGroups` reads."""

    @property
    def known_agents(self) -> list[Any]:
        return [agent.name for agent in self.env.agents]

    def spaces(self, agent: Any) -> tuple[Space, Space]:
        if self.env.dict_spaces:
            key = agent
        else:
            key = self.known_agents.index(agent)
        return as_gymnasium(self.env.observation_space[key]), as_gymnasium(self.env.action_space[key])


def _by_agent(values: Any) -> list[Any]:
    return list(values.values() if isinstance(values, Mapping) else values)


class VmasEnvs(Adapter):
    """An adapter for a VMAS env, in which all agents act at every step and end together.

    A group's rows are in order of env and then agent.
    """

    def __init__(self, env: Any, seed: int, first_env: int, options: EnvOptions) -> None:
        self._env = env
        self._seed = seed
        self._first_env = first_env
        self._limit = options.max_steps or np.inf
        self._wanted = options.info_columns
        # A time limit must be told from a termination, since only the first is bootstrapped.
        env.terminated_truncated = True
        self._clock = 0
        self._randomness = list(env.vmas_random_state)
        self._groups = AgentGroups(_Agents(env), Turn({}, {}), options.with_state)
        self.readers = self._groups.readers
        specs = [reader.spec for reader in self.readers]
        self.info = EnvInfo(env.num_envs, specs, self._groups.known, sets_num_envs=True, steps_itself=True)
        self._names = list(self.agents)
        groups = np.array(list(self.agents.values()))
        self._members = [np.flatnonzero(groups == group) for group in range(len(self.readers))]
        self._indices = np.arange(self.num_envs)
        self._slots = [self._slots_of(self._indices, members) for members in self._members]
        self._first = self._begin(seed)
        self._lasting = LastingState([env.scenario])

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Gives the env random numbers of its own. VMAS keeps one state for all its envs, evaluation's included."""
        shared = self._env.vmas_random_state
        others = list(shared)
        shared[:] = self._randomness
        try:
            with torch.no_grad():
                yield
        except ReinforgeError:
            raise
        except Exception as error:
            raise env_error(error, "the VMAS env", self._clock) from error
        finally:
            self._randomness = list(shared)
            shared[:] = others

    def _begin(self, seed: int) -> StepResult:
        self._ticks = np.zeros(self.num_envs, np.int64)
        self._ledgers = {name: BatchLedger(self.num_envs) for name in self._names}
        no_rewards = np.zeros((len(self._names), self.num_envs))
        with self._running():
            ready = self._rows(self._env.reset(seed=seed), no_rewards, self._indices)
        return StepResult(ready, joined=self._new_agents(self._indices))

    def start(self) -> StepResult:
        return self._first

    def _slots_of(self, envs: Array, members: Array) -> Array:
        return np.ravel(envs[:, None] + members * self.num_envs)

    def _new_agents(self, envs: Array) -> list[NewAgent]:
        return [
            NewAgent(number * self.num_envs + index, self._first_env + index, name, group)
            for index in envs.tolist()
            for number, (name, group) in enumerate(self.agents.items())
        ]

    def _rows(self, observations: Any, rewards: Array, envs: Array, **shared: Array) -> list[Rows]:
        """Returns each group's checked rows in these envs. `shared` has more columns, with a value for each env."""
        seen = {
            name: to_arrays(read_observation(observation, self.groups[group], self.num_envs))
            for (name, group), observation in zip(self.agents.items(), _by_agent(observations), strict=True)
        }
        for name, ledger in self._ledgers.items():
            seen[name] |= ledger.totals.columns_for(self._wanted.costs)
        shared["tick"] = self._ticks
        if self._groups.global_state is not None:
            shared |= self._groups.global_state.of_batch(seen, self.num_envs)
        found = []
        for reader, members, slots in zip(self.readers, self._members, self._slots, strict=True):
            own = [seen[self._names[member]] | {"reward": rewards[member]} | shared for member in members]
            columns = {name: np.stack([of_agent[name][envs] for of_agent in own], 1) for name in own[0]}
            columns = {name: column.reshape(-1, *column.shape[2:]) for name, column in columns.items()}
            try:
                reader.check(columns, "terminated" in shared)
                check_rewards(columns["reward"])
            except SpaceViolation as error:
                place, member = divmod(error.row or 0, len(members))
                index = int(envs[place])
                name = self._names[members[member]]
                raise env_error(error, self._first_env + index, self._ticks[index], name) from None
            # Passing the same array object tells the runner that it can reuse its routing of agents to policies.
            found.append(Rows(slots if envs is self._indices else self._slots_of(envs, members), columns))
        return found

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        self._clock += 1
        self._ticks += 1
        by_agent: dict[int, torch.Tensor] = {}
        for members, (batch,) in zip(self._members, actions, strict=True):
            own = torch.tensor(batch, device=self._env.device).reshape(self.num_envs, len(members), -1)
            by_agent |= dict(zip(members.tolist(), own.unbind(1), strict=True))
        with self._running():
            in_order = [by_agent[number] for number in sorted(by_agent)]
            observations, given, terminated, truncated, infos = self._env.step(in_order)
            earned = [batch_of("reward", reward, (self.num_envs,)) for reward in _by_agent(given)]
            rewards = np.stack([reward.numpy(force=True) for reward in earned])
            infos = tree_map_only(torch.Tensor, lambda tensor: tensor.numpy(force=True), _by_agent(infos))
            for ledger, reward, info in zip(self._ledgers.values(), rewards, infos, strict=True):
                self._wanted.check(info)
                ledger.add(reward)
                ledger.totals.add(info, np.ones(self.num_envs, np.bool_))
            terminated = terminated.numpy(force=True)
            ended = np.flatnonzero(terminated | truncated.numpy(force=True) | (self._ticks >= self._limit))
            if not len(ended):
                return StepResult(self._rows(observations, rewards, self._indices), self.num_envs)
            finished = list(enumerate(self._rows(observations, rewards, ended, terminated=terminated)))
            episodes = self._episodes(ended, infos)
            self._ticks[ended] = 0
            rewards[:, ended] = 0
            ready = self._rows(self._reset(ended), rewards, self._indices)
        return StepResult(ready, self.num_envs, finished, episodes, self._new_agents(ended))

    def _reset(self, envs: Array) -> Any:
        if len(envs) == self.num_envs:
            return self._env.reset()
        for index in envs[:-1].tolist():
            self._env.reset_at(index, return_observations=False)
        return self._env.reset_at(int(envs[-1]))

    def _episodes(self, ended: Array, infos: Any) -> list[Episode]:
        episodes = []
        for index in ended.tolist():
            numbers = [numbers_in(info_of(info, index, self.num_envs)) for info in infos]
            finals = list(zip(self._ledgers, numbers, strict=True))
            ledgers = {name: ledger.take(index) for name, ledger in self._ledgers.items()}
            episodes.append(joint_episode(self._first_env + index, int(self._ticks[index]), ledgers, finals))
        return episodes

    def _configure(self, attributes: Mapping[str, Any]) -> None:
        set_attributes(self._env.scenario, attributes)

    def state_dict(self) -> dict[str, Any]:
        return {"clock": self._clock, "lasting": self.lasting_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        self._clock = state["clock"]
        report_unsaved(self.num_envs)
        restarted = self.start_anew(Kept(state["lasting"]), self._clock)
        return restarted._replace(lost=(self._first_env + self._indices).tolist())

    def _reset_all(self, clock: int) -> StepResult:
        return self._begin(derive_seed(self._seed, clock))

    def close(self) -> None:
        pass
