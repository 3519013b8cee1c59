"""Sweeps put limits before scores, and take the players of a script."""

import json
import runpy
from pathlib import Path

import pytest

import reinforge as rf
from reinforge.tools.sweep import jobs, sweep
from reinforge.tools.sweep.population import Member, Population, ranked
from reinforge.tools.sweep.ranking import remarks_on
from reinforge.tools.sweep.search import Search
from tests.players.toys import Ladder

BASE = {"env": Ladder, "steps": 16, "num_envs": 2, "engine": "eager", "algorithm": {"rollout_length": 8, "epochs": 1}}
SCRIPT = """
import reinforge as rf
from tests.players.toys import Ladder

class Steady:
    def __init__(self, action):
        self.action = action

    def act(self, observation):
        return self.action

def rule(observation):
    return int(observation[0]) + 1

steady = Steady(2)
ranking = rf.sweep(
    Ladder, steps=32, num_envs=1, engine="eager", algorithm={"rollout_length": 16, "epochs": 1},
    baseline={"rule": rule, "steady": steady, "unnamed": Steady(3), "lambda": lambda seen: 4}, teacher=steady,
    evaluation={"episodes": 2}, search={"algorithm.gamma": [0.9]}, population=2, generations=2, jobs=1, out="out",
)
"""


def test_a_trial_over_its_limit_ranks_below_one_that_scores_less(monkeypatch):
    monkeypatch.setattr(sweep, "run_here", lambda _, *job, alone: jobs.finish(*job))
    # Each rung costs 1, and each may also pay.
    base = BASE | {"constraints": {"cost": 2}, "evaluation": {"episodes": 2, "metric": "cost"}}
    trials = sweep.run_sweep(sweep.Sweep(base, {"env_args.rungs": [4, 2, 3]}, {}, 2), Path("out"), 1, None, 1, None)
    assert [it.outcome for it in trials] == ["2", "3 (not within limits)", "4 (not within limits)"]
    assert remarks_on(trials[1:])[0].startswith("No trial is within its limits")
    page = rf.report("out").html
    assert page.index("env_args.rungs=2") < page.index("env_args.rungs=4")


def test_a_population_prefers_members_within_their_limits():
    members = [
        Member(0, {}, score=9, excess=2),
        Member(1, {}),
        Member(2, {}, score=1),
        Member(3, {}, score=5, excess=1),
    ]
    assert [it.number for it in ranked(members)] == [2, 3, 0, 1]
    population = Population(sweep.Sweep(BASE, {}, {}, 1), Path("out"), 4, 2)
    assert population.winner([members, members[:1]]) == population.folder(0, 2)


def test_a_search_stays_within_the_limits():
    search = Search({"x": {"low": 0.0, "high": 1.0}}, 30, lambda name, span: True)
    tried = []
    for trial in range(30):
        tried.append(search.ask(trial)["x"])
        search.tell({"x": tried[-1]}, (-max(tried[-1] - 0.3, 0), tried[-1]))
    assert 0.15 < sorted(tried[15:])[7] < 0.4


@pytest.mark.slow
def test_players_of_a_script_reach_the_runs_and_their_forks():
    Path("script.py").write_text(SCRIPT)
    runpy.run_path("script.py", run_name="__main__")
    last = json.loads(Path("out/generation-001/member-000/metrics.jsonl").read_text().splitlines()[-1])
    assert [last[f"evaluation_baseline/{it}"] for it in ("rule", "steady", "unnamed", "lambda")] == [10, 2, 3, 4]
