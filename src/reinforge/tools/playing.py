"""Evaluates, records and films any player: a run, a function, a controller or another library's model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from reinforge.core.errors import SettingsError
from reinforge.envs import Episode
from reinforge.multiagent.contestant import Contestant
from reinforge.multiagent.given_players import is_path
from reinforge.storage.folder import RunFolder
from reinforge.tools import record as recording
from reinforge.tools import video as filming
from reinforge.tools.lineup import Lineup
from reinforge.tools.run import EnvLike, Run
from reinforge.training.devices import Device, move
from reinforge.training.experiment import Experiment
from reinforge.training.results import Evaluation
from reinforge.training.settings import EvaluationSettings


def as_run(player: Any) -> Run | None:
    """Returns the run that a player stands for, if it is one."""
    if isinstance(player, Run):
        return player
    if is_path(player) and RunFolder(player).config.is_file():
        return Run(player)
    return None


def lineup_of(player: Any, env: EnvLike | None, checkpoint: str | int | None, **settings: Any) -> Lineup:
    """Returns a run in its own env unless another is given, or any other player in `env`."""
    run = as_run(player)
    if run:
        return run.lineup(checkpoint, env, **settings)
    if checkpoint is not None:
        raise SettingsError("checkpoint: applies only to a run")
    name = player if isinstance(player, str) else getattr(player, "__name__", type(player).__name__)
    stand_in = Contestant.of(player, f"the player '{name}'")
    if env is None:
        raise SettingsError("env: is required, as the player is no run")
    given = {name: value for name, value in settings.items() if value is not None}
    return Lineup(Experiment(env=env, **given), stand_in=stand_in)


def evaluate(
    player: Any,
    env: EnvLike | None = None,
    episodes: int | None = None,
    *,
    env_args: Mapping[str, Any] | None = None,
    wrappers: Any = None,
    explore: bool = False,
    seed: int | None = None,
    checkpoint: str | int | None = None,
    max_steps: int | None = None,
    simulations: int = 0,
    device: Device = "cpu",
) -> Evaluation:
    """Plays whole episodes with any player, and returns the results. The arguments are those of `Run.evaluate`.

    For one `seed`, every player gets the same episodes. Any but a run needs `env`.
    """
    lineup = lineup_of(player, env, checkpoint, wrappers=wrappers)
    if lineup.stand_in and device != "cpu":
        raise SettingsError("device: applies only to a run. A policy plays where it is, so move it with `to`")
    move(lineup.policies.values(), device)
    given = {"episodes": episodes, "explore": explore, "seed": seed, "max_steps": max_steps}
    return lineup.evaluate(lineup.evaluation_settings(env_args, simulations=simulations, **given))


def record(
    player: Any,
    out: str | Path,
    env: EnvLike | None = None,
    episodes: int = 10,
    *,
    env_args: Mapping[str, Any] | None = None,
    wrappers: Any = None,
    explore: bool = False,
    seed: int | None = None,
    checkpoint: str | int | None = None,
    format: Literal["hdf5", "arrow"] = "hdf5",
    max_steps: int | None = None,
) -> list[Path]:
    """Plays whole episodes with any player, writes them as Minari datasets, and returns the datasets' folders.

    Episodes of text are written as conversations, to an `out` that ends in .jsonl.
    """
    lineup = lineup_of(player, env, checkpoint, wrappers=wrappers, seed=seed)
    settings = lineup.experiment.settings_to_play(episodes, explore, max_steps)
    return recording.record(lineup, settings.changed(env_args=env_args or {}), Path(out), format)


def play(
    player: Any,
    env: EnvLike | None = None,
    episodes: int = 1,
    *,
    video: str | Path | None = None,
    env_args: Mapping[str, Any] | None = None,
    wrappers: Any = None,
    explore: bool = False,
    seed: int | None = None,
    checkpoint: str | int | None = None,
    max_steps: int = 10_000,
    simulations: int = 0,
) -> list[Episode]:
    """Shows any player in a window, or films it into an .mp4 or .gif, for at most `max_steps` in all.

    It returns the episodes that ended, each with its `length` and its agents' `returns`.
    """
    lineup = lineup_of(player, env, checkpoint, wrappers=wrappers, seed=seed)
    settings = lineup.experiment.settings_to_play(episodes, explore)
    settings = EvaluationSettings(**settings.given | {"env_args": env_args or {}, "simulations": simulations})
    return filming.play(lineup, settings, Path(video) if video else None, max_steps)
