from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

import reinforge as rf
from reinforge.algorithms.common.critics import Target, quantile_loss
from reinforge.algorithms.tqc import truncate
from reinforge.learner.batch import Batch
from reinforge.policy.networks.q_values import QValues
from tests.players.toys import Throttles
from tests.support import in_new_process, learner_of, replayed, same_weights, stop_halfway
from tests.toys import Anything, Counter, Patience, Recall, Spot
from tests.toys import Target as Aim

SMALL = {"hidden": [32, 32]}
NESTED = spaces.Dict(
    policy=spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.Discrete(3, start=5)]),
    critic=spaces.MultiBinary(2),
)
CHOICES = spaces.Dict(a=spaces.MultiDiscrete([3, 2], start=[-1, 0]), b=spaces.MultiBinary(2))
BOXES = spaces.Tuple([spaces.Box(10, 20, (2, 2), np.float64), spaces.Box(-3, 3, (1,), np.int64)])


def fix_outputs(layer, values):
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor(values))


def transition(policy, reward=0.0, discount=0.5, bootstrap_mask=None):
    columns = {"observation": torch.zeros(2, 1, 3), "valid": torch.ones(1, 1, dtype=torch.bool)}
    columns |= {"reward": torch.tensor([[reward]]), "discount": torch.tensor([[discount]])}
    return Batch(
        columns | ({"bootstrap_mask": torch.tensor([[bootstrap_mask]]).bool()} if bootstrap_mask else {}), policy
    )


@pytest.mark.parametrize(("double", "target"), [(False, 1.5), (True, 0.5)])
def test_dqn_bootstraps_from_the_best_legal_action(double, target):
    with rf.Trainer(replayed(lambda: Anything(mask="action_mask"), {"name": "dqn", "double": double})) as trainer:
        objective, policy = learner_of(trainer).objective, trainer.policies["default"]
        fix_outputs(objective.targets[0].network.head.output, [1.0, 9.0, 3.0])
        fix_outputs(policy.head.output, [5.0, 9.0, 4.0])
        batch = transition(policy, bootstrap_mask=[1, 0, 1])
        assert batch.target(objective.bootstrap_value(batch)).item() == target


def test_discrete_sac_sums_over_legal_actions_with_the_lower_critic():
    with rf.Trainer(replayed(lambda: Anything(mask="action_mask"), {"name": "sac", "entropy_coef": 2})) as trainer:
        objective, policy = learner_of(trainer).objective, trainer.policies["default"]
        fix_outputs(policy.head.output, [0.0, 50.0, 0.0])
        for network, values in zip(objective.target.network.networks, ([1.0, 9.0, 7.0], [2.0, 9.0, 3.0]), strict=True):
            fix_outputs(network[-1], values)
        target = objective.soft_target(transition(policy, reward=1.0, bootstrap_mask=[1, 0, 1]))
        assert target.item() == pytest.approx(1 + 0.5 * (2 + 2 * np.log(2)))


def test_td3_bootstraps_from_the_lower_target_critic():
    with rf.Trainer(replayed(lambda: Anything(actions=spaces.Box(-1, 1, (1,))), "td3")) as trainer:
        objective = learner_of(trainer).objective
        for network, value in zip(objective.target.network[2].networks, (6.0, 4.0), strict=True):
            fix_outputs(network[-1], [value])
        assert objective.smoothed_target(transition(trainer.policies["default"], reward=1.0)).item() == 3


class Cornered(Counter):
    """One step that pays 1, after which nothing is legal."""

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_mask": [1, 1]}

    def step(self, action):
        return self.observe(), 1.0, True, False, {"action_mask": [0, 0]}


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_an_empty_mask_on_a_terminal_state_leaves_the_reward_as_the_target(name):
    run = rf.train(replayed(Cornered, {"name": name, "steps_per_update": 1, "learning_rate": 0.01}, steps=400))
    assert run.metrics[-1]["q_value"] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("truncate", "value"), [(True, 2.0), (False, 1.0)])
def test_only_termination_stops_the_bootstrap(truncate, value):
    class Still(Counter):
        def observe(self):
            return self.array

    algorithm = {"name": "dqn", "gamma": 0.5, "steps_per_update": 1, "target_update_every": 20, "learning_rate": 0.01}
    run = rf.train(replayed(lambda: Still(length=1 + truncate, truncate=truncate), algorithm, steps=640))
    assert run.metrics[-1]["q_value"] == pytest.approx(value, abs=0.02)


def test_the_quantile_loss_weighs_each_side_by_its_level():
    # Levels 0.25 and 0.75. Errors 2 and -0.5 give Huber losses 1.5 and 0.125.
    assert quantile_loss(torch.tensor([0.0, 2.5]), torch.tensor([2.0])).item() == (0.25 * 1.5 + 0.25 * 0.125) / 2


def test_tqc_drops_the_highest_of_all_critics_quantiles():
    assert truncate(torch.tensor([[[1.0, 8.0, 9.0]], [[2.0, 3.0, 4.0]]]), 4).tolist() == [[1, 2, 3, 4]]


def test_dueling_adds_the_value_to_centred_advantages():
    values = QValues(spaces.Discrete(2), dueling=True).prepare(torch.tensor([10.0, 1.0, 3.0]), None)
    assert values.tolist() == [[9, 11]]


def test_a_target_network_moves_by_tau_on_every_second_call():
    online = torch.nn.Linear(1, 1)
    fix_outputs(online, [0.0])
    target, seen = Target(online, tau=0.5, every=2), []
    fix_outputs(online, [8.0])
    for _ in range(4):
        target.follow()
        seen.append(target.network.bias.item())
    assert seen == [0, 4, 4, 6]


@pytest.mark.parametrize("name", ["dqn", "rainbow", "sac"])
@pytest.mark.slow
def test_a_delayed_reward_is_found(name):
    algorithm = {"name": name, "minibatch_size": 64, "steps_per_update": 1, "warmup_steps": 300}
    assert rf.train(Patience, algorithm, network=SMALL, steps=2000, engine="captured").evaluate().mean_return == 5


@pytest.mark.parametrize("name", ["sac", "td3", "ddpg", "tqc"])
@pytest.mark.slow
def test_a_continuous_target_is_hit(name):
    algorithm = {"name": name, "minibatch_size": 64, "warmup_steps": 200, "learning_rate": 3e-3}
    assert rf.train(Aim, algorithm, network=SMALL, steps=2500, engine="captured").evaluate(50).mean_return > -0.3


@pytest.mark.parametrize(("name", "memory"), [("dqn", "lstm"), ("rainbow", "gru"), ("sac", "gru")])
@pytest.mark.slow
def test_memory_with_a_mask_and_a_dict_observation_solves_a_memory_task(name, memory):
    network = {"hidden": [32], "memory": memory, "memory_size": 32, "window": 4}
    algorithm = {"name": name, "minibatch_size": 64, "steps_per_update": 2, "burn_in": 2, "learning_rate": 3e-3}
    assert rf.train(Recall, algorithm, network=network, steps=5000, engine="captured").evaluate(50).mean_return == 1


@pytest.mark.slow
def test_a_small_grid_of_codes_trains():
    assert rf.train(Spot, "dqn", network=SMALL, steps=2000).evaluate(20).mean_return == 1


def test_pixels_are_stored_once_as_bytes():
    with rf.Trainer(replayed(Spot, env_args={"shape": (16, 16, 1), "value": 255})) as trainer:
        trainer.train(until=48)
        buffer = learner_of(trainer).replay.samples.table
    assert [(it.dtype, it.max()) for it in buffer.columns.values() if it[0].size == 256] == [(np.uint8, 255)]


@pytest.mark.parametrize("memory", [None, "lstm", "attention"])
@pytest.mark.parametrize("name", ["dqn", "rainbow", "sac", "sac continuous", "td3", "tqc"])
@pytest.mark.slow
def test_features_combine_and_resume_exactly(name, memory):
    discrete = name in ("dqn", "rainbow", "sac")
    experiment = replayed(
        lambda: Anything(NESTED, CHOICES if discrete else BOXES, "action_mask" if discrete else None),
        {"name": name.split()[0], "n_step": 2, "prioritized": True} | ({"burn_in": 2} if memory else {}),
        {"memory": memory, "memory_size": 8, "window": 2} if memory else {},
        connectors=["previous_action"],
        engine="captured",
    )
    whole, resumed = rf.train(experiment), rf.resume(stop_halfway(experiment), env=experiment.env)
    assert whole.metrics[-1]["updates"] == 20
    assert same_weights(whole.policy(), resumed.policy())
    assert whole.evaluate(2).returns == resumed.evaluate(2).returns


@pytest.mark.parametrize(("env", "name"), [("CartPole-v1", "rainbow"), ("Pendulum-v1", "sac"), ("Pendulum-v1", "td3")])
@pytest.mark.slow
def test_a_new_process_continues_bit_for_bit(env, name):
    experiment = replayed(env, {"name": name, "curiosity": "rnd"})
    folder = stop_halfway(experiment)
    assert in_new_process("resume", folder).returncode == 0
    assert same_weights(rf.train(experiment).policy(), rf.load(folder))


def test_only_the_newest_checkpoint_holds_the_replay():
    rf.train(replayed(checkpoint_every=64, run_dir="run"))
    assert sorted(str(it.relative_to("run/checkpoints")) for it in Path("run").rglob("replay.*")) == [
        "192/replay.json",
        "192/replay.safetensors",
    ]


def test_resuming_without_the_replay_warns_and_refills_it(caplog):
    run = rf.resume(stop_halfway(replayed(algorithm={"name": "dqn", "save_replay": False})))
    assert "holds no replay" in caplog.text
    assert [row["updates"] for row in run.metrics] == [0, 0, 2, 4, 6, 8, 8, 8, 10, 12, 14, 16]


def test_a_replay_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(rf.SettingsError, match=r"replay_capacity: 10,000,000,000 rows of 7,109 bytes need 66,207"):
        rf.train(Spot, {"name": "dqn", "replay_capacity": 1e10}, env_args={"shape": (4, 84, 84)})
    assert not Path("runs").exists()


def test_pictures_that_turn_out_not_to_be_stacks_are_refused_at_their_whole_size(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**30))
    pictures = spaces.Box(0, 255, (4, 44, 44), np.uint8)
    with pytest.raises(rf.SettingsError, match="200,000 rows of 7,781 bytes"):
        rf.train(replayed(lambda: Anything(pictures), {"name": "dqn", "replay_capacity": 2e5}))


HALF_OPEN = spaces.Box(np.array([-1, 0, -np.inf], np.float32), np.array([1, np.inf, np.inf], np.float32))


@pytest.mark.parametrize(
    ("algorithm", "actions", "message"),
    [
        ("dqn", spaces.Box(-1, 1, (1,)), "DQN needs discrete actions.*SAC, TD3 and PPO can"),
        ("td3", spaces.Discrete(2), "TD3 needs a Box.*DQN, SAC and PPO can"),
        ("tqc", spaces.Discrete(2), "TQC needs a Box"),
        *[(name, HALF_OPEN, r"both bounds.*\. PPO can") for name in ("sac", "td3", "tqc")],
        ("sac", spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,))]), "cannot mix.*PPO"),
        ({"name": "dqn", "exploration": "gaussian"}, spaces.Discrete(2), "epsilon_greedy can"),
        ({"name": "td3", "exploration": "soft_q"}, spaces.Box(-1, 1, (1,)), "gaussian can"),
        ({"name": "ddpg", "target_noise_clip": 1}, spaces.Box(-1, 1, (1,)), "only with target_noise"),
        ({"name": "rainbow", "noisy": False}, spaces.Discrete(2), "would not explore"),
        ({"name": "dqn", "replay_capacity": 8}, spaces.Discrete(2), "less than one rollout"),
        ({"name": "dqn", "exploration": {"name": "epsilon_greedy", "spread": 7}}, spaces.Discrete(2), "several envs"),
        ({"name": "ppo", "exploration": "epsilon_greedy"}, spaces.Discrete(2), "DQN, SAC and TD3 can"),
        ({"name": "dqn", "burn_in": 2}, spaces.Discrete(2), "algorithm.burn_in: applies only with network.memory"),
        ({"name": "dqn", "priority_exponent": 1}, spaces.Discrete(2), "only with prioritized"),
        ({"name": "dqn", "exploration": {"name": "epsilon_greedy", "epsilom": 1}}, spaces.Discrete(2), "'epsilon'"),
    ],
)
def test_a_misfit_is_refused_with_a_way_out(algorithm, actions, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.train(lambda: Anything(actions=actions), algorithm)


def test_the_critics_of_costs_correct_for_prioritised_sampling():
    experiment = replayed(Throttles, {"name": "sac", "prioritized": True}, constraints={"heat": 3})
    with rf.Trainer(experiment) as trainer:
        trainer.iterate()
        objective = learner_of(trainer).objective
        (sampled,) = objective.source.sample(16, 1)
        minibatch = {name: torch.as_tensor(column) for name, column in sampled.items()}
        # Without a discount, no sampled action enters the loss.
        minibatch["discount"] = torch.zeros(1, 16)
        whole, quarter = (objective.costs.loss(minibatch | {"weight": torch.full((1, 16), it)})[0] for it in (1, 0.25))
    assert quarter.item() == pytest.approx(whole.item() / 4) and whole > 0
