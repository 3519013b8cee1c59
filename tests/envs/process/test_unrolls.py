"""Workers that act for themselves, with a copy of the policy's tape."""

import math
import re
import time
from pathlib import Path

import numpy as np
import pytest

import reinforge as rf
from reinforge.capture import function
from reinforge.envs.process.workers import WorkerEnvs
from reinforge.training.stages import collector
from tests.support import descendants, quick, replayed, same_weights, stop_halfway, transitions, watch_tables
from tests.toys import Counter, Flaky, Maze

pytestmark = pytest.mark.slow
LONG = {"rollout_length": 64, "minibatch_size": 64}


@pytest.fixture(autouse=True)
def unrolled(monkeypatch):
    """The number of steps in each unroll that workers were asked for."""
    before, steps, unroll = descendants(), [], WorkerEnvs.unroll
    monkeypatch.setattr(WorkerEnvs, "unroll", lambda *given: steps.append(given[-1]) or unroll(*given))
    yield steps
    assert [it for it in descendants() if it not in before] == []


@pytest.fixture(autouse=True)
def _checks_grow_rarer_at_any_speed(monkeypatch):
    """An unroll ends at the tape's next check, and a pause between two checks would bring all later ones forward."""
    monkeypatch.setattr("reinforge.capture.spot_checks._GAP_PER_CHECK", math.inf)


class Centred(rf.Exploration):
    def forward(self, distribution, situation):
        chosen = distribution.sample(situation.noise)
        offset = situation.inputs["observation"].mean()
        return {"action": chosen["action"] + offset, "log_prob": distribution.log_prob(chosen)}


SHORT_PENDULUM = {"env": "Pendulum-v1", "env_args": {"max_episode_steps": 9}}
EXPERIMENTS = {
    "memory": lambda **it: quick(**SHORT_PENDULUM, algorithm=LONG, network={"memory": "gru"}, **it),
    "masks": lambda **it: quick(Maze, LONG, **it),
    "connectors": lambda **it: quick(algorithm=LONG, connectors=[{"name": "frame_stack", "frames": 3}], **it),
    "replay": lambda **it: replayed(
        **SHORT_PENDULUM,
        algorithm={"name": "td3", "rollout_length": 64, "replay_capacity": 500, "exploration": "ornstein_uhlenbeck"},
        **it,
    ),
}


def test_one_check_that_disagrees_as_a_near_tie_may_does_not_stop_an_unrolling_run(monkeypatch):
    experiment = quick(algorithm=LONG, steps=512, engine="captured")
    plain, checks, compare = rf.train(experiment), iter(["a tie"]), function.numeric_difference
    monkeypatch.setattr(function, "numeric_difference", lambda *given: next(checks, None) or compare(*given))
    assert same_weights(rf.train(experiment).policy(), plain.policy()) and next(checks, None) is None


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_unrolls_give_the_bits_of_single_steps_and_resume_exactly(name, unrolled, monkeypatch):
    sizes = {"num_envs": 5, "steps": 1280}
    alone = rf.train(EXPERIMENTS[name](**sizes))
    helped = rf.resume(stop_halfway(EXPERIMENTS[name](**sizes, workers=2)))
    assert sum(unrolled) > 150
    monkeypatch.setattr(collector, "unroller_for", lambda *_: None)
    stepwise = rf.train(EXPERIMENTS[name](**sizes))
    for run in (alone, helped):
        assert same_weights(run.policy(), stepwise.policy())
        assert [row["episode_return"] for row in run.metrics] == [row["episode_return"] for row in stepwise.metrics]


def test_unrolls_give_the_same_table(unrolled, monkeypatch):
    def table(**settings):
        with rf.Trainer(quick(algorithm=LONG, num_envs=3, network={"memory": "lstm"}, **settings)) as trainer:
            tables = watch_tables(trainer)
            trainer.iterate(), trainer.iterate()
        return tables[1].columns

    helped = table(workers=3)
    monkeypatch.setattr(collector, "unroller_for", lambda *_: None)
    np.testing.assert_equal(helped, table())
    assert max(unrolled) > 30


def test_a_policy_that_mixes_the_envs_rows_acts_in_the_trainer(unrolled):
    alone, helped = (
        rf.train(quick(**SHORT_PENDULUM, algorithm=LONG | {"exploration": Centred}, workers=it)) for it in (0, 2)
    )
    assert same_weights(alone.policy(), helped.policy())
    assert unrolled == []


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise", "step 101: RuntimeError"), ("exit", "exited with code 3"), ("hang", "env_timeout")]
)
def test_a_worker_that_fails_in_an_unroll_is_replaced_and_the_others_keep_their_steps(fault, cause, caplog):
    env_args = {"fault": fault, "claim": str(Path("claim").absolute()), "at": 100, "length": 7}
    with rf.Trainer(quick(Flaky, LONG, env_args=env_args, workers=2, env_timeout=3)) as trainer:
        tables = watch_tables(trainer)
        metrics = [trainer.iterate() for _ in range(3)]
    assert re.search(rf"failed and is replaced: .*{cause}", caplog.text, re.DOTALL)
    gained = np.diff([0, *(it["steps"] for it in metrics)]).tolist()
    assert (metrics[-1]["restarts"], gained[0], gained[2]) == (1, 128, 128)
    assert 64 <= gained[1] < 100
    # The last observation that the failed worker sent is lost with it.
    assert sum(gained) - sum(len(transitions(table)) for table in tables) in (0, 1)
    assert {after - before for table in tables for before, _, after, _ in transitions(table)} == {1}
    assert metrics[-1]["episode_length"] == 7


def test_envs_that_fail_sooner_than_a_rollout_ends_still_give_most_of_their_steps():
    experiment = quick(Flaky, LONG, env_args={"fault": "raise", "at": 50}, workers=1, num_envs=1, max_restarts=99)
    with rf.Trainer(experiment) as trainer:
        metrics = [trainer.iterate() for _ in range(4)]
    assert metrics[-1]["steps"] > 180


def test_the_timeout_is_for_one_step_and_not_for_an_unroll(unrolled):
    class Slowing(Counter):
        def step(self, action):
            time.sleep(0.04 * (self.clock >= 64))
            return super().step(action)

    with rf.Trainer(quick(Slowing, LONG, workers=1, num_envs=1, env_timeout=1)) as trainer:
        metrics = [trainer.iterate() for _ in range(2)]
    assert (metrics[-1]["restarts"], metrics[-1]["steps"]) == (0, 128)
    assert unrolled[-1] > 50


def test_nan_in_an_unroll_stops_the_run():
    with pytest.raises(rf.EnvError, match="env 0, step 101: reward is nan"):
        rf.train(quick(Flaky, LONG, env_args={"fault": "nan", "at": 100}, workers=2))
