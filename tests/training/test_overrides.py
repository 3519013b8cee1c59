import pytest

import reinforge as rf
from reinforge.cli.arguments import experiment_from
from reinforge.training.overrides import overridden
from tests.support import replayed


def test_train_changes_one_setting_of_the_algorithm():
    algorithm = rf.train(replayed(steps=48), algorithm={"gamma": 0.9}).experiment.algorithm
    assert (algorithm.label, algorithm.gamma, algorithm.replay_capacity) == ("DQN", 0.9, 100)


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"algorithm": {"gamma": 0.9}}, "algorithm.gamma=0.9"),
        ({"algorithm": {"gamma": 0.9}}, "algorithm={gamma: 0.9}"),
        ({"algorithm": {"exploration": {"epsilon": {"end": 0.1}}}}, "algorithm.exploration.epsilon.end=0.1"),
        ({"algorithm": {}}, "seed=0"),
        ({"evaluation": {"episodes": 3}}, "evaluation.episodes=3"),
    ],
)
def test_a_dict_changes_a_preset_as_the_command_line_does(settings, word):
    changed = rf.preset("dqn-cartpole", **settings)
    assert changed.model_dump() == experiment_from("dqn-cartpole", [word], {}).model_dump()
    assert (changed.algorithm.label, changed.algorithm.n_step, changed.network.hidden) == ("DQN", 10, (64, 64))


def test_every_dict_merges_in_a_preset_as_on_the_command_line():
    changed = rf.preset("ppo-lstm-cartpole", network={"hidden": [32]}, algorithm={"name": "PPO", "gamma": 0.9})
    assert (changed.network.hidden, changed.network.memory.name, changed.algorithm.gamma) == ((32,), "lstm", 0.9)
    assert changed.algorithm == rf.preset("ppo-lstm-cartpole").algorithm.model_copy(update={"gamma": 0.9})
    words = ["network={hidden: [32]}", "algorithm={name: PPO, gamma: 0.9}"]
    assert changed.model_dump() == experiment_from("ppo-lstm-cartpole", words, {}).model_dump()


def test_a_dict_merges_in_train_and_among_an_envs_arguments():
    run = rf.train(replayed(network={"activation": "elu"}, steps=48), network={"hidden": [4]})
    assert run.experiment.network.activation == "elu"
    words = ["env_args={size: 3, map: {a: 1}}", "env_args={map: {b: 2}}"]
    assert experiment_from("X", words, {}).env_args == {"size": 3, "map": {"b": 2}}


def test_for_a_fork_every_dict_changes_only_what_it_names():
    changes = {"algorithm": {"name": "DQN", "gamma": 0.9}, "network": {"activation": "elu"}}
    changed, words = overridden(rf.preset("dqn-cartpole"), changes), ["algorithm.gamma=0.9", "network.activation=elu"]
    assert changed.model_dump() == experiment_from("dqn-cartpole", words, {}).model_dump()


@pytest.mark.parametrize(
    ("given", "expected"),
    [({"name": "a2c", "gamma": 0.9}, rf.A2C(gamma=0.9)), ("ppo", rf.PPO()), (rf.DQN(gamma=0.9), rf.DQN(gamma=0.9))],
)
def test_another_algorithm_or_an_object_replaces_the_group(given, expected):
    assert rf.preset("dqn-cartpole", algorithm=given).algorithm == expected


def test_another_part_inherits_nothing():
    changed = rf.preset("dqn-cartpole", algorithm={"exploration": {"name": "soft_q"}})
    assert (changed.algorithm.exploration.write(), changed.algorithm.n_step) == ("soft_q", 10)


def test_a_setting_of_another_algorithm_is_an_error():
    with pytest.raises(rf.SettingsError, match=r"^algorithm\.epochs: not a setting of DQN"):
        rf.preset("dqn-cartpole", algorithm={"epochs": 3})


def test_a_kept_setting_that_no_longer_applies_is_left_out(caplog):
    assert overridden(rf.preset("ppo-lstm-cartpole"), {"network": {"memory": None}}).network == rf.Network(hidden=[64])
    assert "network.window is left out, as it applies only with network.memory." in caplog.text


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"env_args": {"map": {"b": 2}}}, {"size": 3, "map": {"b": 2}}),
        ({"env_args": {"size": 4}, "env": "Y"}, {"size": 4}),
        ({"env_args": {}}, {}),
    ],
)
def test_env_args_change_one_by_one(changes, expected):
    assert overridden(rf.Experiment(env="X", env_args={"size": 3, "map": {"a": 1}}), changes).env_args == expected


def test_one_policy_changes_and_the_others_stay():
    experiment = rf.Experiment(env="X", policies={"a": "dqn", "b": "random", "c": "a2c"})
    policies = overridden(experiment, {"policies": {"a": {"algorithm": {"gamma": 0.9}}, "b": {"algorithm": "sac"}}})
    assert [it.algorithm for it in policies.entries.values()] == [rf.DQN(gamma=0.9), rf.SAC(), rf.A2C()]
