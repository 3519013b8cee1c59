"""A policy gradient that starts from the clone of a deterministic controller."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import reinforge as rf


class Follow(gym.Env):
    """Twenty steps, each of which costs the distance between the action and half the observation."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        self.seen = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.seen

    def step(self, action):
        self.time += 1
        cost = abs(action[0] - self.seen[0] / 2)
        return self.observe(), -cost, self.time == 20, False, {}


@pytest.fixture
def clone():
    """The clone of a controller that takes 0.4 times the observation, and so loses 1 in an episode."""
    seen = np.random.default_rng(0).uniform(-1, 1, 1000)
    rows = [f"{row // 20},{value},{0.4 * value},0,{int(row % 20 == 19)}" for row, value in enumerate(seen)]
    Path("log.csv").write_text("\n".join(["episode,obs,action,reward,terminated", *rows]))
    return rf.train(Follow, {"name": "bc", "learning_rate": 1e-2}, dataset="log.csv", steps=1000)


def log_std(policy):
    return policy.head.distributions[0].log_std.item()


@pytest.mark.slow
def test_the_return_does_not_fall(clone):
    assert log_std(clone.policy()) < -3
    for seed in range(2):
        run = rf.train(Follow, init_from=clone.path, steps=8192, seed=seed)
        assert max(row["kl"] for row in run.metrics) < 0.05
        assert run.evaluate().mean_return >= clone.evaluate().mean_return


@pytest.mark.slow
def test_what_the_user_gives_is_applied(clone):
    network = {"distribution": {"name": "gaussian", "log_std": -3.0}}
    given = rf.Experiment(env=Follow, init_from=clone.path, network=network, algorithm={"learning_rate": 1e-3})
    with rf.Trainer(given) as trainer:
        assert (log_std(trainer.policies["default"]), trainer.experiment.algorithm.learning_rate) == (-3, 1e-3)
