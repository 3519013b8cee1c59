"""The stepper of an actor that searches."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from reinforge.capture import Noise, look_for_changes
from reinforge.core.errors import InputError
from reinforge.envs.positions.given import position_of
from reinforge.policy import NetworkPolicy
from reinforge.policy.decision import Decision
from reinforge.policy.stepper import Observed, Stepped, Stepper
from reinforge.search.gumbel import softmax
from reinforge.search.judge import PolicyJudge
from reinforge.spaces import SpaceViolation
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.ragged import same_values


class SearchStepper(Stepper):
    """Answers an observation by a search in copies of the env that gave it."""

    def __init__(self, policy: NetworkPolicy, simulations: int, temperature: float, noise: Noise) -> None:
        self._policy = policy
        self._judge = PolicyJudge(policy, "auto")
        self._plain = policy.stepper(False, noise, values=False)
        self._simulations = simulations
        self._temperature = temperature
        self._random = np.random.default_rng(abs(int(noise.state[0])))
        self._env: Any = None

    def in_env(self, env: Any) -> Self:
        bound = copy.copy(self)
        bound._env = env
        return bound

    def initial_state(self) -> Arrays:
        return self._plain.initial_state()

    def restarted(self, state: Arrays, chosen: Array) -> Arrays:
        return self._plain.restarted(state, chosen)

    def checked_state(self, given: Mapping[str, Any]) -> Arrays:
        return self._plain.checked_state(given)

    def read(self, state: Arrays, observation: Any, reward: Any, info: Any) -> Observed:
        if self._env is None:
            raise InputError("this actor searches, so it needs the env too: act(observation, env=env).")
        given = self._plain.read(state, observation, reward, info).columns
        position = position_of(self._env, observation, info)
        try:
            own = self._judge.sandbox.sight.columns([position])
        except SpaceViolation as error:
            raise InputError(f"search needs an env with the spaces of training, but in `env` {error}.") from None
        if not all(same_values(column, given[name]) for name, column in own.items()):
            raise InputError("the observation is not that of the agent whose turn it is in `env`.")
        return Observed(own, state, position)

    def step(self, observed: Sequence[Observed], explain: bool = False) -> list[Stepped]:
        look_for_changes()
        roots = [own.context for own in observed]
        found = self._judge.search(roots, self._simulations, self._temperature, int(self._random.integers(2**62)))
        improved = softmax(found.scores / (self._temperature or 1)).astype(np.float32)
        answers = []
        for own, index, probabilities, values in zip(observed, found.actions, improved, found.values, strict=True):
            action = int(self._judge.sandbox.sight.in_space[index])
            value = float(values[own.context.mover]) * self._policy.reward_unit
            with np.errstate(divide="ignore"):
                log_prob = float(np.log(probabilities[index]))
            decision = Decision(action, log_prob, {"action": probabilities}, None, value)
            answers.append(Stepped(action, own.state, {"action": np.array([action])}, decision))
        return answers
