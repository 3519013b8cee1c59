"""The numbers in infos: their final values, their sums, and the scores that follow from them."""

import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import reinforge as rf
from reinforge.multiagent.contestant import Contestant
from tests.games import Comings
from tests.support import command, quick, stop_halfway
from tests.toys import Counter


class Hazard(Counter):
    """Of its three steps, the second has a cost and a violation. The reset's info is no step's."""

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"cost": 100}

    def step(self, action):
        *result, _ = super().step(action)
        middle = self.time == 2
        return *result, {"cost": float(middle), "violation": middle, "log": {"time": np.array([self.time])}}


class Sometimes(Counter):
    """Every second episode ends with these numbers, and the others with none."""

    def __init__(self, numbers):
        super().__init__()
        self.numbers = numbers

    def reset(self, *, seed=None, options=None):
        self.number = self.number + 1 if seed is None else seed
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, over, cut, _ = super().step(action)
        return observation, reward, over, cut, self.numbers if over and self.number % 2 else {}


def vector_of(mode):
    return lambda: VectorWrapper(SyncVectorEnv([Hazard] * 2, autoreset_mode=mode))


@pytest.mark.parametrize(
    "settings",
    [
        {"env": Hazard},
        pytest.param({"env": Hazard, "workers": 1}, marks=pytest.mark.slow),
        *({"env": vector_of(mode)} for mode in AutoresetMode),
    ],
    ids=["single", "workers", *(mode.value for mode in AutoresetMode)],
)
def test_a_cost_in_the_middle_of_an_episode_counts(settings):
    run = rf.train(quick(**settings, steps=32, evaluation={"metric": "-cost", "episodes": 3, "every": 64}))
    row, evaluation = run.metrics[-1], run.evaluate(3)
    assert (row["info/cost"], row["evaluation_info/cost"], evaluation.info["cost"], evaluation.score) == (1, 1, 1, -1)
    assert (row["info/log/time"], row["info_total/log/time"], row["evaluation_info_total/violation"]) == (3, 6, 1)
    assert evaluation.finals["cost"].tolist() == [0, 0, 0]
    assert evaluation.totals["log/time"].tolist() == [6, 6, 6]


@pytest.mark.slow
def test_sums_and_final_values_are_shown_apart():
    run = rf.train(quick(Hazard, steps=64))
    lines = command("evaluate", run.path).stdout.splitlines()
    assert "violation 0" in next(line for line in lines if "episode's end" in line)
    assert "cost 1, violation 1" in next(line for line in lines if "summed" in line)
    assert json.loads(command("evaluate", run.path, "--episodes", "2", "--json").stdout)["totals"]["cost"] == [1, 1]
    assert command("report", run.path).returncode == 0


def test_the_sums_of_episodes_in_progress_survive_a_resume():
    rows = rf.resume(stop_halfway(quick(Hazard, steps=64))).metrics
    assert [row["info_total/log/time"] for row in rows] == [6, 6]


def test_the_sums_of_several_agents_are_averaged():
    class Costly(Comings):
        def step(self, actions):
            return *super().step(actions)[:4], {agent: {"cost": 1} for agent in actions}

    # One agent takes 4 steps, and the other 6.
    assert rf.train(quick(Costly, steps=32)).evaluate(1).info["cost"] == 5


def test_a_metric_that_may_mean_a_sum_must_say_which():
    with pytest.raises(rf.SettingsError, match="Write info_total/violation for its sum"):
        rf.Trainer(quick(Hazard, evaluation={"metric": "-violation"}))
    for metric, score in (("-info_total/violation", -1), ("info/violation", 0)):
        assert rf.train(quick(Hazard, steps=32, evaluation={"metric": metric})).evaluate(2).score == score


@pytest.mark.parametrize("true", [True, 1.0])
def test_a_flag_that_is_given_only_when_true_is_false_in_the_other_episodes(true):
    env_args = {"numbers": {"is_success": true, "distance": 7}}
    target = {"name": "target_return", "value": 1}
    evaluation = {"metric": "is_success", "every": 48}
    experiment = quick(Sometimes, {"rollout_length": 24}, env_args=env_args, evaluation=evaluation, callbacks=[target])
    row = rf.train(experiment, steps=96).metrics[-1]
    assert (row["steps"], row["info/is_success"], row["evaluation_info/is_success"]) == (96, 0.5, 0.5)
    assert row["info/distance"] == row["evaluation_info/distance"] == 7


def test_a_flag_that_does_not_apply_to_some_episodes_is_averaged_over_the_others():
    class Graded(Sometimes):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {"correct": None, "note": None} | info

    run = rf.train(quick(Graded, env_args={"numbers": {"correct": 1.0}}, steps=32))
    assert run.evaluate().info == {"correct": 1}
    assert run.metrics[-1]["info/correct"] == 1
    assert "info/note" not in run.metrics[-1]


def test_a_success_that_never_comes_scores_zero():
    run = rf.train(quick(Sometimes, env_args={"numbers": {}}, evaluation={"metric": "is_success"}, steps=32))
    assert run.evaluate().score == run.metrics[-1]["evaluation_info/is_success"] == 0


def test_a_measurement_that_some_episodes_lack_is_no_score():
    with pytest.raises(rf.SettingsError, match="5 of 10 episodes end without 'distance'"):
        rf.Trainer(quick(Sometimes, env_args={"numbers": {"distance": 7}}, evaluation={"metric": "-distance"}))


def test_an_info_that_the_env_reuses_or_spoils_is_summed_step_by_step():
    class Reusing(gym.Wrapper):
        info = {}

        def step(self, action):
            result = super().step(action)
            self.info["cost"] = [2, np.nan, 3][self.unwrapped.time - 1]
            return *result[:4], self.info

    assert rf.train(quick(Counter, wrappers=Reusing, steps=32)).metrics[-1]["info/cost"] == 5


def test_a_time_that_no_episode_gives_any_more_does_not_count_as_0():
    class Arrival(Counter):
        arrives = True

        def step(self, action):
            *rest, _ = super().step(action)
            return *rest, {"seconds": 12.5} if Arrival.arrives else {}

    with rf.Trainer(quick(Arrival, evaluation={"metric": "-seconds", "episodes": 2}, engine="eager")) as trainer:
        Arrival.arrives = False
        with pytest.raises(rf.SettingsError, match="2 of 2 episodes end without 'seconds'"):
            trainer.iterate()


class Timed(Counter):
    """An episode ends with these numbers, unless each of its actions was 0."""

    def __init__(self, numbers):
        super().__init__()
        self.numbers, self.action_space = numbers, gym.spaces.Discrete(2)

    def reset(self, **arguments):
        self.has_moved = False
        return super().reset(**arguments)

    def step(self, action):
        observation, reward, over, cut, _ = super().step(action)
        self.has_moved |= bool(action)
        return observation, reward, over, cut, self.numbers if over and self.has_moved else {}


def test_a_finished_run_scores_an_absent_metric_as_0_only_if_the_env_shows_it_to_be_a_flag():
    evaluation = {"metric": "-event", "episodes": 2, "explore": True}
    run = rf.train(quick(Sometimes, env_args={"numbers": {"event": 1}}, evaluation=evaluation, steps=32))
    with pytest.raises(rf.SettingsError, match="2 of 2 episodes end without 'event'"):
        _ = run.evaluate(2, env_args={"numbers": {}}).score

    def standing_still(event):
        lineup = rf.Run(run.path, lambda numbers: Timed({"event": event})).lineup(None)
        lineup = replace(lineup, stand_in=Contestant(given=lambda seen: 0))
        return lineup.evaluate(lineup.evaluation_settings(None, episodes=2))

    assert standing_still(1).score == 0
    unfinished = standing_still(12.5)
    assert unfinished.mean_length == 3 and "event" not in unfinished.info
    with pytest.raises(rf.SettingsError, match="2 of 2 episodes end without 'event'"):
        _ = unfinished.score


class Lane(gym.Env):
    """It gives the flag `crash` only after 20 steps to the right, which random play never takes."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.taken = []
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.taken.append(int(action))
        info = {"crash": 1} if sum(self.taken) == 20 else {}
        return np.ones(1, np.float32), -float(action), len(self.taken) == 20, False, info


def test_a_run_that_has_learned_to_avoid_a_flag_which_random_play_never_gives_scores_0():
    evaluation = {"metric": "-crash", "episodes": 2}
    # With this seed, the untrained policy always goes right.
    run = rf.train(quick(Lane, evaluation=evaluation, steps=256, seed=2, engine="eager"))
    played = run.evaluate(2)
    assert (played.mean_return, played.score) == (0, 0)
    assert rf.resume(run.path, steps=288).metrics[-1]["evaluation_score"] == 0


def test_such_a_flag_also_scores_0_in_a_fork_or_a_warm_start_whose_own_seed_never_gives_it():
    experiment = quick(Lane, evaluation={"metric": "-crash", "episodes": 2}, steps=256, seed=2, engine="eager")
    parent = rf.train(experiment)
    started = rf.train(experiment, init_from=str(parent.path), seed=1, steps=32)
    fork = rf.fork(parent.path, seed=0, steps=288)
    assert started.metrics[-1]["evaluation_score"] == fork.metrics[-1]["evaluation_score"] == 0
    assert fork.evaluate(2).score == 0
