"""Evaluation during training."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reinforge.multiagent.pool import Weights
from reinforge.policy import Policy
from reinforge.training.evaluation import Evaluation, dry_run, evaluate
from reinforge.training.stages.resolve import ResolvedExperiment


class EvaluationResult(NamedTuple):
    steps: int
    evaluation: Evaluation
    sections: dict[str, Any]
    """The checkpoint to keep, if it is the best."""


class Evaluator:
    """This one evaluates at once, while training waits."""

    def __init__(self, resolved: ResolvedExperiment, policies: Mapping[str, Policy]) -> None:
        self._resolved, self._policies = resolved, policies
        self._results: list[EvaluationResult] = []

    def dry_run(self) -> None:
        dry_run(self._resolved.experiment, self._policies)

    def submit(self, steps: int, sections: dict[str, Any], snapshots: Mapping[int, Weights]) -> None:
        experiment = self._resolved.experiment
        assert experiment.evaluation is not None
        evaluation = evaluate(experiment, experiment.evaluation, self._policies, snapshots)
        self._results.append(EvaluationResult(steps, evaluation, sections))

    def take(self, wait: bool) -> list[EvaluationResult]:
        """Those that are done, oldest first. With `wait`, that is all."""
        results, self._results = self._results, []
        return results
