import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import reinforge as rf
from reinforge.learner import Smooth
from reinforge.learner.batch import RolloutBatch
from reinforge.learner.smooth import action_change
from tests.support import policy_for, quick, replayed
from tests.toys import Anything

PLANE = spaces.Box(-1, 1, (2,))


class Flicker(gym.Env):
    """The observation alternates between -1 and 1, and an action gains a little by following it."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.shown = np.ones(1, np.float32)
        return self.shown, {}

    def step(self, action):
        reward = -(float(action[0] - 0.3 - 0.5 * self.shown[0]) ** 2)
        self.time += 1
        self.shown = -self.shown
        return self.shown, reward, False, self.time == 10, {}


def test_the_change_is_a_mean_over_elements_and_valid_pairs():
    before = torch.tensor([[[0.0, 0.0], [1.0, 1.0], [5.0, 5.0]]])
    after = torch.tensor([[[1.0, 0.0], [1.0, -2.0], [0.0, 0.0]]])
    assert action_change(before, after, torch.tensor([[True, True, False]])) == 2.5


def test_it_compares_greedy_actions_and_leaves_out_terminations():
    policy = policy_for(PLANE, PLANE, algorithm={"normalize_observations": False}, hidden=[])
    with torch.no_grad():
        policy.head.output.weight.copy_(2 * torch.eye(2))
    columns = {
        "observation": torch.tensor([[[0.0, 0.0], [0.5, 0.5]]]),
        "next/observation": torch.tensor([[[1.0, 0.0], [-1.0, -1.0]]]),
        "next/discount": torch.tensor([[0.9, 0.0]]),
        "valid": torch.tensor([[True, True]]),
    }
    loss, logged = Smooth(policy, coef=3)(RolloutBatch(columns, policy))
    assert (loss.item(), logged["action_change"].item()) == (6, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [
        ({"rollout_length": 16, "learning_rate": 2e-3, "gamma": 0.5}, 8000),
        ({"name": "sac", "warmup_steps": 200, "minibatch_size": 64, "gamma": 0.5, "entropy_coef": 0.02}, 5000),
    ],
    ids=["ppo", "sac"],
)
def test_the_policy_stops_flickering_and_keeps_the_steady_part(algorithm, steps):
    def actions(**more):
        run = rf.train(Flicker, algorithm | more, steps=steps, network={"hidden": [16]}, engine="captured")
        return [run.policy().actor().act(np.float32([shown]))[0] for shown in (-1, 1)]

    assert actions() == pytest.approx([-0.2, 0.8], abs=0.15)
    assert actions(losses={"name": "smooth", "coef": 40}) == pytest.approx([0.3, 0.3], abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, "gru"])
def test_it_is_captured_with_memory_masks_and_mixed_actions(memory):
    network = {"memory": memory, "hidden": [8]}
    mixed = spaces.Dict(gear=spaces.Discrete(3), pedal=PLANE)
    on_policy = quick(lambda: Anything(None, mixed, "observation"), {"losses": "smooth"}, network=network, steps=64)
    off_policy = replayed(lambda: Anything(None, PLANE), {"name": "sac", "losses": "smooth"}, network, steps=64)
    for experiment in (on_policy, off_policy):
        last = rf.train(experiment, engine="captured").metrics[-1]
        assert last["smooth_loss"] == last["action_change"] > 0


@pytest.mark.parametrize(
    ("env", "network", "message"),
    [
        ("CartPole-v1", {}, "smooth needs continuous actions"),
        ("Pendulum-v1", {"memory": "gru", "window": 1}, "window of 2 or more"),
    ],
)
def test_what_has_no_change_to_measure_is_refused(env, network, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Trainer(quick(env, {"losses": "smooth"}, network=network))
