import functools
import shutil
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import reinforge as rf
from reinforge.tools.sweep import jobs, sweep
from reinforge.tools.sweep.code import refuse_changed_code
from reinforge.tools.sweep.ranking import Trial, remarks_on
from reinforge.tools.sweep.search import Range
from reinforge.tools.sweep.sweep import Sweep, run_sweep
from tests.support import command, quick, stop_halfway
from tests.toys import Counter

BASE = {"env": "tests.toys:Counter", "steps": 32, "num_envs": 2, "algorithm": {"rollout_length": 8, "epochs": 1}}


@pytest.fixture
def ran(monkeypatch):
    """Runs jobs in this process, and lists their folders."""
    folders = []

    def run_here(definitions, settings, folder, episodes, alone):
        folders.append(str(folder))
        jobs.finish(settings, folder, episodes)

    monkeypatch.setattr(sweep, "run_here", run_here)
    return folders


@pytest.mark.slow
def test_the_command_runs_a_grid_in_parallel_and_outlives_a_failure():
    words = "tests.toys:Counter", "--steps", "32", "algorithm.rollout_length=4", "--out", "out", "--jobs", "2"
    done = command("sweep", *words, "--grid", "env_args=[{length: 2}, {faults: {2: raise}}]")
    assert done.stdout.split()[:2] == ["2", "trial-000"]
    assert (done.returncode, "failed  trial-001" in done.stdout, "fell over" in done.stderr) == (1, True, True)
    assert "Learning" in Path("out/report.html").read_text()


@pytest.mark.slow
def test_a_sweep_resumes_and_grows(ran):
    resolved = Sweep(BASE, {"env_args.length": [2, 5]}, {}, 2)
    assert [it.scores for it in run_sweep(resolved, Path("out"), 1, None, 1, None)] == [[5], [2]]
    shutil.rmtree("out/trial-001/seed-0")
    stop_halfway(rf.Experiment(**resolved.settings({"env_args.length": 5}, 0), run_dir="out/trial-001/seed-0"))
    ran.clear()
    assert [it.scores for it in run_sweep(resolved, Path("out"), 2, None, 1, None)] == [[5, 5], [2, 2]]
    assert ran == ["out/trial-000/seed-1", "out/trial-001/seed-0", "out/trial-001/seed-1"]
    assert [row["steps"] for row in rf.Run("out/trial-001/seed-0").metrics] == [16, 32]
    with pytest.raises(rf.SettingsError, match="holds another sweep"):
        run_sweep(Sweep(BASE, {"env_args.length": [2, 6]}, {}, 2), Path("out"), 1, None, 1, None)


def test_a_sweep_scores_on_the_evaluation_env(ran):
    base = BASE | {"evaluation": {"env": "tests.toys:Counter", "env_args": {"length": 7}}}
    trials = run_sweep(Sweep(base, {"env_args.length": [2]}, {}, 2), Path("out"), 1, None, 1, None)
    assert [it.scores for it in trials] == [[7]]


class PaysForChange(Counter):
    """Shows nothing, so only a policy that samples its actions changes them."""

    def observe(self):
        return self.array

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.time > 1 and action != self.received[-2]), *rest


def test_a_sweep_samples_actions_if_the_runs_evaluation_does(ran):
    base = BASE | {"env": PaysForChange, "evaluation": {"episodes": 1}}
    best, worst = run_sweep(Sweep(base, {"evaluation.explore": [False, True]}, {}, 20), Path("out"), 1, None, 1, None)
    assert best.choices == {"evaluation.explore": True}
    assert (best.scores, worst.scores) == ([rf.Run(best.folder / "seed-0").evaluate(20, explore=True).score], [0])


def test_a_range_is_whole_where_its_setting_is():
    resolved, span = Sweep(BASE, {}, {}, 2), Range(low=0, high=1)
    assert resolved.takes_fractions("algorithm.gamma", span)
    assert not resolved.takes_fractions("steps", Range(low=1e3, high=1e4))
    assert [resolved.takes_fractions("env_args.length", it) for it in (span, Range(low=0.0, high=1))] == [False, True]


def test_a_search_homes_in_on_the_best_also_when_resumed(monkeypatch):
    def score(run, settings, folder, episodes):
        return -abs(settings["algorithm"]["gamma"] - 0.3) - len(settings["network"]["hidden"]), 0

    monkeypatch.setattr(sweep, "score_of", score)
    resolved = Sweep(BASE, {}, {"algorithm.gamma": {"low": 0, "high": 1.0}, "network.hidden": [[8], [8, 8]]}, 2)
    early = {it.folder.name: it.choices for it in run_sweep(resolved, Path("out"), 1, 15, 1, None)}
    trials = {it.folder.name: it.choices for it in run_sweep(resolved, Path("out"), 1, 50, 1, None)}
    assert early.items() <= trials.items()
    late = [choices for name, choices in trials.items() if name >= "trial-030"]
    assert sum(abs(it["algorithm.gamma"] - 0.3) < 0.15 and it["network.hidden"] == [8] for it in late) >= 8


@pytest.mark.parametrize(
    ("grid", "search", "trials", "message"),
    [
        ({"algorithm.gama": [1]}, {}, None, "Did you mean 'gamma'"),
        ({"algorithm.gamma": 1}, {}, None, "should be a list"),
        ({}, {"algorithm.gamma": {"low": 0.5, "high": 2}}, 3, "algorithm.gamma"),
        ({}, {"algorithm.gamma": {"low": 0, "high": 1, "log": True}}, 3, "with log above 0"),
        ({}, {}, 3, "--search goes with --trials"),
    ],
)
def test_a_wrong_sweep_is_refused_before_it_runs(grid, search, trials, message):
    with pytest.raises(rf.SettingsError, match=message):
        run_sweep(Sweep(BASE, grid, search, 2), Path("out"), 1, trials, 1, None)
    assert not Path("out").exists()


def test_runs_are_not_ranked_by_their_training_loss():
    base = {"dataset": {"path": "log.csv", "validation": 0}, "algorithm": "bc"}
    with pytest.raises(rf.SettingsError, match=r"dataset\.validation: is 0"):
        run_sweep(Sweep(base, {}, {}, 1), Path("out"), 1, None, 1, None)


def test_a_run_that_could_hold_out_nothing_has_no_score(ran, caplog):
    Path("log.csv").write_text("obs,action,reward\n" + "".join(f"{row},{row % 2},1\n" for row in range(9)))
    base = {"dataset": {"path": "log.csv", "episode": None, "end": False}, "algorithm": "bc", "steps": 1}
    (trial,) = run_sweep(Sweep(base | {"engine": "eager"}, {}, {}, 1), Path("out"), 1, None, 1, None)
    assert (trial.scores, trial.failures) == ([], 1)
    assert "no episode could be held out" in caplog.text


def test_a_score_that_is_not_a_number_ranks_last(monkeypatch):
    def run_here(definitions, settings, folder, episodes, alone):
        folder.mkdir()
        (folder / "score.json").write_text('{"score": NaN}' if settings["steps"] == 64 else '{"score": -1}')

    monkeypatch.setattr(sweep, "run_here", run_here)
    trials = run_sweep(Sweep(BASE, {"steps": [64, 32]}, {}, 1), Path("out"), 1, None, 1, None)
    assert [(trial.choices["steps"], trial.failures) for trial in trials] == [(32, 0), (64, 1)]


def test_trials_have_intervals_and_a_lead_within_chance_is_pointed_out():
    best, close, far = (Trial(Path(name), {}, [top, top - 1, top - 2]) for name, top in (("a", 9), ("b", 7), ("c", 6)))
    assert str(best).split() == ["8", "±", "2.484", "a"]
    # With 4 degrees of freedom, the interval of the difference is ± 2.776 * sqrt(2 / 3).
    assert "a is not clearly ahead of b: it leads by 2 (-0.267 to 4.267)" in remarks_on([best, close, far])[1]
    assert remarks_on([best, far]) == ["± is the 95% interval over 3 seeds."]
    assert "may be luck" in remarks_on([Trial(Path("a"), {}, [9]), Trial(Path("b"), {}, [1])])[0]


@pytest.mark.slow
def test_python_sweeps_an_experiment_over_objects_and_resumes(ran):
    experiment = quick(Counter, steps=32, engine="eager", algorithm={"learning_rate": {"start": 1e-3, "end": 0}})
    grid = {"env_args.length": np.array([2, 5]), "network": [rf.Network(hidden=[4])]}
    for _ in range(2):
        ranking = rf.sweep(experiment, grid=grid, out="out", jobs=1, episodes=1)
        assert (ranking.best.choices["env_args.length"], ranking.best.scores, len(ran)) == (5, [5], 2)
    assert "env_args.length=5" in ranking._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": 0}, "seeds: should be greater"),
        ({"grid": [1]}, "grid: should be a dict"),
        ({"search": {"wrappers": [[print]]}, "trials": 1}, "only plain values"),
        ({"wrappers": [partial(print, threading.Lock())]}, "cannot send them its settings"),
        ({"sedes": 2}, "sedes: not a setting"),
    ],
)
def test_wrong_arguments_in_python_are_refused_before_any_run(arguments, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.sweep(**BASE, out="out", **arguments)
    assert not Path("out").exists()


CELL = """
PRICE = 1.0
CALLS = []

def wage():
    CALLS.append(1)
    return 2 * PRICE

class Shop:
    def step(self, action):
        return wage() if action in {"buy", "sell"} else 0

    def unused(self, tax=0.1):
        return tax
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [("1.0", "1.5", "wage"), ("2 *", "2 +", "wage"), ("else 0", "else 1", "Shop.step"), ("0.1", "0.2", "Shop.unused")],
)
def test_a_sweep_does_not_give_the_scores_of_code_that_has_changed(monkeypatch, old, new, changed):
    def run_here(definitions, settings, folder, episodes, alone):
        folder.mkdir()
        (folder / jobs.RESULT).write_text(f'{{"score": {settings["env"]().step("buy")}}}')

    def scores(cell, seeds):
        notebook = {"__name__": "__main__"}
        exec(cell, notebook)
        return run_sweep(Sweep({"env": notebook["Shop"]}, {}, {}, 1), Path("out"), seeds, None, 1, None)[0].scores

    monkeypatch.setattr(sweep, "run_here", run_here)
    assert scores(CELL, 1) == [2]
    assert scores(f"# The same code, further down.\nSEEDS = 2\n{CELL}", 2) == [2, 2]
    with pytest.raises(rf.SettingsError, match=f"the code of __main__:{changed} has changed .* Use a new folder"):
        scores(CELL.replace(old, new), 2)
    Path("out/code.yaml").unlink()
    assert scores(CELL.replace(old, new), 2) == [2, 2]


DATA_CELL = """
from dataclasses import dataclass
import numpy as np

@dataclass
class Tariff:
    peak: float
    calls: int = 0

    def price(self):
        self.calls += 1
        return self.peak

def bonus():
    return 21

TARIFF = Tariff(22.0)
WEIGHTS = {"cost": [23, 1], "extra": bonus}
DEMAND = np.array([24.0, 1.0])
HOLIDAYS = {25, 1}
CACHE = {}

class Shop:
    log = []
    sizes = [26, 1]

    def step(self, seen={}, steps=[27]):
        sizes = list(self.sizes)
        sizes[0] = 0
        seen[len(seen)] = CACHE[len(CACHE)] = TARIFF.price()
        self.log.append(DEMAND[0])
        return WEIGHTS["cost"][0] + WEIGHTS["extra"]() + len(HOLIDAYS)

teacher = Tariff(28.0)
"""


@pytest.mark.parametrize("number", range(21, 29))
def test_a_sweep_compares_the_data_that_its_code_only_reads(number):
    def resume(notebook):
        refuse_changed_code({"env": notebook["Shop"], "teacher": notebook["teacher"]}, Path())

    def run(cell):
        notebook = {"__name__": "__main__"}
        exec(cell, notebook)
        return notebook

    Path(jobs.RESULT).touch()
    notebook = run(DATA_CELL)
    resume(notebook)
    notebook["Shop"]().step()
    notebook["teacher"].price()
    resume(notebook)
    resume(run(DATA_CELL))
    with pytest.raises(rf.SettingsError, match="has changed"):
        resume(run(DATA_CELL.replace(str(number), "99")))


USED_CELL = """
import collections, enum, functools, heapq, random
import numpy as np

class Side(enum.Flag):
    LEFT = 1
    RIGHT = 2

class Town:
    @functools.cached_property
    def prices(self):
        return [1, 2]

TOWN = Town()
ROADS = {(TOWN, Town()): 31.0}
DEMAND = np.ma.array([32, 1], mask=[False, True])
VISITS = collections.defaultdict(int)
DECK = list(range(20))
EVENTS = []
QUEUE = [2, 1]

def play():
    random.Random(0).shuffle(DECK)
    heapq.heappush(EVENTS, DEMAND[0])
    QUEUE.sort()
    return ROADS, VISITS["home"], TOWN.prices, ~Side.LEFT, Side.LEFT | Side.RIGHT
"""


@pytest.mark.parametrize("number", [31, 32])
def test_a_sweep_takes_neither_an_address_nor_the_traces_of_playing_for_a_change(number):
    def run(cell):
        notebook = {"__name__": "__main__"}
        exec(cell, notebook)
        return notebook["play"]

    Path(jobs.RESULT).touch()
    play = run(USED_CELL)
    refuse_changed_code({"env": play}, Path())
    play()
    refuse_changed_code({"env": play}, Path())
    refuse_changed_code({"env": run(USED_CELL)}, Path())
    with pytest.raises(rf.SettingsError, match="has changed"):
        refuse_changed_code({"env": run(USED_CELL.replace(str(number), "99"))}, Path())


COUNTING_CELL = """
CALLS = 0

def counted(function):
    count = 0
    def wrapper(*arguments):
        nonlocal count
        count += 1
        return function(*arguments)
    return wrapper

class Shop:
    opened = 0
    cash = 100

    def __init__(self):
        Shop.opened += 1

    @counted
    def step(self):
        global CALLS
        CALLS += 1
        self.cash -= 1
        self.reward = self.cash
        return self.reward
"""


def test_a_sweep_resumes_after_its_env_has_been_played_in_the_notebook():
    notebook = {"__name__": "__main__"}
    exec(COUNTING_CELL, notebook)
    Path(jobs.RESULT).touch()
    for _ in range(3):
        refuse_changed_code({"env": notebook["Shop"]}, Path())
        exec("reward = Shop().step() + CALLS", notebook)
    notebook["Shop"].cash = 50
    with pytest.raises(rf.SettingsError, match="the code of __main__:Shop has changed"):
        refuse_changed_code({"env": notebook["Shop"]}, Path())


@pytest.mark.parametrize(
    "cell",
    [
        "env = partial(dict, price=NUMBER)",
        "env = 'Shop-v0'\nregistry[env] = EnvSpec(env, dict, kwargs={'price': NUMBER})",
        "env = 'Shop-v0'\nregistry[env] = EnvSpec(env, dict, max_episode_steps=NUMBER)",
        "class env:\n    price = staticmethod(lambda: NUMBER)",
        "class env:\n    price = classmethod(lambda cls: NUMBER)",
        "class env:\n    price = cached_property(lambda self: NUMBER)",
    ],
)
def test_a_sweep_notices_a_change_in_bound_arguments_and_in_any_kind_of_method(monkeypatch, cell):
    def start(number):
        notebook = {**vars(functools), **vars(gym.envs.registration), "__name__": "__main__"}
        exec(cell.replace("NUMBER", number), notebook)
        refuse_changed_code({"env": notebook["env"]}, Path())

    monkeypatch.setitem(gym.registry, "Shop-v0", None)
    Path(jobs.RESULT).touch()
    start("1")
    start("1")
    with pytest.raises(rf.SettingsError, match="has changed"):
        start("2")
