from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch import nn

import reinforge as rf
from reinforge.presets.envs import FlipBits
from tests.support import same_weights, stop_halfway
from tests.toys import Anything, Cue, Spot, Target


def planned(env, algorithm="ppo", **settings):
    """The settings as config.yaml has them."""
    with rf.Trainer({"env": env, "algorithm": algorithm, **settings}) as trainer:
        return rf.Run(trainer.run_dir).experiment


def pictures():
    return Spot((16, 16, 3))


def unbounded():
    return Anything(actions=spaces.Box(-np.inf, np.inf, (2,)))


class Encoder(nn.Module):
    def forward(self, observation):
        return observation.float()


class OwnDefaults(rf.PPO):
    default_network: ClassVar = rf.PPO.default_network | {"activation": "elu"}

    epochs: int = 10


class Unlike(ParallelEnv):
    """One agent has discrete actions, and the other bounded continuous ones."""

    metadata = {}
    possible_agents = ["switch", "dial"]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2) if agent == "switch" else spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.ones(1, np.float32)), {agent: {} for agent in self.agents}

    def step(self, actions):
        observations, infos = self.reset()
        rewards = {agent: float(np.sum(action)) for agent, action in actions.items()}
        self.agents = []
        return observations, rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), infos


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (Cue, (1.5e-3, 8, 0.995, 0.003, 64, "tanh")),
        (Target, (7e-4, 10, 0.995, 0, 128, "relu")),
        (unbounded, (7e-4, 10, 0.995, 0, 128, "tanh")),
        (pictures, (2.5e-4, 4, 0.99, 0.01, 64, "tanh")),
    ],
)
def test_ppo_takes_its_defaults_from_the_spaces(env, expected):
    experiment = planned(env)
    ppo = experiment.algorithm
    found = ppo.learning_rate.start, ppo.epochs, ppo.gamma, ppo.entropy_coef, ppo.rollout_length
    assert (*found, experiment.network.activation) == expected
    assert (experiment.num_envs, ppo.minibatch_size) == (16, 256)


def test_a_given_setting_wins_even_if_it_is_the_fields_default():
    ppo = planned(Cue, {"epochs": 10, "entropy_coef": 0}).algorithm
    assert (ppo.epochs, ppo.entropy_coef, ppo.learning_rate.start) == (10, 0, 1.5e-3)


def test_a_default_that_a_subclass_declares_wins():
    ppo = planned(Cue, OwnDefaults()).algorithm
    assert (ppo.epochs, ppo.entropy_coef) == (10, 0.003)
    assert planned(Target, OwnDefaults()).network.activation == "elu"
    appo = planned(Cue, "appo").algorithm
    assert (appo.epochs, appo.rollout_length, appo.learning_rate.start) == (2, 128, 5e-4)


@pytest.mark.parametrize(
    ("env", "algorithm", "settings", "sizes"),
    [
        (Cue, {}, {"num_envs": 4}, (256, 256)),
        (lambda: gym.make_vec("CartPole-v1", 1024), {}, {}, (16, 1024)),
        (Cue, {"rollout_length": 2048}, {}, (2048, 2048)),
        (Cue, {}, {"network": {"memory": "gru", "window": 100}}, (100, 256)),
        (Cue, {}, {"num_envs": 1, "steps": 300}, (300, 256)),
    ],
)
def test_rollouts_and_minibatches_suit_the_size_of_the_run(env, algorithm, settings, sizes):
    ppo = planned(env, algorithm, **settings).algorithm
    assert (ppo.rollout_length, ppo.minibatch_size) == sizes


@pytest.mark.parametrize(
    ("given", "activation", "distribution"),
    [
        ({}, "relu", {"name": "gaussian", "log_std": -0.5}),
        ({"activation": "tanh", "distribution": "gaussian"}, "tanh", "gaussian"),
        ({"distribution": "squashed_gaussian"}, "relu", "squashed_gaussian"),
        ({"body": "residual"}, "relu", {"name": "gaussian", "log_std": -0.5}),
        ({"hidden": []}, "tanh", {"name": "gaussian", "log_std": -0.5}),
        ({"encoder": Encoder}, "tanh", {"name": "gaussian", "log_std": -0.5}),
        ({"critic": {"hidden": []}}, "relu", {"name": "gaussian", "log_std": -0.5}),
    ],
)
def test_bounded_actions_get_the_network_settings_that_the_user_left_open(given, activation, distribution):
    network = planned(Target, network=given).network
    assert (network.activation, network.distribution.write()) == (activation, distribution)


def test_a_clone_keeps_its_network_and_the_fine_tuning_rate():
    with rf.Trainer({"env": Target}) as trainer:
        trainer.save()
    clone = rf.train(Target, "bc", dataset=rf.Run(trainer.run_dir).record("data", 20), steps=2)
    experiment = planned(Target, init_from=clone.path)
    assert (experiment.network.activation, experiment.network.distribution) == ("tanh", None)
    assert (experiment.algorithm.learning_rate.start, experiment.algorithm.rollout_length) == (1e-4, 128)


def test_policies_with_different_defaults_resume_exactly():
    experiment = rf.Experiment(env=Unlike, algorithm={"rollout_length": 16}, num_envs=2, steps=128, engine="eager")
    whole = rf.train(experiment)
    resumed = rf.resume(stop_halfway(experiment))
    for name, activation in {"switch": "tanh", "dial": "relu"}.items():
        assert resumed.policy(name).spec.network.activation == activation
        assert same_weights(resumed.policy(name), whole.policy(name))


def test_short_runs_and_hindsight_replay_get_short_rollouts():
    assert planned(Target, "sac", steps=50_000).algorithm.rollout_length == 16
    assert planned(Target, "sac", steps=50_001).algorithm.rollout_length == 256
    dqn = planned(FlipBits, {"name": "dqn", "her": True}).algorithm
    assert (dqn.gamma, dqn.rollout_length) == (0.95, 16)
