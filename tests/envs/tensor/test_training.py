import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import reinforge as rf
from reinforge.capture.segments import Program
from reinforge.presets.tensor_envs import CartPole, Pendulum
from reinforge.training.stages import collector
from tests.simulated_gpu import simulated_gpu
from tests.support import command, quick, replayed, same_weights, stop_halfway, transitions, watch_tables
from tests.tensor_toys import Count, TensorRecall

MEMORY = {"hidden": [16], "memory": "gru", "memory_size": 16, "window": 4}
CONNECTORS = ["previous_action", {"name": "frame_stack", "frames": 2}, "previous_reward"]


def rollouts_of(experiment, iterations=3):
    with rf.Trainer(experiment) as trainer:
        tables = watch_tables(trainer)
        metrics = [trainer.iterate() for _ in range(iterations)]
    return tables, metrics[-1]


@pytest.mark.parametrize(("env_args", "terminated"), [({"length": 2}, True), ({"max_steps": 2}, False)])
def test_an_episode_ends_with_its_true_final_observation(env_args, terminated):
    experiment = quick(Count, {"rollout_length": 3}, env_args=env_args, num_envs=1, engine="captured")
    (first, second), metrics = rollouts_of(experiment, 2)
    start, end = (0, 1, 1, False), (1, 2, 2, terminated)
    assert (transitions(first), transitions(second)) == ([start, end, start], [end, start, end])
    assert [metrics[it] for it in ("steps", "episodes", "episode_return", "episode_length")] == [6, 3, 3, 2]


@pytest.mark.parametrize(
    "experiment",
    [
        quick(TensorRecall, {"learning_rate": 0}, network=MEMORY, connectors=CONNECTORS, num_envs=3),
        replayed(
            Pendulum, {"name": "td3", "exploration": {"name": "ornstein_uhlenbeck", "spread": 1}, "learning_rate": 0}
        ),
    ],
    ids=["ppo", "td3"],
)
def test_one_captured_function_gives_the_rollouts_of_stepping_one_by_one(experiment, monkeypatch):
    tables, metrics = rollouts_of(experiment)
    monkeypatch.setattr(collector, "unroller_for", lambda *_: None)
    expected_tables, expected_metrics = rollouts_of(experiment)
    for table, expected in zip(tables, expected_tables, strict=True):
        torch.testing.assert_close(table.columns, expected.columns, atol=1e-4, rtol=1e-4)
    assert (metrics["engine"], metrics["episodes"]) == ("captured", expected_metrics["episodes"])


def test_a_rollout_runs_without_python_between_its_steps(monkeypatch):
    with rf.Trainer(quick(CartPole, {"rollout_length": 100}, steps=10**6)) as trainer:
        runner, runs = trainer._loop.stages.collector.runner, []
        for _ in range(3):
            runner.collect(100)
        next(iter(runner.unroller._function._captures.values())).countdown = 1000
        repeat = Program.repeat
        monkeypatch.setattr(Program, "repeat", lambda program, times: runs.append(times) or repeat(program, times))
        assert len(transitions(runner.collect(100).tables["default"], "step")) == 200
    # The first step checks the guards.
    assert runs == [1, 99]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "steps"), [({"name": "ppo", "rollout_length": 32, "learning_rate": 3e-3}, 10_000), ("dqn", 8_000)]
)
def test_a_masked_memory_task_is_solved(algorithm, steps):
    run = rf.train(TensorRecall, algorithm, network=MEMORY, steps=steps, engine="captured")
    assert run.evaluate(30).mean_return == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "experiment",
    [
        quick(TensorRecall, network=MEMORY, connectors=CONNECTORS, steps=128, evaluation={"episodes": 2}),
        quick(CartPole, {"name": "impala", "curiosity": "rnd"}, steps=128),
        replayed(CartPole, "rainbow", steps=96),
        replayed(Pendulum, "sac", steps=96),
        replayed(Pendulum, {"name": "td3", "exploration": {"name": "parameter_noise", "every": 40}}, steps=96),
    ],
    ids=lambda it: it.algorithm.label,
)
def test_a_run_resumes_exactly(experiment):
    whole, resumed = rf.train(experiment, engine="captured"), rf.resume(stop_halfway(experiment))
    assert same_weights(whole.policy(), resumed.policy())
    assert whole.metrics[-1]["episode_return"] == resumed.metrics[-1]["episode_return"]


def test_a_changed_attribute_applies_from_the_next_rollout():
    with rf.Trainer(quick(Count, {"rollout_length": 60})) as trainer:
        assert trainer.iterate()["episodes"] == 40
        trainer.set_env(length=2)
        assert trainer.iterate()["episodes"] == 40 + 60


@pytest.mark.slow
def test_it_is_checked_evaluated_recorded_and_exported():
    assert "No problem found" in command("check", "tests.tensor_toys:TensorRecall", "--steps", "50").stdout
    run = rf.train(quick(Count, env_args={"length": 5}, steps=32))
    assert json.loads(command("evaluate", run.path, "--json", "--max-steps", "4").stdout)["returns"] == [10] * 10
    run.record("recorded", 3)
    assert rf.train(Count, "bc", dataset="recorded", steps=2).evaluate(1).returns == [6]
    assert "an episode of" in command("export", run.path, "count.onnx", "--trust-code").stderr
    assert "draws no pictures" in command("play", run.path, "--video", "count.gif").stderr


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["auto", "captured"])
def test_the_env_moves_to_the_gpu_with_the_policy(engine):
    experiment = quick(TensorRecall, {"rollout_length": 4}, network=MEMORY, steps=16, device="cuda", engine=engine)
    with simulated_gpu():
        assert rf.resume(stop_halfway(experiment)).metrics[-1]["episodes"] >= 4


def faulty(**methods):
    return type("Faulty", (Count,), methods)


def returning(change):
    return faulty(transition=lambda self, *given: change(*Count.transition(self, *given)))


def nan_reward_at_1(state, reward, over):
    return state, torch.where(reward == 1, torch.nan, reward), over


def only_in_env_1(values, count):
    return torch.where((count == 2) & (torch.arange(len(count)) == 1), torch.nan, values)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            returning(lambda state, reward, over: (state, only_in_env_1(reward, reward), over)),
            "env 1, step 2: reward is nan",
        ),
        (
            faulty(observe=lambda self, it: only_in_env_1(it["count"], it["count"])),
            r"env 1, step 2: observation\[0\] is nan",
        ),
        (
            faulty(observe=lambda self, state: torch.zeros(1, 1)),
            r"observation has shape \(1, 1\), but should have \(2, 1\)",
        ),
        (faulty(observe=lambda self, state: np.zeros((2, 1))), "observation should be a tensor"),
        (returning(lambda state, reward, over: (state, reward.sum(), over)), r"reward has shape \(\)"),
        (returning(lambda state, reward, over: (state, reward, over.float())), "terminated should have the dtype bool"),
        (
            returning(lambda state, reward, over: ({"count": reward.long()}, reward, over)),
            "keeps its names, shapes and dtypes",
        ),
        (
            returning(lambda state, reward, over: (state, reward, over, over)),
            r"should return \(state, reward, terminated\)",
        ),
        (returning(lambda *_: 1 / 0), "ZeroDivisionError"),
        (faulty(initial_state=lambda self, count, noise: torch.zeros(count)), "should return the state as a dict"),
        (faulty(initial_state=lambda self, count, noise: {0: torch.zeros(count)}), "Use strings as keys"),
        (
            faulty(observation_space=Box(0, 255, (1,), np.uint8), observe=lambda self, it: it["count"].long() + 300),
            "observation has the dtype torch.int64, but its space declares uint8",
        ),
        (
            faulty(
                transition=lambda self, *given: nan_reward_at_1(*Count.transition(self, *given)),
                observe=lambda self, it: only_in_env_1(it["count"], it["count"]),
            ),
            "env 0, step 1: reward is nan",
        ),
    ],
)
def test_a_fault_is_named(env, message):
    with pytest.raises(rf.EnvError, match=message):
        rf.train(quick(env, engine="eager"))


@pytest.mark.parametrize(
    ("held", "change"),
    [
        (0, lambda env: setattr(env, "held", env.held + 1)),
        (torch.zeros(()), lambda env: env.held.add_(0)),
        (None, lambda env: setattr(env, "held", torch.ones(2))),
        (torch.Generator(), lambda env: torch.rand(2, generator=env.held)),
        (np.random.default_rng(0), lambda env: env.held.random()),
        (torch.nn.BatchNorm1d(1), lambda env: env.held(torch.ones(2, 1))),
    ],
    ids=["number", "tensor in place", "tensor", "generator", "numpy generator", "batch norm"],
)
def test_state_in_an_attribute_is_refused(held, change):
    env = faulty(held=held, transition=lambda self, *given: (change(self), Count.transition(self, *given))[1])
    with pytest.raises(rf.EnvError, match="step 0: a step changes the attribute 'held'"):
        rf.train(quick(env))


def test_a_cache_and_an_observation_scaled_in_place_change_nothing():
    def transition(self, *given):
        vars(self).setdefault("cache", torch.ones(2))
        return Count.transition(self, *given)

    env = faulty(transition=transition, observe=lambda self, state: state["count"].div_(2))
    (table,), _ = rollouts_of(quick(env, {"rollout_length": 3}, num_envs=1, engine="captured"), 1)
    assert transitions(table) == [(0, 1, 0.5, False), (0.5, 2, 1, False), (1, 3, 1.5, True)]


@pytest.mark.parametrize("engine", ["eager", "captured"])
def test_an_index_out_of_range_names_its_step(engine):
    table = torch.zeros(7)
    env = returning(lambda state, reward, over: (state, table[reward.long()], over))
    with pytest.raises(rf.EnvError, match="step 6: IndexError"):
        rf.train(quick(env, {"rollout_length": 16}, env_args={"length": 9}, engine=engine))


@pytest.mark.parametrize(
    ("env", "max_steps", "message"),
    [
        *((Count, it, "max_steps should be a positive integer") for it in (0, -1, 2.5, "5")),
        (faulty(observe=rf.TensorEnv.observe), None, "needs the method observe"),
    ],
)
def test_a_wrong_definition_is_refused(env, max_steps, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.train(quick(env, env_args={"max_steps": max_steps}))


def test_an_env_that_cannot_be_captured_runs_eagerly_after_a_warning(caplog):
    env = returning(lambda state, reward, over: (state, reward * reward.max().item(), over))
    metrics = rf.train(quick(env, steps=32)).metrics[-1]
    assert (metrics["engine"], metrics["episode_return"]) == ("eager", 14)
    assert "acting in the env runs in eager PyTorch" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"workers": 1}, {"wrappers": ["ClipAction"]}], ids=str)
def test_what_does_not_apply_is_refused(settings):
    with pytest.raises(rf.SettingsError, match=f"{next(iter(settings))}: .*TensorEnv"):
        rf.train(quick(Count, **settings))
