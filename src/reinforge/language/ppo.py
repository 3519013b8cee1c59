"""PPO for a language model, with a value head on the model's last hidden state."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from reinforge.algorithms.common.clipping import value_error
from reinforge.algorithms.ppo import PPO
from reinforge.capture.named import Tensors
from reinforge.core.schedules import Rate
from reinforge.core.settings import Count, Fraction
from reinforge.data.table import Table
from reinforge.language.algorithm import FromRewards
from reinforge.language.objective import LanguageObjective
from reinforge.language.policy import LanguagePolicy
from reinforge.language.sequences import before_written
from reinforge.learner import Learner
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.ragged import ragged


class LanguagePPO(FromRewards, PPO):
    """What `ppo` stands for if the policy is a language model. It has the same settings, with other defaults."""

    unused: ClassVar[tuple[str, ...]] = (
        *FromRewards.unused,
        "entropy_coef",
        "normalize_values",
        "central_critic",
        "shared_critic",
        "joint_ratio",
        "desired_kl",
        "mirror",
    )

    gae_lambda: Fraction = 1.0
    value_coef: Rate = 0.1
    epochs: Count = 2

    @property
    def label(self) -> str:
        return "PPO"

    def build(self, learner: Learner[Any]) -> "LanguageActorCritic":
        return LanguageActorCritic(self, learner)


def token_advantages(
    values: Array, turn_lengths: Array, rewards: Array, final_value: float, gamma: float, gae_lambda: float
) -> Array:
    """Returns GAE for the written tokens of one episode. `values` has the value before each of them.

    A turn's reward follows its last token. Only there is the future discounted, so that long answers cost nothing.
    """
    ends = np.cumsum(turn_lengths) - 1
    reward = np.zeros(len(values))
    discount = np.ones(len(values))
    reward[ends] = rewards
    discount[ends] = gamma
    advantages = np.zeros(len(values), np.float32)
    following = final_value
    for at in reversed(range(len(values))):
        advantages[at] = reward[at] + discount[at] * following - values[at]
        following = values[at] + gae_lambda * advantages[at]
    return advantages


class LanguageActorCritic(LanguageObjective):
    """Every token gets its own advantage. After a truncation, the value of the final observation is bootstrapped."""

    _settings: LanguagePPO

    def __init__(self, settings: LanguagePPO, learner: Learner[LanguagePolicy]) -> None:
        value = nn.Linear(learner.policy.writer.model.hidden_size, 1)
        for weights in value.parameters():
            nn.init.zeros_(weights)
        super().__init__(settings, learner, settings.clip_range, settings.dual_clip, [value])
        self.value = value
        self.value_coef = learner.schedule("value_coef", settings.value_coef)
        self.value_clip_range: Tensor | None = None
        if settings.value_clip_range is not None:
            self.value_clip_range = learner.schedule("value_clip_range", settings.value_clip_range)
        self._values = learner.capture(self._values_after_tokens, "values")

    def _value_of(self, hidden: Tensor) -> Tensor:
        # The sizes of hidden states differ a hundredfold between models.
        value: Tensor = self.value(nn.functional.layer_norm(hidden, hidden.shape[-1:]))
        return value[..., 0]

    def _values_after_tokens(self, batch: Tensors) -> Tensors:
        """Returns the values before each written token and after the last of all, and 0 elsewhere."""
        is_token = batch["is_token"]
        is_wanted = before_written(batch["valid"]).scatter(1, is_token.sum(1, keepdim=True) - 1, True)
        values = self._value_of(self.policy.writer.model.hidden(batch["tokens"], is_wanted))
        return {"result": values.new_zeros(is_token.shape).masked_scatter(is_wanted, values)}

    def add_advantages(self, table: Table, episodes: list[Array], sequences: Arrays) -> None:
        settings = self._settings
        after = self.for_each_token(self._values, sequences)
        values = ragged(np.roll(own, 1) for own in after)
        advantages = ragged(map(np.zeros_like, after))
        for rows, valid, value, own, advantage in zip(
            episodes, sequences["valid"], values, after, advantages, strict=True
        ):
            lengths = np.array(list(map(len, table["completion"][rows[:-1]])))
            final = own[-1] * ~table["terminated"][rows[-1]]
            advantage[valid] = token_advantages(
                value[valid], lengths, table["reward"][rows[1:]], final, settings.gamma, settings.gae_lambda
            )
        sequences |= {"value": values, "target": values + advantages}
        valid = np.concatenate(sequences["valid"])
        flat = np.concatenate(advantages)
        targets = np.concatenate(sequences["target"])[valid]
        self.learner.log("explained_variance", 1 - flat[valid].var() / (targets.var() + 1e-8))
        if settings.normalize_advantages:
            flat = self.learner.standardized(flat, flat[valid])
        sequences["advantage"] = ragged(np.split(flat, np.cumsum(list(map(len, values)))[:-1]))

    def critic_loss(self, hidden: Tensor, written: Tensors) -> tuple[Tensor, Tensors]:
        error = value_error(self._value_of(hidden), written["value"], written["target"], self.value_clip_range)
        return self.value_coef * error, {"value_loss": error}

    def update(self, table: Table) -> None:
        self.learn(table, self._settings.epochs, self._settings.target_kl)
