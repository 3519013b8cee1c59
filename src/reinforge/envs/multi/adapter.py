"""The adapter for envs with several agents, who may join, leave and act at any rate."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from reinforge.core.errors import BrokenContract, EnvError, ReinforgeError
from reinforge.core.seeding import derive_seed
from reinforge.envs import lasting
from reinforge.envs.adapter import Adapter, NewAgent, Rows, StepResult
from reinforge.envs.attributes import set_attributes
from reinforge.envs.episodes import Episode, joint_episode
from reinforge.envs.errors import another_copy, env_error
from reinforge.envs.info import EnvInfo
from reinforge.envs.infos import add_info, final_numbers
from reinforge.envs.layers import close_env
from reinforge.envs.multi.apis import Game, Turn, TurnGame
from reinforge.envs.multi.groups import AgentGroups
from reinforge.envs.multi.late_rewards import TRIAL_STEPS, FinalRow, LateRewards
from reinforge.envs.multi.records import AgentState, Block, EnvState, StepEvents
from reinforge.envs.multi.saved_episodes import counted_infos, fingerprint, restore_infos
from reinforge.envs.opening import EnvOptions
from reinforge.envs.positions.games import paid_to, position_in
from reinforge.envs.randomness import OwnGenerators
from reinforge.envs.restoring import REPLAY_LIMIT, report_restarts, same_rows
from reinforge.spaces import ActionWriter, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.search_columns import OVER, PAID, POSITION
from reinforge.spaces.values import read_reward


class MultiAgentEnvs(Adapter):
    """An adapter for multi-agent envs.

    Each episode has its own seed, so that it can be restored by replaying its actions. Rows have a `tick` column, which
    counts the steps taken so far in their episode. With a `stride`, each seed is that much higher than the one before.
    """

    def __init__(self, games: Sequence[Game], seeds: Sequence[int], first_env: int, options: EnvOptions) -> None:
        self._stride = options.stride
        # The rows of a team's step are learned from together, so none may wait for a late reward.
        self._in_teams = options.in_teams
        self._wanted = options.info_columns
        self._own = [OwnGenerators(game.env) for game in games]
        self._first_env = first_env
        self._max_steps = options.max_steps
        try:
            self._groups = AgentGroups(games[0], games[0].reset(seeds[0]), options.with_state)
        except ReinforgeError:
            raise
        except Exception as error:
            raise env_error(error, first_env, 0) from error
        self.readers = self._groups.readers
        self.info = EnvInfo(
            len(games),
            [reader.spec for reader in self.readers],
            {str(agent): group for agent, group in self._groups.known.items()},
            takes_turns=isinstance(games[0], TurnGame),
            board_shape=getattr(games[0].env, "board_shape", None),
        )
        self._writers = [ActionWriter(spec) for spec in self.groups]
        if self._groups.global_state is not None:
            for game in games:
                game.watch = partial(self._groups.global_state.read, game)
        self._ready: list[Rows | None] = [None] * len(self.readers)
        events = StepEvents()
        self._env_states: list[EnvState] = []
        for index, (game, seed) in enumerate(zip(games, seeds, strict=True)):
            try:
                self._env_states.append(self._begin(index, game, seed, TRIAL_STEPS, events))
            except EnvError as error:
                if index and not isinstance(error, BrokenContract):
                    raise another_copy(error) from error.__cause__
                raise
        self._first = self._step_result(events, 0)
        self._lasting = lasting.LastingState([game.env for game in games])

    def start(self) -> StepResult:
        return self._first

    def _reset_all(self, clock: int) -> StepResult:
        events = StepEvents()
        for old in list(self._env_states):
            seed = derive_seed(old.seed, clock)
            self._env_states[old.index] = self._begin(old.index, old.game, seed, TRIAL_STEPS, events)
        return self._step_result(events, 0)

    def _begin(self, index: int, game: Game, seed: int, patience: int, events: StepEvents) -> EnvState:
        env_state = EnvState(index, game, seed, LateRewards(patience), self._own[index].states())
        try:
            turn = game.reset(seed)
            if turn.over:
                raise SpaceViolation("the episode is over at its reset")
        except Exception as error:
            raise env_error(error, self._first_env + index, 0) from error
        self._record_turn(env_state, turn, events)
        return env_state

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        by_row = [writer.split(batch) if batch else () for writer, batch in zip(self._writers, actions, strict=True)]
        events = StepEvents()
        for index, env_state in enumerate(self._env_states):
            if env_state.tick < REPLAY_LIMIT:
                env_state.history += [(ready.group, actions[ready.group], ready.row) for ready in env_state.ready]
            by_agent = {ready.agent: by_row[ready.group][ready.row] for ready in env_state.ready}
            if self._advance(env_state, by_agent, events):
                events.episodes.append(self._episode(env_state))
                if self._stride:
                    seed = env_state.seed + self._stride
                else:
                    seed = _next_seed(env_state)
                self._env_states[index] = self._begin(index, env_state.game, seed, env_state.late.patience, events)
        return self._step_result(events, self.num_envs)

    def _episode(self, env_state: EnvState) -> Episode:
        return joint_episode(self._first_env + env_state.index, env_state.tick, env_state.ledgers, env_state.finals)

    def _advance(self, env_state: EnvState, actions: dict[Any, Any], events: StepEvents) -> bool:
        """Steps one env, and returns whether its episode is over."""
        env_state.tick += 1
        try:
            turn = env_state.game.step(actions)
        except Exception as error:
            raise env_error(error, self._first_env + env_state.index, env_state.tick) from error
        if env_state.tick == self._max_steps and not turn.over:
            turn = env_state.game.truncated(turn)
        self._record_turn(env_state, turn, events)
        return turn.over

    def _record_turn(self, env_state: EnvState, turn: Turn, events: StepEvents) -> None:
        """Records a turn: adds up the rewards, then writes the rows of agents that ended and of those that act next."""
        if self._wanted.for_search:
            turn = turn._replace(view=(turn.view or {}) | _search_columns(env_state.game, turn))
        env_state.turn = turn
        agents = env_state.agents
        ledgers = env_state.ledgers
        agent = None
        try:
            for agent, given in turn.rewards.items():
                reward = read_reward(given)
                ledgers[agent].earned += reward
                if agent in agents:
                    agents[agent].reward += reward
                else:
                    env_state.late.credit(agent, reward)
            infos = turn.infos
            if self.info.takes_turns:
                # An agent gets its info only at its next turn, and the env may clear it before.
                env = env_state.game.env
                standing = getattr(env, "infos", {})
                infos = {name: standing.get(name) for name in env.agents} | dict(infos)
                for agent, numbers in env_state.unread.cleared(infos, turn.infos).items():
                    add_info(ledgers[agent].totals, numbers)
            if env_state.tick:
                for agent, info in infos.items():
                    if info and agent in ledgers:
                        self._wanted.check(info)
                        if agent in turn.infos:
                            add_info(ledgers[agent].totals, info)
            ended = turn.ended
            if turn.over:
                ended = dict.fromkeys(agents, turn.terminated) | dict(turn.ended)
            for agent, terminated in ended.items():
                # An agent that is already done when it first appears has no transition to learn from.
                agent_state = agents.pop(agent, None)
                if agent_state is not None:
                    self._finish_agent(env_state, agent_state, terminated, events)
            if env_state.late:
                returning = [name for name in turn.observations if name not in ended]
                for group, rows, _ in env_state.late.release(env_state.tick, turn.over, returning):
                    events.released.append((group, rows))
                    env_state.free_slots.append(int(rows.slot[0]))
            env_state.ready = []
            if turn.over:
                return
            for agent in turn.observations:
                if agent not in ended:
                    agent_state = agents.get(agent) or self._add_agent(env_state, agent, events)
                    self._block(events, agent_state.group, False).add(agent_state, env_state.tick, turn)
                    env_state.ready.append(agent_state)
                    ledgers[agent].length += 1
        except EnvError:
            raise
        except Exception as error:
            raise env_error(error, self._first_env + env_state.index, env_state.tick, str(agent)) from error

    def _finish_agent(self, env_state: EnvState, agent_state: AgentState, terminated: bool, events: StepEvents) -> None:
        turn = env_state.turn
        late = env_state.late
        env_state.finals.append((str(agent_state.agent), final_numbers(turn.infos.get(agent_state.agent))))
        if terminated and not turn.over and not self._in_teams:
            late.note_termination(agent_state.agent)
            if late.patience:
                block = Block(self.readers[agent_state.group], self._wanted, 1, final=True)
                block.add(agent_state, env_state.tick, turn, terminated)
                rows = Rows(np.array(block.slots), block.close())
                late.hold(agent_state.agent, FinalRow(agent_state.group, rows, env_state.tick))
                return
        self._block(events, agent_state.group, True).add(agent_state, env_state.tick, turn, terminated)
        env_state.free_slots.append(agent_state.slot)

    def _add_agent(self, env_state: EnvState, agent: Any, events: StepEvents) -> AgentState:
        free = env_state.free_slots
        if free:
            slot = free.pop()
        else:
            slot = (len(env_state.agents) + len(env_state.late)) * self.num_envs + env_state.index
        env_index = self._first_env + env_state.index
        group = self._groups.of(env_state.game, agent)
        events.joined.append(NewAgent(slot, env_index, str(agent), group))
        agent_state = AgentState(agent, slot, env_index, group, env_state.ledgers[agent].totals)
        env_state.agents[agent] = agent_state
        return agent_state

    def _block(self, events: StepEvents, group: int, final: bool) -> Block:
        block = events.blocks.get((group, final))
        if block is None:
            before = self._ready[group]
            capacity = len(before.slot) if before else self.num_envs
            block = Block(self.readers[group], self._wanted, capacity, final)
            events.blocks[group, final] = block
        return block

    def _step_result(self, events: StepEvents, steps: int) -> StepResult:
        ready: list[Rows | None] = [None] * len(self.readers)
        finished = events.released
        for (group, final), block in sorted(events.blocks.items(), key=lambda item: item[0]):
            if final:
                finished.append((group, Rows(np.array(block.slots), block.close())))
            else:
                # Passing the same array object tells the runner that it can reuse its routing of agents to policies.
                before = self._ready[group]
                if before is not None and before.slot.tolist() == block.slots:
                    slots = before.slot
                else:
                    slots = np.array(block.slots)
                ready[group] = Rows(slots, block.close())
        self._ready = ready
        return StepResult(ready, steps, finished, events.episodes, events.joined)

    def _configure(self, attributes: Mapping[str, Any]) -> None:
        for env_state in self._env_states:
            set_attributes(env_state.game.env, attributes)

    def state_dict(self) -> dict[str, Any]:
        return {"envs": [self._saved(env_state) for env_state in self._env_states], "lasting": self.lasting_state()}

    def _saved(self, env_state: EnvState) -> dict[str, Any]:
        taken: list[list[list[Array]]] = [[] for _ in self.readers]
        for group, batch, row in env_state.history:
            taken[group].append([leaf[row] for leaf in batch])
        actions = [[np.stack(leaf) for leaf in zip(*rows, strict=True)] for rows in taken]
        return {
            "seed": env_state.seed,
            "tick": env_state.tick,
            "actions": actions,
            "own_generators": env_state.own_generators,
            "patience": env_state.late.first_patience,
            "infos": counted_infos(env_state),
            **fingerprint(env_state),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        events = StepEvents()
        lost = []
        attributes = state["lasting"]
        for old, saved in zip(list(self._env_states), state["envs"], strict=True):
            if not lasting.replayed(old.game.env, attributes[old.index], partial(self._replay, old, saved)):
                lost.append(self._first_env + old.index)
                seed = derive_seed(saved["seed"], "anew")
                self._env_states[old.index] = self._begin(old.index, old.game, seed, TRIAL_STEPS, events)
                continue
            env_state = self._env_states[old.index]
            if saved["infos"] is not None:
                restore_infos(env_state, saved["infos"])
            for agent_state in env_state.ready:
                agent_state.reward = agent_state.delivered
                self._block(events, agent_state.group, False).add(agent_state, env_state.tick, env_state.turn)
        report_restarts(len(lost), self.num_envs)
        return self._step_result(events, 0)._replace(lost=lost)

    def _replay(self, old: EnvState, saved: Mapping[str, Any]) -> bool:
        """Replays a saved episode, and returns whether that reproduced it."""
        if saved["tick"] > REPLAY_LIMIT:
            return False
        batches = saved["actions"]
        queues = []
        for writer, batch in zip(self._writers, batches, strict=True):
            taken = writer.split(batch) if batch else ()
            queues.append(deque(enumerate(taken)))
        self._own[old.index].set_states(saved["own_generators"])
        try:
            env_state = self._begin(old.index, old.game, saved["seed"], saved["patience"], StepEvents())
            while env_state.tick < saved["tick"]:
                actions = {}
                for agent_state in env_state.ready:
                    row, actions[agent_state.agent] = queues[agent_state.group].popleft()
                    env_state.history.append((agent_state.group, batches[agent_state.group], row))
                if self._advance(env_state, actions, StepEvents()):
                    return False
        except (EnvError, IndexError):
            # If the replay diverged, the env may reject the saved actions or need more of them.
            return False
        self._env_states[old.index] = env_state
        found = fingerprint(env_state)
        same = found["returns"] == saved["returns"] and len(found["ready"]) == len(saved["ready"])
        # An env that numbers its agents through all episodes gives them other names in a replay.
        same &= saved["names"] in (None, found["names"])
        return same and all(map(same_rows, found["ready"], saved["ready"]))

    def close(self) -> None:
        for env_state in self._env_states:
            close_env(env_state.game.env)


def _search_columns(game: Game, turn: Turn) -> Arrays:
    """Returns one row of the columns that search needs."""
    position = None if turn.over else position_in(game, turn)
    return {
        POSITION: np.fromiter([position], object),
        PAID: np.array([paid_to(game.known_agents, turn)], np.float32),
        OVER: np.array([turn.over]),
    }


def _next_seed(env_state: EnvState) -> int:
    """Returns the seed of the env's next episode.

    It is far from other envs' seeds, and much cheaper than `derive_seed`.
    """
    return (env_state.seed * 1_103_515_245 + 12_345) % 2**31
