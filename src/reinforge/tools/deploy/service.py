"""Answers a server's requests. Those that arrive together share one pass through the network and one log write."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from fastapi import HTTPException

from reinforge.core.errors import DatasetError, InputError
from reinforge.data.datasets.decision_log import DecisionLog, Entry, Outcome
from reinforge.http.episodes import OpenEpisodes
from reinforge.http.messages import LARGEST_BATCH, Answer, Limits, Step, describe, naming_step, plain
from reinforge.policy import NetworkPolicy, Policy
from reinforge.policy.networks.distributions import Choice
from reinforge.policy.stepper import Observed, Stepped, Stepper
from reinforge.policy.temperature import checked_temperature
from reinforge.spaces.leaves import Arrays
from reinforge.spaces.values import LARGEST_REWARD


class Version:
    """One checkpoint's policy, as the server runs it."""

    def __init__(self, policy: Policy, name: str, explore: bool) -> None:
        self.policy = policy
        self.name = name
        self._explore = explore
        self._stepper = policy.stepper(explore, policy.new_noise(), values=False)
        self._greedy = self._stepper
        if explore:
            self._greedy = policy.stepper(False, policy.new_noise(), values=False)
        self.fresh = self._stepper.initial_state()
        self.remembers = self._stepper.needs_state
        self.takes_other_forms = bool(policy.spec.critic_spaces or policy.spec.network.sets)
        """Whether it acts on observations that lie outside the space that it was trained on."""

    def _stepper_at(self, temperature: float | None) -> Stepper:
        """Without a temperature, it acts as the server was told to."""
        if temperature is None:
            return self._stepper
        if not temperature:
            return self._greedy
        return self._greedy.at_temperature(checked_temperature(temperature))

    def read(self, step: Step, state: Arrays) -> Observed:
        mask = step.action_mask
        info: dict[str, Any] | None = None
        if self.policy.spec.acts_as_team and isinstance(mask, dict):
            info = {agent: {"action_mask": own} for agent, own in mask.items()}
        elif mask is not None:
            info = {"action_mask": mask}
        return self._stepper_at(step.temperature).read(state, step.observation, step.reward, info)

    def step(self, observed: Sequence[Observed], temperature: float | None, for_log: bool) -> list[Stepped]:
        samples = self._explore if temperature is None else temperature > 0
        return self._stepper_at(temperature).step(observed, explain=for_log and samples)

    def probability(self, stepped: Stepped) -> float | None:
        """Returns the probability, or the density, of an action for the log. A greedy continuous action has none."""
        if stepped.decision is not None:
            return float(np.exp(stepped.decision.log_prob))
        assert isinstance(self.policy, NetworkPolicy)
        is_discrete = all(isinstance(marginal, Choice) for marginal in self.policy.head.by_leaf.values())
        return 1.0 if is_discrete else None


class _Episode(NamedTuple):
    version: Version
    state: Arrays
    steps: int = 0
    answer: Answer | None = None
    """The answer to its latest step."""
    digest: bytes = b""

    @property
    def decision(self) -> str | None:
        """The id of its latest decision in the log."""
        return self.answer.decision if self.answer else None


@dataclass
class _Move:
    """A step on its way through the server."""

    step: Step
    episode: _Episode
    result: Observed | Stepped | None
    """It is None if the step needs no action."""
    repeated: Answer | None = None
    """The earlier answer, if the step was sent before."""


class _Request(NamedTuple):
    steps: Sequence[Step]
    answers: "asyncio.Future[list[Answer]]"

    @property
    def named(self) -> list[str]:
        return [step.episode for step in self.steps if step.episode is not None]


class PolicyService:
    """Holds the open episodes. It never awaits between reading one and writing it."""

    def __init__(self, version: Version, limits: Limits, log: DecisionLog | None) -> None:
        self.newest = version
        self._limits = limits
        self._log = log
        self._open = OpenEpisodes[_Episode](limits)
        self._requests: list[_Request] = []

    def describe(self) -> dict[str, Any]:
        policy = self.newest.policy
        agent = policy.spec.agent
        described: dict[str, Any] = {"version": self.newest.name}
        described |= describe(agent, self._limits, self.newest.remembers, policy.connectors.reads_reward)
        if agent.columns:
            described["columns"] = agent.columns.model_dump()
        if policy.spec.acts_as_team:
            described["team"] = list(policy.spec.agents)
        return described

    def health(self) -> dict[str, Any]:
        return {"version": self.newest.name, "episodes": len(self._open)}

    def open(self) -> str:
        return self._open.open(self._new_episode)

    def close(self, episode: str) -> None:
        """Closes an episode, unless a terminal reward or its idleness has done so already."""
        self._open.close(episode)

    def credit(self, outcomes: Sequence[Outcome]) -> None:
        """Logs rewards, and closes the episodes that they end."""
        if self._log is None:
            raise HTTPException(409, "this server keeps no log. Start it with --log")
        self._log.write([], outcomes)
        for outcome in outcomes:
            if outcome.terminated:
                self._open.close(self._log.episode_of(outcome.decision))

    def _new_episode(self) -> _Episode:
        return _Episode(self.newest, self.newest.fresh)

    def _episode(self, name: str | None) -> _Episode:
        if name is not None:
            return self._open.get(name)
        if self.newest.remembers:
            raise HTTPException(422, "this policy remembers, so open an episode with POST /episodes and name it")
        return self._new_episode()

    async def act(self, steps: Sequence[Step]) -> list[Answer]:
        """Queues the steps for the next pass through the network, and returns their answers."""
        request = _Request(steps, asyncio.get_running_loop().create_future())
        if not self._requests:
            asyncio.get_running_loop().call_soon(self._answer_all)
        self._requests.append(request)
        return await request.answers

    def _answer_all(self) -> None:
        while self._requests:
            # A request waits for the next pass if it names an episode that this one moves on.
            now: list[_Request] = []
            later: list[_Request] = []
            named: set[str] = set()
            size = 0
            for request in self._requests:
                if request.answers.done():
                    continue
                size += len(request.steps)
                if size <= LARGEST_BATCH and named.isdisjoint(request.named):
                    now.append(request)
                else:
                    later.append(request)
                named.update(request.named)
            self._requests = later
            try:
                self._answer(now)
            except Exception as error:
                for request in now:
                    if request.answers.done():
                        continue
                    if isinstance(error, DatasetError):
                        request.answers.set_exception(HTTPException(503, str(error)))
                    else:
                        request.answers.set_exception(error)

    def _read(self, steps: Sequence[Step]) -> list[_Move]:
        moves = []
        for index, step in enumerate(steps):
            with naming_step(index, len(steps)):
                episode = self._episode(step.episode)
                if step.is_repeated(episode.steps, episode.digest):
                    moves.append(_Move(step, episode, None, episode.answer))
                    continue
                if self._log:
                    _check_reward(step, episode)
                result = None
                if not step.ends:
                    result = episode.version.read(step, episode.state)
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
        _act([move for _, moves in checked for move in moves], for_log=self._log is not None)
        done = []
        for request, moves in checked:
            try:
                done.append((request, moves, [move.repeated or self._in_json(move) for move in moves]))
            except ValueError:
                problem = "the observation is so large that the action is not finite"
                request.answers.set_exception(HTTPException(422, problem))
        new = []
        for _, moves, answers in done:
            new += [(move, answer) for move, answer in zip(moves, answers, strict=True) if not move.repeated]
        self._write(new)
        for move, answer in new:
            name = move.step.episode
            old = move.episode
            if name is not None and move.step.ends:
                self._open.close(name)
            elif name is not None and isinstance(move.result, Stepped):
                self._open.put(name, _Episode(old.version, move.result.state, old.steps + 1, answer, move.step.digest))
        for request, _, answers in done:
            request.answers.set_result(answers)

    def _in_json(self, move: _Move) -> Answer:
        if not isinstance(move.result, Stepped):
            return Answer(action=None)
        action = plain(move.result.action)
        if self._log:
            return Answer(action=action, decision=_new_id())
        return Answer(action=action)

    def _write(self, answered: Sequence[tuple[_Move, Answer]]) -> None:
        if not self._log:
            return
        entries = []
        outcomes = []
        for move, answer in answered:
            step = move.step
            episode = move.episode
            acted = move.result
            given = step.episode, episode.version.name, step.observation, step.action_mask
            if isinstance(acted, Stepped) and answer.decision:
                leaves = {name: rows[0].tolist() for name, rows in acted.leaves.items()}
                entries.append(Entry(answer.decision, *given, leaves, episode.version.probability(acted)))
            elif not step.terminated:
                entries.append(Entry(_new_id(), *given, None, None))
            if episode.decision and isinstance(step.reward, float):
                outcomes.append(Outcome(episode.decision, step.reward, step.terminated))
        if entries or outcomes:
            self._log.write(entries, outcomes)


def _new_id() -> str:
    return secrets.token_urlsafe(12)


def _check_reward(step: Step, episode: _Episode) -> None:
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


def _act(moves: Sequence[_Move], for_log: bool) -> None:
    """Runs each version's policy once for each temperature, on all the steps that wait for it."""
    waiting: dict[tuple[Version, float | None], list[tuple[_Move, Observed]]] = {}
    for move in moves:
        if isinstance(move.result, Observed):
            waiting.setdefault((move.episode.version, move.step.temperature), []).append((move, move.result))
    for (version, temperature), own in waiting.items():
        answers = version.step([observed for _, observed in own], temperature, for_log)
        for (move, _), stepped in zip(own, answers, strict=True):
            move.result = stepped
