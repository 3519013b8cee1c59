import numpy as np
import pytest
from gymnasium import spaces

import reinforge as rf
from tests.support import quick
from tests.toys import Anything

SEEN = spaces.Dict(
    [("z", spaces.Box(5, 15, (3,), np.float64)), ("a", spaces.Discrete(3, start=5)), ("critic", spaces.MultiBinary(2))]
)
ACTIONS = spaces.Dict(pick=spaces.Discrete(4, start=-1), push=spaces.Box(10, 20, (2,)))


def make_env():
    return Anything(SEEN, ACTIONS, "action_mask")


@pytest.fixture(scope="session")
def everything(tmp_path_factory):
    """A run with a Dict observation, a mask, a normaliser, an LSTM, and the previous action and reward."""
    settings = {
        "network": {"memory": "lstm", "critic_keys": ["critic"]},
        "connectors": ["previous_action", "previous_reward"],
    }
    return rf.train(quick(make_env, {"learning_rate": 0.01}, **settings, run_dir=tmp_path_factory.mktemp("run"))).path


@pytest.fixture(params=[1, 7])
def played(request, everything):
    """For each of 12 steps and each env of a batch: whether it starts, its observation, reward, mask and action."""
    policy, columns = rf.load(everything), []
    for seed in range(request.param):
        env, actor, column = make_env(), policy.actor(), []
        for step in range(12):
            if start := step in (0, seed + 3):
                (observation, info), reward = env.reset(seed=seed + step), 0.0
                actor.reset()
            action = actor.act(observation, reward, info)
            column.append((start, observation, reward, info["action_mask"], action))
            observation, reward, _, _, info = env.step(action)
        columns.append(column)
    return list(zip(*columns, strict=True))
