import time

import gymnasium as gym
import pytest

import reinforge as rf
from reinforge.presets.envs import FlipBits
from reinforge.storage.yaml_form import read_settings
from tests.games import Signs
from tests.support import command, same_weights
from tests.tensor_toys import Count
from tests.toys import Cue, Spot, Target


class Slow(gym.Wrapper):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


def chosen(env, algorithm="auto", **settings):
    with rf.Trainer({"env": env, "algorithm": algorithm, "steps": 100_000, **settings}) as trainer:
        return trainer.experiment, read_settings(trainer.run_dir / "choice.yaml")


@pytest.mark.parametrize(
    ("env", "settings", "kind", "reason"),
    [
        (Cue, {}, rf.PPO, "the actions are discrete"),
        (Target, {}, rf.PPO, "the actions are continuous"),
        (Target, {"wrappers": Slow}, rf.PPO, "the actions are continuous"),
        (Target, {"steps": 50_000}, rf.SAC, "it pays to replay"),
        (Target, {"steps": 50_000, "network": {"distribution": "gaussian"}}, rf.PPO, "the actions are continuous"),
        (lambda: FlipBits(4), {"wrappers": "RecordEpisodeStatistics"}, rf.DQN, "the observation has a goal"),
        (lambda: FlipBits(4), {"connectors": ["previous_reward"]}, rf.PPO, "the actions are discrete"),
        (Target, {"policies": {"agent": {"network": {"hidden": [4]}}}}, rf.PPO, "the actions are continuous"),
        (Target, {"steps": 5000, "policies": {"agent": {"network": {"distribution": "gaussian"}}}}, rf.PPO, "cont"),
        (lambda: FlipBits(4), {"policies": {"agent": {"connectors": ["previous_reward"]}}}, rf.PPO, "discrete"),
        (lambda: Spot((16, 16, 3)), {}, rf.PPO, "the policy sees images"),
        (Signs, {}, rf.PPO, "there are several agents"),
        (Count, {}, rf.PPO, "the actions are discrete"),
    ],
)
def test_the_choice_follows_the_spaces_and_the_steps(env, settings, kind, reason):
    experiment, record = chosen(env, workers=0, **settings)
    assert type(experiment.algorithm) is kind
    assert reason in record["reason"]
    assert bool(getattr(experiment.algorithm, "her", None)) == ("goal" in reason)


def test_what_the_user_sets_is_kept_even_if_it_is_a_default():
    experiment, _ = chosen(Cue, {"name": "auto", "gamma": 0.99}, num_envs=3, network={"hidden": [5]})
    assert (experiment.algorithm.gamma, experiment.num_envs, experiment.network.hidden) == (0.99, 3, (5,))
    assert chosen(Cue)[0].algorithm.gamma != 0.99
    assert rf.Experiment(env=Cue, algorithm="auto").as_config()["algorithm"] == {"name": "auto"}


@pytest.mark.parametrize(
    ("given", "activation", "distribution"),
    [
        ({}, "relu", "gaussian"),
        ({"activation": "tanh"}, "tanh", "gaussian"),
        ({"distribution": "squashed_gaussian"}, "relu", "squashed_gaussian"),
        ({"body": "residual"}, "relu", "gaussian"),
        ({"hidden": []}, "tanh", "gaussian"),
        ({"critic": {"hidden": []}}, "relu", "gaussian"),
    ],
)
def test_bounded_actions_get_the_network_settings_that_the_user_left_open(given, activation, distribution):
    network = chosen(Target, network=given)[0].network
    assert (network.activation, network.distribution.name) == (activation, distribution)


def test_a_wide_vector_env_gets_short_rollouts_and_large_minibatches():
    experiment, _ = chosen(lambda: gym.make_vec("CartPole-v1", 1024))
    assert (experiment.num_envs, experiment.algorithm.rollout_length) == (1024, 16)
    assert experiment.algorithm.minibatch_size == 1024


def test_a_long_rollout_that_the_user_sets_gets_large_minibatches():
    assert chosen(Cue, {"name": "auto", "rollout_length": 2048})[0].algorithm.minibatch_size == 2048


@pytest.mark.slow
@pytest.mark.parametrize("env", [Cue, Target])
def test_the_time_of_a_step_changes_nothing(env):
    assert chosen(env, wrappers=Slow)[1] == chosen(env)[1]


@pytest.mark.slow
def test_it_learns_says_why_and_is_the_run_that_its_stored_settings_give():
    done = command("train", "tests.toys:Cue", "--algorithm", "auto", "--steps", "6e3", "--run-dir", "auto")
    assert "`algorithm: auto` chose PPO, as the actions are discrete" in done.stderr
    assert rf.Run("auto").evaluate(10).mean_return == 10
    again = rf.train(rf.Run("auto").experiment, run_dir="again")
    assert not (again.path / "choice.yaml").exists()
    assert same_weights(again.policy(), rf.Run("auto").policy())
    assert command("check", "tests.toys:Cue", "algorithm=auto", "--steps", "20").returncode == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": Cue, "algorithm": "auto", "init_from": "run"}, "init_from: needs a named algorithm"),
        ({"algorithm": "auto", "dataset": "log.csv"}, "dataset: needs a named algorithm"),
        ({"env": Signs, "algorithm": "auto", "policies": {"scout_0": "dqn"}}, "none may have its own"),
        ({"env": Cue, "algorithm": "auto", "cluster": {"runners": 1, "asynchronous": True}}, "such as APPO"),
        ({"env": Signs, "policies": {"scout": "auto"}}, "auto chooses only for a whole new run"),
        ({"env": Cue, "algorithm": {"name": "auto", "epochs": 3}}, "not a setting of Auto"),
    ],
)
def test_what_it_cannot_judge_is_refused(settings, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Trainer(settings)
