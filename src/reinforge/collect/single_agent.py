"""Runners for one policy that plays the only agent of every env. They record many steps at once."""

from collections.abc import Sequence

import numpy as np

from reinforge.capture.function import Capture
from reinforge.capture.tape import Tape
from reinforge.collect.policy_player import AgentBatch, PolicyPlayer, padding_for
from reinforge.collect.runner import ENV, EPISODE, PLAYER, TRAJECTORY, PolicyRouter, Runner
from reinforge.envs import Adapter, Episode
from reinforge.envs.adapter import ONLY_AGENT
from reinforge.envs.unroll import Unroll, UnrollingAdapter
from reinforge.spaces.leaves import Array, Arrays


class SingleAgentRunner(Runner):
    """The base of runners that take many steps before they work out trajectories and episodes."""

    def __init__(self, env: Adapter, router: PolicyRouter, first_trajectory: int = 0) -> None:
        super().__init__(env, router, first_trajectory)
        ((self._name, player),) = router.players.items()
        assert isinstance(player, PolicyPlayer)
        self._player = player
        self._batch_size = env.num_envs
        """The most rows that the player is given at once."""

    def _identities(self, slots: Array, ended: Array, count: int) -> Array:
        """Returns the identity of each row, and numbers the trajectories that began as `Runner` would."""
        identity = np.tile(self._slots[slots, :PLAYER], (count // len(slots), 1))
        if len(ended):
            streams = np.full(len(slots) + count, -1)
            streams[: len(slots)] = self._slots[slots, TRAJECTORY]
            streams[len(slots) + ended] = self._next_trajectory + np.arange(len(ended))
            streams = np.maximum.accumulate(streams.reshape(-1, len(slots)))
            self._next_trajectory += len(ended)
            # With one agent, an episode's id is that of its trajectory.
            identity[:, TRAJECTORY] = identity[:, EPISODE] = streams[:-1].ravel()
            self._slots[slots, TRAJECTORY] = self._slots[slots, EPISODE] = streams[-1]
            for env_index, game in self._slots[slots][:, [ENV, EPISODE]].tolist():
                self._in_progress[env_index] = game, self._in_progress[env_index][1]
            self._routes.clear()
        return identity

    def _record(
        self, slots: Array, rows: Arrays, finals: Sequence[tuple[Array, Arrays]], episodes: list[Episode]
    ) -> None:
        """Records the rows of the agents in `slots`, which are in order of step and then env.

        Each of `finals` has the places of some rows whose action ended an episode, and the final rows that followed.
        """
        ended = np.concatenate([places for places, _ in finals]) if finals else slots[:0]
        identity = self._identities(slots, ended, len(rows["reward"]))
        self._player.record({"identity": identity} | rows)
        for places, columns in finals:
            padding = padding_for(len(places), self._batch_size)
            self._player.finish(AgentBatch(slots[places % len(slots)], identity[places], padding), columns)
        for episode, game in zip(episodes, identity[ended, EPISODE].tolist(), strict=True):
            episode.game, episode.policies = game, {ONLY_AGENT: self._name}
        self._episodes += episodes


class UnrollingRunner(SingleAgentRunner):
    """Gives the same rollouts as `Runner`, but lends the policy's tape to the adapter, which takes many steps with it.

    An adapter with workers sends each a copy, so they act for themselves and need no message at each step.
    """

    env: UnrollingAdapter

    def _next_step(self) -> tuple[Array, Arrays, Capture | None]:
        """Returns the agents' slots, their state, and the capture that can act for them, if there is one."""
        rows = self._ready[0]
        assert rows is not None
        state = self._player.tape_state(self._routes_for(0, rows)[0].agents)
        return rows.slot, state, self._player.capture_for(rows.columns | state)

    @property
    def tape(self) -> Tape | None:
        capture = self._next_step()[2]
        return capture.tape if capture else None

    def _advance(self, most: int) -> tuple[int, int]:
        slots, state, capture = self._next_step()
        steps = self.env.steps_to_unroll(capture.tape, min(most, capture.unchecked)) if capture else 0
        if not capture or not steps:
            return super()._advance(most)
        with self._player.replaying(capture, steps) as tape:
            unroll, result = self.env.unroll(tape, self._player.wiring, state, steps)
        if unroll is not None:
            kept = ~np.isin(self._slots[slots, ENV], result.lost) if result.lost else slice(None)
            self._take(unroll, slots[kept])
        self._receive(result)
        return steps, steps * unroll.num_envs if unroll else 0

    def _take(self, unroll: Unroll, slots: Array) -> None:
        rows = {name: column.reshape(-1, *column.shape[2:]) for name, column in unroll.rows.items()}
        finals = [(step * len(slots) + it.slot, it.columns) for step, it in unroll.finals.items()]
        self._record(slots, rows, finals, unroll.episodes)
        for name, values in unroll.state.items():
            self._player.state[name][slots] = values
