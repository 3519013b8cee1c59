"""The entry points for training, resuming and forking."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from reinforge.algorithms import Algorithm
from reinforge.core.errors import SettingsError
from reinforge.tools.run import EnvLike, Run
from reinforge.training.experiment import Experiment
from reinforge.training.overrides import overridden
from reinforge.training.trainer import Trainer


def _finish(trainer: Trainer) -> Run:
    with trainer:
        trainer.train()
    return Run(trainer.run_dir, trainer.experiment.env)


def train(
    env: EnvLike | Experiment | None = None,
    algorithm: Algorithm | str | Mapping[str, Any] | None = None,
    **settings: Any,
) -> Run:
    """Trains a policy, and returns the finished run. The keywords are the settings of `Experiment`.

    An `Experiment` may be passed in place of `env`. The keywords then change it as those of `preset` do.
    """
    if algorithm is not None:
        settings["algorithm"] = algorithm
    if isinstance(env, Mapping):
        raise SettingsError("env: should be an id or a callable. To pass a dict of settings, use train(**settings)")
    if isinstance(env, Experiment):
        experiment = overridden(env, settings)
    else:
        experiment = Experiment(env=env, **settings)
    return _finish(Trainer(experiment))


def resume(
    path: str | Path,
    *,
    steps: int | None = None,
    env: EnvLike | None = None,
    callbacks: Sequence[Any] | None = None,
    baseline: Any = None,
    teacher: Any = None,
    **changes: Any,
) -> Run:
    """Continues a run from its newest checkpoint, and returns the finished run.

    `steps` sets a new total, and the run's schedules then stretch over it. `env`, `callbacks`, `baseline` and `teacher`
    hand over again what has no import path. Any other `changes` need `fork`.
    """
    if changes:
        name = next(iter(changes))
        raise SettingsError(f"{name}: resume keeps a run's settings. Use fork to go on with other ones.")
    return _finish(Trainer.resume(path, steps=steps, env=env, callbacks=callbacks, baseline=baseline, teacher=teacher))


def fork(
    path: str | Path,
    *,
    run_dir: str | Path | None = None,
    checkpoint: str | int = "latest",
    reset: Collection[str] = (),
    **changes: Any,
) -> Run:
    """Goes on from a run's checkpoint in a new run with changed settings, and returns that run when it has finished.

    The keywords are settings of `Experiment`, and a dict changes only those that it names. All state that still fits is
    kept, unless `reset` names it: `optimizers` or `replay`.
    """
    return _finish(Trainer.fork(path, run_dir=run_dir, checkpoint=checkpoint, reset=reset, **changes))
