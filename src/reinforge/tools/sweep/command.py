"""The entry point for sweeps."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reinforge.algorithms import Algorithm
from reinforge.core.arguments import map_leaves
from reinforge.core.errors import SettingsError
from reinforge.core.machine import usable_cores
from reinforge.core.settings import Count, Settings
from reinforge.data.datasets import frames
from reinforge.envs.registry import with_env_named
from reinforge.tools.given import given_settings
from reinforge.tools.report.command import report
from reinforge.tools.report.extra import need_report_extra
from reinforge.tools.run import EnvLike
from reinforge.tools.sweep.definitions import as_tree, described
from reinforge.tools.sweep.population import Population
from reinforge.tools.sweep.ranking import Ranking, remarks_on
from reinforge.tools.sweep.sweep import Sweep, run_sweep
from reinforge.training.display import show_messages
from reinforge.training.experiment import Experiment


class _Counts(Settings):
    seeds: Count
    trials: Count | None
    population: Count | None
    generations: Count | None
    jobs: Count | None
    episodes: Count


def _values(keyword: str, given: Any) -> dict[str, Any]:
    """Returns a grid or a search space, with any tuple, range or array of values as a list."""
    if not isinstance(given, Mapping | None):
        raise SettingsError(f"{keyword}: should be a dict such as {{'algorithm.gamma': [0.9, 0.99]}}")
    values = {}
    for name, own in (given or {}).items():
        values[name] = as_tree(list(own) if isinstance(own, tuple | range | np.ndarray) else own)
    return values


def _base(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that all runs share, in a form that a trial's dotted names can change."""
    base: dict[str, Any] = as_tree(with_env_named(settings))
    if "evaluation" in base:
        base["evaluation"] = with_env_named(base["evaluation"])
    if "dataset" in base:
        base["dataset"] = map_leaves(frames.named, base["dataset"])
    return base


def sweep(
    env: EnvLike | Experiment | None = None,
    algorithm: Algorithm | str | Mapping[str, Any] | None = None,
    *,
    out: str | Path,
    seeds: int = 1,
    grid: Mapping[str, Any] | None = None,
    search: Mapping[str, Any] | None = None,
    trials: int | None = None,
    population: int | None = None,
    generations: int | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    episodes: int = 20,
    **settings: Any,
) -> Ranking:
    """Trains over several seeds, a grid, a search or a population, in other processes, and writes a report to `out`.

    The keywords are the options of `reinforge sweep`, and then the settings as in `train`. `grid` and `search` map
    dotted settings to their values. The result has the `trials`, best first, and the `best`. Each has its `choices`,
    its seeds' `scores`, its number of `failures`, its `folder`, and whether it is `within_limits`, which ranks before
    any score. Calling it again resumes the sweep.
    """
    counts = _Counts(
        seeds=seeds, trials=trials, population=population, generations=generations, jobs=jobs, episodes=episodes
    )
    if (population and (trials or seeds > 1)) or (generations and not population):
        raise SettingsError("--population goes with --generations, and not with --trials or --seeds.")
    if 1 in (population, generations):
        raise SettingsError("--population and --generations should be at least 2.")
    show_messages("info")
    need_report_extra()
    out = Path(out)
    jobs = counts.jobs or usable_cores()
    base = _base(given_settings(env, algorithm, settings))
    plan = Sweep(base, _values("grid", grid), _values("search", search), counts.episodes)
    if described(plan.search) != plan.search:
        raise SettingsError("search: takes only plain values. Name a class as module:name, or use `grid`")
    if counts.population:
        own = Population(plan, out, counts.population, counts.generations or 10)
        history = own.train(jobs, ray)
        ranked = [own.as_trial(history)]
        remarks = ["The winner's descent, and its folder:", *own.descent(history), str(own.winner(history))]
        runs = [own.folder(len(history) - 1), own.winner(history)]
    else:
        ranked = run_sweep(plan, out, counts.seeds, counts.trials, jobs, ray)
        remarks = remarks_on(ranked)
        runs = [out] if any(trial.scores for trial in ranked) else []
    return Ranking(ranked, remarks, runs, report(runs, out / "report.html").path if runs else None)
