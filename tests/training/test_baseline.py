"""A run says whether it beats its baseline, by how much, and how surely."""

import json
import logging
import math

import numpy as np
import pytest

import __main__
import reinforge as rf
from reinforge.core.merge import with_word
from reinforge.multiagent.sides import Payoff, Sides
from reinforge.presets.plant import Site, rule
from reinforge.training.differences import Cost, Difference
from reinforge.training.display import _describe
from tests.games import OldNames
from tests.players.toys import Ladder, Nim, Tally, climb, perfect_nim, take_one
from tests.support import command, in_new_process, quick, same_weights, stop_halfway

TALLY = Tally()


def test_a_paired_difference_ignores_what_the_episodes_share():
    # The differences 1, 2, 3, 6 have the mean 3 and the standard error 1.0801. Student's t for 3 degrees is 3.1824.
    found = Difference.paired([101, 2, 53, -94], [100, 0, 50, -100])
    assert found.mean == 3
    assert found.interval == pytest.approx((-0.4374, 6.4374), abs=1e-4)


def test_seeds_widen_the_interval():
    # All episodes agree, so only the seeds' means 1, 2, 6 vary: the standard error is 1.5275, and t is 4.3027.
    found = Difference.paired([[1, 11], [2, 12], [6, 16]], [0, 10])
    assert found.interval == pytest.approx((3 - 6.5724, 3 + 6.5724), abs=1e-4)
    # Each of the two parts has the variance 1 and one degree of freedom, for which t is 12.7062.
    found = Difference.paired([[0, 2], [2, 4]], [0, 0])
    assert found.interval == pytest.approx((2 - 17.9693, 2 + 17.9693), abs=1e-4)


def test_one_episode_shows_nothing():
    assert Difference.paired([2], [1]).interval == (-math.inf, math.inf)


def test_the_margin_in_a_game_is_over_a_fair_share():
    win, loss = Payoff(1, 2, -1), Payoff(-1, -2, 1)
    found = Difference.of_games([[win] * 45 + [loss] * 5, [win] * 35 + [loss] * 15], has_stakes=False)
    assert (found.mean, *found.interval) == pytest.approx((0.3, 0.2112, 0.3666), abs=1e-4)


@pytest.mark.parametrize("returns", [(2, -1, -1), (1, 1, -2)], ids=["one winner", "one loser"])
def test_equals_in_a_game_for_three_have_no_margin(returns):
    sides = Sides("abc")
    payoffs = [sides.payoff(dict(zip("abc", returns, strict=True)), side) for side in "abc"]
    assert Difference.of_games([payoffs] * 3, has_stakes=False).mean == pytest.approx(0)


def test_a_limit_is_kept_only_if_the_upper_bound_is_within_it():
    # The mean is 3, and its interval reaches 3.1824 standard errors above it.
    cost = Cost.of(np.array([1.0, 2, 3, 6]), 4)
    assert (cost.mean, cost.high) == pytest.approx((3, 6.4374), abs=1e-4)
    words = cost.in_words("heat", 5)
    assert words == "heat averages 3, but may be up to 6.44, so it is not surely within its limit of 4"


def test_a_cost_that_never_occurred_proves_no_limit_below_the_rate_that_the_episodes_could_miss():
    # Wilson's bound for 0 of 200 is 1.96^2 / (200 + 1.96^2).
    assert Cost.of(np.zeros(200), 0.001).in_words("crash", 200) == (
        "crash never occurred, which meets its limit of 0.001, but 200 episodes cannot rule out that it occurs in "
        "1.9% of them"
    )
    assert Cost.of(np.zeros(200), 0.05).in_words("crash", 200) == "crash averages 0, within its limit of 0.05"
    assert Cost.of(np.array([1.0, 2, 3, 6]), 6.5).is_within
    assert Cost.of(np.zeros(5), 0).is_within
    # Wilson's interval for one crash in fifty episodes ends at 0.105, and Student's at 0.06.
    assert Cost.of(np.eye(50)[0], 0.1).high == pytest.approx(0.105, abs=1e-3)


def test_a_fixed_opponents_return_is_no_part_of_the_score():
    settings = {"policies": {"player_0": {"script": perfect_nim}}, "evaluation": {"episodes": 2}}
    run = rf.train(quick(Nim, steps=32, baseline=take_one, **settings))
    assert [run.metrics[-1][f"evaluation_{name}"] for name in ("return", "score", "baseline/baseline")] == [0, -1, -1]
    settings["policies"] = {"player_1": {"script": take_one}}
    result = rf.train(quick(Nim, steps=32, baseline=perfect_nim, **settings)).evaluate(2)
    assert result.gains["baseline"].mean == result.by_agent["player_0"] - 1


def test_the_metrics_and_the_last_line_compare_with_each_baseline(caplog):
    experiment = quick(
        Site, baseline={"rule": rule, "idle": lambda seen: [0]}, evaluation={"episodes": 6, "every": 160}
    )
    with caplog.at_level(logging.INFO):
        run = rf.train(experiment)
    ours = np.array(run.evaluate(6).returns)
    theirs = np.array(rf.evaluate(rule, Site, 6).returns)
    last = run.metrics[-1]
    assert last["evaluation_baseline/rule"] == pytest.approx(theirs.mean())
    assert last["evaluation_gain/idle"] == pytest.approx(ours.mean())
    reach = 2.5706 * (ours - theirs).std(ddof=1) / 6**0.5
    assert last["evaluation_gain_high/rule"] == pytest.approx((ours - theirs).mean() + reach, abs=1e-3)

    verdict = json.loads((run.path / "verdict.json").read_text())
    assert verdict["seed"] != 0
    assert verdict["gains"]["rule"]["mean"] == pytest.approx(run.evaluate(24, seed=verdict["seed"]).gains["rule"].mean)
    assert caplog.messages[-1].startswith("The latest policy on 24 new episodes: it loses to rule by ")


def test_a_baseline_turns_evaluation_on_and_leaves_training_as_it_was():
    run = rf.train(quick(Ladder, baseline=climb))
    assert run.experiment.evaluation.episodes == 50
    assert run.metrics[-1]["evaluation_baseline/baseline"] == 10
    assert same_weights(run.policy(), rf.train(quick(Ladder)).policy())
    assert "it loses to the baseline by" in command("evaluate", run.path).stdout


def test_the_gain_is_in_the_metric_if_there_is_one():
    run = rf.train(quick(Ladder, baseline=climb, evaluation={"metric": "-cost", "episodes": 2}))
    assert run.metrics[-1]["evaluation_baseline/baseline"] == -4
    assert run.metrics[-1]["evaluation_gain/baseline"] == 0


def test_a_faulty_baseline_stops_the_run_before_it_trains():
    with pytest.raises(rf.EnvError, match=r"the baseline 'old' gave 7 for action.*at step 1"):
        rf.Trainer(quick(Ladder, baseline={"old": lambda seen: 7}))
    with pytest.raises(rf.SettingsError, match="the baseline: cannot import"):
        rf.Trainer(quick(Ladder, baseline="tests.players.toys:nobody"))


def test_the_baseline_takes_only_the_seats_of_those_who_learn():
    policies = {"tally": {"script": lambda seen: 1}}
    run = rf.train(quick(OldNames, policies=policies, baseline=lambda seen: 0, evaluation={"episodes": 2}, steps=32))
    result = run.evaluate(2)
    assert result.baselines["baseline"].by_agent["tally"] == result.by_agent["tally"]


def test_in_a_game_the_baseline_is_the_opponent_that_picks_the_best():
    baseline = {"perfect": perfect_nim, "timid": take_one}
    run = rf.train(quick(Nim, self_play=True, baseline=baseline, evaluation={"episodes": 4, "every": 32}))
    rows = [row for row in run.metrics if "evaluation_vs_baseline" in row]
    best = max(reversed(rows), key=lambda row: row["evaluation_vs_baseline"])
    assert (run.path / "checkpoints" / f"best-{best['steps']}").is_dir()
    result = run.evaluate(4)
    assert result.score == rows[-1]["evaluation_vs_baseline"]
    # Nobody wins as the second player against perfect play, and the four games are one and the same.
    record = result.versus["perfect"]["player_1"]
    assert (record.wins, record.losses) == (0, 1)


@pytest.mark.slow
def test_a_class_is_found_again_and_an_object_is_handed_over():
    named = stop_halfway(quick(Ladder, baseline=Tally, evaluation={"episodes": 2}))
    assert "it loses to the baseline" in in_new_process("resume", named).stderr
    nameless = stop_halfway(quick(Ladder, baseline=Tally(), evaluation={"episodes": 2}))
    assert "does not play" in in_new_process("evaluate", nameless).stderr
    assert rf.resume(nameless, baseline=TALLY).metrics[-1]["evaluation_baseline/baseline"] == 10


def test_each_run_keeps_its_own_controller_although_the_script_changes_it(monkeypatch):
    runs = []
    for start in (0, -1):
        monkeypatch.setattr("__main__.controller", Tally(start), raising=False)
        runs.append(rf.train(quick(Ladder, baseline=__main__.controller, evaluation={"episodes": 2}, steps=32)))
        __main__.controller.start = -2
    assert [run.evaluate(2).baselines["baseline"].mean_return for run in runs] == [10, 0]


def test_the_verdict_names_the_metric():
    run = rf.train(quick(Ladder, baseline=climb, evaluation={"metric": "-cost", "episodes": 2}, steps=32))
    assert run.evaluate(2).verdict()[0].startswith("in cost, it is not shown to differ from the baseline")


def test_check_tries_the_baseline_the_teacher_and_the_limits():
    assert not rf.check(Ladder, steps=20, baseline=climb, teacher=Tally, constraints={"cost": 5}).problems
    assert "the baseline gave 7" in rf.check(Ladder, steps=20, baseline=lambda seen: 7).problems[0]
    assert "the teacher gave 7" in rf.check(Ladder, steps=20, teacher=lambda seen: 7).problems[0]
    with pytest.raises(rf.SettingsError, match="Did you mean 'cost'"):
        rf.check(Ladder, steps=20, constraints={"cots": 5})


def test_a_word_of_the_command_replaces_named_baselines():
    assert with_word({"baseline": {"rule": "plant:rule"}}, "baseline", "random") == {"baseline": "random"}
    assert rf.preset("ppo-plant", constraints={}, baseline={}).constraints == {}


def test_the_time_left_allows_for_evaluations():
    metrics = {"steps": 100, "steps_per_second": 10, "episode_return": 0, "evaluate_seconds": 40}
    assert "0:00:50 left" in _describe(metrics, total=200)


def test_the_verdict_stays_until_another_policy_is_saved():
    with rf.Trainer(quick(Ladder, baseline=climb, evaluation={"episodes": 2}, steps=32, engine="eager")) as trainer:
        verdict = trainer.run_dir / "verdict.json"
        trainer.train()
        trainer.save()
        assert verdict.exists()
        next(trainer.policies["default"].parameters()).data += 1
        trainer.save()
        assert not verdict.exists()
