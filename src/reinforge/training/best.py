"""Keeps the checkpoint with the best evaluation of a run."""

from collections.abc import Mapping
from typing import Any

from reinforge.storage.checkpoint import Checkpoint
from reinforge.storage.folder import RunFolder
from reinforge.training.results import Evaluation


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
            "without_fixed": bool(evaluation.fixed_agents) and not evaluation.metric,
        }
        # A stored score may have counted wins in a game with stakes or an opponent's return, or have read its metric
        # in another way.
        is_comparable = self._best and all(self._best[name] == found[name] for name in found.keys() - {"score"})
        if not is_comparable or evaluation.score >= self._best["score"]:
            self._folder.save(steps, {**sections, "evaluation": found}, keep=1, best=True)
            self._best = found
