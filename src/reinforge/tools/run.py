"""A finished run, opened from its folder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from reinforge.policy import Policy
from reinforge.storage.folder import RunFolder
from reinforge.storage.loading import load, load_all, load_snapshots
from reinforge.storage.metrics import read_metrics
from reinforge.tools.record import record
from reinforge.training.display import show_messages
from reinforge.training.evaluation import Evaluation, EvaluationConfig, evaluate
from reinforge.training.experiment import Experiment
from reinforge.training.overrides import stored_experiment
from reinforge.training.plan.episodes import with_episodes_counted
from reinforge.training.settings import EvaluationSettings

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

    @property
    def experiment(self) -> Experiment:
        """The settings that the run was trained with."""
        return stored_experiment(self._folder, env=self._env)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of the run's metrics.jsonl, oldest first."""
        return read_metrics(self._folder.path)

    def policy(self, name: str | None = None, checkpoint: str | int = "latest") -> Policy:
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
        checkpoint: str | int = "latest",
        env: EnvLike | None = None,
        env_args: Mapping[str, Any] | None = None,
        max_steps: int | None = None,
    ) -> Evaluation:
        """Plays whole episodes, greedily unless `explore` is set, and returns the results.

        It plays 10 by default, or each prompt once, on the env and from the seed of the run's `evaluation`. `env` takes
        the place of that env and its arguments, and `env_args` override the run's own.
        """
        experiment = stored_experiment(self._folder, env=env or self._env)
        own = experiment.evaluation or EvaluationSettings()
        chosen: dict[str, Any] = {"seed": own.seed, "max_steps": own.max_steps, "metric": own.metric}
        given = {"episodes": episodes, "explore": explore, "seed": seed, "max_steps": max_steps}
        chosen |= {name: value for name, value in given.items() if value is not None}
        if env is None:
            chosen |= {"env": own.env, "env_args": {**own.env_args, **(env_args or {})}}
        else:
            chosen["env_args"] = dict(env_args or {})
        settings = with_episodes_counted(experiment, EvaluationSettings(**chosen))
        config = replace(EvaluationConfig.of(experiment, settings), has_own_env=env is None)
        show_messages(experiment.log_level)
        path = self._folder.path
        return evaluate(config, load_all(path, checkpoint, frozen=True), load_snapshots(path, checkpoint))

    def record(
        self,
        out: str | Path,
        episodes: int = 10,
        *,
        explore: bool = False,
        seed: int | None = None,
        checkpoint: str | int = "latest",
        format: Literal["hdf5", "arrow"] = "hdf5",
        max_steps: int | None = None,
    ) -> list[Path]:
        """Plays whole episodes, writes them as Minari datasets, and returns the datasets' folders.

        Each agent's trajectory becomes one Minari episode.
        """
        experiment = stored_experiment(self._folder, env=self._env, seed=seed)
        policies = load_all(self._folder.path, checkpoint, frozen=True)
        return record(
            experiment, experiment.settings_to_play(episodes, explore, max_steps), policies, Path(out), format
        )
