"""Lists, dicts and other objects that a user's modules hold, and inputs that are normalised already."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import reinforge as rf
from tests.support import quick, replayed, same_weights, stop_halfway


@dataclass
class Calibration:
    gain: float = 1.0


@rf.register("encoder", "tabled")
class Tabled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.offsets = {}
        self.drawn = [torch.randn(4)]
        self.calibration = Calibration()
        self.later = None

    def forward(self, observation):
        shifted = observation + self.offsets.get((0, "a"), 0) + self.drawn[0] + (self.later or [0])[0]
        return self.layer(shifted) * self.calibration.gain


class Fill(rf.Callback):
    def on_iteration(self, trainer, metrics):
        encoder = trainer.policies["default"].body.encoder.custom
        encoder.offsets[0, "a"] = encoder.offsets.get((0, "a"), 0) + torch.ones(4)
        encoder.calibration.gain *= 1.5
        encoder.later = [0.5]


def test_a_loaded_and_a_resumed_policy_have_what_a_callback_put_into_the_encoder():
    experiment = quick(network={"encoder": "tabled"}, callbacks=[Fill], steps=128)
    with rf.Trainer(experiment) as trainer:
        trainer.train()
        trained = trainer.policies["default"]
    loaded = rf.load(trainer.run_dir)
    assert loaded.body.encoder.custom.offsets[0, "a"].tolist() == [4] * 4
    assert loaded.actor().decide(np.ones(4)).log_prob == trained.actor().decide(np.ones(4)).log_prob
    assert same_weights(trained, rf.resume(stop_halfway(experiment)).policy())


def test_an_earlier_snapshot_takes_back_what_was_filled_in_since():
    with rf.Trainer(quick(network={"encoder": "tabled"}, callbacks=[Fill])) as trainer:
        policy = trainer.policies["default"]
        before = policy.snapshot()
        trainer.iterate()
        policy.load_snapshot(before)
    encoder = policy.body.encoder.custom
    assert (encoder.offsets, encoder.calibration.gain, encoder.later) == ({}, 1, None)


def test_state_that_cannot_be_saved_stops_the_run():
    trainer = rf.Trainer(quick(network={"encoder": "tabled"}))
    trainer.iterate()
    trainer.policies["default"].body.encoder.custom.offsets["other"] = Calibration()
    with pytest.raises(rf.TrainingError, match=r"custom.offsets changes but cannot be saved.*get_extra_state"):
        trainer.close()


@pytest.mark.parametrize("experiment_for", [quick, replayed], ids=["rollout", "replay"])
def test_an_added_loss_can_call_the_policy_on_the_batchs_inputs(experiment_for):
    class Gap(rf.Loss):
        def __init__(self, policy):
            super().__init__()
            self.run = policy.features

        def forward(self, batch):
            same = batch.next_inputs | {"observation": batch.inputs["observation"]}
            gaps = [(self.run(inputs, {})[0] - batch.features).abs().max() for inputs in (batch.inputs, same)]
            return sum(gaps)

    algorithm = {"losses": [Gap]} | ({"name": "dqn"} if experiment_for is replayed else {})
    assert rf.train(experiment_for(algorithm=algorithm, steps=96)).metrics[-1]["gap_loss"] == 0


class OneLegal(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        legal = self.np_random.integers(2)
        return np.float32([2 * legal - 1]), {"action_mask": np.arange(2) == legal}

    def step(self, action):
        observation, info = self.reset()
        return observation, 0.0, False, False, info


@pytest.mark.parametrize("experiment_for", [quick, replayed], ids=["rollout", "replay"])
def test_the_policy_keeps_to_the_next_mask_on_the_next_inputs(experiment_for):
    class Illegal(rf.Loss):
        def __init__(self, policy):
            super().__init__()
            self.run = policy.forward

        def forward(self, batch):
            best = self.run(batch.next_inputs, {})[0].mode()["action"]
            # Only the action 1 is legal after a cue above 0, which normalising leaves above 0.
            return batch.mean((best[..., 0] != (batch.next_inputs["observation"][..., 0] > 0)).float())

    algorithm = {"losses": [Illegal]} | ({"name": "dqn"} if experiment_for is replayed else {})
    assert rf.train(experiment_for(OneLegal, algorithm, steps=96)).metrics[-1]["illegal_loss"] == 0


def test_a_dict_that_may_or_may_not_be_normalised_is_refused():
    class Noisy(rf.Loss):
        def __init__(self, policy):
            super().__init__()
            self.run = policy.features

        def forward(self, batch):
            return self.run({name: values + 0.1 for name, values in batch.inputs.items()}, {})[0].mean()

    with pytest.raises(rf.SettingsError, match=r"normalised already. Pass `batch.inputs \| changes`"):
        rf.train(quick(algorithm={"losses": [Noisy]}))


def test_a_distribution_that_cannot_undo_its_own_conversion_refuses_recorded_actions():
    class Doubling(rf.Distribution):
        def to_env(self, action):
            return 2 * action

    class Clipping(rf.Distribution):
        def to_env(self, action):
            return action.clamp(-2, 2)

    space = gym.spaces.Box(-2, 2, (1,))
    assert Clipping(space).from_env(torch.ones(1, 1)).tolist() == [[1]]
    with pytest.raises(rf.SettingsError, match="needs a from_env"):
        Doubling(space).from_env(torch.ones(1, 1))
