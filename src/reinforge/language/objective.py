"""What GRPO and PPO share when the policy is a language model: each token that it wrote counts as one action."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.algorithms.common.clipping import clipped_surrogate
from reinforge.capture.named import Tensors
from reinforge.data.table import Table
from reinforge.language.algorithm import FromRewards
from reinforge.language.cells import UNSCORED
from reinforge.language.policy import LanguagePolicy
from reinforge.language.sequences import as_sequences, microbatches, padded_batches, whole_episodes, written_tokens
from reinforge.language.trial import refuse_untrainable
from reinforge.learner import Learner, Objective
from reinforge.spaces.leaves import Array, Arrays

logger = logging.getLogger("reinforge")

_UPDATES_BEFORE_WARNING = 10


def kl_estimate(log_prob: Tensor, reference: Tensor, log_ratio: Tensor) -> Tensor:
    """Returns an estimate of the KL divergence for each sampled token (Shao et al. 2024, eq. 4).

    It is weighted by the probability ratio, as in DeepSeek-V3.2. Without that weight, its gradient would be that of
    the divergence in the other direction.
    """
    difference = (reference - log_prob).clamp(max=20)
    return log_ratio.exp() * (difference.exp() - difference - 1)


def _in_place(log_prob: Tensor, batch: Tensors) -> Tensors:
    """Returns the written tokens' log-probabilities in their places, as [batch, length]."""
    return {"result": torch.zeros_like(batch["valid"], dtype=torch.float32).masked_scatter(batch["valid"], log_prob)}


class LanguageObjective(Objective[LanguagePolicy]):
    """Minimises the clipped policy loss plus the KL penalty. A subclass provides the advantages.

    The loss is the mean over all written tokens of a minibatch, as in DAPO (Yu et al. 2025). A mean of the episodes'
    means would let a long, bad answer off lightly.
    """

    def __init__(
        self,
        settings: FromRewards,
        learner: Learner[LanguagePolicy],
        clip_range: Any,
        dual_clip: float | None = None,
        critic: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__(learner)
        refuse_untrainable(self.policy.writer.model)
        self._settings = settings
        self._dual_clip = dual_clip
        self._has_penalty = settings.kl_coef != 0
        self.clip_range = learner.schedule("clip_range", clip_range)
        self.kl_coef = learner.schedule("kl_coef", settings.kl_coef)
        self.minimize = learner.minimizer(
            self.loss,
            [nn.ParameterList(self.policy.saved_parameters), *critic],
            settings.learning_rate,
            max_grad_norm=settings.max_grad_norm,
            microbatches=self._microbatches,
        )
        self._reference = learner.capture(self._reference_log_probs, "starting model")
        self._present = learner.capture(self._present_log_probs, "present model")
        self._needs_only_advantages = not (self._has_penalty or critic)
        self._updates_without_signal = 0
        self.start: Tensor | None
        """The weights that the penalty refers to, unless those are the pretrained ones."""
        self.register_buffer("start", None)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if "start" in state_dict:
            self.start = torch.empty_like(state_dict["start"], device=self.policy.device)
        return super().load_state_dict(state_dict, strict, assign)

    def add_advantages(self, table: Table, episodes: list[Array], sequences: Arrays) -> None:
        """Adds the column `advantage` to the sequences, and any other that `critic_loss` reads."""
        raise NotImplementedError

    def critic_loss(self, hidden: Tensor, written: Tensors) -> tuple[Tensor | float, Tensors]:
        """Returns the critic's loss and its metrics, each for every written token."""
        return 0.0, {}

    def loss(self, microbatch: Tensors) -> tuple[Tensor, Tensors]:
        """Returns this microbatch's share of the minibatch's loss and of its metrics."""
        writer = self.policy.writer
        log_prob, hidden = written_tokens(writer.model, microbatch, writer.sampling.temperature)
        written = {name: column[microbatch["valid"]] for name, column in microbatch.items() if column.ndim}
        log_ratio = (log_prob - written["log_prob"]).clamp(max=20)
        surrogate = clipped_surrogate(log_ratio, written["advantage"], self.clip_range, self._dual_clip)
        critic_loss, terms = self.critic_loss(hidden, written)
        total = surrogate + critic_loss
        moved = log_ratio.detach().exp() - 1
        terms["kl"] = moved - log_ratio
        terms["clip_fraction"] = (moved.abs() > self.clip_range).float()
        if self._has_penalty:
            total = total + self.kl_coef * kl_estimate(log_prob, written["reference"], log_ratio)
        count = microbatch["all_tokens"]
        metrics = {name: term.detach().sum() / microbatch["minibatch_tokens"] for name, term in terms.items()}
        return total.sum() / count, metrics | {"policy_loss": surrogate.detach().sum() / count}

    def _microbatches(self, minibatch: Tensors) -> Iterator[Tensors]:
        """Leaves out the episodes that add nothing to the gradient, as those of a group with equal returns may."""
        all_tokens = minibatch["valid"].sum()
        if self._needs_only_advantages:
            counts = minibatch["advantage"].any(1)
            counts[0] |= ~counts.any()
            minibatch = {name: column[counts] for name, column in minibatch.items()}
        for microbatch in microbatches(minibatch, self._settings.microbatch_size):
            yield microbatch | {"all_tokens": all_tokens}

    def for_each_token(self, function: Callable[[Arrays], Arrays], sequences: Arrays) -> Array:
        """Returns a ragged column with a captured function's `result`, which is computed in microbatches."""
        found = np.empty(len(sequences["tokens"]), object)
        for rows, batch in padded_batches(sequences, self._settings.microbatch_size):
            for row, values in zip(rows, function(batch)["result"], strict=True):
                found[row] = values[: len(sequences["tokens"][row])]
        return found

    def _present_log_probs(self, batch: Tensors) -> Tensors:
        writer = self.policy.writer
        return _in_place(written_tokens(writer.model, batch, writer.sampling.temperature)[0], batch)

    def _reference_log_probs(self, batch: Tensors) -> Tensors:
        # A nucleus is that of the present model, so the starting one keeps all its tokens.
        batch = {name: column for name, column in batch.items() if name != "nucleus"}
        with self.policy.starting_model(self.start) as model:
            return _in_place(written_tokens(model, batch, self.policy.writer.sampling.temperature)[0], batch)

    def _warn_without_signal(self, table: Table, episodes: list[Array], all_cut: bool) -> None:
        """Warns after many updates with equal returns. The run goes on, as a hard task may pay late."""
        returns = np.array([table["reward"][rows[1:]].sum() for rows in episodes])
        groups = table["group"][[rows[0] for rows in episodes]]
        if self._settings.envs_per_group <= 1:
            groups = np.zeros_like(groups)
        has_signal = any(np.ptp(returns[groups == group]) for group in np.unique(groups))
        self._updates_without_signal = 0 if has_signal else self._updates_without_signal + 1
        if self._updates_without_signal != _UPDATES_BEFORE_WARNING:
            return
        cause = "The task is solved, or too hard, or the model always writes the same."
        if all_cut:
            limit = self.policy.writer.sampling.max_new_tokens
            cause = f"Every answer was cut off at network.language_model.max_new_tokens, which is {limit}. Raise that."
        logger.warning(
            f"In {_UPDATES_BEFORE_WARNING} updates, the episodes that were compared all had the same return, so there "
            f"was nothing to learn. {cause}"
        )

    def learn(self, table: Table, epochs: int, target_kl: float | None = None) -> None:
        """Makes up to `epochs` passes over the rollout's whole episodes. It stops once the KL exceeds `target_kl`."""
        learner = self.learner
        writer = self.policy.writer
        if not learner.progress.before:
            self.start = self.policy.weights_unless_pretrained()
        episodes = [rows for rows in whole_episodes(table) if not table[UNSCORED][rows[-1]]]
        if not episodes:
            return
        sequences = as_sequences(table, episodes, with_nucleus=writer.sampling.top_p < 1)
        self.add_advantages(table, episodes, sequences)
        completions = table["completion"][np.concatenate([rows[:-1] for rows in episodes])]
        learner.log("completion_tokens", np.mean([len(tokens) for tokens in completions]))
        learner.log("entropy", -np.concatenate(sequences["log_prob"])[np.concatenate(sequences["valid"])].mean())
        is_cut = [not writer.has_ended(tokens) for tokens in completions]
        learner.log("completions_cut", np.mean(is_cut))
        self._warn_without_signal(table, episodes, all(is_cut))
        if learner.in_bfloat16:
            # Sampling rounded otherwise. The ratio must compare like with like, or rounding alone would clip tokens.
            sequences["log_prob"] = self.for_each_token(self._present, sequences)
        if self._has_penalty:
            sequences["reference"] = self.for_each_token(self._reference, sequences)
            log_ratios = sequences["log_prob"] - sequences["reference"]
            learner.log("kl_from_start", np.mean([log_ratio.sum() for log_ratio in log_ratios]))
        count = math.ceil(len(episodes) / learner.shard(self._settings.minibatch_size))
        for _ in range(epochs):
            for rows in np.array_split(learner.random.permutation(len(episodes)), count):
                self.minimize({name: column[rows] for name, column in sequences.items()})
            if target_kl is not None and self.minimize.latest("kl", count) > target_kl:
                break
