"""The settings that the algorithms for language models share."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

from reinforge.algorithms.common.base import Algorithm
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.core.schedules import Rate
from reinforge.core.settings import Count, Fraction, Positive, under
from reinforge.policy import Network, PolicySpec
from reinforge.policy.networks.language_model import LanguageModel
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import is_text

_RATE_WITH_LORA = 2e-4


class LanguageAlgorithm(Algorithm):
    """An algorithm that trains a language model on whole conversations."""

    unused: ClassVar[tuple[str, ...]] = (
        "losses",
        "exploration",
        "curiosity",
        "normalize_observations",
        "scale_rewards",
    )
    """The inherited settings that mean nothing to a language model."""

    learning_rate: Rate = 1e-5
    """The learning rate of the optimiser. With LoRA, the default is 0.0002."""
    minibatch_size: Count = 32
    """The number of episodes in one gradient step."""
    max_grad_norm: Positive | None = 1.0
    normalize_observations: bool = False
    """It does not apply, and neither do `losses`, `exploration` and `curiosity`."""
    scale_rewards: bool = False
    """It does not apply."""
    microbatch_size: Count = 16
    """The number of episodes that go through a language model at once. Their gradients add up to a minibatch's."""

    def for_model(self, model: LanguageModel) -> Self:
        """Returns these settings with the defaults that suit the model, or raises if one of them does not apply."""
        with under("algorithm"):
            self.refuse_changed(self.unused, "does not apply to a language model")
        if model.has_adapter:
            return self.with_defaults(learning_rate=_RATE_WITH_LORA)
        return self

    def policy_spec(
        self, agent: AgentSpec, network: Network, connectors: Sequence[Part], agents: Mapping[str, int] | None = None
    ) -> PolicySpec:
        if not network.language_model:
            raise SettingsError(
                f"algorithm: {self.label} trains language models. Set network.language_model, or use PPO."
            )
        if not is_text(agent.action_space):
            raise SettingsError(f"network.language_model: needs Text actions, but the env has {agent.action_space}")
        return PolicySpec(agent=agent, network=network, distributions={}, agents=dict(agents or {}))


class FromRewards(LanguageAlgorithm):
    """An algorithm that trains a language model on the episodes that it plays."""

    gamma: Fraction = 1.0
    """The discount factor, applied at each turn."""
    rollout_length: Count = 1
    """The number of episodes that each env plays between updates."""
    kl_coef: Rate = 0.02
    """The weight of the penalty on a language model's KL divergence from the model that it started as."""
