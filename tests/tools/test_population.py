import json
import pickle
import random
from pathlib import Path

import cloudpickle
import pytest
from gymnasium.wrappers import TransformReward

import reinforge as rf
from reinforge.core import registry
from reinforge.presets.restocking import write_log
from reinforge.tools.sweep import jobs, sweep
from reinforge.tools.sweep.population import Member, Population, mutated, next_generation
from reinforge.tools.sweep.search import Range
from tests.toys import Counter

BASE = {"env": "tests.toys:Counter", "steps": 96, "num_envs": 2, "engine": "eager"}
BASE |= {"algorithm": {"rollout_length": 16, "epochs": 1}}
SEARCH = {"env_args.length": {"low": 1, "high": 14}, "algorithm.learning_rate": {"low": 1e-5, "high": 0.1, "log": True}}


def test_a_mutation_mostly_moves_by_a_fixed_share_of_the_range_and_never_leaves_it():
    generator, span = random.Random(0), Range(low=1e-10, high=1.0, log=True)
    values = [mutated(span, 0.1, generator) for _ in range(400)]
    assert [sum(it == pytest.approx(to) for it in values) for to in (10**-2.5, 1)] == pytest.approx([150, 150], abs=30)
    assert all(it in span for it in values)


def test_the_worst_and_the_failed_go_on_from_the_best():
    members = [Member(number, {"rate": number}, score=it) for number, it in enumerate([3, None, 9, 5])]
    assert [it.parent for it in next_generation(members, {"rate": [0, 1, 2, 3]}, random.Random(0))] == [0, 2, 2, 3]
    members[1] = Member(1, {"rate": 1}, score=4)
    assert [it.parent for it in next_generation(members, {"rate": [0, 1, 2, 3]}, random.Random(0))] == [2, 1, 2, 3]


def test_a_population_trains_with_its_mutations_and_resumes_to_the_same_end(monkeypatch):
    def run_here(definitions, settings, folder, episodes, alone, **more):
        if str(folder) == "killed/generation-001/member-001" and not killed:
            killed.append(folder)
            raise KeyboardInterrupt
        jobs.finish(settings, folder, episodes, **more)

    monkeypatch.setattr(sweep, "run_here", run_here)
    plan, killed = sweep.Sweep(BASE, {"env_args.length": [4, 6]}, SEARCH, 1), []
    whole, other = (Population(plan, Path(it), 2, 3) for it in ("whole", "killed"))
    history = whole.train(1, None)
    with pytest.raises(KeyboardInterrupt):
        other.train(1, None)
    assert other.train(1, None) == history
    assert [it.score for it in history[0]] == [4, 6] and [it.parent for it in history[1]] == [1, 1]
    for generation, members in enumerate(history):
        for member in members:
            last = rf.Run(whole.folder(generation, member.number)).metrics[-1]
            assert (last["steps"], last["learning_rate"]) == (32 * (generation + 1), member.choices[list(SEARCH)[1]])
            assert member.score == member.choices["env_args.length"]
    first, *_, last = whole.descent(history)
    assert first.split()[:6] == ["6", "member-001", "to", "step", "32", "env_args.length=6"]
    assert float(last.split()[0]) == max(member.score for members in history for member in members)
    kept = {path.parent for path in Path("whole").glob("*/*/checkpoints")}
    assert rf.load(whole.winner(history)) and kept == {whole.winner(history), whole.folder(2, 0), whole.folder(2, 1)}


@pytest.mark.parametrize(("scores", "best"), [((1, 0, 0), 0), ((-3, -1, -2), 1), ((1, 1, 1), 2)])
def test_the_best_of_all_generations_is_kept_and_named(scores, best, monkeypatch):
    def run_here(definitions, settings, folder, episodes, alone, **more):
        jobs.finish(settings, folder, episodes, **more)
        generation, member = (int(name[-3:]) for name in folder.parts[-2:])
        (folder / jobs.RESULT).write_text(json.dumps({"score": scores[generation] - member}))

    monkeypatch.setattr(sweep, "run_here", run_here)
    population = Population(sweep.Sweep(BASE, {}, SEARCH, 1), Path("out"), 2, 3)
    history = population.train(1, None)
    assert population.winner(history) == population.folder(best, 0) and rf.load(population.winner(history))
    assert len(population.descent(history)) == best + 1


@pytest.fixture
def _in_this_process(monkeypatch):
    monkeypatch.setattr(sweep, "run_here", lambda _, *job, alone, **more: jobs.finish(*job, **more))


@pytest.mark.usefixtures("_in_this_process")
@pytest.mark.slow
def test_a_population_forks_runs_whose_env_and_wrapper_are_lambdas(monkeypatch):
    def run_here(definitions, settings, folder, episodes, alone, **more):
        definitions, settings = pickle.loads(cloudpickle.dumps((definitions, settings)))
        with monkeypatch.context() as new_process:
            new_process.setattr(registry, "_passed", {})
            definitions.adopt()
            jobs.finish(settings, folder, episodes, **more)

    monkeypatch.setattr(sweep, "run_here", run_here)
    code = {
        "env": lambda length, more: Counter(length + more),
        "env_args": {"more": 1},
        "wrappers": [lambda env: TransformReward(env, lambda reward: 2 * reward)],
    }
    search = {"env_args.length": [3]}
    ranking = rf.sweep(**BASE | code, search=search, population=2, generations=2, jobs=1, episodes=1, out="out")
    assert (ranking.best.folder.parent.name, ranking.best.scores) == ("generation-001", [8])
    assert str(ranking).splitlines()[-2:] == [str(ranking.best.folder), "out/report.html"]


def test_generations_that_are_shorter_than_a_rollout_are_fewer():
    history = Population(sweep.Sweep(BASE | {"steps": 60}, {}, SEARCH, 1), Path("out"), 2, 10).train(1, None)
    assert [[it.steps for it in members] for members in history] == [[32, 32], [64, 64]]


@pytest.mark.slow
@pytest.mark.usefixtures("_in_this_process")
def test_offline_members_are_estimated_on_the_same_episodes_after_each_generation():
    write_log("log.csv", 60)
    base = {"dataset": "log.csv", "algorithm": {"name": "bc", "rollout_length": 5}, "steps": 10, "engine": "eager"}
    plan = sweep.Sweep(base | {"evaluation": {"every": 10}}, {}, {"algorithm.learning_rate": [1e-3, 1e-2]}, 1)
    first, last = (population := Population(plan, Path("out"), 2, 2)).train(1, None)
    rows = [rf.Run(population.folder(1, it)).metrics[-1] for it in (0, 1)]
    assert rows[0]["evaluation_logged_return"] == rows[1]["evaluation_logged_return"]
    assert [it.score for it in last] == [it["evaluation_estimate"] for it in rows] and max(it.score for it in first) > 0


@pytest.mark.parametrize(
    ("grid", "search", "message"),
    [
        ({}, {"network.hidden": [[8], [16]]}, "network.hidden: a fork keeps"),
        ({"env_args.length": [20]}, SEARCH, "must lie in its --search"),
        ({}, {}, "needs --search"),
    ],
)
def test_what_a_population_cannot_search_is_refused_at_the_start(grid, search, message):
    with pytest.raises(rf.SettingsError, match=message):
        Population(sweep.Sweep(BASE, grid, search, 1), Path("out"), 2, 2).train(1, None)
