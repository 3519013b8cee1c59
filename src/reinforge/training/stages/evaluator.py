"""The stage that evaluates the policies during training."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reinforge.multiagent.pool import Weights
from reinforge.policy import Policy
from reinforge.training.dry_run import dry_run
from reinforge.training.evaluation import evaluate
from reinforge.training.evaluation_config import EvaluationConfig
from reinforge.training.results import Evaluation


class EvaluationResult(NamedTuple):
    """A finished evaluation of the policies as they were after `steps`."""

    steps: int
    evaluation: Evaluation
    sections: dict[str, Any]
    """The checkpoint to keep if this evaluation turns out to be the best."""


class Evaluator:
    """Evaluates in the trainer's process, while training waits."""

    def __init__(self, config: EvaluationConfig, policies: Mapping[str, Policy]) -> None:
        self._config = config
        self._policies = policies
        self._results: list[EvaluationResult] = []

    def dry_run(self) -> None:
        dry_run(self._config, self._policies)

    def submit(self, steps: int, sections: dict[str, Any], snapshots: Mapping[int, Weights]) -> None:
        self._results.append(EvaluationResult(steps, evaluate(self._config, self._policies, snapshots), sections))

    def take(self, wait: bool) -> list[EvaluationResult]:
        results = self._results
        self._results = []
        return results
