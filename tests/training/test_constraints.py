"""The deployed policy earns what it can within its limits, and a run that cannot keep them says so."""

import logging

import gymnasium as gym
import numpy as np
import pytest
import torch

import reinforge as rf
from reinforge.algorithms.common.costs import CostUnits, lagrangian, step_costs
from reinforge.data.replay import Sequences
from reinforge.spaces.step_infos import SPENT
from reinforge.training.differences import Cost
from reinforge.training.multipliers import Multiplier, scaled_error
from tests.players.toys import Crew, Ladder, Offers, Throttles
from tests.support import command, quick, replayed, same_weights, stop_halfway, table_of, watch_tables
from tests.tensor_toys import RslRlCue

FEW = {"episodes": 2}
SMALL_SAC = {"name": "sac", "minibatch_size": 64, "warmup_steps": 200, "gamma": 0.5, "initial_temperature": 0.1}


def test_the_lagrangian_keeps_its_size():
    # (4 - 1 * 2 - 2 * 3) / (1 + 1 + 2)
    assert lagrangian(torch.tensor([4.0]), torch.tensor([[2.0, 3.0]]), torch.tensor([1.0, 2.0])).tolist() == [-1]


def test_a_costs_unit_is_the_size_of_its_discounted_sum():
    units = CostUnits(3, gamma=0.75)
    units.update(np.array([[2.0, 1, 0], [2, -1, 0]]))
    assert units.units.tolist() == [8, 2, 1]


def test_replay_sums_costs_as_it_does_rewards():
    spent = [[0.0], [1], [3], [7]]
    table = table_of([0] * 4, observation=range(4), reward=[0.0] * 4, terminated=[False] * 4, **{SPENT: spent})
    sequences = Sequences(["observation"], [SPENT], lambda table, rows, _: 0 * rows, gamma=0.5, n_step=2)
    assert sequences(table, np.array([0, 1, 2]))["costs"].tolist() == [[[2], [4], [4]]]


def test_the_controller_follows_its_gains():
    assert (scaled_error(3, 1), scaled_error(-1, 1), scaled_error(0, 0)) == (0.75, -0.5, 0)
    multiplier = Multiplier()
    # The error is 0.5. So the integral is 0.15, the proportional part 0.5 and the derivative part 0.25.
    multiplier.update([4, 8], limit=4, share=0.01)
    assert multiplier.value == pytest.approx(0.1 * np.expm1(0.9))
    # The deployed policy costs 2, with its margin, so the error is -0.5. The integral falls slowly.
    multiplier.note_evaluation(Cost(0.5, 1.5, 4))
    multiplier.update([], limit=4, share=0.005)
    assert (multiplier.gap, multiplier.integral, multiplier.value) == pytest.approx((-4, 0.1275, 0))


def test_the_integral_stops_winding_up_at_a_multiplier_of_ten():
    multiplier = Multiplier()
    for _ in range(10):
        multiplier.update([4, 8], limit=4, share=0.1)
    multiplier.update([2, 6] * 8, limit=4, share=0.1)
    assert multiplier.value == pytest.approx(10)


def vector_of(mode):
    def make():
        return gym.vector.AsyncVectorEnv([Throttles] * 2, autoreset_mode=mode)

    return make


@pytest.mark.parametrize(
    "settings",
    [{}, {"workers": 2}, {"env": Crew}, *({"env": vector_of(mode)} for mode in ("NextStep", "SameStep", "Disabled"))],
)
def test_each_row_has_the_costs_of_its_own_action(settings):
    experiment = quick(**{"env": Throttles} | settings, constraints={"noise/loud": 5, "heat": 5}, evaluation=FEW)
    with rf.Trainer(experiment) as trainer:
        tables = watch_tables(trainer)
        for _ in range(3):
            trainer.iterate()
    for table in tables:
        throttles = (table["action"][table.trainable].clip(-1, 1) + 1) / 2
        expected = throttles[:, ::-1] * np.stack([np.ones(len(throttles)), 1 + table["agent"][table.trainable]], 1)
        assert step_costs(table) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_ppo_meets_two_limits_whatever_their_scale(scale):
    limits = {"heat": 3 * scale, "noise/loud": 7}
    run = rf.train(Throttles, {"rollout_length": 16}, env_args={"scale": scale}, constraints=limits, steps=30_000)
    result = run.evaluate(2)
    assert result.totals["heat"].mean() <= 3 * scale
    assert result.totals["noise/loud"].mean() <= 7
    assert result.mean_return > 9


@pytest.mark.slow
def test_ppo_spends_its_budget_on_the_best_offers():
    # The best rule earns 4.375, and taking a quarter of the offers at random earns 2.5.
    result = rf.train(Offers, {"gamma": 0.9}, constraints={"cost": 5}, steps=60_000).evaluate(1000, seed=5)
    assert result.info["cost"] <= 5
    assert result.mean_return > 3.4


@pytest.mark.slow
def test_sac_meets_two_limits():
    limits = {"heat": 3, "noise/loud": 7}
    run = rf.train(Throttles, SMALL_SAC, network={"hidden": [32, 32]}, constraints=limits, steps=4000, evaluation=FEW)
    result = run.evaluate(2)
    assert result.within_limits
    assert result.mean_return > 8.5


@pytest.mark.slow
def test_several_policies_share_a_limit_on_their_mean():
    run = rf.train(Crew, {"rollout_length": 16}, constraints={"heat": 4}, steps=20_000, evaluation=FEW)
    result = run.evaluate(2)
    assert 3 < result.totals["heat"].mean() <= 4
    assert result.totals["noise/loud"].mean() > 9


def test_the_default_checkpoint_is_the_best_within_the_limits():
    class Pushes(rf.Callback):
        """Sets both throttles to 0.2, 0.4, 0.3 and 0.9 for the four evaluations."""

        def on_start(self, trainer):
            self.settings = iter([0.2, 0.4, 0.3, 0.9, 0.9])
            self.on_evaluation(trainer, None)

        def on_evaluation(self, trainer, evaluation):
            output = trainer.policies["default"].head.output
            output.weight.data.zero_()
            output.bias.data.fill_(2 * next(self.settings) - 1)

    settings = {"constraints": {"heat": 5}, "evaluation": FEW | {"every": 32}, "callbacks": [Pushes()]}
    run = rf.train(quick(Throttles, {"learning_rate": 0}, steps=128, **settings))
    assert [row["evaluation_within_limits"] for row in run.metrics] == [1, 1, 1, 0]
    assert run.evaluate(1).mean_return == pytest.approx(8)
    assert rf.load(run.path).actor().act([0]) == pytest.approx([0.4, 0.4])
    with rf.Trainer(quick(Throttles, init_from=run.path)) as started:
        assert started.policies["default"].actor().act([0]) == pytest.approx([0.4, 0.4])
    assert run.evaluate(1, checkpoint="latest").verdict() == ["heat averages 9, over its limit of 5"]


def test_a_run_without_a_policy_within_its_limits_says_so(caplog):
    run = rf.train(quick(Ladder, constraints={"cost": 3}, evaluation=FEW, steps=64))
    assert caplog.records[-1].levelno == logging.WARNING
    assert caplog.messages[-1].startswith("The run has no policy within its limits.")
    assert caplog.messages[-1].endswith("cost averages 4, over its limit of 3.")
    with pytest.raises(rf.CheckpointError, match="has no policy within its limits"):
        run.policy(checkpoint="best")
    assert "name the checkpoint `latest`" in command("export", run.path, "policy.onnx").stderr
    assert "name the checkpoint `latest`" in command("serve", run.path).stderr


@pytest.mark.parametrize(
    "experiment",
    [
        quick(Throttles, constraints={"heat": 1}, evaluation=FEW, network={"memory": "gru"}, engine="captured"),
        quick(Crew, {"name": "impala"}, constraints={"heat": 1}, evaluation=FEW, engine="captured"),
        replayed(Offers, "sac", constraints={"cost": 1}, evaluation=FEW, engine="captured"),
        replayed(Throttles, {"name": "tqc", "n_step": 3}, constraints={"heat": 1}, evaluation=FEW, engine="captured"),
        replayed(Throttles, "crossq", constraints={"heat": 1}, evaluation=FEW),
    ],
    ids=["ppo", "impala", "sac", "tqc", "crossq"],
)
def test_a_constrained_run_resumes_exactly(experiment):
    whole = rf.train(experiment)
    resumed = rf.resume(stop_halfway(experiment))
    name = "left" if experiment.env is Crew else None
    assert same_weights(resumed.policy(name, "latest"), whole.policy(name, "latest"))
    (multiplier,) = (value for key, value in resumed.metrics[-1].items() if key.startswith("multiplier/"))
    assert multiplier > 0


def test_what_cannot_be_limited_is_refused_before_the_first_update():
    with pytest.raises(rf.SettingsError, match=r"no number 'haet' in 10 episodes\. Did you mean 'heat'"):
        rf.Trainer(quick(Throttles, constraints={"haet": 1}))
    with pytest.raises(rf.SettingsError, match="no number 'cost'"):
        rf.Trainer(quick("CartPole-v1", constraints={"cost": 1}))
    with pytest.raises(rf.SettingsError, match="constraints: DQN cannot keep any"):
        rf.Experiment(env=Offers, algorithm="dqn", constraints={"cost": 1})
    with pytest.raises(rf.SettingsError, match=r"constraints\.cost: should be a"):
        rf.Experiment(env=Offers, constraints={"cost": float("nan")})


def test_a_fork_may_change_a_limit_but_not_its_name():
    run = rf.train(quick(Throttles, constraints={"heat": 1}, evaluation=FEW, steps=64))
    assert rf.fork(run.path, steps=128, constraints={"heat": 10}).metrics[-1]["evaluation_within_limits"]
    with pytest.raises(rf.SettingsError, match="may change the limits, but not their names"):
        rf.fork(run.path, steps=128, constraints={"noise/loud": 1})


class Cools(Throttles):
    def __init__(self, reports=True):
        super().__init__()
        self.reports = reports

    def step(self, action):
        *result, info = super().step(action)
        return *result, info if self.reports else {}


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("kind", ["single", "vector", "agents"])
def test_a_cost_that_is_not_finite_stops_the_run(kind, value):
    class Melting(Crew):
        def reset(self, seed=None, options=None):
            first = super().reset()
            self.envs["left"].scale = value
            return first

    envs = {
        "single": lambda: Throttles(value),
        "vector": lambda: gym.wrappers.vector.RecordEpisodeStatistics(
            gym.vector.SyncVectorEnv([lambda: Throttles(value)] * 2)
        ),
        "agents": Melting,
    }
    with pytest.raises(rf.EnvError, match=r"step 1.*the cost 'heat' in its info is .*(inf|nan)"):
        rf.Trainer(quick(envs[kind], constraints={"heat": 1}))


def test_a_limit_is_not_called_kept_where_the_env_does_not_give_its_cost():
    run = rf.train(quick(Cools, constraints={"heat": 99}, evaluation=FEW, steps=32))
    result = run.evaluate(2, env_args={"reports": False})
    assert not result.within_limits
    assert result.verdict() == ["the env never gave heat, so its limit of 99 is not checked"]
    table = rf.compare({"ours": run, "other": "random"}, env_args={"reports": False}, episodes=2)
    assert "The limit on heat was not checked" in str(table)
    assert "is within" not in str(table)


def test_a_fixed_agent_does_not_dilute_the_cost():
    policies = {"right": {"script": lambda seen: [0, 0]}}
    settings = {"constraints": {"heat": 4}, "evaluation": FEW, "policies": policies}
    run = rf.train(quick(Crew, {"learning_rate": 0}, **settings))
    # An untrained policy holds its throttle at 0.5 for ten steps.
    assert run.metrics[-1]["evaluation_cost/heat"] == pytest.approx(5, abs=0.1)
    assert run.metrics[-1]["multiplier/heat"] > 1


def test_an_env_of_rsl_rl_gives_its_costs_in_the_extras():
    class Costly(RslRlCue):
        def step(self, actions):
            observations, rewards, dones, extras = super().step(actions)
            return observations, rewards, dones, extras | {"effort": 1 + rewards}

    with rf.Trainer(quick(Costly, num_envs=None, constraints={"effort": 0}, evaluation=FEW)) as trainer:
        tables = watch_tables(trainer)
        assert trainer.iterate()["multiplier/effort"] > 0
        trainer.iterate()
    for table in tables:
        assert step_costs(table)[:, 0] == pytest.approx(1 + table["reward"][table["next"][table.trainable]], abs=1e-5)


def test_the_training_env_must_give_the_cost_too():
    evaluation = FEW | {"env_args": {"reports": True}}
    with pytest.raises(rf.SettingsError, match="no number 'heat'"):
        rf.Trainer(quick(Cools, env_args={"reports": False}, constraints={"heat": 1}, evaluation=evaluation))


def test_an_edited_limit_that_the_best_policy_breaks_is_refused_on_resuming():
    run = rf.train(quick(Throttles, constraints={"heat": 8}, evaluation=FEW, steps=32, engine="eager"))
    config = run.path / "config.yaml"
    text = config.read_text()
    for edit, message in (("heat: 2", "is not within the new limit on heat.*Fork"), ("noise/loud: 8", "their names")):
        config.write_text(text.replace("heat: 8.0", edit))
        with pytest.raises(rf.CheckpointError, match=message):
            rf.resume(run.path, steps=64)
    config.write_text(text.replace("heat: 8.0", "heat: 7"))
    assert rf.resume(run.path, steps=64).metrics[-1]["evaluation_limit/heat"] == 7


@pytest.mark.parametrize(("metric", "score"), [("info_total/heat", 5), ("info/heat", 0.5)])
def test_a_fixed_agent_does_not_dilute_the_metric(metric, score):
    settings = {"evaluation": FEW | {"metric": metric}, "policies": {"right": {"script": lambda seen: [0, 0]}}}
    run = rf.train(quick(Crew, {"learning_rate": 0}, steps=32, engine="eager", **settings))
    assert run.metrics[-1]["evaluation_score"] == pytest.approx(score, rel=0.02)


def test_an_edited_env_in_which_the_best_policy_breaks_its_limit_is_refused_on_resuming():
    settings = {"env_args": {"scale": 1}, "constraints": {"heat": 8}, "evaluation": FEW}
    config = rf.train(quick(Throttles, steps=32, engine="eager", **settings)).path / "config.yaml"
    config.write_text(config.read_text().replace("scale: 1", "scale: 3"))
    with pytest.raises(rf.CheckpointError, match=r"is not within the limit on heat.*Fork"):
        rf.resume(config.parent, steps=64)
