"""A run keeps to the data that it began with, and to its held-out episodes."""

from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import reinforge as rf
from reinforge.data.datasets import decision_log
from reinforge.data.datasets.decision_log import DecisionLog, Entry, Outcome
from reinforge.spaces import AgentSpec
from reinforge.spaces.learned_from import LearnedFrom
from reinforge.training.dataset import DatasetConfig
from tests.support import learner_of, quick

SMALL = {"algorithm": {"name": "bc", "rollout_length": 1}, "network": {"hidden": [4]}, "engine": "eager", "steps": 1}
TABLE = "obs,action,reward\n" + "".join(f"{row},{row % 2},1\n" for row in range(40))
ONE_STEP = {"path": "log.csv", "one_step": True}


def log_decisions(numbers, rewarded=None, prefix="id"):
    """Each decision is an episode, and its observation is its number."""
    agent = AgentSpec(observation_space=spaces.Box(0, 999, (1,)), action_space=spaces.Discrete(2))
    entries = [Entry(f"{prefix}{at}", None, "", [at], None, {"action": at % 2}, 0.5) for at in numbers]
    with closing(DecisionLog(Path("log.sqlite"), agent)) as log:
        log.write(entries, [Outcome(f"{prefix}{at}", at) for at in (numbers if rewarded is None else rewarded)])


def held_out_by(trainer):
    with trainer:
        trainer.train()
        data = learner_of(trainer).dataset
        return set(data.table["observation"][data.validation, 0].astype(int).tolist())


@pytest.mark.parametrize(
    "changed", [TABLE.replace("7,1,1", "7,0,1"), TABLE.replace("7,1,1", "7,1,2"), TABLE + "40,0,1\n", TABLE[:-7]]
)
def test_a_table_that_has_changed_is_refused_on_resuming_but_may_start_a_new_run(changed):
    Path("log.csv").write_text(TABLE)
    rf.train(dataset=ONE_STEP, run_dir="run", **SMALL)
    Path("log.csv").write_text(changed)
    with pytest.raises(rf.DatasetError, match=r"log\.csv has changed since the run learned from it.*init_from"):
        rf.resume("run", steps=2)
    assert rf.train(dataset=ONE_STEP, init_from="run", **SMALL).metrics[-1]["steps"] == 1


def test_a_run_that_starts_from_another_holds_out_the_same_episodes_of_their_data():
    Path("log.csv").write_text(TABLE)
    first = held_out_by(rf.Trainer(SMALL | {"dataset": ONE_STEP, "run_dir": "run"}))
    assert held_out_by(rf.Trainer(SMALL | {"dataset": ONE_STEP, "seed": 1})) != first
    assert held_out_by(rf.Trainer(SMALL | {"dataset": ONE_STEP, "seed": 1, "init_from": "run"})) == first


def sides(dataset, **settings):
    """The observations of the rows that are learned from, and of those held out."""
    with rf.Trainer(SMALL | {"dataset": dataset} | settings) as trainer:
        trainer.train()
        table, *parts = learner_of(trainer).dataset
        return [table["observation"][rows, 0].tolist() for rows in parts]


@pytest.mark.parametrize("again", [40, 15])
def test_copies_stay_on_one_side_and_count_once_when_held_out(again):
    Path("log.csv").write_text(TABLE)
    _, original = sides(ONE_STEP)
    Path("log.csv").write_text(TABLE + "".join(TABLE.splitlines(keepends=True)[1 : 1 + again]))
    learned, held = sides(ONE_STEP)
    assert (len(held), held, set(learned) & set(held)) == (4, original, set())


def test_series_of_measurements_are_copies_however_often_each_occurs():
    kinds = [kind for kind in range(20) for _ in range(1 + kind % 4)]
    rows = [f"{at},{kind + step / 4},{step},1\n" for at, kind in enumerate(kinds) for step in range(2)]
    Path("log.csv").write_text("episode,obs,action,reward\n" + "".join(rows))
    learned, held = sides({"path": "log.csv", "end": None})
    assert (len(held), set(learned) & set(held)) == (4, set())


@pytest.mark.parametrize(("states", "is_random"), [(3, False), (40, False), (200, False), (5, True), (2000, True)])
def test_decisions_that_repeat_by_nature_are_split_one_by_one(states, is_random):
    random = np.random.default_rng(0)
    rows = [
        f"{state},{random.integers(2) if is_random else state % 2},1\n" for state in random.integers(0, states, 300)
    ]
    Path("log.csv").write_text("obs,action,reward\n" + "".join(rows))
    learned, held = sides(ONE_STEP, run_dir="run")
    assert (len(learned), len(held)) == (270, 30)
    assert not rf.load("run").spec.agent.learned_from.copies_together


def test_a_run_that_split_copies_keeps_its_split_and_its_estimate_leaves_them_out(monkeypatch, caplog):
    Path("log.csv").write_text(TABLE + TABLE.partition("\n")[2])
    dataset = ONE_STEP | {"validation": 0.5}
    with monkeypatch.context() as earlier:
        earlier.setattr("reinforge.training.dataset.has_copies", lambda dataset: False)
        learned, held = sides(dataset, run_dir="run")
    assert set(learned) & set(held)
    assert held_out_by(rf.Trainer.resume("run", steps=2)) == set(held)
    rf.estimate("run")
    assert f"uses the {len(set(held) - set(learned))} episodes" in caplog.text


def test_a_log_may_grow_and_get_late_rewards_but_not_be_replaced():
    log_decisions(range(100), rewarded=range(3, 100))
    before = held_out_by(rf.Trainer(SMALL | {"dataset": "log.sqlite", "run_dir": "run"}))
    log_decisions(range(100, 200), rewarded=[0, 1, 2, *range(100, 200)])
    assert rf.estimate("run").logged == pytest.approx(np.mean([*before, *range(100, 200)]), abs=1.5)
    after = held_out_by(rf.Trainer.resume("run", steps=2))
    assert (len(after), after & set(range(3, 100))) == (20, before)
    assert rf.estimate("run").logged == pytest.approx(np.mean(list(after)))

    Path("log.sqlite").unlink()
    log_decisions(range(300), prefix="other")
    with pytest.raises(rf.DatasetError, match="has changed"):
        rf.resume("run", steps=3)


def test_an_older_run_on_data_that_is_now_refused_goes_on_by_the_fork_that_the_error_names(monkeypatch):
    load = DatasetConfig.load

    def load_unidentified(config, policies, *others):
        data = load(config, policies, *others)
        (policy,) = policies.values()
        policy.spec = policy.spec.model_copy(update={"agent": policy.spec.agent.changed(learned_from=None)})
        return data

    log_decisions(range(60), rewarded=range(0, 60, 3))
    with monkeypatch.context() as older:
        older.setattr(decision_log, "_MOST_LACKING", 1)
        older.setattr(DatasetConfig, "load", load_unidentified)
        rf.train(dataset="log.sqlite", run_dir="run", **SMALL)
    with pytest.raises(rf.DatasetError, match=r"dataset\.missing_reward=0.*`fork`"):
        rf.resume("run", steps=2)
    for way, episodes in ((0, 60), ("skip", 20)):
        run = rf.fork("run", steps=2, dataset={"missing_reward": way})
        assert (run.metrics[-1]["steps"], run.policy().spec.agent.learned_from.fingerprints.episodes) == (2, episodes)


def table_of(rows):
    return "obs,action,reward\n" + "".join(f"{row},{row % 2},1\n" for row in rows)


def test_a_table_that_has_grown_keeps_its_held_out_episodes_in_a_run_that_starts_from_another():
    Path("log.csv").write_text(TABLE)
    first = held_out_by(rf.Trainer(SMALL | {"dataset": ONE_STEP, "run_dir": "first"}))
    Path("log.csv").write_text(table_of(range(60)))
    second = held_out_by(rf.Trainer(SMALL | {"dataset": ONE_STEP, "init_from": "first", "run_dir": "second"}))
    assert (second & set(range(40)), len(second)) == (first, 6)
    assert held_out_by(rf.Trainer.resume("second", steps=2)) == second


def estimated(run, dataset):
    with mock.patch("reinforge.tools.estimate.estimate_return", side_effect=EOFError) as spy, suppress(EOFError):
        rf.estimate(run, dataset)
    _, table, *_, rows = spy.call_args.args
    return set(table["observation"][rows[table.trainable[rows]], 0].astype(int).tolist())


def test_what_an_earlier_run_has_learned_from_never_counts_as_held_out():
    Path("log.csv").write_text(TABLE)
    first = held_out_by(rf.Trainer(SMALL | {"dataset": ONE_STEP, "run_dir": "first"}))
    assert held_out_by(rf.Trainer.fork("first", steps=2, dataset={"validation": 0.5}, run_dir="more")) == first
    assert held_out_by(rf.Trainer.resume("more", steps=3)) == estimated("more", None) == first
    Path("other.csv").write_text(table_of(range(100, 140)))
    rf.train(dataset=ONE_STEP | {"path": "other.csv"}, init_from="first", run_dir="other", **SMALL)
    assert estimated("other", "log.csv") == first


class Decision(gym.Env):
    observation_space = spaces.Box(0, 999, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), 1.0, True, False, {}


def test_a_policy_that_is_tuned_in_an_env_remembers_what_its_clone_has_learned_from():
    Path("log.csv").write_text(TABLE)
    first = held_out_by(rf.Trainer(SMALL | {"dataset": ONE_STEP, "run_dir": "clone"}))
    small = {"steps": 32, "engine": "eager"}
    rf.train(quick(Decision, init_from="clone", run_dir="tuned", **small))
    Path("clone").rename("moved")
    rf.resume("tuned", steps=64)
    assert estimated("tuned", ONE_STEP) == first
    # It is no clone any more, so the next run has the usual learning rate.
    with rf.Trainer(quick(Decision, init_from="tuned", **small)) as later, rf.Trainer(quick(Decision, **small)) as new:
        assert later.experiment.algorithm.learning_rate == new.experiment.algorithm.learning_rate


def test_a_tuned_policy_that_does_not_identify_its_data_is_traced_to_its_clone():
    Path("log.csv").write_text(TABLE)
    first = held_out_by(rf.Trainer(SMALL | {"dataset": ONE_STEP, "run_dir": "clone"}))
    with mock.patch.object(LearnedFrom, "inherited", return_value=None):
        tuned = rf.train(quick(Decision, init_from="clone", steps=32, engine="eager"))
    assert estimated(tuned.path, ONE_STEP) == first
