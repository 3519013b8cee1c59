"""Evaluation during training."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reinforge.multiagent.pool import Weights
from reinforge.policy import Policy
from reinforge.training.evaluation import Evaluation, evaluate, rehearse
from reinforge.training.stages.resolve import Plan


class Verdict(NamedTuple):
    steps: int
    evaluation: Evaluation
    sections: dict[str, Any]
    """The checkpoint to keep, if it is the best."""


class Evaluator:
    """This one evaluates at once, while training waits."""

    def __init__(self, plan: Plan, policies: Mapping[str, Policy]) -> None:
        self._plan, self._policies = plan, policies
        self._verdicts: list[Verdict] = []

    def rehearse(self) -> None:
        rehearse(self._plan.experiment, self._policies)

    def submit(self, steps: int, sections: dict[str, Any], snapshots: Mapping[int, Weights]) -> None:
        experiment = self._plan.experiment
        assert experiment.evaluation is not None
        evaluation = evaluate(experiment, experiment.evaluation, self._policies, snapshots)
        self._verdicts.append(Verdict(steps, evaluation, sections))

    def take(self, wait: bool) -> list[Verdict]:
        """Those that are done, oldest first. With `wait`, that is all."""
        verdicts, self._verdicts = self._verdicts, []
        return verdicts
