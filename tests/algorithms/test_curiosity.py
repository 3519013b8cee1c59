import itertools

import pytest
from gymnasium import spaces

import reinforge as rf
from reinforge.presets.deep_sea import DeepSea
from tests.support import quick, replayed
from tests.toys import Anything, Corridor, Counter

pytestmark = pytest.mark.slow

SETTINGS = {"rollout_length": 64, "epochs": 4, "learning_rate": 2e-3, "entropy_coef": 0.01, "gamma": 0.9}


def solved(algorithm, **settings):
    """Whether training ever reached the end of the corridor."""
    return any(row["episode_return"] for row in rf.train(Corridor, algorithm, **settings).metrics)


def test_plain_algorithms_never_find_the_sparse_reward():
    assert not any(solved(SETTINGS, steps=40_000, seed=seed) for seed in range(2))
    assert not solved({"name": "dqn"}, network={"hidden": [32]}, steps=20_000)


@pytest.mark.parametrize("name", ["rnd", "icm"])
def test_curiosity_solves_the_sparse_task(name):
    curiosity = {"name": name, "coef": {"start": 0.1, "end": 0, "until": 0.8}}
    runs = (rf.train(Corridor, SETTINGS | {"curiosity": curiosity}, steps=40_000, seed=seed) for seed in range(2))
    assert any(run.evaluate(2).mean_return == 1 for run in runs)


def test_the_deep_sea_pays_only_for_going_right_in_every_step():
    env = DeepSea(size=2)
    returns = []
    for actions in itertools.product([0, 1], repeat=2):
        assert env.reset()[0].tolist() == [[1, 0], [0, 0]]
        steps = [env.step(action) for action in actions]
        assert [step[2] for step in steps] == [False, True]
        returns.append(sum(step[1] for step in steps))
    assert sorted(returns) == pytest.approx([-0.005, -0.005, 0, 0.99])


def test_small_costs_do_not_hide_the_deep_seas_treasure():
    def final_return(**algorithm):
        run = rf.train(rf.preset("ppo-deep-sea", env_args={"size": 12}, steps=30_000, algorithm=algorithm))
        return run.evaluate(1).mean_return

    assert final_return() == pytest.approx(0.99)
    assert final_return(scale_rewards=True) <= 0


def test_curiosity_works_from_replay_too():
    assert solved({"name": "dqn", "curiosity": "rnd", "gamma": 0.9}, network={"hidden": [32]}, steps=20_000)


@pytest.mark.parametrize("experiment", [quick, replayed])
def test_logged_returns_stay_the_envs_own(experiment):
    name = "ppo" if experiment is quick else "dqn"
    last = rf.train(experiment(Counter, {"name": name, "curiosity": {"coef": 5}})).metrics[-1]
    assert last["episode_return"] == 3
    assert last["intrinsic_reward"] > 0


@pytest.mark.parametrize("name", ["rnd", "icm"])
def test_it_takes_nested_spaces_and_memory(name):
    nested = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2,)))
    experiment = quick(lambda: Anything(nested, nested), {"curiosity": name}, network={"memory": "gru"}, steps=64)
    last = rf.train(experiment, engine="captured").metrics[-1]
    assert 0 < last["intrinsic_reward"] < 0.2
