"""`compare` gives all players the same episodes, and its numbers and pages say no more than those show."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import reinforge as rf
from benchmarks import intervals
from reinforge.training.differences import Difference
from tests.players.toys import Aim, Crew, Ladder, Nim, Offers, Tally, aim_high, climb, perfect_nim, take_one
from tests.support import command, quick
from tests.tensor_toys import Count
from tests.toys import Anything

TOYS = "tests.players.toys"
TWO = {"a": "random", "b": "random"}


def always(action):
    return lambda observation: action


def trained(env, name, **settings):
    return rf.train(quick(env, steps=32, engine="eager", run_dir=name, log_level="error", **settings))


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def test_differences_are_paired_and_cover_seeds():
    table = rf.compare({"rule": always(4), "ours": [climb, always(1), always(2)], "tally": Tally()}, Ladder, 5)
    assert table.players["ours"].scores[:, 0].tolist() == [10, 1, 2]
    assert table.difference("tally", "rule") == Difference(6, (6, 6))
    # The seeds' deviation is 4.933, and t is 4.303 with two degrees of freedom.
    assert table.difference("rule", "ours").interval == pytest.approx((-1 / 3 - 12.254, -1 / 3 + 12.254), abs=1e-3)
    assert table.headline[0].startswith("No clear winner between tally and ours")
    assert table.headline[1] == "tally beats rule by 6 in return per episode (95% interval 6 to 6)."
    assert table.infos_table()[1][1] == ["cost", *["4 (at most 4)"] * 3]
    with pytest.raises(rf.SettingsError, match="Did you mean 'ours'"):
        table.difference("our", "rule")


def test_seeds_that_all_win_may_not_settle_the_method():
    table = rf.compare({"rule": always(0), "ours": [climb, always(2)]}, Ladder, 2)
    assert [it[:41] for it in table.headline] == [
        "No clear winner between ours and rule: th",
        "Each of the 2 seeds of ours beats rule, b",
    ]


def test_episodes_are_those_of_an_evaluation_and_the_first_is_traced():
    table = rf.compare({"high": aim_high, "still": always([0])}, Aim, 20)
    returns = rf.evaluate(always([0]), Aim, 20, seed=1000).returns
    assert table.players["still"].scores.tolist() == [returns]
    assert [str(np.argmin(returns)), "-3", f"{min(returns):.3g}"] in [[it[0], *it[2:]] for it in table.worst_table()[1]]
    high, still = (trace.signals for trace in table.traces.values())
    assert high["observation"].tolist() == still["observation"].tolist()
    assert high["action"] == pytest.approx(high["observation"][:-1] / 2 + 0.3)
    assert still["return so far"][-1] == pytest.approx(returns[0], abs=1e-5)


def test_rare_outcomes_widen_the_interval():
    assert Difference.paired([1] * 100, [1] * 100).interval == pytest.approx((-0.0276, 0.0276), abs=1e-4)
    # The t interval is -1 ± 1.984, and the skewness moves its lower end by 1.418.
    assert Difference.paired([-100] + [0] * 99, [0] * 100).interval == pytest.approx((-4.402, 0.984), abs=1e-3)


def test_runs_play_the_first_ones_task_on_new_episodes():
    evaluation = {"seed": 1000, "episodes": 2, "env_args": {"rungs": 3}}
    first = trained(Ladder, "first", wrappers=[Doubled], evaluation=evaluation)
    second = trained(Ladder, "second", wrappers=[Doubled], env_args={"rungs": 2})
    players = {"rule": climb, "first": first, "second": second}
    table = rf.compare(players, episodes=2)
    assert (table.seed, table.env, table.players["rule"].mean) == (1001, "Ladder(rungs=3), wrapped in Doubled", 12)
    assert [own.lengths.tolist() for own in table.players.values()] == [[[3, 3]]] * 3
    assert "first is one trained policy" in str(table) and "second was trained with other env_args" in str(table)
    assert "wrappers" not in str(table)
    assert rf.compare(players, episodes=2, env_args={"rungs": 2}).players["rule"].mean == 6
    assert "these very episodes" in str(rf.compare(players, episodes=2, seed=1000))
    with pytest.raises(rf.SettingsError, match=r"'rule' has \[\], and 'second' has .*Doubled"):
        rf.compare(players, Ladder)
    bare = rf.compare({"second": second, "rule": climb}, Ladder, 2, wrappers=[])
    assert bare.players["rule"].mean == 10 and "second was trained with other wrappers" in str(bare)
    with pytest.raises(rf.SettingsError, match="must get the same env"):
        rf.compare({"first": first, "plain": trained(Ladder, "plain")})


def test_limits_and_metrics_hold_for_every_player():
    run = trained(Offers, "run", constraints={"cost": 5}, evaluation={"episodes": 2, "metric": "-cost"})
    table = rf.compare({"never": always(0), "mixed": [always(0), always(1)], "run": run}, episodes=4)
    assert [(it.mean, it.within_limits) for it in table.players.values()][:2] == [(0, True), (-10, False)]
    assert "mixed is over in 1 of 2 seeds" in table.headline[-1]
    other = trained(Offers, "other", constraints={"cost": 5}, evaluation={"episodes": 2})
    costless = rf.compare(
        {"a": other, "b": "random"}, lambda: Anything(Offers.observation_space, Offers.action_space), 2
    )
    assert "limit on cost was not checked" in str(costless)


def test_a_player_that_never_gives_the_metric_scores_0_only_if_it_is_a_flag():
    class Arrival(Offers):
        def step(self, action):
            return self.offer(), 0, True, False, {"seconds": 12.5, "arrived": 1} if action else {}

    players = {"goes": always(1), "stays": always(0)}
    assert rf.compare(players, Arrival, 2, metric="arrived").difference("goes", "stays").mean == 1
    with pytest.raises(rf.SettingsError, match="2 of 2 episodes end without 'seconds'"):
        rf.compare(players, Arrival, 2, metric="-seconds")


def test_the_cost_beside_a_limit_leaves_out_the_fixed_agents():
    policies = {"left": {}, "right": {"script": always([1, 1])}}
    run = trained(Crew, "crew", policies=policies, constraints={"heat": 5})
    table = rf.compare({"idle": always([0, 0]), "run": run}, episodes=2)
    assert [row[-1] for row in table.summary_table()[1] if row[0] == "idle"] == ["0, within"]


def test_copies_of_a_run_are_not_seeds():
    run = trained(Ladder, "seeds/0")
    trained(Ladder, "seeds/1", seed=1)
    assert rf.compare({"rule": climb, "ours": "seeds"}, episodes=2).players["ours"].scores.shape == (2, 2)
    with pytest.raises(rf.SettingsError, match="same player twice"):
        rf.compare({"rule": climb, "ours": [run, "seeds/0"]})
    with pytest.raises(rf.SettingsError, match=r"have the seeds \[0, 0\]"):
        rf.compare({"rule": climb, "ours": [run, shutil.copytree("seeds/0", "copy")]})


def test_a_team_adds_up_and_a_fixed_opponent_does_not_count():
    team = rf.compare({"full": always([1, 1]), "half": always([1, 0])}, Crew, 2)
    assert team.difference("full", "half").mean == 20
    run = trained(Nim, "nim", policies={"player_0": {}, "player_1": {"script": perfect_nim}})
    table = rf.compare({"perfect": perfect_nim, "one": take_one, "run": run}, episodes=2)
    assert (table.difference("perfect", "one").mean, table.traces["one"].agent) == (2, "player_0")


def test_an_env_on_tensors():
    table = rf.compare({"rule": always(0), "run": trained(Count, "count")}, episodes=3, env_args={"length": 4})
    assert table.players["run"].scores.tolist() == [[10, 10, 10]]
    assert table.traces["rule"].signals["return so far"].tolist() == [0, 1, 3, 6, 10]


@pytest.mark.parametrize(
    ("players", "arguments", "message"),
    [
        ([climb, climb], {"env": Ladder}, "two or more players by name"),
        ({"a": climb, "b": []}, {"env": Ladder}, "list of 'b' is empty"),
        (TWO, {}, "env: is required"),
        (TWO, {"env": Ladder, "episodes": 1}, "at least 2"),
        (TWO, {"env": Ladder, "checkpoint": "best"}, "applies only to runs"),
        (TWO, {"env": Ladder, "metric": "cots"}, "Did you mean 'cost'"),
        (TWO, {"env": Nim, "episodes": 2}, "reinforge arena"),
        ({"a": climb, "b": [climb, lambda seen: 1 / 0]}, {"env": Ladder}, r"'b' \(2 of 2\) raised ZeroDivisionError"),
    ],
)
def test_what_cannot_be_compared_is_refused(players, arguments, message):
    with pytest.raises(rf.ReinforgeError, match=message):
        rf.compare(players, **arguments)


def test_the_page_keeps_text_as_text_and_wide_spaces_small():
    seen = spaces.Dict(
        camera=spaces.Box(0, 255, (64, 64, 3), np.uint8),
        lidar=spaces.Box(0, 1, (500,)),
        mode=spaces.Discrete(3),
        near=spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    )
    table = rf.compare({"<script>$\\x$": always(0), "b": always(1)}, lambda: Anything(seen), 3)
    lidar = [f"observation/lidar[{index}]" for index in range(7)]
    assert list(table.traces["b"].signals) == ["return so far", "action", *lidar, "observation/mode"]
    page = table.save("pages/page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;$\\x$" in page
    assert page.count('<img src="data:') == 3 and len(page) < 1e6


def test_a_notebook_shows_tables_also_without_matplotlib(monkeypatch):
    evaluation = rf.evaluate(climb, Ladder, 2)
    assert "<img" in evaluation._repr_html_()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for result in (evaluation, rf.compare({"rule": climb, "one": always(1)}, Ladder, 2)):
        html = result._repr_html_()
        assert ">10</td>" in html and "<img" not in html and "`report` extra" in html
    assert "as player_0 against random" in rf.evaluate(perfect_nim, Nim, 2)._repr_html_()


def test_the_command_prints_json_and_writes_the_page():
    words = [f"rule={TOYS}:climb", f"both={TOYS}:take_one,{TOYS}:climb", "random", "--env", f"{TOYS}:Ladder"]
    found = json.loads(command("compare", *words, "--env-args", "{rungs: 2}", "--json", "--out", "page.html").stdout)
    assert (found["episodes"], found["differences"]["rule"]["both"]["mean"]) == (100, 1.5)
    assert "rule against random" in Path("page.html").read_text()
    assert "two players are named 'random'" in command("compare", "random", "random").stderr


def test_the_benchmark_of_coverage_runs():
    assert intervals.covers("3 seeds against a rule", 0)


def test_a_prompt_that_is_asked_again_counts_once():
    def is_right(completions, number):
        return [float(text == "yes" and each % 2 == 0) for text, each in zip(completions, number, strict=True)]

    def env():
        return rf.Prompts([{"prompt": "a", "number": number} for number in range(6)], is_right)

    players = {"yes": lambda prompt: "yes", "no": lambda prompt: "no"}
    once, often = (rf.compare(players, env, episodes) for episodes in (6, 61))
    assert often.difference("yes", "no") == once.difference("yes", "no")
    assert (often.players["yes"].mean, often.players["yes"].interval) == (0.5, once.players["yes"].interval)
    assert often.headline == once.headline
