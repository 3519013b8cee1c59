"""Commands that train, or prepare for it."""

from pathlib import Path
from typing import Annotated

import typer

from reinforge.cli.options import (
    AlgorithmName,
    NewRunDir,
    OtherEnv,
    Overrides,
    RunDir,
    Source,
    Steps,
)
from reinforge.cli.tracebacks import show_users_traceback


def train(
    source: Source,
    overrides: Overrides = None,
    algorithm: AlgorithmName = None,
    steps: Steps = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The random seed. The same seed gives the same run.")
    ] = None,
    run_dir: NewRunDir = None,
) -> None:
    """Train a policy, and print its run folder."""
    from reinforge import api
    from reinforge.cli.arguments import experiment_from, read_steps

    flags = {"algorithm": algorithm, "steps": read_steps(steps), "seed": seed, "run_dir": run_dir}
    print(api.train(experiment_from(source, overrides or [], flags)).path)


def resume(
    path: RunDir,
    overrides: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    steps: Steps = None,
    env: OtherEnv = None,
) -> None:
    """Continue a run from its newest checkpoint, to its planned end or to a new total of steps."""
    from reinforge import api
    from reinforge.cli.arguments import read_steps, with_words

    print(api.resume(path, **with_words({}, overrides or [], {"steps": read_steps(steps), "env": env})).path)


def fork(
    path: RunDir,
    overrides: Overrides = None,
    steps: Steps = None,
    checkpoint: Annotated[
        str, typer.Option(metavar="WHICH", help="The checkpoint to go on from: latest or a number of steps.")
    ] = "latest",
    reset: Annotated[
        list[str] | None, typer.Option(metavar="STATE", help="State to start anew: optimizers or replay.")
    ] = None,
    run_dir: NewRunDir = None,
) -> None:
    """Go on from a run's checkpoint in a new run with changed settings, and print its run folder."""
    from reinforge import api
    from reinforge.cli.arguments import read_steps, with_words

    flags = {"steps": read_steps(steps), "run_dir": run_dir, "checkpoint": checkpoint, "reset": reset}
    print(api.fork(path, **with_words({}, overrides or [], flags)).path)


def sweep(
    source: Source,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The sweep's folder. Repeating the command resumes the sweep.")
    ],
    overrides: Overrides = None,
    algorithm: AlgorithmName = None,
    steps: Steps = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="The number of seeds to run for each trial.")] = 1,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="SETTING=LIST", help="Values of a setting to try. Every combination is a trial."),
    ] = None,
    search: Annotated[
        list[str] | None,
        typer.Option(metavar="SETTING=SPACE", help="Values of a setting to search: a list, or {low, high, log}."),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The number of trials that --search makes.")
    ] = None,
    population: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="Use population-based training over --search, with N runs.")
    ] = None,
    generations: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="How often a population is scored. Default: 10.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The number of runs at once. Default: one for each core.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the trials on Ray: `local` or a cluster's address.")
    ] = None,
    episodes: Annotated[int, typer.Option(metavar="N", min=1, help="The number of episodes that score each run.")] = 20,
) -> None:
    """Train over several seeds, a grid, a search or a population. Print the trials, best first, and write a report."""
    from reinforge.cli.arguments import read_steps, read_word, settings_from
    from reinforge.core.settings import refuse_unknown
    from reinforge.tools.sweep import command
    from reinforge.training.experiment import Experiment

    settings = settings_from(source, overrides or [], {"algorithm": algorithm, "steps": read_steps(steps)})
    refuse_unknown(settings, Experiment.model_fields, "Experiment")
    ranking = command.sweep(
        out=out,
        seeds=seeds,
        grid=dict(map(read_word, grid or [])),
        search=dict(map(read_word, search or [])),
        trials=trials,
        population=population,
        generations=generations,
        jobs=jobs,
        ray=ray,
        episodes=episodes,
        **settings,
    )
    print(ranking)
    if any(trial.failures for trial in ranking.trials):
        raise typer.Exit(1)


def check(
    source: Source,
    overrides: Overrides = None,
    algorithm: AlgorithmName = None,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="The number of env steps to try.")] = 1200,
) -> None:
    """Try an env or read a dataset, report what is wrong or odd, and show the policy that would be trained."""
    from reinforge.cli.arguments import settings_from
    from reinforge.tools.check import command

    experiment = command.to_check(settings_from(source, overrides or [], {"algorithm": algorithm}))
    report = command.check(experiment, steps=steps, show=lambda text: print(text, flush=True))
    show_users_traceback(report.cause)
    print(*report.findings, sep="\n")
    if report.problems:
        raise typer.Exit(1)


def options(
    algorithm: Annotated[
        str | None, typer.Argument(metavar="[ALGORITHM]", help="Show this algorithm's settings.")
    ] = None,
) -> None:
    """List the settings with their defaults."""
    from reinforge.cli.listing import describe

    print(describe(algorithm))


def presets(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Print this preset's experiment file.")] = None,
) -> None:
    """List the presets: tuned experiments that `train` accepts by name."""
    from reinforge.presets import PRESETS, preset_file
    from reinforge.storage.yaml_form import read_settings

    if name is not None:
        print(preset_file(name).read_text(encoding="utf-8"), end="")
        return
    for each, path in PRESETS.items():
        settings = read_settings(path)
        print(f"{each:24}{settings['env']}, {int(settings['steps']):,} steps")
