import pytest

import reinforge as rf
from reinforge.presets import PRESETS
from tests.support import command


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_is_a_valid_experiment(name):
    assert rf.preset(name, seed=7).seed == 7


def test_the_command_lists_shows_and_trains_them():
    assert "dqn-cartpole" in command("presets").stdout
    assert "env: CartPole-v1" in command("presets", "dqn-cartpole").stdout
    assert command("train", "dqn-cartpole", "--steps", "64", "--run-dir", "run").returncode == 0
    assert rf.Run("run").experiment.algorithm.label == "DQN"
    with pytest.raises(rf.SettingsError, match="Did you mean 'dqn-cartpole'"):
        rf.preset("dqn-cartpol")
