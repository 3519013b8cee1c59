import sys

import pytest

import reinforge as rf
from reinforge.presets import PRESETS
from tests.support import command, quick, same_weights, weights


@pytest.mark.parametrize("name", [it for it in PRESETS if not rf.preset(it).cluster and "reviews" not in it])
def test_each_preset_starts_training(name):
    """Only the first update comes sooner than in the preset. Those for a cluster or a language model have their own."""
    preset = rf.preset(name, seed=7)
    if "dm_control" in preset.env and sys.version_info >= (3, 13):
        pytest.skip("dm_control has no wheels for this Python")
    if "LunarLander" in preset.env and sys.version_info >= (3, 14):
        pytest.skip("Box2D has no wheels for this Python")
    if preset.dataset:
        rf.train(quick(preset.env, steps=32)).record(preset.dataset.path[0], 2)
    if preset.teacher and ":" not in preset.teacher:
        rf.train(quick(preset.env, steps=32, run_dir=preset.teacher))
    sooner = {"rollout_length": 8} | ({"warmup_steps": 4} if hasattr(preset.algorithm, "warmup_steps") else {})
    with rf.Trainer(rf.preset(name, seed=7, algorithm=sooner, engine="eager")) as trainer:
        before = [weights(it) for it in trainer.policies.values()]
        trainer.iterate()
    assert trainer.experiment.seed == 7
    for old, policy in zip(before, trainer.policies.values(), strict=True):
        assert not same_weights(
            {key: it for key, it in old.items() if key.startswith("head.")}, policy.head.state_dict(prefix="head.")
        )


def test_the_command_lists_shows_and_trains_them():
    assert "dqn-cartpole" in command("presets").stdout
    assert "env: CartPole-v1" in command("presets", "dqn-cartpole").stdout
    assert command("train", "dqn-cartpole", "--steps", "64", "--run-dir", "run").returncode == 0
    assert rf.Run("run").experiment.algorithm.label == "DQN"
    with pytest.raises(rf.SettingsError, match="Did you mean 'dqn-cartpole'"):
        rf.preset("dqn-cartpol")
