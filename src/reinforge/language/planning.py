"""What planning a run needs to know of language models."""

from reinforge.algorithms import PPO, Algorithm
from reinforge.algorithms.auto import Auto, Choice
from reinforge.core.errors import SettingsError
from reinforge.core.settings import under
from reinforge.language.algorithm import LanguageAlgorithm
from reinforge.language.grpo import GRPO
from reinforge.language.ppo import LanguagePPO
from reinforge.policy import Network

FEWEST_ENVS = 32
"""The default `num_envs`. A model writes a batch of answers in little more time than a single one."""
FREE_IN_FORKS = tuple(
    f"language_model.{name}" for name in ("max_new_tokens", "max_context", "temperature", "system_prompt")
)
"""The settings of a language model that its weights do not depend on."""


def recommended(auto: Auto) -> Choice:
    return Choice(auto.made(GRPO), "the policy is a language model, which GRPO trains without a critic")


def for_network(algorithm: Algorithm, network: Network) -> Algorithm:
    """Returns the algorithm as it trains this network. Raises if it cannot, or if a setting would go unread."""
    if network.language_model is None:
        # A user's own objective may read these settings.
        if isinstance(algorithm, PPO) and algorithm.build.__module__.startswith("reinforge."):
            with under("algorithm"):
                algorithm.refuse_changed(["kl_coef", "microbatch_size"], "applies only with network.language_model")
        return algorithm
    # A subclass of PPO changes the objective of other policies, which would not be used.
    if type(algorithm) is PPO:
        algorithm = LanguagePPO(**algorithm.given)
    if not isinstance(algorithm, LanguageAlgorithm):
        raise SettingsError(f"algorithm: {algorithm.label} cannot train a language model. GRPO and PPO can.")
    return algorithm.for_model(network.language_model)


def as_named(algorithm: Algorithm) -> Algorithm:
    """Returns the algorithm under the name that the user gave, with all its defaults, for the run's config."""
    if isinstance(algorithm, LanguagePPO):
        return PPO(**dict(algorithm))
    return algorithm
