"""Keeps the checkpoint with the best evaluation of a run."""

import hashlib
from collections.abc import Mapping
from typing import Any

from reinforge.core.errors import CheckpointError
from reinforge.policy.attributes import frozen_copy
from reinforge.storage.checkpoint import Checkpoint
from reinforge.storage.folder import RunFolder
from reinforge.storage.policies import restore_policies
from reinforge.storage.yaml_form import yaml_text
from reinforge.training.build import Stages
from reinforge.training.differences import Cost, figure
from reinforge.training.experiment import Experiment
from reinforge.training.results import Evaluation

_SCORING: dict[str, Any] = {
    **dict.fromkeys(["env", "env_args", "wrappers", "policies", "self_play", "baseline", "evaluation"], True),
    "dataset": {"validation", "seed"},
    "network": {"language_model"},
}


def scoring_digest(experiment: Experiment) -> str:
    """Returns a digest of the settings on which a score depends. They may be edited before a resume."""
    settings = experiment.model_dump(mode="json", include=_SCORING, exclude={"evaluation": {"every", "runners"}})
    return hashlib.sha256(yaml_text(settings).encode()).hexdigest()[:16]


def refuse_broken_limits(best: Checkpoint, limits: Mapping[str, float]) -> None:
    """Raises if a limit has been lowered so far that the policy which the run deploys is no longer within it."""
    for name, (mean, high) in best.read("evaluation")["costs"].items():
        if name in limits and not Cost(mean, high, limits[name]).is_within:
            raise CheckpointError(
                f"{best.path} is not within the new limit on {name}, as it may spend {figure(high)}. Fork the run to "
                "go on without that checkpoint."
            )


def _evaluated_again(best: Checkpoint, stages: Stages) -> Evaluation:
    """Lends the checkpoint's weights to the run's policies for one evaluation."""
    assert stages.evaluator is not None
    own = {name: frozen_copy(policy.snapshot()) for name, policy in stages.policies.items()}
    sections = {"policies": best.read("policies")}
    restore_policies(stages.policies, sections["policies"])
    stages.evaluator.submit(best.steps, sections, {})
    (result,) = stages.evaluator.take(wait=True)
    for name, policy in stages.policies.items():
        policy.load_snapshot(own[name])
    return result.evaluation


def score_of(best: Checkpoint | None, scoring: str, stages: Stages) -> float | None:
    """Returns the score that a resumed run must beat. Under other settings than its own, `best` is evaluated again."""
    if best is None or stages.evaluator is None:
        return None
    stored = best.read("evaluation")
    if stored["scoring"] == scoring:
        return float(stored["score"])
    evaluation = _evaluated_again(best, stages)
    for name, cost in evaluation.costs.items():
        if not cost.is_within:
            raise CheckpointError(
                f"{best.path} is not within the limit on {name} under the new settings, as it may spend "
                f"{figure(cost.high)}. Fork the run to go on without that checkpoint."
            )
    return evaluation.score


class BestCheckpoint:
    """The run's best evaluation so far, whose score is `score` after a resume."""

    def __init__(self, folder: RunFolder, scoring: str, score: float | None) -> None:
        # The stored one may be later than the resumed checkpoint, and a resumed run does not always repeat exactly.
        self._folder = folder
        self._scoring = scoring
        self._score = score

    def offer(self, steps: int, evaluation: Evaluation, sections: Mapping[str, Any]) -> None:
        """Saves the evaluated sections, unless they break a limit or an earlier evaluation was better."""
        if evaluation.within_limits and (self._score is None or evaluation.score >= self._score):
            costs = {name: [cost.mean, cost.high] for name, cost in evaluation.costs.items()}
            found = {"score": evaluation.score, "scoring": self._scoring, "costs": costs}
            self._folder.save(steps, {**sections, "evaluation": found}, keep=1, best=True)
            self._score = evaluation.score
