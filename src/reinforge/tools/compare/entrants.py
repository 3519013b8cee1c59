"""Reads the players of a comparison, each with its seeds."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.multiagent.contestant import Contestant
from reinforge.multiagent.given_players import is_path
from reinforge.tools.playing import as_run
from reinforge.tools.run import Run
from reinforge.training.experiment import Experiment


@dataclass(frozen=True)
class Entrant:
    """A player, or one seed of a method."""

    name: str
    contestant: Contestant
    run: Run | None
    experiment: Experiment | None
    """The settings of its run."""


def _seeds_of(given: Any) -> list[Any]:
    if isinstance(given, list | tuple):
        return list(given)
    if is_path(given) and not as_run(given):
        # A sweep keeps a trial's seeds in one folder.
        return sorted(file.parent for file in Path(given).glob("*/config.yaml")) or [given]
    return [given]


def _is_same(first: Any, second: Any) -> bool:
    if is_path(first) and is_path(second):
        return Path(first).resolve() == Path(second).resolve()
    return first is second or (isinstance(first, str) and first == second)


def _read(name: str, given: Any, checkpoint: str | int | None) -> list[Entrant]:
    seeds = _seeds_of(given)
    if not seeds:
        raise SettingsError(f"players: the list of '{name}' is empty")
    # Copies agree with each other, which would pass for a method that never varies.
    if any(_is_same(*pair) for pair in combinations(seeds, 2)):
        raise SettingsError(f"players: '{name}' lists the same player twice. A list is the seeds of one method.")
    entrants = []
    for number, player in enumerate(seeds, 1):
        label = f"the player '{name}'"
        if len(seeds) > 1:
            label += f" ({number} of {len(seeds)})"
        run = as_run(player)
        contestant = Contestant.of(player, label, checkpoint=checkpoint if run else None)
        entrants.append(Entrant(name, contestant, run, run.experiment if run else None))
    trained_with = [entrant.experiment.seed for entrant in entrants if entrant.experiment]
    if len(set(trained_with)) < len(trained_with):
        raise SettingsError(
            f"players: the runs of '{name}' have the seeds {trained_with}, so they are not independent. "
            "Train each with another `seed`, or give each a name of its own."
        )
    return entrants


def read_entrants(players: Mapping[str, Any], checkpoint: str | int | None) -> list[Entrant]:
    """Loads all players, so that a wrong one shows before any has played."""
    if not isinstance(players, Mapping) or len(players) < 2 or not all(isinstance(name, str) for name in players):
        raise SettingsError("players: should be two or more players by name, as in {'rule': rule, 'ours': run}")
    entrants = [entrant for name, given in players.items() for entrant in _read(name, given, checkpoint)]
    if checkpoint is not None and not any(entrant.run for entrant in entrants):
        raise SettingsError("checkpoint: applies only to runs")
    return entrants
