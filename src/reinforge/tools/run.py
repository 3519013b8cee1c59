"""A finished run, opened from its folder."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from reinforge.policy import Policy
from reinforge.storage.folder import RunFolder
from reinforge.storage.loading import load, load_all, load_snapshots, snapshot_names
from reinforge.storage.metrics import read_metrics
from reinforge.tools.lineup import Lineup
from reinforge.tools.record import record
from reinforge.tools.report.notebook import run_html
from reinforge.training.devices import Device, move
from reinforge.training.experiment import Experiment
from reinforge.training.overrides import stored_experiment
from reinforge.training.results import Evaluation

EnvLike = str | Callable[..., Any]


class Run:
    """A training run, opened from its folder. Pass `env` if the run's env has no import path."""

    def __init__(self, path: str | Path, env: EnvLike | None = None) -> None:
        self.path = Path(path)
        """The run's folder."""
        self._folder = RunFolder.open(self.path.absolute())
        self._env = env

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        return run_html(self.path)

    def __fspath__(self) -> str:
        """A run may stand wherever its path may."""
        return str(self._folder.path)

    @property
    def experiment(self) -> Experiment:
        """The settings that the run was trained with."""
        return stored_experiment(self._folder, env=self._env)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of the run's metrics.jsonl, oldest first."""
        return read_metrics(self._folder.path)

    @property
    def snapshots(self) -> list[str]:
        """The names of its self-play snapshots, oldest first. Each may be given as a `checkpoint`."""
        return snapshot_names(self._folder.path)

    def policy(self, name: str | None = None, checkpoint: str | int | None = None) -> Policy:
        """Loads one of the run's policies. Unlike `load`, this always imports any code that the run names."""
        return load(self._folder.path, name, checkpoint=checkpoint, trust_code=True)

    def make_env(self, **env_args: Any) -> Any:
        """Makes one env as the run had it, with its wrappers. The keywords override the run's `env_args`."""
        return self.experiment.source(env_args).make()

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        explore: bool = False,
        seed: int | None = None,
        checkpoint: str | int | None = None,
        env: EnvLike | None = None,
        env_args: Mapping[str, Any] | None = None,
        max_steps: int | None = None,
        simulations: int = 0,
        device: Device = "cpu",
    ) -> Evaluation:
        """Plays whole episodes, greedily unless `explore` is set, and returns the results.

        It plays 10 by default, or each prompt once, on the env and from the seed of the run's `evaluation`. `env` takes
        the place of that env and its arguments, and `env_args` override the run's own. With `simulations`, the policy
        searches before each action. `device` is where the policies run, wherever they were trained.
        """
        lineup = self.lineup(checkpoint, env=env)
        move(lineup.policies.values(), device)
        given = {"episodes": episodes, "explore": explore, "seed": seed, "max_steps": max_steps}
        return lineup.evaluate(lineup.evaluation_settings(env_args, simulations=simulations, **given))

    def record(
        self,
        out: str | Path,
        episodes: int = 10,
        *,
        explore: bool = False,
        seed: int | None = None,
        checkpoint: str | int | None = None,
        format: Literal["hdf5", "arrow"] = "hdf5",
        max_steps: int | None = None,
    ) -> list[Path]:
        """Plays whole episodes, writes them as Minari datasets, and returns the datasets' folders.

        Each agent's trajectory becomes one Minari episode. A language model's go to an `out` that ends in .jsonl.
        """
        lineup = self.lineup(checkpoint, seed=seed)
        return record(lineup, lineup.experiment.settings_to_play(episodes, explore, max_steps), Path(out), format)

    def lineup(self, checkpoint: str | int | None, env: EnvLike | None = None, **changes: Any) -> Lineup:
        experiment = stored_experiment(self._folder, env=env or self._env, **changes)
        path = self._folder.path
        policies = load_all(path, checkpoint, frozen=True)
        return Lineup(experiment, policies, load_snapshots(path, checkpoint), has_own_env=env is None)
