"""Callbacks run at set moments of training. The built-in ones stop a run early."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from reinforge.core.errors import SettingsError
from reinforge.core.keep import Keep
from reinforge.core.parts import Part
from reinforge.core.registry import path_of, register
from reinforge.core.settings import Count, NonNegative, Positive
from reinforge.envs import Episode
from reinforge.multiagent.policy_map import is_fixed
from reinforge.policy import Policy
from reinforge.training.experiment import Experiment
from reinforge.training.results import Evaluation
from reinforge.training.settings import INSTANCE

_PAIRS = "$pairs"
_FEWEST_EPISODES = 20


class TrainerLike(Protocol):
    """The members of `Trainer` that a callback is meant to use."""

    experiment: Experiment

    @property
    def steps(self) -> int: ...

    @property
    def policies(self) -> dict[str, Policy]: ...

    @property
    def run_dir(self) -> Path: ...

    def log(self, name: str, value: float) -> None: ...

    def set_env(self, **attributes: Any) -> None: ...

    def stop(self, reason: str = ...) -> None: ...

    def save(self) -> Path: ...


class Callback:
    """The base class of callbacks. Override the methods that you need, and act on the run through `trainer`."""

    def on_start(self, trainer: TrainerLike) -> None:
        """Is called before a trainer's first iteration, also after a resume."""

    def on_episode_end(self, trainer: TrainerLike, episode: Episode) -> None:
        """Is called for each episode that ended in a rollout, after the update."""

    def on_evaluation(self, trainer: TrainerLike, evaluation: Evaluation) -> None:
        """Is called with the result of each evaluation."""

    def on_iteration(self, trainer: TrainerLike, metrics: dict[str, Any]) -> None:
        """Is called after each update, with the metrics of the iteration."""

    def on_checkpoint(self, trainer: TrainerLike, path: Path) -> None:
        """Is called with the folder of each checkpoint that has been written."""

    def on_end(self, trainer: TrainerLike) -> None:
        """Is called when a trainer that has started is closed, after its last checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the plain values and arrays that should be saved with each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned, when a run resumes."""


def _built(given: Any) -> Callback:
    if isinstance(given, Part):
        name = given.name
    else:
        name = path_of(type(given))
    if name.endswith(INSTANCE):
        raise SettingsError(f"callbacks: {name} was given as an object. Pass it again as callbacks=[...]")
    callback = given.build() if isinstance(given, Part) else given
    if not isinstance(callback, Callback):
        raise SettingsError(f"callbacks: {name} should be a subclass of reinforge.Callback")
    return callback


def _with_pairs(state: Any) -> Any:
    """JSON would turn a dict's keys into text, so a dict with other keys is stored as a list of pairs."""
    if isinstance(state, Mapping):
        converted = {key: _with_pairs(value) for key, value in state.items()}
        if all(isinstance(key, str) for key in state):
            return converted
        return {_PAIRS: list(converted.items())}
    if isinstance(state, list | tuple):
        return [_with_pairs(item) for item in state]
    return state


def _without_pairs(state: Any) -> Any:
    if isinstance(state, dict):
        pairs = state.get(_PAIRS, state.items())
        return {tuple(key) if isinstance(key, list) else key: _without_pairs(value) for key, value in pairs}
    if isinstance(state, list):
        return [_without_pairs(item) for item in state]
    return state


class Callbacks:
    """All callbacks of a trainer. A stored state goes to the next callback of the same class."""

    def __init__(self, trainer: TrainerLike, given: Sequence[Any]) -> None:
        self._trainer = trainer
        self.members = [_built(callback) for callback in given]

    def notify(self, event: str, *arguments: Any) -> None:
        for callback in self.members:
            getattr(callback, event)(self._trainer, *arguments)

    def state_dict(self) -> list[Any]:
        return [[type(callback).__qualname__, _with_pairs(callback.state_dict())] for callback in self.members]

    def load_state_dict(self, state: Sequence[Any], keep: Keep) -> None:
        for callback in self.members:
            # The parent's best score is no measure for another task.
            if isinstance(callback, NoImprovement) and not keep.scores:
                continue
            if isinstance(callback, TargetReturn) and not keep.episodes:
                continue
            own = next((stored for stored in state if stored[0] == type(callback).__qualname__), None)
            if own:
                state = [stored for stored in state if stored is not own]
                callback.load_state_dict(_without_pairs(own[1]))


@register("callback", "target_return")
class TargetReturn(Callback):
    """Stops once an evaluation scores `value`. Without evaluation, it uses the mean of 20 or more episodes."""

    def __init__(self, value: float) -> None:
        self._value = value
        self._returns: list[float] = []
        """What the agents that learn have earned in each recent episode."""

    def on_start(self, trainer: TrainerLike) -> None:
        experiment = trainer.experiment
        # While a teacher takes steps, the return is partly the teacher's.
        needs_evaluation = experiment.self_play or experiment.algorithm.offline or experiment.teacher is not None
        if needs_evaluation and experiment.evaluation is None:
            raise SettingsError("callbacks: target_return needs `evaluation` here, as training gives no useful return")

    def on_episode_end(self, trainer: TrainerLike, episode: Episode) -> None:
        entries = trainer.experiment.entries
        self._returns.append(sum(earned for agent, earned in episode.returns.items() if not is_fixed(entries, agent)))

    def on_evaluation(self, trainer: TrainerLike, evaluation: Evaluation) -> None:
        if evaluation.score >= self._value and evaluation.within_limits:
            trainer.stop(f"the evaluation reached {evaluation.score:g}")

    def on_iteration(self, trainer: TrainerLike, metrics: dict[str, Any]) -> None:
        returns = self._returns
        self._returns = returns[-_FEWEST_EPISODES:]
        if trainer.experiment.evaluation or len(returns) < _FEWEST_EPISODES:
            return
        has_fixed_agents = not all(entry.learns for entry in trainer.experiment.entries.values())
        mean = fmean(returns) if has_fixed_agents else metrics["episode_return"]
        if mean is not None and mean >= self._value:
            trainer.stop(f"the return reached {mean:g}")

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self._returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Format 1 has none. Its migration cannot tell this callback's subclasses by their names.
        self._returns = state.get("returns", [])


@register("callback", "no_improvement")
class NoImprovement(Callback):
    """Stops once so many evaluations in a row have not beaten the best by more than `margin`."""

    def __init__(self, evaluations: Count = 5, margin: NonNegative = 0.0) -> None:
        self._patience = evaluations
        self._margin = margin
        self._best: float | None = None
        self._waited = 0

    def on_start(self, trainer: TrainerLike) -> None:
        if trainer.experiment.evaluation is None:
            raise SettingsError("callbacks: no_improvement needs `evaluation`")

    def on_evaluation(self, trainer: TrainerLike, evaluation: Evaluation) -> None:
        if self._best is None and not evaluation.within_limits:
            return
        self._waited += 1
        if self._best is None or (evaluation.within_limits and evaluation.score > self._best + self._margin):
            self._best = evaluation.score
            self._waited = 0
        elif self._waited >= self._patience:
            trainer.stop(f"{self._waited} evaluations in a row brought no improvement")

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state["best"]
        self._waited = state["waited"]


@register("callback", "wall_time")
class WallTime(Callback):
    """Stops so many seconds after training starts or resumes."""

    def __init__(self, seconds: Positive) -> None:
        self._seconds = seconds

    def on_start(self, trainer: TrainerLike) -> None:
        self._deadline = time.monotonic() + self._seconds

    def on_iteration(self, trainer: TrainerLike, metrics: dict[str, Any]) -> None:
        if time.monotonic() >= self._deadline:
            trainer.stop(f"its {self._seconds:g} seconds are up")
