import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box

import reinforge as rf
from reinforge.presets.restocking import true_value, write_log
from reinforge.training.estimation import intervals
from reinforge.training.estimation.intervals import Estimated
from reinforge.training.estimation.weighting import ImportanceWeights
from tests.support import command
from tests.toys import Anything

SMALL = {"network": {"hidden": [16]}, "engine": "eager"}
LOGGED = {"path": "log.csv", "probability": "chance"}


def test_the_weighted_estimators_against_values_worked_out_by_hand():
    # The weights are 2 and 1 in the first episode, and 3 in the second, which has one step.
    weights = ImportanceWeights(np.array([0, 0, 1]), np.array([0, 1, 0]), np.log([2, 0.5, 3]), gamma=0.5)
    once, reward = np.ones(2), np.array([1.0, 8, 6])
    assert weights.per_decision(once, reward) == pytest.approx(0.4 * 1 + 0.6 * 6 + 0.5 * 0.25 * 8)
    assert weights.per_decision(np.array([2, 0]), reward) == pytest.approx(1 + 0.5 * 8)
    robust = weights.doubly_robust(once, reward, np.array([2.0, 4, 5]), np.array([3.0, 10, 7]))
    assert robust == pytest.approx((0.4 * -1 + 0.5 * 3) + (0.6 * 1 + 0.5 * 7) + 0.5 * (0.25 * 4 + 0.4 * 10))
    assert (weights.effective_episodes(2), weights.effective_episodes(1)) == pytest.approx((1.6, 25 / 13))
    assert weights.unaccounted(2) == pytest.approx((1 + 3) / 2 - 1)


def test_a_gain_is_paired_and_takes_over_the_allowances_of_both_sides():
    # Two members agree that the policy earns 1 more than the log did, in episodes that differ by far more.
    returns = np.array([0.0, 100, 200])
    sampled = intervals.of_ensemble(np.stack([returns + 1, returns + 1]), returns)
    assert sampled.own.interval == pytest.approx((101 - 248.4, 101 + 248.4), abs=0.1)
    assert sampled.gain == (1, (1, 1))

    sampled = intervals.Sampled(own=Estimated(10, (8, 12)), gain=Estimated(3, (2, 4)))
    logged = Estimated(7, (5, 9)), Estimated(7, (4.9, 9.2))
    gain = intervals.gain_with_allowances(sampled, Estimated(10, (7, 17)), *logged)
    assert (gain.mean, gain.interval) == (3, pytest.approx((2 - 1 - 0.2, 4 + 5 + 0.1)))


def write(rows, *header, path="log.csv"):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([["episode", "obs", *header, "chance", "reward", "terminated"], *rows])


@pytest.mark.slow
def test_a_run_without_an_env_keeps_its_best_estimate_which_is_near_the_true_value():
    write_log("log.csv", 1500)
    dataset = LOGGED | {"validation": 0.8}
    run = rf.train(dataset=dataset, algorithm="bc", steps=300, evaluation={"every": 300}, **SMALL)
    row, truth = run.metrics[-1], true_value(run.policy(checkpoint="best").actor().act)
    assert truth - 4 < row["evaluation_estimate_low"] < row["evaluation_estimate"] < row["evaluation_estimate_high"]
    assert row["evaluation_estimate"] == pytest.approx(truth, abs=2)
    assert row["evaluation_logged_return"] < truth - 2 and 0.45 < row["evaluation_disagreement"] < 0.6
    assert command("report", run.path, "--out", "report.html").returncode == 0
    assert re.search(
        r"Last estimates<.*<td>(fitted_q|doubly_robust)<.*>evaluation_disagreement<",
        Path("report.html").read_text(),
        re.S,
    )

    found = json.loads(command("estimate", run.path, "dataset.probability=null", "--json").stdout)
    assert found["value"] == pytest.approx(truth, abs=2) and list(found["methods"]) == ["fitted_q"]
    assert 0 < found["gain"]["interval"][0] < found["gain"]["mean"] == pytest.approx(found["value"] - found["logged"])
    assert len(found["warnings"]) == 1 and "assumes that the observations" in found["warnings"][0]


def test_a_rare_reward_that_no_weighted_episode_shows_leaves_the_interval_open():
    """The policy always offers item 0, which the log did 200 times without a click. Item 1 got the only click."""
    write([[at, 0, 0, 1, 0, 1] for at in range(20)], "action", path="offers.csv")
    dataset = {"path": "offers.csv", "action_space": {"n": 2}, "validation": 0}
    run = rf.train(dataset=dataset, algorithm={"name": "bc", "learning_rate": 0.01}, steps=50, **SMALL)
    write([[at, at % 7 + 1, at % 2, 0.5, int(at == 1), 1] for at in range(400)], "action")
    found = rf.estimate(run.path, LOGGED)
    assert found.effective_episodes == pytest.approx(200)
    # Wilson's bound for 0 of 200 is 1.96^2 / (200 + 1.96^2).
    assert found.methods["importance_sampling"] == (0, (0, pytest.approx(0.018846, abs=1e-6)))
    assert found.interval[1] > 0.018
    assert found.gain.interval[0] < 0 < 0.015 < found.gain.interval[1]


@pytest.mark.parametrize(
    ("probability", "bonus", "verdict"),
    [("chance", 1, "beats"), (None, 1, "beats"), ("chance", -1, "loses to"), (None, 0, "is not shown to differ from")],
)
def test_a_small_gain_over_the_log_shows_among_customers_that_differ_widely(probability, bonus, verdict):
    """The policy always takes action 1, and earns a bonus that the log earned in half of its rows."""
    write([[at, at, 1, 1, 0, 1] for at in range(20)], "action", path="offers.csv")
    dataset = {"path": "offers.csv", "action_space": {"n": 2}, "validation": 0}
    run = rf.train(dataset=dataset, algorithm={"name": "bc", "learning_rate": 0.01}, steps=50, **SMALL)
    random = np.random.default_rng(0)
    sizes = random.uniform(0, 30, 600)
    rewards = sizes + bonus * (np.arange(600) % 2) + random.normal(0, 0.5, 600)
    write([[at, sizes[at], at % 2, 0.5, rewards[at], 1] for at in range(600)], "action")
    found = rf.estimate(run.path, {"path": "log.csv", "probability": probability})
    low, high = found.gain.interval
    assert bonus / 2 - 0.4 < low < bonus / 2 < high < bonus / 2 + 0.4
    assert found.gain.mean == pytest.approx(found.value - found.logged)
    assert f"The policy {verdict} the log" in str(found)
    # The two returns' own intervals overlap.
    assert found.interval[0] < found.logged_interval[1] and found.logged_interval[0] < found.interval[1]


def test_an_action_that_the_log_tried_rarely_but_with_a_known_chance_is_no_guess():
    """The policy always takes action 1, which the log did in 1 of 100 rows. Every fourth of those paid."""
    write([[at, 0, 1, 1, 0, 1] for at in range(20)], "action", path="offers.csv")
    dataset = {"path": "offers.csv", "action_space": {"n": 2}, "validation": 0}
    run = rf.train(dataset=dataset, algorithm={"name": "bc", "learning_rate": 0.01}, steps=50, **SMALL)
    seen = np.random.default_rng(0).normal(size=10_400)
    tried = np.arange(10_400) % 100 == 0
    rows = [[at, seen[at], int(it), 0.01 if it else 0.99, int(at % 400 == 0), 1] for at, it in enumerate(tried)]
    write(rows, "action")
    found = rf.estimate(run.path, LOGGED)
    assert (found.value, found.warnings) == (pytest.approx(0.25, abs=0.02), [])


def test_episodes_that_are_too_unlikely_to_be_logged_widen_the_weighted_intervals():
    """The policy always takes action 1, which pays in 8% of the states. There, the log all but never takes it."""
    write([[at, at % 2, 1, 1, 0, 1] for at in range(20)], "action", path="offers.csv")
    dataset = {"path": "offers.csv", "action_space": {"n": 2}, "validation": 0}
    run = rf.train(dataset=dataset, algorithm={"name": "bc", "learning_rate": 0.01}, steps=50, **SMALL)
    seen = np.random.default_rng(0).random(2000)
    rows = [[at, seen[at], 1, 1, 0, 1] for at in range(1840)]
    rows += [[at, seen[at] + 1, 0, 0.9999, at % 2, 1] for at in range(1840, 2000)]
    write(rows, "action")
    found = rf.estimate(run.path, LOGGED)
    assert (found.method, found.effective_episodes) == ("doubly_robust", pytest.approx(1840))
    assert found.methods["importance_sampling"].interval == pytest.approx((0, 0.082), abs=1e-3)
    assert found.interval[1] > 0.08 and "mean weight is 8% away from 1" in found.warnings[0]


def test_whole_numbers_are_judged_as_the_env_gets_them_and_few_episodes_have_a_wide_interval():
    write([[at, 0, at % 4, 0.25, at % 4 % 3, 1] for at in range(400)], "action")
    run = rf.train(lambda: Anything(Box(-1, 1, (1,)), Box(0, 3, (1,), int)), "bc", dataset=LOGGED, steps=1, **SMALL)
    write([[at, 0.5, at % 4, 0.25, at % 4 % 3, 1] for at in range(400)], "action", path="later.csv")
    (taken,) = run.policy().actor().act(np.float32([0.5]))
    found = rf.estimate(run.path, "later.csv")
    assert found.value == pytest.approx(taken % 3, abs=0.01)

    write([[at, at / 10, taken, 1, at, 1] for at in range(3)], "action", path="few.csv")
    # The returns' deviation is 1, and t is 4.303 with two degrees of freedom.
    assert rf.estimate(run.path, "few.csv").logged_interval == pytest.approx((1 - 2.484, 1 + 2.484), abs=1e-3)


def test_memory_follows_the_log_and_masks_apply():
    """The cue of the first step is to be named in the second. The log does so in 70%. The third action is masked."""
    random, rows = np.random.default_rng(0), []
    for episode, cue in enumerate(random.integers(2, size=400)):
        is_right = random.random() < 0.7
        rows += [[episode, 2 * cue - 1, 2, 0, 0, 1, 1, 0, 0]]
        rows += [[episode, 0, cue if is_right else 1 - cue, 1, 1, 0, 0.7 if is_right else 0.3, int(is_right), 1]]
    write(rows, "action", "legal_0", "legal_1", "legal_2")
    network, algorithm = {"hidden": [16], "memory": "gru", "window": 2}, {"name": "bc", "learning_rate": 0.01}
    run = rf.train(
        dataset=LOGGED | {"mask": "legal*", "validation": 0.7}, algorithm=algorithm, network=network, steps=150
    )
    found = rf.estimate(run.path, gamma=0.5)
    assert [it.value for it in found.methods.values()] == pytest.approx([0.5] * 3, abs=0.02)
    assert (found.method, found.warnings, found.logged) == ("doubly_robust", [], pytest.approx(0.35, abs=0.03))


def test_continuous_actions_are_weighted_by_densities_and_actions_outside_the_log_are_refused():
    actions = np.random.default_rng(0).uniform(0, 10, 1000)
    write([[at, 0, it, 0.1, it, 1] for at, it in enumerate(actions)], "action")
    dataset = LOGGED | {"action_space": {"low": 0, "high": 10}, "validation": 0.6}
    network = {"hidden": [16], "distribution": "squashed_gaussian"}
    run = rf.train(dataset=dataset, algorithm={"name": "marwil", "learning_rate": 0.01}, network=network, steps=200)
    actor = run.policy().actor(explore=True, seed=0, batch=2000)
    truth, found = actor.act(np.zeros((2000, 1))).mean(), rf.estimate(run.path, explore=True)
    assert truth > 6.5 and [it.value for it in found.methods.values()] == pytest.approx([truth] * 3, abs=0.3)
    assert 200 < found.effective_episodes < 500 and not found.warnings

    assert "no density without `explore`" in rf.estimate(run.path).warnings[0]

    write([[at, 0, it / 5, 0.5, it, 1] for at, it in enumerate(actions)], "action", path="narrow.csv")
    with pytest.raises(rf.DatasetError, match=r"In 100% of the logged states.* more exploration"):
        rf.estimate(run.path, "narrow.csv")


def test_choices_that_the_log_never_made_widen_the_interval_and_another_table_keeps_the_column_names():
    def log(path, starts, first):
        """The first steps of some episodes show 1. The other steps show 0, and one in ten of them pays."""
        shown = [at % 20 == 0 and at < 20 * starts for at in range(200)]
        rows = [[at // 20, seen, first * seen, 1, at % 10 == 5, at % 20 == 19] for at, seen in enumerate(shown)]
        write(rows, "move", path=path)
        return path

    algorithm = {"name": "bc", "learning_rate": 0.03}
    run = rf.train(dataset={"path": log("log.csv", 10, 1), "action": "move"}, algorithm=algorithm, steps=60, **SMALL)
    found = rf.estimate(run.path, log("some.csv", 3, 0))
    assert "In 30% of the episodes, the policy takes an action that the log never took" in found.warnings[1]
    # Those episodes may earn anything from 0 to 20, and the others earn 2.
    assert found.interval == pytest.approx((0.7 * 2, 0.7 * 2 + 0.3 * 20), abs=0.3)
    with pytest.raises(rf.DatasetError, match="In 100% of the episodes"):
        rf.estimate(run.path, log("all.csv", 10, 0))


@pytest.mark.slow
def test_a_policy_that_has_learned_noise_by_heart_is_judged_on_other_episodes():
    random = np.random.default_rng(0)
    states = [str(state.tolist()) for state in random.normal(size=(150, 8))]
    steps = random.permutation([(state, action) for state in range(150) for action in (0, 1, 0, 1)])
    rows = [[at, states[state], action, 0.5, random.normal(), 1] for at, (state, action) in enumerate(steps)]
    write(rows, "action")
    run = rf.train(dataset=LOGGED, algorithm={"name": "marwil", "learning_rate": 0.01}, steps=400)
    found = rf.estimate(run.path)
    assert found.interval[0] < 0 < found.interval[1]
    write(rows, "action", path="copy.csv")
    assert rf.estimate(run.path / "checkpoints/400", "copy.csv").logged == found.logged

    write(rows[::-1], "action")
    assert rf.estimate(run.path).logged == pytest.approx(found.logged)
    write([[*row[:4], row[4] + 1, 1] for row in rows[1:]], "action")
    with pytest.raises(rf.DatasetError, match="not known which episodes it has seen"):
        rf.estimate(run.path)


@pytest.mark.parametrize("mark", ["truncated", "terminated"])
def test_the_last_day_before_a_time_limit_counts_and_a_week_that_the_file_cuts_short_does_not(mark):
    rows = [f"{at // 5},{at % 5},{at % 2},1,{mark == 'truncated' and at % 5 == 4}" for at in range(52)]
    Path("log.csv").write_text("\n".join([f"episode,obs,action,reward,{mark}", *rows[:10]]))
    run = rf.train(dataset="log.csv", algorithm="bc", steps=1, **SMALL)
    with pytest.raises(rf.SettingsError, match=r"needs two episodes that the policy has not learned from"):
        rf.estimate(run.path)
    Path("log.csv").write_text("\n".join([f"episode,obs,action,reward,{mark}", *rows]))
    found = rf.estimate(run.path)
    assert (found.logged, found.value) == (5, pytest.approx(5, abs=0.01))
    assert "1 of 10 episodes have not ended" in found.warnings[0]


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("ends", ["terminated", False])
def test_no_episode_that_is_open_when_the_log_stops_counts_as_whole(ends, newest_first):
    """Two shops earn 1 a day, in weeks of five days. The log stops on the second day of the eleventh."""
    rows = [
        f"{shop}{day // 5},{day},{day + at / 2},{day % 2},1,{day % 5 == 4}"
        for day in range(52)
        for at, shop in enumerate("ab")
    ]
    if newest_first:
        rows.reverse()
    Path("log.csv").write_text("\n".join(["episode,day,obs,action,reward,terminated", *rows]))
    Path("old.csv").write_text("episode,day,obs,action,reward,terminated\na,0,0,0,0,0\na,1,0,1,0,1")
    run = rf.train(dataset={"path": "old.csv", "time": "day", "end": ends}, algorithm="bc", steps=1, **SMALL)
    found = rf.estimate(run.path, "log.csv")
    assert found.logged == 5 and "2 of 22 episodes have not ended" in found.warnings[0]


def test_customers_who_have_not_left_yet_are_not_taken_for_whole_episodes():
    # Every second customer leaves after three days. The others have been there for one.
    rows = [f"{at},{at + day / 4},0,1,{day == 2}" for at in range(20) for day in range(1 + 2 * (at % 2))]
    Path("log.csv").write_text("\n".join(["episode,obs,action,reward,terminated", *rows]))
    run = rf.train(dataset={"path": "log.csv", "validation": 0.5}, algorithm="bc", steps=1, **SMALL)
    with pytest.raises(rf.DatasetError, match="10 of 20 episodes have not ended"):
        rf.estimate(run.path)


def test_a_run_that_could_only_estimate_from_the_short_episodes_is_refused_at_the_start():
    rows = [f"{at // 2},{at},0,1,{at % 4 == 1}" for at in range(40) if at % 4 != 3]
    Path("log.csv").write_text("\n".join(["episode,obs,action,reward,truncated", *rows]))
    with pytest.raises(rf.DatasetError, match="10 of 20 episodes have not ended"):
        rf.Trainer({"dataset": {"path": "log.csv", "validation": 0.5}, "algorithm": "bc", "evaluation": {"every": 9}})


def test_a_run_that_has_counted_open_episodes_as_whole_resumes_without_estimates(monkeypatch):
    monkeypatch.setattr("reinforge.training.estimation.fitted_q._FEWEST_UPDATES", 1)
    rows = [f"{at},{at + day / 4},0,1,{day == 2}" for at in range(20) for day in range(2 + at % 2)]
    Path("log.csv").write_text("\n".join(["episode,obs,action,reward,terminated", *rows]))
    settings = {"dataset": {"path": "log.csv", "validation": 0.5}, "algorithm": "bc", "steps": 1, **SMALL}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("reinforge.data.datasets.episodes.unfinished", lambda stream, *_: stream < 0)
        run = rf.train(**settings, evaluation={})
    with pytest.raises(rf.DatasetError, match=r"10 of 20 episodes have not ended.*delete it from a run's config\.yaml"):
        rf.resume(run.path, steps=2)

    config = run.path / "config.yaml"
    config.write_text(re.sub(r"\nevaluation:.*(\n .*)*", "", config.read_text()))
    resumed = rf.resume(run.path, steps=2)
    assert resumed.metrics[-1]["steps"] == 2
    assert "evaluation_estimate" not in resumed.metrics[-1]


@pytest.mark.parametrize(
    ("chance", "arguments", "message"),
    [
        (0, {}, "log.csv, row 2: the probability of the action that was taken is 0"),
        (50, {}, "is 50, but should be above 0 and at most 1"),
        (1, {"gamma": 2}, "gamma: should be above 0"),
        (1, {"dataset": {"reward": None}}, "needs rewards"),
    ],
)
def test_what_cannot_be_estimated_is_refused(chance, arguments, message):
    write([[at, 0, at % 2, chance, 1, 1] for at in range(4)], "action")
    run = rf.train(dataset="log.csv", algorithm="bc", steps=1, **SMALL)
    with pytest.raises(rf.ReinforgeError, match=message):
        rf.estimate(run.path, **{"dataset": LOGGED} | arguments)
