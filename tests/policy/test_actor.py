import gymnasium as gym
import numpy as np
import pytest

import reinforge as rf
from tests.support import quick


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return rf.train(quick("Pendulum-v1", run_dir=tmp_path_factory.mktemp("run")))


def test_the_actor_plays_as_evaluation_does(run):
    actions = []

    class Watched(gym.Wrapper):
        def reset(self, **arguments):
            self.observation, info = super().reset(**arguments)
            return self.observation, info

        def step(self, action):
            actions.append((self.observation, action))
            self.observation, *rest = super().step(action)
            return self.observation, *rest

    run.evaluate(1, env=lambda: Watched(gym.make("Pendulum-v1")))
    actor = rf.load(run.path).actor()
    assert len(actions) == 200
    np.testing.assert_allclose([actor.act(seen) for seen, _ in actions], [it for _, it in actions], atol=1e-5)


def test_an_exploring_actor_samples_and_can_be_seeded(run):
    def draws(**arguments):
        actor = run.policy().actor(**arguments)
        return [actor.act([1, 0, 0]).item() for _ in range(5)]

    assert len(set(draws())) == 1
    assert len(set(draws(explore=True, seed=1))) > 1
    assert draws(explore=True, seed=1) == draws(explore=True, seed=1) != draws(explore=True)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ([1], r"shape \(1,\)"),
        ([[1, 0, 0]] * 2, r"shape \(2, 3\)"),
        ([0, np.nan, 0], r"observation\[1\] is nan"),
        ("a", "numbers"),
    ],
)
def test_a_bad_observation_is_refused(run, observation, message):
    with pytest.raises(rf.InputError, match=message):
        run.policy().actor().act(observation)
