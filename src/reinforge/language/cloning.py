"""Behaviour cloning for a language model, which is also called supervised fine-tuning."""

import time
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.algorithms.bc import BC
from reinforge.capture.named import Tensors
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count
from reinforge.data.table import Table
from reinforge.language.algorithm import LanguageAlgorithm
from reinforge.language.passes import in_shuffled_passes
from reinforge.language.policy import LanguagePolicy
from reinforge.language.sequences import microbatches, padded_batches, written_tokens
from reinforge.language.trial import refuse_untrainable
from reinforge.learner import Learner, Objective
from reinforge.policy.networks.language_model import LanguageModel
from reinforge.spaces.leaves import Array

_RATE_WITH_LORA = Schedule(start=5e-4, end=0)
_VALIDATION_MINIBATCHES = 2
_COLUMNS = "tokens", "is_token", "valid"


class LanguageBC(LanguageAlgorithm, BC):
    """What `bc` stands for if the policy is a language model. It has the same settings, with other defaults."""

    unused: ClassVar[tuple[str, ...]] = (*LanguageAlgorithm.unused, "entropy_coef", "burn_in")

    learning_rate: Rate = Schedule(start=2e-5, end=0)
    rollout_length: Count = 10
    minibatch_size: Count = 16

    @property
    def label(self) -> str:
        return "BC"

    def for_model(self, model: LanguageModel) -> Self:
        own = self.with_defaults(learning_rate=_RATE_WITH_LORA) if model.has_adapter else self
        return LanguageAlgorithm.for_model(own, model)

    def build(self, learner: Learner[Any]) -> Any:
        return ConversationCloning(self, learner)


class ConversationCloning(Objective[LanguagePolicy]):
    """Minimises the mean negative log-likelihood of the assistant's tokens."""

    def __init__(self, settings: LanguageBC, learner: Learner[LanguagePolicy]) -> None:
        super().__init__(learner)
        refuse_untrainable(self.policy.writer.model)
        self._settings = settings
        # This generator is the same on all learners, so that they share each pass.
        self._seed = int(torch.randint(2**62, ()))
        self.minimize = learner.minimizer(
            self.loss,
            [nn.ParameterList(self.policy.saved_parameters)],
            settings.learning_rate,
            max_grad_norm=settings.max_grad_norm,
            microbatches=partial(microbatches, size=settings.microbatch_size),
        )

    def loss(self, microbatch: Tensors) -> tuple[Tensor, Tensors]:
        # The temperature is for sampling. At another than 1, the model would learn to undo it.
        log_prob = written_tokens(self.policy.writer.model, microbatch, 1)[0]
        return -log_prob.sum() / microbatch["minibatch_tokens"], {}

    def _validation_loss(self, table: Table, rows: Array) -> float:
        sequences = table.gather(_COLUMNS, rows)
        count = np.array(sum(valid.sum() for valid in sequences["valid"]))
        batches = padded_batches(sequences, self._settings.microbatch_size)
        return sum(self.minimize.measure(batch | {"minibatch_tokens": count}) for _, batch in batches)

    def update(self, table: Table) -> None:
        learner = self.learner
        assert learner.dataset is not None
        _, training, validation = learner.dataset
        began = time.perf_counter()
        size = learner.shard(self._settings.minibatch_size)
        of_all = size * learner.learners
        places = np.arange(learner.progress.before * of_all, learner.progress.steps * of_all)
        places = places[learner.rank :: learner.learners]
        chosen = training[in_shuffled_passes(places, len(training), self._seed)]
        for rows in chosen.reshape(-1, size):
            self.minimize(table.gather(_COLUMNS, rows))
        learner.log("updates", learner.progress.steps)
        learner.log("passes", learner.progress.steps * of_all / len(training))
        if len(validation):
            rows = validation[: _VALIDATION_MINIBATCHES * self._settings.minibatch_size]
            learner.log("validation_loss", self._validation_loss(table, rows))
        tokens = learner.learners * sum(valid.sum() for valid in table["valid"][chosen])
        learner.log("tokens_per_second", tokens / (time.perf_counter() - began))
