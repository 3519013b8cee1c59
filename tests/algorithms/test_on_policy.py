import math
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
import torch

import reinforge as rf
from reinforge.algorithms.ppo import clipped_surrogate, value_error
from reinforge.data.table import split_evenly_padded
from tests.support import assert_recorded_log_probs_hold, learner_of, quick, same_weights, watch_tables
from tests.toys import Counter, Dial, Patience, Spot, Target


@pytest.mark.parametrize(
    ("ratio", "advantage", "dual_clip", "loss", "slope"),
    [
        (1.1, 2, None, -2.2, -2.2),
        (1.5, 2, None, -2.4, 0),
        (0.5, 2, None, -1, -1),
        (0.5, -2, None, 1.6, 0),
        (5, -2, None, 10, 10),
        (5, -2, 3, 6, 0),
        (5, 2, 3, -2.4, 0),
    ],
)
def test_clipped_surrogate(ratio, advantage, dual_clip, loss, slope):
    log_ratio = torch.tensor(math.log(ratio), requires_grad=True)
    found = clipped_surrogate(log_ratio, torch.tensor(float(advantage)), torch.tensor(0.2), dual_clip)
    found.backward()
    assert (found.item(), log_ratio.grad.item()) == pytest.approx((loss, slope), abs=1e-5)


def test_value_clipping_takes_the_worse_error():
    value, old, target = torch.tensor([3.0, -1.0]), torch.zeros(2), torch.full((2,), 3.0)
    assert value_error(value, old, target, None).tolist() == [0, 16]
    assert value_error(value, old, target, torch.tensor(0.5)).tolist() == [6.25, 16]


def test_a_remainder_is_spread_over_the_minibatches():
    place, real = split_evenly_padded(65, 64)
    assert real.sum(1).tolist() == [33, 32]
    assert sorted(place[real]) == list(range(65))


@pytest.mark.parametrize("rows", [1, 65])
def test_an_awkward_number_of_rows_keeps_weights_finite(rows):
    with rf.Trainer(quick(algorithm={"rollout_length": rows, "minibatch_size": 64}, num_envs=1)) as trainer:
        metrics = [trainer.iterate() for _ in range(2)][-1]
    assert metrics["grad_norm"] > 0
    assert all(parameter.isfinite().all() for parameter in trainer.policies["default"].parameters())


class BothFlags(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, terminated, info


@pytest.mark.parametrize(
    ("env", "target"),
    [(lambda: Counter(1, truncate=True), 10), (lambda: Counter(1), 1), (lambda: BothFlags(Counter(1)), 1)],
)
def test_targets_bootstrap_from_the_final_observation(env, target):
    algorithm = {"gamma": 0.9, "normalize_observations": False, "scale_rewards": False}
    with rf.Trainer(quick(env, algorithm, network={"hidden": []})) as trainer:
        value = learner_of(trainer).objective.value
        value.weight.data.fill_(5), value.bias.data.fill_(5)
        tables = watch_tables(trainer)
        trainer.iterate()
    assert tables[0]["target"][tables[0].trainable] == pytest.approx(target)


@pytest.mark.parametrize("engine", ["eager", "captured"])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_probability_ratio_starts_at_one(env, normalize, engine):
    assert_recorded_log_probs_hold(quick(env, {"normalize_observations": normalize}, engine=engine))


def test_both_engines_take_the_same_path():
    eager, captured = (
        rf.train(quick("Pendulum-v1", engine=engine, steps=96)).policy() for engine in ("eager", "captured")
    )
    torch.testing.assert_close(eager.state_dict(), captured.state_dict(), atol=1e-4, rtol=1e-3)


def test_a_large_divergence_ends_the_update():
    with rf.Trainer(quick(algorithm={"epochs": 30, "learning_rate": 0.01, "target_kl": 0.01})) as trainer:
        assert 1 <= trainer.iterate()["epochs"] < 10


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 1e-2},
        {"gamma": 0.5},
        {"gae_lambda": 0.1},
        {"max_grad_norm": None},
        {"entropy_coef": 0.5},
        {"value_coef": 5},
        {"clip_range": 1e-4},
        {"value_clip_range": 1e-4},
        {"dual_clip": 1.00001},
        {"normalize_advantages": False},
        {"normalize_values": True},
        {"normalize_observations": False},
        {"scale_rewards": False},
        {"shared_critic": True},
    ],
    ids=str,
)
def test_every_setting_changes_the_result(change):
    assert not same_weights(plain_head(), rf.train(quick(algorithm=change, steps=64)).policy().head)


@cache
def plain_head():
    first, second = (rf.train(quick(steps=64)).policy().head for _ in range(2))
    assert same_weights(first, second)
    return first


def test_an_activation_is_refused_at_the_start_where_images_leave_no_hidden_layer():
    with pytest.raises(rf.SettingsError, match=r"network\.activation: applies only to hidden layers"):
        rf.Trainer({"env": Spot, "env_args": {"shape": (40, 40, 3)}, "network": {"activation": "relu"}})


def test_normalized_values_give_the_critic_standard_targets():
    with rf.Trainer(quick("Pendulum-v1", {"normalize_values": True, "scale_rewards": False})) as trainer:
        tables = watch_tables(trainer)
        trainer.iterate()
    target = tables[0]["target"][tables[0].trainable]
    assert (target.mean(), target.std()) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.parametrize("algorithm", ["ppo", "a2c", {"shared_critic": True}, {"normalize_values": True}], ids=str)
@pytest.mark.slow
def test_learns_to_wait_for_the_larger_reward(algorithm):
    assert rf.train(Patience, algorithm, steps=12_000).evaluate(1).returns == [5]


@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 20_000), ("a2c", 50_000)])
@pytest.mark.slow
def test_learns_a_continuous_action_far_from_zero(algorithm, steps):
    assert rf.train(Target, algorithm, steps=steps).evaluate(50).mean_return > -0.4


@pytest.mark.slow
def test_the_defaults_solve_cartpole():
    run = rf.train("CartPole-v1", steps=100_000)
    assert run.evaluate(20).mean_return >= 475
    assert {row["engine"] for row in run.metrics} == {"captured"}


def test_a_gradient_that_is_not_finite_stops_the_run():
    with rf.Trainer(quick()) as trainer:
        learner_of(trainer).objective.value.bias.data.fill_(np.inf)
        with pytest.raises(rf.TrainingError, match="gradient is not finite"):
            trainer.iterate()
    assert not list(trainer.run_dir.glob("checkpoints/*"))


@pytest.mark.slow
def test_a_constant_observation_does_not_stop_the_hidden_layers_from_learning():
    """With only the output's bias, the action would get from 0.5 to 0.58."""
    run = rf.train(Dial, steps=10_000)
    assert run.policy().actor().act([0])[0] > 0.9
