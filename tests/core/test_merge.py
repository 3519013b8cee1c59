import copy

import pytest

import reinforge as rf
from reinforge.core.merge import merge, with_word

BASE = {"algorithm": {"name": "dqn", "gamma": 0.5, "exploration": "soft_q"}, "env_args": {"map": {"a": 1}, "size": 3}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"algorithm": {"gamma": 0.9}}, {"name": "dqn", "gamma": 0.9, "exploration": "soft_q"}),
        ({"algorithm": {"name": rf.DQN, "gamma": 0.9}}, {"name": rf.DQN, "gamma": 0.9, "exploration": "soft_q"}),
        ({"algorithm": {}}, {"name": "dqn", "gamma": 0.5, "exploration": "soft_q"}),
        ({"algorithm": {"name": "sac"}}, {"name": "sac"}),
        ({"algorithm": "sac"}, "sac"),
        ({"algorithm.name": "sac"}, {"name": "sac", "gamma": 0.5, "exploration": "soft_q"}),
        (
            {"algorithm.exploration.temperature": 2, "algorithm": {"gamma": 1}},
            {"name": "dqn", "gamma": 1, "exploration": {"name": "soft_q", "temperature": 2}},
        ),
    ],
)
def test_a_change_to_a_group(changes, expected):
    base = copy.deepcopy(BASE)
    assert merge(base, changes) == BASE | {"algorithm": expected}
    assert base == BASE


def test_an_envs_argument_is_replaced_whole():
    assert merge(BASE, {"env_args": {"map": {"b": 2}}})["env_args"] == {"map": {"b": 2}, "size": 3}
    assert with_word(BASE, "env_args.map", "plain")["env_args"] == {"map": "plain", "size": 3}


def test_a_lone_word_of_a_command_is_a_name_or_a_path():
    assert with_word(BASE, "algorithm", "rainbow")["algorithm"] == BASE["algorithm"] | {"name": "rainbow"}
    assert with_word({"dataset": {"path": "a", "seed": 1}}, "dataset", "b") == {"dataset": {"path": "b", "seed": 1}}


def test_a_setting_inside_a_number_is_refused():
    with pytest.raises(rf.SettingsError, match=r"^algorithm\.gamma\.end: gamma is 0\.5, which has no settings inside"):
        merge(BASE, {"algorithm.gamma.end": 0})


def test_an_empty_dict_of_a_command_resets_the_group():
    assert with_word(BASE, "algorithm", {})["algorithm"] == {}
    assert with_word({"network": {"hidden": [4], "critic": {"hidden": [2]}}}, "network.critic", {}) == {
        "network": {"hidden": [4], "critic": {}}
    }
