"""PQN and CrossQ, which have no target networks."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import reinforge as rf
from reinforge.algorithms.crossq import project
from reinforge.presets.tensor_envs import CartPole
from tests.algorithms.test_off_policy import fix_outputs
from tests.support import learner_of, quick, replayed, same_weights, stop_halfway, table_of
from tests.toys import Anything, Counter, Patience, Recall


@pytest.mark.parametrize(("terminated", "targets"), [(False, [3.0, 4.0]), (True, [2.5, 2.0])])
def test_pqn_mixes_the_best_legal_value_with_the_return(terminated, targets):
    algorithm = {"name": "pqn", "gamma": 0.5, "q_lambda": 0.5, "scale_rewards": False}
    with rf.Trainer(quick(lambda: Anything(mask="action_mask"), algorithm)) as trainer:
        fix_outputs(trainer.policies["default"].head.output, [4.0, 9.0, 1.0])
        columns = {"observation": np.zeros((3, 3), np.float32), "mask": [[True, False, True]] * 3, "action": [[2]] * 3}
        table = table_of([0] * 3, reward=np.float32([0, 1, 2]), terminated=[False, False, terminated], **columns)
        learner_of(trainer).objective.add_targets(table)
    assert table["target"][:2].tolist() == targets


@pytest.mark.slow
@pytest.mark.parametrize(("env", "network", "best"), [(Patience, {}, 5), (Recall, {"memory": "gru", "window": 4}, 1)])
def test_pqn_learns_and_resumes_exactly(env, network, best):
    algorithm = {"name": "pqn", "rollout_length": 8, "learning_rate": 3e-3}
    experiment = rf.Experiment(
        env=env, algorithm=algorithm, network=network | {"hidden": [32]}, steps=8192, engine="captured"
    )
    run = rf.train(experiment)
    assert run.evaluate(20).mean_return == best
    assert same_weights(run.policy(), rf.resume(stop_halfway(experiment)).policy())
    rf.export(run.path, "policy.onnx")


@pytest.mark.slow
def test_pqn_learns_on_a_tensor_env():
    assert rf.train(CartPole, "pqn", steps=60_000, network={"hidden": [32, 32]}).evaluate().mean_return > 100


def test_crossq_bootstraps_from_its_own_lower_critic_in_the_same_batch():
    algorithm = {"name": "crossq", "entropy_coef": 0, "atoms": 1}
    with rf.Trainer(replayed(lambda: Anything(actions=spaces.Box(-1, 1, (1,))), algorithm)) as trainer:
        objective, sizes = learner_of(trainer).objective, []
        for network, value in zip(objective.critics.networks, (6.0, 4.0), strict=True):
            fix_outputs(network[-1], [value])
        objective.critics.networks[0][1].register_forward_pre_hook(lambda _, given: sizes.append(given[0].shape[:2]))
        columns = {"observation": torch.randn(2, 5, 3), "action": torch.zeros(1, 5, 1), "valid": torch.ones(1, 5) > 0}
        loss, _ = objective.critic_loss(columns | {"reward": torch.ones(1, 5), "discount": torch.full((1, 5), 0.5)})
    assert (loss.item(), sizes) == (0.5 * (3**2 + 1**2), [(2, 5)])
    assert not [name for name in objective.state_dict() if name.startswith("target")]


def test_a_value_is_split_between_the_two_nearest_atoms_and_clipped_at_the_ends():
    support, values = torch.tensor([-2.0, 0.0, 2.0]), torch.tensor([-9.0, 0.5, 2.0])
    assert project(torch.tensor([0.25, 0.5, 0.25]), values, support).tolist() == [0.25, 0.375, 0.375]


@pytest.mark.slow
def test_crossq_learns_a_return_in_the_envs_units_also_beyond_its_first_atoms():
    algorithm = {"name": "crossq", "gamma": 0.5, "steps_per_update": 1, "learning_rate": 5e-3, "entropy_coef": 0}
    env = lambda: Counter(action_space=spaces.Box(-1, 1, (1,)))  # noqa: E731
    actor = rf.train(replayed(env, algorithm, steps=800)).policy().actor()
    assert [actor.decide([time]).value for time in range(3)] == pytest.approx([1.75, 1.5, 1], abs=0.15)
    narrow = rf.train(replayed(env, algorithm | {"value_limit": 0.25, "scale_rewards": False}, steps=800))
    actor = narrow.policy().actor()
    assert [actor.decide([time]).value for time in range(3)] == pytest.approx([1.75, 1.5, 1], abs=0.15)
    assert narrow.metrics[-1]["value_limit"] == 2


@pytest.mark.slow
def test_crossq_swings_the_pendulum_up_and_exports():
    run = rf.train(
        "Pendulum-v1",
        {"name": "crossq", "minibatch_size": 128},
        network={"hidden": [64, 64]},
        steps=6000,
        engine="captured",
    )
    assert run.evaluate().mean_return > -400
    rf.export(run.path, "policy.onnx")


@pytest.mark.slow
def test_crossq_with_memory_resumes_exactly():
    experiment = replayed("Pendulum-v1", "crossq", {"memory": "gru", "window": 2}, steps=128, engine="captured")
    assert same_weights(rf.train(experiment).policy(), rf.resume(stop_halfway(experiment)).policy())


@pytest.mark.parametrize(
    ("env", "algorithm", "network", "message"),
    [
        ("Pendulum-v1", {"name": "crossq", "tau": 0.1}, {}, "has no target network"),
        ("Pendulum-v1", "crossq", {"norm": "none"}, "CrossQ's critics diverge"),
        ("CartPole-v1", "crossq", {}, "needs a Box with both bounds"),
        ("Pendulum-v1", "pqn", {}, "needs discrete actions"),
    ],
)
def test_what_they_cannot_do_is_refused(env, algorithm, network, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Trainer({"env": env, "algorithm": algorithm, "network": network})
