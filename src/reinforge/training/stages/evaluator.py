"""The stage that evaluates the policies during training."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reinforge.multiagent.pool import Weights
from reinforge.policy import Policy
from reinforge.training.evaluation import Evaluation, EvaluationConfig, dry_run, evaluate


class EvaluationResult(NamedTuple):
    steps: int
    evaluation: Evaluation
    sections: dict[str, Any]
    """The checkpoint to keep if this evaluation turns out to be the best."""


class Evaluator:
    """Evaluates in the trainer's process, while training waits. A cluster has a subclass that does not wait."""

    def __init__(self, config: EvaluationConfig, policies: Mapping[str, Policy]) -> None:
        self._config, self._policies = config, policies
        self._results: list[EvaluationResult] = []

    def dry_run(self) -> None:
        dry_run(self._config, self._policies)

    def submit(self, steps: int, sections: dict[str, Any], snapshots: Mapping[int, Weights]) -> None:
        self._results.append(EvaluationResult(steps, evaluate(self._config, self._policies, snapshots), sections))

    def take(self, wait: bool) -> list[EvaluationResult]:
        """Returns the finished evaluations, oldest first. With `wait`, it first waits for all that were submitted."""
        results, self._results = self._results, []
        return results
