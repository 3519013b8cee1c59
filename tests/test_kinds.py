"""A new kind of env or of player needs only its own code and a line in a table, as CONTRIBUTING.md says."""

import gymnasium as gym
import numpy as np

import reinforge as rf
from reinforge.envs import kinds as env_kinds
from reinforge.envs.gym.kinds import adapt_single_envs
from reinforge.envs.opening import EnvKind
from reinforge.players import kinds as player_kinds
from reinforge.players.one_by_one import OneByOne
from reinforge.players.seat import PlayerKind
from tests.games import OldNames
from tests.support import quick, same_weights, stop_halfway


class Ticker:
    """An env with an API of its own. It pays the action, and ends after three ticks."""

    def begin(self):
        self.time = 0

    def tick(self, action):
        self.time += 1
        return float(action)


class AsGymnasium(gym.Env):
    observation_space = gym.spaces.Box(0, 3, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, env):
        self.env = env

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.env.begin()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = self.env.tick(action)
        return np.float32([self.env.time]), reward, self.env.time == 3, False, {}


TICKER = EnvKind(
    lambda opening: hasattr(opening.first, "tick"),
    lambda opening: adapt_single_envs(opening, [AsGymnasium(env) for env in opening.copies()]),
)


def test_a_new_kind_of_env_trains_evaluates_and_resumes(monkeypatch):
    monkeypatch.setattr(env_kinds, "KINDS", (f"{__name__}:TICKER", *env_kinds.KINDS))
    experiment = quick(Ticker, {"learning_rate": 0.01})
    run = rf.train(experiment)
    assert run.evaluate(2).returns == [3, 3]
    assert same_weights(rf.resume(stop_halfway(experiment)).policy(), run.policy())


class Cycling(OneByOne):
    """Takes the actions of a list in turn, from its start in each episode."""

    def __init__(self, actions, seat):
        super().__init__(seat)
        self._actions = actions

    def choose(self, turn):
        return self._actions[turn.step % len(self._actions)]


CYCLING = PlayerKind(lambda given: isinstance(given, list), Cycling)
# The game pays 1 for each of the five actions 1, 0, 1, 0, 1.
ODD_FIRST = [1, 0]


def test_a_new_kind_of_player_remembers_through_a_resume(monkeypatch):
    monkeypatch.setattr(player_kinds, "KINDS", (f"{__name__}:CYCLING", *player_kinds.KINDS))
    policies = {"tally": {"script": f"{__name__}:ODD_FIRST"}}
    run = rf.resume(stop_halfway(quick(OldNames, {"rollout_length": 7}, policies=policies, steps=84)))
    assert {row["tally/episode_return"] for row in run.metrics} == {5}
    assert run.evaluate(2).by_agent["tally"] == 5
