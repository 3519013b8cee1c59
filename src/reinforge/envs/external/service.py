"""Follows the episodes that simulators play, and lets each of their steps through to the trainer exactly once."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from fastapi import HTTPException

from reinforge.core.errors import InputError
from reinforge.envs.external.arrival import Arrival
from reinforge.http.episodes import OpenEpisodes
from reinforge.http.messages import Answer, Limits, Step, describe, naming_step
from reinforge.spaces import ObservationReader, SpaceViolation
from reinforge.spaces.leaves import Arrays
from reinforge.spaces.observations import is_omitted
from reinforge.spaces.values import read_reward


@dataclass
class _Episode:
    slot: int
    steps: int = 0
    row: Arrays = field(default_factory=dict)
    """Its latest step, which stands in for a final observation that is left out."""
    digest: bytes = b""
    answer: "asyncio.Future[Answer | None] | None" = None
    """The answer to its latest step. It is None if training ended first."""

    @property
    def is_waiting(self) -> bool:
        return self.answer is not None and not self.answer.done()


class TrainerService:
    """Holds the open episodes. Only the server's event loop uses it, and never awaits between a read and a write."""

    def __init__(self, reader: ObservationReader, limits: Limits, send: Callable[[list[Arrival]], None]) -> None:
        self._reader = reader
        self._limits = limits
        self._send = send
        # The time that the trainer takes to answer is not the simulator's fault.
        self._open = OpenEpisodes[_Episode](limits, ", or raise num_envs", lambda episode: episode.is_waiting)
        self._waiting: dict[int, tuple[str, _Episode]] = {}
        self._has_ended = False

    def _refuse_if_ended(self) -> None:
        if self._has_ended:
            raise HTTPException(410, "training has ended")

    def _episode(self, name: str | None) -> _Episode:
        self._refuse_if_ended()
        if name is None:
            raise InputError("training needs `episode`, from POST /episodes")
        return self._open.get(name)

    def describe(self) -> dict[str, Any]:
        return describe(self._reader.spec, self._limits, needs_episode=True, needs_reward=True)

    def health(self) -> dict[str, Any]:
        return {"episodes": len(self._open)}

    def open(self) -> str:
        self._refuse_if_ended()
        return self._open.open(lambda: _Episode(self._free_slot()))

    def _free_slot(self) -> int:
        return min(set(range(self._limits.episodes)) - {episode.slot for episode in self._open.states()})

    def close(self, episode: str) -> None:
        if self._episode(episode).is_waiting:
            raise HTTPException(409, "a step of the episode still waits for its action")
        self._open.close(episode)

    def _read(self, step: Step, episode: _Episode) -> Arrays | None:
        """Returns the step as a row, or None if it was received before."""
        if step.step is None:
            raise InputError("training needs `step`, which counts from 0, so that a retry is not taken for a new step")
        if step.is_repeated(episode.steps, episode.digest):
            return None
        if episode.is_waiting:
            raise HTTPException(409, f"the action of step {episode.steps - 1} has not been answered yet")
        if episode.steps and step.reward is None:
            raise InputError("training needs the `reward` that followed the last action")
        if not episode.steps and step.reward:
            raise InputError("step 0 follows no action, so it cannot have a reward")
        if self._reader.spec.mask == "info" and step.action_mask is None and not step.ends:
            raise InputError("`action_mask` is missing")
        if self._reader.spec.mask != "info" and step.action_mask is not None:
            raise InputError("there is an `action_mask`, but the trainer expects none. Set env_args.action_mask")
        return self._observed(step, episode) | {"reward": np.array([read_reward(step.reward or 0.0)])}

    def _observed(self, step: Step, episode: _Episode) -> Arrays:
        if step.temperature is not None:
            raise InputError("`temperature` applies only to a trained policy. In training, the algorithm explores")
        if step.ends and is_omitted(step.observation, step.terminated):
            return episode.row
        try:
            return self._reader.read(step.observation, {"action_mask": step.action_mask}, step.ends)
        except SpaceViolation:
            # The observation after a termination is never used.
            if step.terminated and episode.row:
                return episode.row
            raise

    async def act(self, steps: Sequence[Step]) -> list[Answer]:
        """Returns an action for each step, once the trainer has chosen it. If any step is refused, none counts."""
        checked = []
        for index, step in enumerate(steps):
            with naming_step(index, len(steps)):
                episode = self._episode(step.episode)
                checked.append((step, episode, self._read(step, episode)))
        arrivals = []
        for step, episode, row in checked:
            name = str(step.episode)
            self._open.put(name, episode)
            if row is not None:
                arrivals.append(Arrival(episode.slot, episode.steps, row, step.ends, step.terminated))
                episode.steps += 1
                episode.row = row
                episode.digest = step.digest
                episode.answer = asyncio.get_running_loop().create_future()
                if step.ends:
                    episode.answer.set_result(Answer(action=None))
                    self._open.close(name)
                else:
                    self._waiting[episode.slot] = name, episode
        if arrivals:
            self._send(arrivals)
        # A client that gives up on a request must not cancel the answer that its retry will wait for.
        pending = [asyncio.shield(episode.answer) for _, episode, _ in checked if episode.answer]
        answers = [await future for future in pending]
        if None in answers:
            self._refuse_if_ended()
        return [answer for answer in answers if answer]

    def answer(self, slots: Sequence[int], actions: Sequence[Any]) -> None:
        """Completes the request that waits in each of these slots with its action."""
        for slot, action in zip(slots, actions, strict=True):
            name, episode = self._waiting.pop(slot)
            self._resolve(name, episode, Answer(action=action))

    def _resolve(self, name: str, episode: _Episode, answer: Answer | None) -> None:
        assert episode.answer is not None
        episode.answer.set_result(answer)
        self._open.put(name, episode)

    def end(self) -> None:
        """Refuses the requests that wait, and all later ones."""
        self._has_ended = True
        while self._waiting:
            _, (name, episode) = self._waiting.popitem()
            self._resolve(name, episode, None)
