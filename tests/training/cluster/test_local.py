"""On one local Ray, which the tests share."""

import functools
import os
import re
import shutil
import signal
import sys
import types
from contextlib import suppress
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from torch import nn

import reinforge as rf
from examples.reinforce import Reinforce
from reinforge.data.table import concatenate_tables
from reinforge.learner import Progress
from reinforge.presets import PRESETS
from reinforge.tools.sweep.sweep import Sweep, opened, run_sweep
from reinforge.training.cluster.actors import ActorHandle
from reinforge.training.cluster.session import connected
from tests.games import Chase
from tests.language_toys import talking, tiny_model
from tests.learner.test_losses import PredictNext
from tests.own_parts import TwoLayers
from tests.support import (
    descendants,
    learner_of,
    on_cue,
    quick,
    replayed,
    same_weights,
    stop_halfway,
    table_of,
    transitions,
    watch_tables,
)
from tests.tensor_toys import Count
from tests.toys import Counter, Flaky, Patience, Port, RacedDevice, SharedCue

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


@pytest.fixture(scope="module", autouse=True)
def _ray():
    under_uv = mock.patch("ray._private.runtime_env.uv_runtime_env_hook._get_uv_run_cmdline", lambda: ["uv", "run"])
    with under_uv, connected("local"):
        yield


def test_under_uv_run_the_actors_get_no_copy_of_the_working_folder():
    import ray

    assert set(ray.get_runtime_context().runtime_env) == {"env_vars"}


class InBfloat16(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.full((4,), 3e38, dtype=torch.bfloat16))

    def forward(self, observation):
        # An assert would lead the guards of a captured function through all of pytest.
        if self.scale.dtype != torch.bfloat16:
            raise TypeError(self.scale.dtype)
        return observation * (self.scale.float() / 3e38)


def test_bfloat16_tensors_and_the_reward_unit_cross_between_actors():
    def paid():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 2**20 * reward)

    run = rf.train(replayed(paid, network={"encoder": InBfloat16}, cluster={"learners": 2}, steps=64))
    policy = run.policy()
    assert policy.body.encoder.custom.scale.equal(InBfloat16().scale)
    assert policy.reward_unit == run.metrics[-1]["reward_unit"] == 2**20


def pid_of(actor):
    import ray

    return ray.get(actor._handle.__ray_call__.remote(lambda _: os.getpid()))


def kill(actor):
    """Ray's own `kill` returns before the actor has ended, which may then still answer a call."""
    psutil.Process(pid_of(actor)).kill()


def test_two_learners_on_unequal_shards_equal_one_on_the_union_even_if_one_is_lost(caplog):
    algorithm = {"minibatch_size": 1024, "epochs": 3, "normalize_values": True, "learning_rate": 1e-2}
    with rf.Trainer(quick("Pendulum-v1", algorithm, num_envs=3)) as one:
        expected = [one.iterate() for _ in range(2)][-1]
    with rf.Trainer(quick("Pendulum-v1", algorithm, num_envs=3, cluster={"learners": 2})) as two:
        two.iterate()
        kill(two._loop.stages.updater._actors[1])
        found = two.iterate()
    assert (found["restarts"], "learner 1 failed and is replaced" in caplog.text) == (1, True)
    torch.testing.assert_close(
        two.policies["default"].state_dict(), one.policies["default"].state_dict(), atol=1e-5, rtol=1e-5
    )
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)
    assert found["engine"] == "captured"


def test_large_optimizers_travel_for_checkpoints_and_learners_that_stay_away_leave_one():
    import ray

    def reservations():
        return [group["state"] for group in ray.util.placement_group_table().values()]

    def steps_in(states):
        return states[0]["default"]["optimizers"]["0.count"].max()

    algorithm = {"minibatch_size": 1024, "epochs": 1}
    experiment = quick("Pendulum-v1", algorithm, network={"hidden": [256, 256]}, engine="eager")
    with rf.Trainer(experiment) as one:
        one.iterate()
        expected = learner_of(one).state_dict()["optimizers"]
    with rf.Trainer(experiment.changed(cluster={"learners": 2, "learner_cpus": 0.25})) as two:
        learners = two._loop.stages.updater
        two.iterate()
        assert steps_in(learners._states) == 0
        two.save()
        torch.testing.assert_close(learners._states[0]["default"]["optimizers"], expected, atol=1e-5, rtol=1e-3)
        two.iterate()
        learners._settings = learners._settings.model_copy(update={"start_timeout": 0})
        kill(learners._actors[1])
        with pytest.raises(rf.EnvError, match=r"cluster\.start_timeout\. The last good checkpoint is .*64"):
            two.iterate()
        # No waiting runner could have taken the learners' room while they restarted.
        assert reservations().count("CREATED") == 1
    assert set(reservations()) == {"REMOVED"}
    with rf.Trainer.fork(two.run_dir, cluster=None) as fork:
        assert same_weights(fork.policies["default"], two.policies["default"])
        assert steps_in(fork._loop.stages.updater.states()) == 1


def test_a_run_whose_head_does_not_answer_saves_and_stops(monkeypatch):
    import ray

    from reinforge.training.cluster import head

    with rf.Trainer(quick(cluster={"runners": 1}, engine="eager")) as trainer:
        trainer.iterate()
        silent = mock.Mock(address="there", **{"check_alive.side_effect": ray.exceptions.RpcError("timed out")})
        monkeypatch.setattr(head, "internal_kv", mock.Mock(internal_kv_get_gcs_client=lambda: silent))
        monkeypatch.setattr(head, "_contact", functools.cache(head._contact.__wrapped__))
        trainer.save()
        with pytest.raises(rf.EnvError, match=r"head at there does not answer\. The last good checkpoint is .*32"):
            trainer.iterate()
    assert same_weights(rf.load(trainer.run_dir), trainer.policies["default"])


def test_the_store_tells_nccl_which_keys_are_set_and_a_local_nccl_keeps_to_loopback():
    from reinforge.training.cluster.remote import _RayStore

    own = _RayStore("checked")
    # This calls it from C++, as NCCL does.
    store = torch.distributed.PrefixStore("nccl", own)
    store.set("first", "1")
    assert [store.check(keys) for keys in (["first"], ["first", "second"])] == [True, False]
    assert os.environ["NCCL_SOCKET_IFNAME"] == "lo"


def test_dreamer_runs_on_a_runner_and_two_learners_that_resume_with_the_same_bits():
    own = {"name": "dreamer", "minibatch_size": 16, "sequence_length": 4, "imagined_starts": 2, "horizon": 2}
    own |= {"warmup_steps": 16, "steps_per_update": 2, "learning_rate": 0.03, "optimizer": "adam"}
    settings = {"num_envs": 2, "steps": 96, "engine": "eager", "cluster": {"runners": 1, "learners": 2}}
    experiment = rf.Experiment(env="Pendulum-v1", algorithm=own, **settings)
    whole = rf.train(experiment)
    assert whole.metrics[-1]["return_scale"] > 1
    assert same_weights(whole.policy(), rf.resume(stop_halfway(experiment)).policy())


def swung_back(observations, actions):
    return observations * np.float32([1, -1, -1]), -actions


def test_two_learners_share_one_adaptive_rate_and_mirror_and_smooth_as_one_does():
    algorithm = {"minibatch_size": 1024, "desired_kl": 0.01, "mirror": swung_back, "losses": "smooth"}
    experiment = quick("Pendulum-v1", algorithm, num_envs=3, steps=192)
    one = rf.train(experiment)
    two = rf.resume(stop_halfway(experiment.changed(cluster={"learners": 2})))
    rates = [[row["learning_rate"] for row in run.metrics] for run in (one, two)]
    assert rates[0] == rates[1]
    assert len(set(rates[0])) > 2
    for found, expected in zip(two.policy().parameters(), one.policy().parameters(), strict=True):
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


class Probe(rf.Algorithm):
    """The mean gradient of a shard is its mean reward. A negative reward changes a weight behind the learner's back."""

    max_grad_norm: float | None = None

    def build(self, learner):
        return ProbeObjective(learner)


class ProbeObjective(rf.Objective):
    def __init__(self, learner):
        super().__init__(learner)
        self.minimize = learner.minimizer(self.loss, [self.policy], 0.1)

    def loss(self, minibatch):
        return (self.policy.head.output.bias[0] * minibatch["reward"]).mean(), {}

    def update(self, table):
        if table["reward"].min() < 0:
            self.policy.head.output.bias.data += 1
        self.minimize(table.gather(["reward", "valid"], np.flatnonzero(table.trainable)))


def shard(world, seen, reward):
    count = len(seen) + 1
    columns = {"observation": np.float32([*seen, 99])[:, None], "reward": np.full(count, reward, np.float32)}
    return table_of(
        [world] * count, world=[world] * count, valid=[True] * count, **columns, **{"return": [0.0] * count}
    )


def test_gradients_and_statistics_merge_by_their_counts():
    def learn(trainer, *shards):
        return trainer._loop.stages.updater.learn({"default": concatenate_tables(shards)}, Progress(0, 0, 0))

    def statistics(policy):
        (moments,) = policy.connectors.connectors[0].moments
        return moments.count.item(), moments.mean.item(), moments.variance.item()

    settings = {"env": "tests.toys:Counter", "algorithm": Probe(), "cluster": {"learners": 2}}
    with rf.Trainer(settings) as trainer:
        learn(trainer, shard(0, [0, 2], 1), shard(1, [4, 6], 1))
        assert statistics(trainer.policies["default"]) == (4, 3, 5)
        learn(trainer, shard(0, [], 1))
        assert statistics(trainer.policies["default"]) == (4, 3, 5)
        trainer.save()
    with rf.Trainer.resume(trainer.run_dir) as trainer:
        assert statistics(trainer.policies["default"]) == (4, 3, 5)
        assert learn(trainer, shard(0, [0, 0, 0], 1), shard(1, [0], 5))["grad_norm"] == 2

        alone = learn(trainer, shard(1, [0], 5))
        assert alone["grad_norm"] == 5
        assert alone["mean_weight"][0] == alone["mean_weight"][1]

        with pytest.raises(rf.TrainingError, match="drifted apart"):
            learn(trainer, shard(0, [0], -1), shard(1, [0], 1))


def test_a_users_algorithm_trains_captured_on_two_learners_that_use_only_loopback():
    settings = {"env": "CartPole-v1", "algorithm": Reinforce(), "cluster": {"learners": 2}, "engine": "captured"}
    with rf.Trainer(settings | {"steps": 30_000}) as trainer:
        trainer.train()
        sockets = []
        for process in descendants():
            # Ray ends its idle workers at any time.
            with suppress(psutil.NoSuchProcess):
                sockets += process.net_connections()
    addresses = {end.ip for it in sockets for end in (it.laddr, it.raddr) if end}
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    run = rf.Run(trainer.run_dir)
    assert run.evaluate().mean_return > 150
    first, second = run.metrics[-1]["mean_weight"]
    assert first == second


def test_so_it_does_for_several_policies_beside_one_with_replay():
    dqn = {
        "algorithm": {"name": "dqn", "warmup_steps": 500, "steps_per_update": 32, "learning_rate": 0.02},
        "network": {"hidden": [8]},
    }
    policies, cluster = {"cat_0": {}, "cat_1": {}, "mouse": dqn}, {"learners": 2}
    run = rf.train(
        Chase, "examples.reinforce:Reinforce", policies=policies, cluster=cluster, steps=8000, engine="captured"
    )
    assert run.evaluate().mean_return == 3
    assert all(len(set(run.metrics[-1][f"{name}/mean_weight"])) == 1 for name in policies)


@pytest.mark.parametrize(
    "experiment",
    [
        quick("classic/tictactoe-v3", self_play=True, network={"memory": "gru"}, cluster={"runners": 2}),
        replayed("Pendulum-v1", "sac", cluster={"learners": 2}),
    ],
    ids=["runners", "learners"],
)
def test_a_synchronous_run_resumes_exactly(experiment):
    with rf.Trainer(experiment) as trainer:
        trainer.train(until=experiment.steps // 2)
        shutil.copytree(trainer.run_dir, "halfway")
        trainer.train()
    assert same_weights(rf.load(trainer.run_dir), rf.resume("halfway").policy())


def test_batch_statistics_added_losses_and_an_eager_optimizer_stay_in_step_on_two_learners():
    algorithm = {"name": "crossq", "optimizer": "RAdam", "losses": PredictNext, "policy_delay": 1}
    experiment = replayed("Pendulum-v1", algorithm, steps=128, cluster={"learners": 2})
    with rf.Trainer(experiment) as trainer:
        trainer.train(until=64)
        shutil.copytree(trainer.run_dir, "halfway")
        trainer.train()
        actors = trainer._loop.stages.updater._actors
        first, second = (ActorHandle.answer(it.ask("states"))[0]["default"]["objective"] for it in actors)
        assert trainer.policies["default"].actor().decide([1, 0, 0]).value is not None
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert {"critics.networks.0.1.running_mean", "added_losses.0.layer.weight"} <= first.keys()
    assert same_weights(rf.load(trainer.run_dir), rf.resume("halfway").policy())


def test_a_dataset_trains_on_two_learners(monkeypatch):
    rf.train(quick(Patience, {"learning_rate": 0}, steps=32)).record("walks", 200, explore=True)
    # The actors learn of a registered name, and are not troubled by one whose module they cannot import.
    rf.register("encoder", "as_it_is")(torch.nn.Identity)
    monkeypatch.setitem(sys.modules, "only_here", stray := types.ModuleType("only_here"))
    stray.Stray = rf.register("encoder", "stray")(type("Stray", (), {"__module__": "only_here"}))
    algorithm, network = {"name": "iql", "minibatch_size": 32, "tau": 0.1}, {"encoder": "as_it_is", "hidden": [16]}
    run = rf.train(Patience, algorithm, dataset="walks", network=network, cluster={"learners": 2}, steps=750)
    assert run.evaluate().mean_return == 5
    assert len(set(run.metrics[-1]["mean_weight"])) == 1


@pytest.mark.parametrize(("fault", "cause"), [("raise", "fell over.*toys.py"), ("hang", "env_timeout.*toys.py")])
def test_a_runner_that_fails_is_replaced(fault, cause, caplog):
    env_args = {"fault": fault, "claim": str(Path("claim").absolute())}
    with rf.Trainer(quick(Flaky, env_args=env_args, cluster={"runners": 1}, env_timeout=3)) as trainer:
        tables = watch_tables(trainer)
        assert trainer.iterate()["restarts"] == 1
    assert re.search(rf"runner 0 .*failed and is replaced: .*{cause}", caplog.text, re.DOTALL)
    assert [after - before for before, _, after, _ in transitions(tables[0])] == [1] * 32


def test_a_runners_curriculum_goes_on_from_the_last_checkpoint_after_its_loss():
    class Rising(Counter):
        level = 0

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.clock // 16 + self.level, *rest

    with rf.Trainer(quick(Rising, num_envs=1, cluster={"runners": 1})) as trainer:
        tables = watch_tables(trainer)
        trainer.set_env(level=100)
        trainer.train(until=32)
        trainer.save()
        trainer.set_env(level=200)
        kill(trainer._loop.stages.collector._runners[0].actor)
        trainer.iterate()
    assert tables[-1]["reward"].max() == 203


def test_workers_inside_a_runner_count_their_restarts_and_nan_stops():
    env_args = {"fault": "exit", "claim": str(Path("claim").absolute())}
    assert rf.train(quick(Flaky, env_args=env_args, cluster={"runners": 1}, workers=2)).metrics[-1]["restarts"] == 1
    with pytest.raises(rf.EnvError, match="step 7: reward is nan"):
        rf.train(quick(Flaky, env_args={"fault": "nan"}, cluster={"runners": 1}))


@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [("impala", 20_000), ("appo", 30_000), ({"name": "dqn", "warmup_steps": 300}, 5000)],
    ids=str,
)
def test_asynchronous_training_learns_within_its_lag(algorithm, steps):
    cluster = {"runners": 2 if algorithm == "impala" else 1, "asynchronous": True, "max_lag": 3, "queue": 2}
    run = rf.train(Patience, algorithm, cluster=cluster, network={"hidden": [32]}, steps=steps, engine="captured")
    assert run.evaluate().mean_return == 5
    assert 1 <= max(row["lag"] for row in run.metrics) <= 3


def test_stale_rollouts_are_dropped_and_a_runner_past_the_limit_stops_the_run():
    cluster = {"runners": 1, "asynchronous": True, "max_lag": 1, "queue": 3}
    experiment = quick(Flaky, {"name": "appo"}, env_args={"fault": None}, cluster=cluster, max_restarts=0, steps=10**4)
    with rf.Trainer(experiment) as trainer:
        rows = [trainer.iterate() for _ in range(3)]
        # Three rollouts were ordered with the first weights, and the last of them is two updates old.
        assert [(row["lag"], row["dropped_rollouts"]) for row in rows[:2]] == [(0, 0), (1, 0)]
        assert rows[2]["lag"] <= 1 <= rows[2]["dropped_rollouts"]
        trainer.set_env(fault="raise", clock=0)
        with pytest.raises(rf.EnvError, match=r"(?s)max_restarts \(0\) are used up.*fell over.*last good checkpoint"):
            trainer.train()


def test_evaluation_on_its_own_runner_gives_what_it_would_in_place():
    evaluation = {"every": 96, "episodes": 3}
    here, there = (
        rf.train(quick(evaluation=evaluation)),
        rf.train(quick(evaluation=evaluation | {"runners": 1}, cluster={})),
    )
    rows = [[it for row in run.metrics for it in (*row.get("earlier_evaluations", ()), row)] for run in (here, there)]
    results = [
        {it["evaluation_steps"]: it["evaluation_return"] for it in own if "evaluation_steps" in it} for own in rows
    ]
    assert results[0] == results[1]
    assert same_weights(here.policy(checkpoint="best"), there.policy(checkpoint="best"))


def test_an_evaluator_scores_the_best_checkpoint_again_under_edited_settings():
    evaluation = {"every": 32, "episodes": 1, "runners": 1}
    run = rf.train(quick(Counter, env_args={"length": 5}, steps=32, engine="eager", evaluation=evaluation, cluster={}))
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("length: 5", "length: 2"))
    # Every policy now scores 2, so none would reach the stored 5.
    assert rf.resume(run.path, steps=64).metrics[-1]["evaluation_return"] == 2
    assert (run.path / "checkpoints/best-64").is_dir()


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ({"runners": 1, "runner_gpus": 64}, "no room for a runner with 0 CPUs and 64 GPUs"),
        ({"learners": 2, "learner_cpus": 5000}, "no room for a learner"),
        ({"runners": 1, "runner_cpus": 5000}, "no room for a runner with 5000 CPUs"),
        ({"learners": 1, "learner_gpus": 64}, "no room for a learner with 0 CPUs and 64 GPUs"),
        ({"learners": 2, "learner_gpus": 0.5, "autoscaling": True}, "two learners may get the same GPU"),
        ({"learners": 1, "learner_gpus": 0.5, "learner_cpus": 5000}, "no room for a learner"),
        ({"runners": 1, "asynchronous": True}, "APPO, IMPALA"),
        ({"learners": 1, "asynchronous": True}, "needs cluster.runners"),
        ({}, "nothing to run"),
        ({"learners": 1, "runner_gpus": 1}, "cluster.runner_gpus: needs cluster.runners"),
    ],
)
def test_what_can_never_work_is_an_error(cluster, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.train(quick(cluster=cluster))


def test_a_sweep_runs_on_ray_and_its_runs_come_back():
    resolved = Sweep(
        {"env": "tests.toys:Counter", "steps": 32, "num_envs": 8, "algorithm": {"rollout_length": 4}},
        {"env_args.length": [2, 5]},
        {},
        2,
    )
    assert [it.scores for it in run_sweep(resolved, Path("out"), 1, None, 2, "local")] == [[5], [2]]
    parent = Path("out/trial-001/seed-0")
    assert rf.Run(parent).evaluate(1).returns == [5]
    with opened({}, Path("forks"), 1, "local") as (_, run):
        run({"steps": 128, "env_args": {"length": 3}}, Path("child"), 1, parent=parent, until=64)
    assert [row["steps"] for row in rf.Run("child").metrics] == [32, 64]
    assert str(parent.resolve()) in Path("child/parent.yaml").read_text()


def test_a_fork_splits_a_replay_buffer_among_learners_and_joins_it_again():
    parent = rf.train(replayed(algorithm={"name": "dqn", "replay_capacity": 400}, steps=64, engine="eager"))
    split = rf.fork(parent.path, steps=96, cluster={"learners": 2})
    with rf.Trainer.fork(split.path, steps=128, cluster=None) as trainer:
        assert learner_of(trainer).replay.samples.table.trainable.sum() == 96
        assert trainer.iterate()["updates"] == (112 - 32) // 8


def test_runners_and_evaluators_give_each_env_its_own_index_and_its_wrappers(tmp_path):
    def halved(env):
        return gym.wrappers.TransformReward(env, lambda _: 0.5)

    arguments = {"folder": tmp_path}
    evaluation = {"env": lambda env_index: Port(env_index, **arguments), "episodes": 3, "runners": 1, "every": 48}
    settings = {"env_args": arguments, "wrappers": [halved], "evaluation": evaluation, "cluster": {"runners": 2}}
    row = rf.train(quick(Port, num_envs=3, steps=48, **settings)).metrics[-1]
    assert (row["info/index"], row["evaluation_info/index"]) == (1, 4)
    assert row["episode_return"] == row["evaluation_return"] == 5


def test_num_envs_is_named_when_the_first_runner_loses_the_race_for_the_only_env():
    head = os.getpid()

    def make(env_index):
        # The head looks at the first env before the runners start.
        return RacedDevice(env_index, winner=0 if os.getpid() == head else 1)

    with pytest.raises(rf.EnvError, match=r"(?s)runner 0 could not start.*FileExistsError.*set num_envs=1"):
        rf.train(quick(make, num_envs=2, cluster={"runners": 2}))


def test_envs_that_runners_kept_apart_are_evaluated_one_at_a_time():
    run = rf.train(on_cue(SharedCue, num_envs=2, cluster={"runners": 2}, evaluation={"every": 3000}))
    assert run.metrics[-1]["evaluation_return"] == run.evaluate().mean_return == 10


def test_what_a_callback_changes_reaches_runners_and_learners():
    cluster = {"runners": 1, "learners": 2}
    with rf.Trainer(quick(network={"encoder": TwoLayers}, cluster=cluster)) as trainer:
        trainer.iterate()
        encoder = trainer.policies["default"].body.encoder.custom
        encoder.requires_grad_(True).scale = 0.5
        nn.init.constant_(encoder.first.weight, 1)
        metrics = trainer.iterate()
    assert 0 < (encoder.first.weight - 1).abs().max() < 0.01 and encoder.scale == 0.5
    # A runner that had acted with the old scale would be far from the learners' policy.
    assert metrics["kl"] < 1e-4 and metrics["engine"] == "captured"


def test_an_actor_that_asked_for_no_gpu_takes_none(monkeypatch):
    from reinforge.training.cluster import remote

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for given, expected in (([], False), ([0], True)):
        monkeypatch.setattr(remote.ray, "get_gpu_ids", given.copy)
        assert remote._has_gpu() == expected


def test_with_autoscaling_a_request_beyond_the_nodes_is_waited_for_until_the_timeout():
    cluster = {"runners": 1, "runner_cpus": 5000, "autoscaling": True, "start_timeout": 0.5}
    with pytest.raises(rf.ReinforgeError, match=r"runner 0 did not start within cluster\.start_timeout"):
        rf.Trainer(quick(cluster=cluster))


@pytest.mark.parametrize("name", [it for it in PRESETS if rf.preset(it).cluster])
def test_each_preset_for_a_cluster_starts_training(name):
    with rf.Trainer(rf.preset(name)) as trainer:
        assert np.isfinite(trainer.iterate()["loss"])


def test_each_runner_captures_its_own_batch_of_a_tensor_env():
    with rf.Trainer(quick(Count, num_envs=4, cluster={"runners": 2})) as trainer:
        tables = watch_tables(trainer)
        metrics = trainer.iterate()
    assert (metrics["engine"], metrics["episode_return"], metrics["episodes"]) == ("captured", 6, 20)
    assert len(set(tables[0]["stream"])) == 24 and set(tables[0]["world"]) == {0, 1, 2, 3}


def test_two_learners_update_a_language_model_as_one_does():
    algorithm, model = {"name": "grpo", "optimizer": "sgd", "learning_rate": 0.1}, tiny_model("model")
    one, two = (
        rf.train(talking(model, algorithm=algorithm, language_model={"lora_rank": 2}, steps=30, cluster=it)).policy()
        for it in (None, {"learners": 2})
    )
    assert max(it.abs().max() for name, it in one.state_dict().items() if "lora_B" in name) > 1e-3
    torch.testing.assert_close(two.state_dict(), one.state_dict(), atol=1e-6, rtol=1e-4)


def test_alphazero_searches_on_runners_and_resumes_exactly():
    algorithm = {"name": "alphazero", "simulations": 4, "rollout_length": 5, "steps_per_update": 5}
    experiment = rf.Experiment(
        env="open_spiel:tic_tac_toe",
        algorithm=algorithm | {"minibatch_size": 16},
        network={"hidden": [16]},
        num_envs=4,
        steps=80,
        checkpoint_every=10**6,
        cluster={"runners": 2, "learners": 1},
    )
    whole = rf.train(experiment)
    assert same_weights(whole.policy(), rf.resume(stop_halfway(experiment)).policy())
    env = whole.make_env()
    assert abs(whole.policy().actor().decide(env.reset()[0]["player_0"]).value) < 2
