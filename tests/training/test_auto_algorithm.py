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
    ("env", "named", "steps"),
    [
        (Cue, "ppo", 100_000),
        (Target, "ppo", 100_000),
        (Signs, "ppo", 100_000),
        (Target, "sac", 5000),
        (FlipBits, {"name": "dqn", "her": True}, 5000),
    ],
)
def test_it_gives_the_run_that_naming_its_choice_gives(env, named, steps):
    found = []
    for algorithm in ("auto", named):
        with rf.Trainer({"env": env, "algorithm": algorithm, "steps": steps, "engine": "eager"}) as trainer:
            trainer.iterate()
        found.append((trainer.experiment.changed(run_dir=None), list(trainer.policies.values())))
    assert found[0][0] == found[1][0]
    assert all(map(same_weights, found[0][1], found[1][1]))


@pytest.mark.parametrize(
    ("env", "source", "steps", "kind"),
    [
        (Target, "ppo", 5000, rf.PPO),
        (Target, "sac", 5000, rf.SAC),
        (Target, "sac", 100_000, rf.PPO),
        (Target, "td3", 100_000, rf.TD3),
        (Cue, "dqn", 100_000, rf.DQN),
    ],
)
def test_it_chooses_an_algorithm_that_can_start_from_the_given_policy(env, source, steps, kind):
    with rf.Trainer({"env": env, "algorithm": source, "network": {"hidden": [4]}}) as trainer:
        trainer.save()
    experiment, _ = chosen(env, init_from=trainer.run_dir, steps=steps)
    assert (type(experiment.algorithm), experiment.network.hidden) == (kind, (4,))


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
        ({"env": Cue, "algorithm": "auto", "init_from": "run"}, "init_from: run is not a run folder"),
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
