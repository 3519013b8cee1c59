"""The `reinforge` command. Commands import the library themselves, so that `--help` is quick."""

import json
import sys
import traceback
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer

from reinforge.errors import ReinforgeError, SettingsError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

RunDir = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", exists=True, file_okay=False)]
Steps = Annotated[str | None, typer.Option(metavar="N", help="Env steps in all, such as 1e6.")]
Source = Annotated[
    str, typer.Argument(metavar="ENV", help="An env id, module:callable, an experiment file or a preset.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[SETTING=VALUE]...", help="Such as algorithm.learning_rate=1e-3.")
]
AlgorithmName = Annotated[str | None, typer.Option(metavar="NAME", help="See `reinforge options`. Default: ppo.")]
Episodes = Annotated[int, typer.Option(metavar="N", help="Whole episodes to play.")]
RunSeed = Annotated[int | None, typer.Option(metavar="N", help="Default: the run's.")]
Which = Annotated[str, typer.Option(metavar="WHICH", help="latest, best or its steps.")]
Explore = Annotated[bool, typer.Option("--explore", help="Sample actions, instead of taking the best.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
OtherEnv = Annotated[str | None, typer.Option("--env", metavar="ENV", help="In place of the run's own env.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("reinforge"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """Train reinforcement-learning policies on Gymnasium and PettingZoo environments."""
    # As with `python -m`, module:name finds files in the working folder.
    sys.path.insert(0, str(Path.cwd()))


@app.command()
def train(
    source: Source,
    overrides: Overrides = None,
    algorithm: AlgorithmName = None,
    steps: Steps = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The same seed gives the same run.")] = None,
    run_dir: Annotated[str | None, typer.Option(metavar="DIR", help="Default: a new folder under runs/.")] = None,
) -> None:
    """Train a policy, and print its run folder."""
    from reinforge import run
    from reinforge.cli.arguments import experiment_from, read_steps

    flags = {"algorithm": algorithm, "steps": read_steps(steps), "seed": seed, "run_dir": run_dir}
    print(run.train(experiment_from(source, overrides or [], flags)).path)


@app.command()
def resume(path: RunDir, steps: Steps = None, env: OtherEnv = None) -> None:
    """Continue a run from its newest checkpoint, to its end or to a new total of steps."""
    from reinforge import run
    from reinforge.cli.arguments import read_steps

    print(run.resume(path, steps=read_steps(steps), env=env).path)


@app.command()
def evaluate(
    path: RunDir,
    episodes: Episodes = 10,
    explore: Explore = False,
    seed: RunSeed = None,
    checkpoint: Which = "latest",
    env: OtherEnv = None,
    as_json: AsJson = False,
) -> None:
    """Play episodes with a run's policy, and print the returns."""
    from reinforge.run import Run

    result = Run(path).evaluate(episodes, explore=explore, seed=seed, checkpoint=checkpoint, env=env)
    if as_json:
        means = {name: getattr(result, name) for name in ("mean_return", "std_return", "mean_length")}
        print(json.dumps(means | asdict(result)))
        return
    print(
        f"Mean return {result.mean_return:.2f} (deviation {result.std_return:.2f}) "
        f"over {episodes} episodes of {result.mean_length:.1f} steps on average"
    )
    if len(result.by_agent) > 1 and not result.versus:
        print("By agent:", ", ".join(f"{agent} {earned:.2f}" for agent, earned in result.by_agent.items()))
    for opponent, records in result.versus.items():
        for seat, record in records.items():
            print(f"As {seat} against {opponent}: {record}")


@app.command()
def record(
    path: RunDir,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    episodes: Episodes = 10,
    explore: Explore = False,
    seed: RunSeed = None,
    checkpoint: Which = "latest",
    env: OtherEnv = None,
    data_format: Annotated[Literal["hdf5", "arrow"], typer.Option("--format")] = "hdf5",
) -> None:
    """Play episodes with a run's policy, write them as a Minari dataset, and print its folder."""
    from reinforge.run import Run

    run = Run(path, env)
    print(*run.record(out, episodes, explore=explore, seed=seed, checkpoint=checkpoint, format=data_format), sep="\n")


@app.command()
def arena(
    env: Annotated[str, typer.Argument(metavar="ENV", help="A multi-agent env: an id or module:callable.")],
    entrants: Annotated[list[str], typer.Argument(metavar="ENTRANT...", help="Runs, checkpoint folders or `random`.")],
    games: Annotated[int, typer.Option(metavar="N", min=1, help="For each pair, from each seat.")] = 100,
    explore: Explore = False,
    seed: Annotated[int, typer.Option(metavar="N", min=0)] = 0,
    env_args: Annotated[str, typer.Option(metavar="YAML", help="Such as '{max_cycles: 50}'.")] = "{}",
    as_json: AsJson = False,
) -> None:
    """Play a round robin, and print the results by seat and the ratings."""
    from reinforge.arena import round_robin
    from reinforge.experiment import EvaluationSettings
    from reinforge.storage.files import parse_yaml

    arguments = EvaluationSettings(env_args=parse_yaml(env_args, "--env-args")).env_args
    standings = round_robin(env, arguments, entrants, games, explore, seed)
    print(json.dumps(asdict(standings)) if as_json else standings)


@app.command()
def check(
    source: Source,
    overrides: Overrides = None,
    algorithm: AlgorithmName = None,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="Steps to try.")] = 1200,
) -> None:
    """Step an env, report where it breaks its contract, and show the policy that would be trained."""
    from reinforge.cli.arguments import experiment_from
    from reinforge.training import check as checker

    report = checker.check(experiment_from(source, overrides or [], {"algorithm": algorithm}), steps)
    findings = [*(f"note: {it}" for it in report.notes), *(f"problem: {it}" for it in report.problems)]
    print(*report.description, *findings, sep="\n")
    if report.problems:
        raise typer.Exit(1)
    print(f"No problem found in {steps:,} steps.")


@app.command()
def options(
    algorithm: Annotated[str | None, typer.Argument(metavar="[ALGORITHM]", help="Show this one's settings.")] = None,
) -> None:
    """List the settings with their defaults."""
    from reinforge.cli.options import describe

    print(describe(algorithm))


@app.command()
def presets(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Print this one's experiment file.")] = None,
) -> None:
    """List the tuned experiments that `train` takes by name."""
    from reinforge.presets import PRESETS, preset_file
    from reinforge.storage.files import read_settings

    if name is not None:
        print(preset_file(name).read_text(encoding="utf-8"), end="")
        return
    for each, path in PRESETS.items():
        settings = read_settings(path)
        print(f"{each:24}{settings['env']}, {int(settings['steps']):,} steps")


def main() -> None:
    try:
        app(prog_name="reinforge")
    except ReinforgeError as error:
        cause = error.__cause__
        if not isinstance(error, SettingsError) and cause and not type(cause).__module__.startswith("reinforge"):
            # The fault is in the user's code, so its traceback is what they need.
            traceback.print_exception(cause)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingsError) else 1)
