"""Keeps the checkpoint with the best evaluation of a run."""

from collections.abc import Mapping
from typing import Any

from reinforge.core.errors import CheckpointError
from reinforge.storage.checkpoint import Checkpoint
from reinforge.storage.folder import RunFolder
from reinforge.training.differences import Cost, figure
from reinforge.training.results import Evaluation


def refuse_broken_limits(best: Checkpoint, limits: Mapping[str, float]) -> None:
    """Raises if a limit has been lowered so far that the policy which the run deploys is no longer within it."""
    for name, (mean, high) in best.read("evaluation").get("costs", {}).items():
        if name in limits and not Cost(mean, high, limits[name]).is_within:
            raise CheckpointError(
                f"{best.path} is not within the new limit on {name}, as it may spend {figure(high)}. Fork the run to "
                "go on without that checkpoint."
            )


class BestCheckpoint:
    """The run's best evaluation so far, which `stored` has after a resume."""

    def __init__(self, folder: RunFolder, stored: Checkpoint | None) -> None:
        # The stored one may be later than the resumed checkpoint, and a resumed run does not always repeat exactly.
        self._folder = folder
        self._best = stored.read("evaluation") if stored else {}

    def offer(self, steps: int, evaluation: Evaluation, sections: Mapping[str, Any]) -> None:
        """Saves the evaluated sections, unless they break a limit or an earlier evaluation was better."""
        if not evaluation.within_limits:
            return
        found: dict[str, Any] = {
            "score": evaluation.score,
            "by_return": evaluation.has_stakes and not evaluation.metric,
            "metric": evaluation.metric,
            "without_fixed": bool(evaluation.fixed_agents),
        }
        # A stored score may have counted wins in a game with stakes or an opponent's return, or have read its metric
        # in another way.
        is_comparable = self._best and all(self._best[name] == found[name] for name in found.keys() - {"score"})
        if not is_comparable or evaluation.score >= self._best["score"]:
            found["costs"] = {name: [cost.mean, cost.high] for name, cost in evaluation.costs.items()}
            self._folder.save(steps, {**sections, "evaluation": found}, keep=1, best=True)
            self._best = found
