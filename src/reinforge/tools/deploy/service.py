"""Answers a server's requests. Those that arrive together share one pass through the network and one log write."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from fastapi import HTTPException

from reinforge.core.errors import DatasetError, InputError
from reinforge.data.datasets.decision_log import DecisionLog, Entry, Outcome
from reinforge.http.messages import LARGEST_BATCH, Answer, Step, check_batch, naming_step, plain, unknown_episode
from reinforge.policy import Policy
from reinforge.policy.batching import Acted, BatchingActor, Waiting
from reinforge.policy.team_actor import TeamActor
from reinforge.spaces.leaves import Arrays
from reinforge.tools.deploy.sessions import Sessions

LARGEST_REWARD = float(np.finfo(np.float32).max)


class Version:
    """One checkpoint's policy, as the server runs it."""

    def __init__(self, policy: Policy, name: str, explore: bool) -> None:
        self.policy, self.name = policy, name
        if policy.spec.network.language_model:
            self.actor = policy.actor(explore)
        else:
            self.actor = (
                TeamActor(policy, explore, None, values=False) if policy.team else BatchingActor(policy, explore)
            )
        self.fresh = self.actor.state
        self.remembers = len(self.fresh) > 1 or policy.connectors.reads_reward
        self.takes_other_forms = bool(policy.spec.critic_spaces or policy.spec.network.sets)
        """Whether it acts on observations that lie outside the space that it was trained on."""

    def read(self, step: Step, state: Arrays) -> Waiting | Acted:
        """Checks a step. A team fills a batch by itself, so it acts at once."""
        mask, actor = step.action_mask, self.actor
        info = None if mask is None else {"action_mask": mask}
        if isinstance(actor, BatchingActor):
            return actor.read(state, step.observation, step.reward, info)
        actor.state = state
        infos = {agent: {"action_mask": own} for agent, own in mask.items()} if isinstance(mask, dict) else info
        return Acted(actor.act(step.observation, step.reward, infos), actor.state, {}, None)


class Episode(NamedTuple):
    version: Version
    state: Arrays
    steps: int = 0
    answer: Answer | None = None
    """The answer to its latest step."""

    @property
    def decision(self) -> str | None:
        """The id of its latest decision in the log."""
        return self.answer.decision if self.answer else None


@dataclass
class _Move:
    """A step on its way through the server."""

    step: Step
    episode: Episode
    result: Waiting | Acted | None
    """It is None if the step needs no action."""
    repeated: Answer | None = None
    """The earlier answer, if the step was sent before."""


class _Request(NamedTuple):
    steps: Sequence[Step]
    answers: "asyncio.Future[list[Answer]]"

    @property
    def named(self) -> list[str]:
        return [it.episode for it in self.steps if it.episode is not None]


class Player:
    """It is used only from the event loop, and never awaits between reading an episode and writing it."""

    def __init__(self, version: Version, sessions: Sessions[Episode], log: DecisionLog | None) -> None:
        self.newest, self.sessions, self._log = version, sessions, log
        self._requests: list[_Request] = []

    def episode(self, name: str | None) -> Episode:
        if name is None and self.newest.remembers:
            raise HTTPException(422, "this policy remembers, so open an episode with POST /episodes and name it")
        if (episode := Episode(self.newest, self.newest.fresh) if name is None else self.sessions.get(name)) is None:
            raise unknown_episode(self.sessions.idle_seconds)
        return episode

    async def act(self, steps: Sequence[Step]) -> list[Answer]:
        """Returns an action for each step. If any step is refused, no episode advances."""
        check_batch(steps)
        request = _Request(steps, asyncio.get_running_loop().create_future())
        if not self._requests:
            asyncio.get_running_loop().call_soon(self._answer_all)
        self._requests.append(request)
        return await request.answers

    def _answer_all(self) -> None:
        while self._requests:
            # A request waits for the next pass if it names an episode that this one moves on.
            now, later, named, size = list[_Request](), list[_Request](), set[str](), 0
            for request in (it for it in self._requests if not it.answers.done()):
                size += len(request.steps)
                (now if size <= LARGEST_BATCH and named.isdisjoint(request.named) else later).append(request)
                named.update(request.named)
            self._requests = later
            try:
                self._answer(now)
            except Exception as error:
                for request in (it for it in now if not it.answers.done()):
                    request.answers.set_exception(
                        HTTPException(503, str(error)) if isinstance(error, DatasetError) else error
                    )

    def _read(self, steps: Sequence[Step]) -> list[_Move]:
        moves = []
        for index, step in enumerate(steps):
            with naming_step(index, len(steps)):
                episode = self.episode(step.episode)
                if step.is_repeated(episode.steps):
                    moves.append(_Move(step, episode, None, episode.answer))
                    continue
                if self._log:
                    _check_reward(step, episode)
                result = None if step.ends else episode.version.read(step, episode.state)
                if self._log and not step.terminated and (step.truncated or episode.version.takes_other_forms):
                    self._log.check(step.observation, step.action_mask, step.truncated)
                moves.append(_Move(step, episode, result))
        return moves

    def _answer(self, requests: Sequence[_Request]) -> None:
        checked = []
        for request in requests:
            try:
                checked.append((request, self._read(request.steps)))
            except HTTPException as error:
                request.answers.set_exception(error)
        _act([move for _, moves in checked for move in moves])
        done = []
        for request, moves in checked:
            try:
                done.append((request, moves, [move.repeated or self._in_json(move) for move in moves]))
            except ValueError:
                problem = "the observation is so large that the action is not finite"
                request.answers.set_exception(HTTPException(422, problem))
        new = [it for _, moves, answers in done for it in zip(moves, answers, strict=True) if not it[0].repeated]
        self._write(new)
        for move, answer in new:
            name, old = move.step.episode, move.episode
            if name is not None and move.step.ends:
                self.sessions.close(name)
            elif name is not None and isinstance(move.result, Acted):
                self.sessions.put(name, Episode(old.version, move.result.state, old.steps + 1, answer))
        for request, _, answers in done:
            request.answers.set_result(answers)

    def _in_json(self, move: _Move) -> Answer:
        if not isinstance(move.result, Acted):
            return Answer(action=None)
        return Answer(action=plain(move.result.action), **{"decision": _new_id()} if self._log else {})

    def _write(self, answered: Sequence[tuple[_Move, Answer]]) -> None:
        entries, outcomes = [], []
        for move, answer in answered if self._log else ():
            step, episode, acted = move.step, move.episode, move.result
            given = step.episode, episode.version.name, step.observation, step.action_mask
            if isinstance(acted, Acted) and answer.decision:
                leaves = {name: it.tolist() for name, it in acted.leaves.items()}
                entries.append(Entry(answer.decision, *given, leaves, acted.probability))
            elif not step.terminated:
                entries.append(Entry(_new_id(), *given, None, None))
            if episode.decision and isinstance(step.reward, float):
                outcomes.append(Outcome(episode.decision, step.reward, step.terminated))
        if self._log and (entries or outcomes):
            self._log.write(entries, outcomes)


def _new_id() -> str:
    return secrets.token_urlsafe(12)


def _check_reward(step: Step, episode: Episode) -> None:
    """Raises unless the log can credit the step's reward to the episode's latest decision."""
    reward = step.reward
    if reward is None:
        if step.terminated:
            raise InputError("the log needs the last reward with `terminated`. Or send both to POST /rewards")
    elif not isinstance(reward, float) or not abs(reward) <= LARGEST_REWARD:
        raise InputError(f"the reward should be one finite number, but is {reward!r:.80}")
    elif step.episode is None or (reward and not episode.decision):
        raise InputError(
            "`reward` counts for the episode's previous decision, and there is none. Send it to POST /rewards, with "
            "the `decision` that earned it"
        )


def _act(moves: Sequence[_Move]) -> None:
    """Runs each version's network once, on all the steps that wait for it."""
    for version in dict.fromkeys(it.episode.version for it in moves):
        own = [(it, it.result) for it in moves if it.episode.version is version and isinstance(it.result, Waiting)]
        if isinstance(version.actor, BatchingActor):
            for (move, _), acted in zip(own, version.actor.answer([it for _, it in own]), strict=True):
                move.result = acted
