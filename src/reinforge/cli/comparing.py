"""The command that compares players."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from reinforge.cli.options import AsJson, EnvArgs, Explore, MaxSteps, Which, Wrappers
from reinforge.cli.using import env_settings
from reinforge.core.errors import SettingsError


def _read_players(words: list[str]) -> dict[str, Any]:
    players: dict[str, Any] = {}
    for word in words:
        name, equals, given = word.partition("=")
        if not equals or Path(word).exists():
            name = given = word
        seeds = [given] if Path(given).exists() else given.split(",")
        if not name or not all(seeds):
            raise SettingsError(f"'{word}' should have the form NAME=PLAYER, as in ours=runs/a,runs/b")
        if name in players:
            raise SettingsError(f"two players are named '{name}'. List the seeds of one as {name}=runs/a,runs/b")
        players[name] = seeds if len(seeds) > 1 else given
    return players


def compare(
    players: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]PLAYER...",
            help="Runs, module:name, zips or `random`. The seeds of one method are joined by commas, or in one folder.",
        ),
    ],
    env: Annotated[
        str | None, typer.Option("--env", metavar="ENV", help="The env. Default: that of the first run's evaluation.")
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(metavar="N", help="The number of episodes to play. Default: 100, or each prompt once.")
    ] = None,
    env_args: EnvArgs = "{}",
    wrappers: Wrappers = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="A number in the info to score. Default: the first run's.")
    ] = None,
    explore: Explore = False,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The seed of the episodes. Default: one that no run has used.")
    ] = None,
    checkpoint: Which = None,
    max_steps: MaxSteps = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write an HTML page to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play several players on the same episodes, and print which is better and how surely."""
    from reinforge.tools.compare import command

    given = env_settings(env_args, wrappers)
    given.update(metric=metric, explore=explore, seed=seed, checkpoint=checkpoint, max_steps=max_steps)
    found = command.compare(_read_players(players), env, episodes, **given)
    print(json.dumps(found.as_json()) if as_json else found)
    if out:
        found.save(out)
