from pathlib import Path

import numpy as np
import pytest
import torch

import reinforge as rf
from reinforge.presets.restocking import write_log
from reinforge.storage.yaml_form import read_settings
from tests.players.toys import Crew
from tests.support import command, learner_of, quick, replayed, same_weights, stop_halfway
from tests.toys import Counter


@pytest.mark.parametrize(
    "experiment", [quick(steps=128, engine="eager"), replayed(algorithm="rainbow", engine="eager")], ids=["ppo", "dqn"]
)
def test_a_fork_without_changes_equals_the_whole_run_and_leaves_its_parent_alone(experiment):
    whole, parent = rf.train(experiment), stop_halfway(experiment)
    files = {it: it.read_bytes() for it in parent.rglob("*") if it.is_file()}
    forked = rf.fork(parent)
    assert same_weights(forked.policy(), whole.policy())
    assert [row["steps"] for row in forked.metrics] == [row["steps"] for row in whole.metrics]
    assert files == {it: it.read_bytes() for it in parent.rglob("*") if it.is_file()}


def test_the_command_changes_rates_and_envs_and_names_the_parent():
    parent = rf.train(quick(Counter, steps=64, engine="eager"))
    words = "algorithm.learning_rate=0", "env_args.length=5", "num_envs=3", "--steps", "256", "--run-dir", "child"
    assert command("fork", parent.path, *words).returncode == 0
    child, origin = rf.Run("child"), read_settings(Path("child/parent.yaml"))
    assert (child.metrics[-1]["learning_rate"], child.metrics[-1]["episode_length"]) == (0, 5)
    assert same_weights(child.policy().head, parent.policy().head) and child.experiment.algorithm.epochs == 2
    assert (origin["path"], origin["steps"]) == (str(parent.path.resolve()), 64)
    assert origin["changes"].items() >= {"env_args.length": 5, "num_envs": 3, "algorithm.learning_rate": 0}.items()
    refused = command("resume", parent.path, "algorithm.learning_rate=0")
    assert refused.returncode == 2 and "Use fork" in refused.stderr


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({"algorithm": {"optimizer": {"weight_decay": 0.1}}}, True),
        ({"reset": "optimizers"}, False),
        ({"algorithm": {"optimizer": "sgd"}}, False),
    ],
)
def test_optimisers_are_kept_unless_they_are_reset_or_replaced_and_a_fork_resumes_at_once(changes, kept):
    parent = stop_halfway(replayed("Pendulum-v1", "sac", engine="eager"))
    with rf.Trainer.resume(parent) as trainer:
        critics = learner_of(trainer).objective.state_dict()
    rf.Trainer.fork(parent, run_dir="child", **changes).close()
    with rf.Trainer.resume("child") as trainer:
        learner = learner_of(trainer)
    assert trainer.steps == 96 and len(learner.replay.samples) > 96
    assert all(torch.equal(it, learner.objective.state_dict()[key]) for key, it in critics.items() if "critics" in key)
    assert any(it.any() for key, it in learner.state_dict()["optimizers"].items() if "mean" in key) == kept


@pytest.mark.parametrize(
    "changes",
    [
        {"num_envs": 3},
        {"algorithm": {"replay_capacity": 60}},
        {"algorithm": {"replay_capacity": 500, "prioritized": True}},
    ],
)
def test_replay_keeps_only_real_transitions_and_the_new_pace_starts_now(changes):
    stacked = {"connectors": [{"name": "frame_stack", "frames": 2}], "env_args": {"length": 4}}
    parent = stop_halfway(replayed(Counter, engine="eager", steps=256, **stacked))
    changes = changes | {"algorithm": changes.get("algorithm", {}) | {"steps_per_update": 2}}
    with rf.Trainer.fork(parent, **changes) as trainer:
        table = learner_of(trainer).replay.samples.table
        assert len(table) == min(100, table.capacity)
        assert trainer.iterate()["updates"] == (128 - 32) // 8 + (trainer.steps - 128) // 2
    rows = np.flatnonzero(table.trainable)
    now, then = (table.gather(["observation"], it)["observation"][:, -1] for it in (rows, table["next"][rows]))
    assert len(rows) > 40 and (then == now + 1).all()


def test_a_smaller_buffer_keeps_the_newest_trajectories_of_a_line_of_forks():
    first = rf.train(replayed(Counter, {"name": "dqn", "replay_capacity": 999}, env_args={"length": 2}, engine="eager"))
    with rf.Trainer.fork(first.path, steps=320, seed=1) as second:
        second.set_env(length=8)
        second.train()
    with rf.Trainer.fork(second.run_dir, steps=400, algorithm={"replay_capacity": 90}) as trainer:
        table = learner_of(trainer).replay.samples.table
    assert (table["observation"] > 2).mean() > 0.6


def test_a_fork_with_another_seed_holds_out_the_same_episodes():
    write_log("log.csv", 30)
    parent = rf.train(dataset="log.csv", algorithm="bc", steps=1, network={"hidden": [8]}, engine="eager")
    child = rf.fork(parent.path, steps=2, seed=5, algorithm={"learning_rate": 0})
    assert child.metrics[-1]["validation_loss"] == pytest.approx(parent.metrics[-1]["validation_loss"], rel=1e-3)
    assert child.experiment.dataset.seed == 0


class Weighted(rf.Algorithm):
    weight: float = 1.0

    def build(self, learner):
        return WeightedObjective(self, learner)


class WeightedObjective(rf.Objective):
    def __init__(self, settings, learner):
        super().__init__(learner)
        self.weight = learner.schedule("weight", settings.weight)
        self.register_buffer("buffered", torch.tensor(settings.weight))
        self.decayed, self.pair, self.count = settings.weight, (settings.weight, 1), torch.zeros(())
        self.optimizer = torch.optim.SGD([torch.zeros(2, requires_grad=True)], lr=settings.weight)

    def update(self, table):
        self.learner.log("seen", self.weight * self.buffered * self.pair[0] * self.optimizer.param_groups[0]["lr"])
        self.decayed, self.count = self.decayed / 2, self.count + 1
        self.learner.log("decayed", self.decayed)
        self.learner.log("count", self.count)


def test_restored_state_undoes_neither_a_users_rate_nor_an_envs_argument():
    with rf.Trainer(rf.Experiment(env=Counter, algorithm=Weighted(rollout_length=16), num_envs=2)) as trainer:
        trainer.set_env(length=2)
        trainer.iterate()
    with rf.Trainer.fork(trainer.run_dir, algorithm={"weight": 3}, env_args={"length": 4}) as forked:
        metrics = [forked.iterate() for _ in range(7)][-1]
    assert (metrics["seen"], metrics["decayed"], metrics["count"], metrics["episode_length"]) == (81, 3 / 2**7, 8, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network": {"activation": "tanh"}}, "network.activation: a fork keeps .* init_from"),
        ({"algorithm": "td3"}, "algorithm.name: a fork keeps"),
        ({"algorithm": {"initial_temperature": 0.1}}, "algorithm.initial_temperature: a fork keeps"),
        ({"algorithm": {"critics": 3}}, "cannot fork .* does not fit"),
        ({"env": "MountainCarContinuous-v0"}, "the env is not the one"),
        ({"steps": 16}, "give a larger total"),
        ({"reset": ["optimisers"]}, "Did you mean 'optimizers'"),
    ],
)
def test_what_does_not_fit_is_refused_before_a_folder_is_made(changes, message):
    parent = stop_halfway(replayed("Pendulum-v1", {"name": "sac", "warmup_steps": 24}, engine="eager", steps=32))
    with pytest.raises(rf.ReinforgeError, match=message):
        rf.fork(parent, run_dir="child", **changes)
    assert not Path("child").exists()


class Pays(Counter):
    """One step, which pays 1 for the action at which `prizes` is 1."""

    def __init__(self, prizes):
        super().__init__(length=1)
        self.prizes = prizes

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.prizes[action]), *rest


@pytest.mark.slow
@pytest.mark.parametrize("form", [list, np.array])
def test_a_fork_into_another_task_does_not_learn_from_the_old_ones_steps(form):
    algorithm = {"name": "dqn", "replay_capacity": 10_000, "learning_rate": 1e-2, "steps_per_update": 2}
    parent = rf.train(replayed(Pays, algorithm, env_args={"prizes": form([1, 0])}, steps=1600))
    assert parent.evaluate(1).returns == [1]
    assert rf.fork(parent.path, steps=2000, env_args={"prizes": form([0, 1])}).evaluate(1).returns == [1]
    with rf.Trainer.fork(parent.path, steps=2000, env_args={"prizes": form([1, 0])}) as unchanged:
        assert len(learner_of(unchanged).replay.samples) == 3202


def test_a_fork_into_another_task_does_not_wait_for_its_parents_best_score():
    watched = {"evaluation": {"every": 32, "episodes": 1}, "callbacks": [{"name": "no_improvement", "evaluations": 2}]}
    parent = rf.train(quick(Counter, env_args={"length": 5}, steps=64, **watched))
    assert rf.fork(parent.path, steps=640).metrics[-1]["steps"] == 96
    assert rf.fork(parent.path, steps=640, env_args={"length": 2}).metrics[-1]["steps"] == 160


def test_a_fork_plays_against_the_fixed_agent_that_it_names():
    small = {"steps": 32, "engine": "eager", "network": {"hidden": [4]}}
    first, second = (rf.train(quick(Crew, seed=seed, **small)) for seed in (1, 2))
    parent = rf.train(quick(Crew, policies={"right": {"frozen": first.path}}, **small))
    forked = rf.fork(parent.path, steps=64, policies={"right": {"frozen": second.path}})
    assert same_weights(forked.policy("right"), second.policy("right"))
    with rf.Trainer.fork(parent.path, steps=64, policies={"right": "random"}) as trainer:
        assert list(trainer.policies) == ["left"]
    with pytest.raises(rf.CheckpointError, match="had the policies left, and now has left, right"):
        rf.fork(parent.path, steps=64, policies={"right": {}})


def test_a_new_teacher_is_refused_once_it_would_not_be_asked():
    imitation = {"steps": 16, "fade": 16}
    parent = rf.train(quick(Counter, teacher="random", imitation=imitation, steps=32, engine="eager"))
    with pytest.raises(rf.SettingsError, match=r"teacher: would have no effect.*at step 32.*imitation\.steps"):
        rf.fork(parent.path, steps=64, teacher=lambda seen: 0)
    forked = rf.fork(parent.path, steps=64, teacher=lambda seen: 0, imitation={"steps": 64})
    assert "imitation_loss" in forked.metrics[-1]
    config = parent.path / "config.yaml"
    config.write_text(config.read_text().replace("teacher: random", "teacher: gone:<lambda>"))
    assert rf.fork(parent.path, steps=64, teacher=lambda seen: 0).metrics[-1]["steps"] == 64
