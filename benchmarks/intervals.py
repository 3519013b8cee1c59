"""How often the 95% interval of `rf.compare` covers a difference that is known: `python -m benchmarks.intervals`."""

import math
import sys
from functools import partial

import gymnasium as gym
import numpy as np

import reinforge as rf

TRIALS = 100
LEAST_COVERED = 90


class Draw(gym.Env):
    """Pays once, by a function of the action and the env's generator."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Box(-10, 10, (1,), np.float64)

    def __init__(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(self.pay(action[0], self.np_random)), True, False, {}


def normal(action, random):
    return random.normal(0, 5) + action * random.normal(1, 1)


def skewed(action, random):
    return random.normal(0, 5) + action * random.lognormal(0, 1)


def crashes(action, random):
    return action * (random.normal(2, 1) - 50 * (random.random() < 0.03))


def success(action, random):
    return random.random() < action


def independent_success(action, random):
    return random.random(2)[int(action > 0.6)] < action


def always(action):
    return lambda observation: [action]


def three_seeds(mean, random):
    """A method whose seeds earn its mean, give or take 0.5."""
    return [always(action) for action in random.normal(mean, 0.5, 3)]


def one(action, random):
    return always(action)


# For each case: the pay, what makes each of the two players, and the true difference.
CASES = {
    "normal": (normal, partial(one, 1), partial(one, 0), 1),
    "log-normal": (skewed, partial(one, 1), partial(one, 0), math.exp(0.5)),
    "a crash in 3% of episodes": (crashes, partial(one, 1), partial(one, 0), 0.5),
    "0/1, 70% against 50%": (independent_success, partial(one, 0.7), partial(one, 0.5), 0.2),
    "0/1, 99% against 98%": (success, partial(one, 0.99), partial(one, 0.98), 0.01),
    "3 seeds against a rule": (normal, partial(three_seeds, 1), partial(one, 0), 1),
    "3 seeds against 3 seeds": (normal, partial(three_seeds, 1), partial(three_seeds, 0), 1),
}


def covers(case, trial):
    pay, ours, theirs, truth = CASES[case]
    random = np.random.default_rng(trial)
    table = rf.compare({"ours": ours(random), "theirs": theirs(random)}, partial(Draw, pay), seed=trial)
    low, high = table.difference("ours", "theirs").interval
    return low <= truth <= high


def main():
    counts = []
    for case in CASES:
        counts.append(sum(covers(case, trial) for trial in range(TRIALS)))
        print(f"| {case} | {counts[-1]} |", flush=True)
    sys.exit(min(counts) < LEAST_COVERED)


if __name__ == "__main__":
    main()
