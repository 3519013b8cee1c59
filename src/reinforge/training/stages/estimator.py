"""The stage that evaluates a policy without an env, by estimating its return from logs."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from reinforge.core.errors import DatasetError, SettingsError
from reinforge.data.datasets.disk import earned_rewards
from reinforge.data.table import OfflineData
from reinforge.multiagent.pool import Weights
from reinforge.policy import NetworkPolicy
from reinforge.training.estimation.estimate import estimate_return, first_rows
from reinforge.training.results import Evaluation
from reinforge.training.stages.evaluator import EvaluationResult

logger = logging.getLogger("reinforge")


@dataclass(frozen=True)
class EstimatedEvaluation(Evaluation):
    """An evaluation without an env. Its one return is the estimate."""

    figures: dict[str, Any] = field(default_factory=dict)

    def metrics(self) -> dict[str, Any]:
        return {f"evaluation_{name}": figure for name, figure in self.figures.items()}


class Estimator:
    """Takes the place of an env, by estimating the return on the dataset's held-out episodes."""

    def __init__(self, policy: NetworkPolicy, data: OfflineData, explore: bool, seed: int) -> None:
        self._estimate = partial(estimate_return, policy, data.table, 1.0, explore, seed, data.validation)
        self._data = data
        self._results: list[EvaluationResult] = []
        self._has_warned = False
        self._held_out = np.unique(data.table["stream"][data.validation])
        steps = data.table["stream"][~np.isnan(earned_rewards(data.table))]
        self._lengths = np.bincount(steps)[self._held_out].tolist()

    def dry_run(self) -> None:
        if len(self._held_out) < 2:
            raise SettingsError(
                "dataset.validation: holds out fewer than the two episodes that an estimate needs. Those that an "
                "earlier run of this policy has learned from do not count."
            )
        try:
            first_rows(self._data.table, self._data.validation, [])
        except DatasetError as error:
            raise DatasetError(
                f"{error} To train without estimates, leave out `evaluation`, or delete it from a run's config.yaml."
            ) from None

    def submit(self, steps: int, sections: dict[str, Any], snapshots: Mapping[int, Weights]) -> None:
        found = self._estimate()
        if found.warnings and not self._has_warned:
            self._has_warned = True
            logger.warning(" ".join(found.warnings))
        figures: dict[str, Any] = {
            "estimate": found.value,
            "method": found.method,
            "warnings": found.warnings,
            "estimate_low": found.interval[0],
            "estimate_high": found.interval[1],
            "logged_return": found.logged,
            "disagreement": found.disagreement,
        }
        evaluation = EstimatedEvaluation([found.value], self._lengths, {}, figures=figures)
        self._results.append(EvaluationResult(steps, evaluation, sections))

    def take(self, wait: bool) -> list[EvaluationResult]:
        results = self._results
        self._results = []
        return results
