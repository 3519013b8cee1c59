"""Which episodes an evaluation plays."""

import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from pettingzoo import ParallelEnv

import reinforge as rf
from tests.games import Spaces, number
from tests.support import command, quick
from tests.toys import Counter


class Lottery(Counter):
    """Pays random numbers whatever the actions, so that a return tells which episode it was."""

    def __init__(self, source="np_random", prize=1.0):
        super().__init__()
        self.source, self.prize = source, prize
        self.own = {"generator": np.random.default_rng(0), "python": random.Random(0)}.get(source)

    def step(self, action):
        generator = self.own or {"np_random": self.np_random, "numpy": np.random, "random": random}[self.source]
        observation, _, *rest = super().step(action)
        return observation, self.prize * generator.random(), *rest


class Raffle(Spaces, ParallelEnv):
    possible_agents = ["a", "b"]

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, number(0)), {}

    def step(self, actions):
        self.agents, done = [], dict.fromkeys(actions, True)
        return dict.fromkeys(actions, number(0)), dict.fromkeys(actions, self.generator.random()), done, {}, {}


class Draw(rf.TensorEnv):
    observation_space, action_space, max_steps = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2), 2

    def initial_state(self, count, noise):
        return {"prize": noise.uniform((count,))}

    def transition(self, state, action, noise):
        return state, state["prize"] + noise.uniform(action.shape), action > 1

    def observe(self, state):
        return state["prize"]


class Days(Counter):
    """Walks through its data, one day for each episode, and ignores the seed."""

    day = -1

    def reset(self, **arguments):
        self.day += 1
        return super().reset()

    def step(self, action):
        return self.observe(), self.day, True, False, {}


def returns_of(env, episodes=6, **settings):
    return rf.train(quick(env, steps=1, **settings)).evaluate(episodes).returns


@pytest.mark.parametrize(
    ("env", "env_args"),
    [
        *((Lottery, {"source": source}) for source in ("np_random", "generator", "python", "numpy", "random")),
        (Raffle, {}),
        (Draw, {}),
    ],
)
def test_an_episode_depends_on_its_number_and_on_nothing_of_the_run(env, env_args):
    few = returns_of(env, 6, env_args=env_args, num_envs=2, seed=1)
    many = returns_of(env, 16, env_args=env_args, num_envs=4, seed=2)
    assert few == many[:6]
    assert len(set(many)) == 16


@pytest.mark.slow
def test_workers_and_vector_envs_play_the_same_episodes():
    expected = returns_of(Lottery)
    assert returns_of(Lottery, num_envs=3, workers=2) == expected
    assert returns_of(lambda: SyncVectorEnv([Lottery] * 4), num_envs=4) == expected
    assert returns_of(lambda: SyncVectorEnv([Lottery] * 7), num_envs=7) == expected
    assert returns_of(lambda: VectorWrapper(SyncVectorEnv([Lottery] * 4)), num_envs=4) == expected


def test_the_evaluations_seed_chooses_the_episodes():
    run = rf.train(quick(Lottery, steps=1, evaluation={"seed": 5, "episodes": 4}))
    assert run.metrics[-1]["evaluation_return"] == run.evaluate(4).mean_return == run.evaluate(4, seed=5).mean_return
    assert run.evaluate(4, seed=0).returns == returns_of(Lottery, 4) != run.evaluate(4).returns


class NoisyTape(Counter):
    """Reads on where its last episode stopped, through a noisy sensor."""

    def observe(self):
        return number(self.np_random.random())

    def step(self, action):
        super().step(action)
        return self.observe(), self.clock - 1, True, False, {}


@pytest.mark.parametrize(
    ("env", "workers"), [(Days, 0), (NoisyTape, 0), pytest.param(NoisyTape, 2, marks=pytest.mark.slow)]
)
def test_an_env_that_walks_through_its_data_plays_each_day_once(env, workers):
    assert returns_of(env, 16, num_envs=8, workers=workers) == list(range(16))


@pytest.mark.parametrize("held_out", [{"env_args": {"length": 5}}, {"env": "tests.toys:Cue"}])
def test_a_finished_run_is_evaluated_where_its_evaluation_was(held_out):
    run = rf.train(quick(Counter, steps=1, evaluation=held_out))
    length = run.metrics[-1]["evaluation_length"]
    assert run.evaluate(1).lengths == [length] != [3]
    assert f"of {length:.1f} steps" in command("evaluate", run.path).stdout
    assert run.evaluate(1, env=Counter).lengths == [3]
