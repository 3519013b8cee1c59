"""The runner passes an env adapter's observations to the players, and their actions back."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np

from reinforge.capture.named import engine_of
from reinforge.collect.player import AgentBatch, Player
from reinforge.collect.router import PolicyRouter
from reinforge.collect.slots import AgentSlots
from reinforge.collect.unrollers import Unroller
from reinforge.core.errors import EnvError
from reinforge.data.table import Table
from reinforge.envs import Adapter, Episode, Rows, StepResult
from reinforge.envs.adapter import RolloutProgress
from reinforge.envs.lasting import Kept
from reinforge.envs.stepping import STEPPING
from reinforge.spaces.leaves import Array, Arrays

logger = logging.getLogger("reinforge")

_LONGEST_EPISODE = 200_000
# An unroller cannot stop at the end of an episode. So `play` lets it run ahead by only a small share of the steps so
# far, which bounds those that are wasted after the last episode. Fewer steps than the second number would not pay.
_STEPS_PER_STEP_AHEAD = 16
_FEWEST_AHEAD = 8


@dataclass
class Rollout:
    """What one call of `Runner.collect` has gathered: rows, finished episodes and the number of env steps."""

    tables: dict[str, Table]
    """The table of each learning policy that had rows."""
    episodes: list[Episode]
    steps: int


class Runner:
    """Steps a batch of envs. Trajectory ids start at `first_trajectory`, so that several runners never share one.

    With an `unroller`, it takes many steps at once wherever that can, and gets the same rollouts.
    """

    def __init__(
        self, env: Adapter, router: PolicyRouter, unroller: Unroller | None = None, first_trajectory: int = 0
    ) -> None:
        self.env = env
        self.router = router
        self.unroller = unroller
        self.round = 0
        """The number of the next round, if the envs play in rounds."""
        self._slots = AgentSlots(env.info, router, first_trajectory)
        self._episodes: list[Episode] = []
        self._ready: Sequence[Rows | None] = ()
        self._round_has_steps = False
        self._kept = Kept()
        self._receive(env.start())

    @property
    def engine(self) -> str:
        if self.unroller:
            return self.unroller.engine
        return engine_of(self.router.players.values())

    def examine(self) -> None:
        """Lets the players refuse the env before any step is taken."""
        for rows in filter(None, self._ready):
            for route in self._slots.routes(rows.slot):
                route.player.examine(route.select(rows.columns))

    def collect(self, length: int) -> Rollout:
        """Steps the envs until the adapter says that a rollout of this length is done."""
        progress = RolloutProgress()
        while (left := self.env.left_in_rollout(length, progress)) > 0:
            if not self._unroll(left, progress):
                self._step(progress)
        episodes = self._episodes
        self._episodes = []
        return Rollout(self._flush(), episodes, progress.steps)

    def play(self, episodes: int) -> Iterator[Episode]:
        """Yields whole episodes. Each env plays a fixed number, as taking the first to end would favour short ones."""
        num_envs = self.env.num_envs
        owed = [len(range(env_index, episodes, num_envs)) for env_index in range(num_envs)]
        played = [0] * num_envs
        progress = RolloutProgress()
        last_end = 0
        while any(owed):
            ahead = self._steps_ahead(progress.calls, owed, played)
            if ahead < _FEWEST_AHEAD or not self._unroll(ahead, progress):
                self._step(progress)
            for episode in self._episodes:
                if owed[episode.world]:
                    owed[episode.world] -= 1
                    played[episode.world] += episode.length
                    yield episode
                    last_end = progress.calls
            self._episodes.clear()
            if progress.calls - last_end > _LONGEST_EPISODE and self.env.info.max_steps is None:
                raise EnvError(
                    f"an evaluation episode is still going after {_LONGEST_EPISODE:,} steps. If the task never ends, "
                    "set evaluation.max_steps, or --max-steps on the command."
                )

    def _steps_ahead(self, taken: int, owed: list[int], played: list[int]) -> int:
        """Returns how many steps to unroll, given each env's episodes to come and the steps of those it has played."""
        ahead = taken // _STEPS_PER_STEP_AHEAD
        limit = self.env.info.time_limit
        if limit is None:
            return ahead
        latest_end = max(steps + count * limit for steps, count in zip(played, owed, strict=True))
        return min(ahead, latest_end - taken)

    def _step(self, progress: RolloutProgress) -> None:
        """Lets all agents act that are ready, and steps the envs once."""
        in_rounds = self.env.info.plays_in_rounds
        if in_rounds and not any(self._ready):
            self._receive(self.env.next_round(self.round))
            self.round += 1
            self._round_has_steps = False
        actions = [self._act(group, rows) for group, rows in enumerate(self._ready)]
        result = STEPPING.step(self.env, actions)
        self._receive(result)
        progress.calls += 1
        progress.steps += result.steps
        if in_rounds:
            self._round_has_steps |= result.steps > 0
            if self._round_has_steps and not any(self._ready):
                progress.rounds += 1

    def _act(self, group: int, rows: Rows | None) -> Sequence[Array]:
        if rows is None:
            return ()
        routes = self._slots.routes_of_group(group, rows)
        if len(routes) == 1:
            return routes[0].player.act(routes[0].agents, rows.columns)
        actions = [route.player.act(route.agents, route.select(rows.columns)) for route in routes]
        order = np.concatenate([route.rows for route in routes]).argsort()
        return [np.concatenate(leaf)[order] for leaf in zip(*actions, strict=True)]

    def _unroll(self, most: int, progress: RolloutProgress) -> bool:
        """Takes up to this many steps on the fast path, and returns whether it took any."""
        if self.unroller is None or self.unroller.player.needs_each_step:
            return False
        (rows,) = self._ready
        assert rows is not None
        (route,) = self._slots.routes_of_group(0, rows)
        player = self.unroller.player
        unrolled = self.unroller.unroll(rows.columns, player.own_inputs(route.agents), most)
        if unrolled is None:
            return False
        steps, segment, result = unrolled
        if segment is not None:
            slots = rows.slot
            if result.lost:
                slots = self._slots.without_envs(slots, result.lost)
            identity = self._slots.unroll(slots, steps, segment.ended, segment.episodes)
            player.record(slots, identity, segment)
            self._episodes += segment.episodes
            progress.steps += len(identity)
        progress.calls += steps
        self._receive(result)
        return True

    def _receive(self, result: StepResult) -> None:
        for env_index in result.lost:
            self._slots.lose(env_index)
        for _, rows in result.finished:
            for route in self._slots.routes(rows.slot):
                route.player.finish(route.agents, route.select(rows.columns))
            self._slots.vacate(rows.slot)
        for episode in result.episodes:
            self._slots.end(episode)
            self._episodes.append(episode)
        if result.joined:
            self._slots.admit(result.joined)
        self._ready = result.ready

    def _flush(self) -> dict[str, Table]:
        """Returns the table of each player that has recorded rows."""
        players = self.router.players
        ready: dict[Player, list[tuple[AgentBatch, Arrays]]] = {player: [] for player in players.values()}
        for group, rows in enumerate(self._ready):
            if rows is not None:
                for route in self._slots.routes_of_group(group, rows):
                    ready[route.player].append((route.agents, route.select(rows.columns)))
        tables = {name: player.flush(ready[player], self._slots.trajectories) for name, player in players.items()}
        return {name: table for name, table in tables.items() if table is not None}

    def configure(self, attributes: Mapping[str, Any]) -> None:
        """Sets existing attributes of every env."""
        self.env.configure(attributes)
        self._kept.newer |= attributes

    def state_dict(self, episodes: bool = True) -> dict[str, Any]:
        """Returns the runner's state. The `episodes` in progress can be saved only between rollouts."""
        env = None
        # Within a rollout the envs are not asked, since after a failure their state might make them fail again.
        if episodes:
            env = self.env.state_dict()
            self._kept = Kept(env.pop("lasting"))
        return {
            "env": env,
            "kept": self._kept.state_dict(),
            "router": self.router.state_dict(),
            "slots": self._slots.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state. The run's env attributes must have been set again with `configure`."""
        self._kept = Kept.of(state["kept"], self._kept.newer)
        self.router.load_state_dict(state["router"])
        self._slots.load_state_dict(state["slots"])
        lost = self.router.lost_memories()
        if state["env"] is None:
            logger.warning("The run stopped within a rollout, so its episodes start anew.")
            self.start_anew(self._kept)
        elif lost:
            logger.warning(
                f"The checkpoint cannot restore {', '.join(lost)}, so the episodes start anew. To keep them, give such "
                "an object `state_dict` and `load_state_dict`, and make it in the constructor."
            )
            self.start_anew(self._kept)
        else:
            STEPPING.since = monotonic()
            result = self.env.load_state_dict(state["env"] | {"lasting": self._kept.lasting})
            STEPPING.since = None
            self._receive(result)

    def start_anew(self, kept: Kept) -> None:
        """Breaks off the episodes in progress, and gives the envs what they kept at an earlier checkpoint."""
        first = self.env.start_anew(kept, self._slots.next_trajectory)
        self._receive(first._replace(lost=self._slots.busy_envs))
