"""What planning a run needs to know of language models."""

from pathlib import Path

from reinforge.algorithms import PPO, Algorithm
from reinforge.algorithms.auto import Auto, Choice
from reinforge.algorithms.bc import BC
from reinforge.core.errors import SettingsError
from reinforge.core.settings import under
from reinforge.language.algorithm import LanguageAlgorithm
from reinforge.language.cloning import LanguageBC
from reinforge.language.grpo import GRPO
from reinforge.language.ppo import LanguagePPO
from reinforge.policy import Network
from reinforge.policy.networks.language_model import LanguageModel

_FOR_LANGUAGE: dict[type[Algorithm], type[LanguageAlgorithm]] = {PPO: LanguagePPO, BC: LanguageBC}
FEWEST_ENVS = 32
"""The default `num_envs`. A model writes a batch of answers in little more time than a single one."""
_OF_WEIGHTS = "name", "revision", "lora_rank", "adapter", "trust_code"
FREE_IN_FORKS = tuple(f"language_model.{name}" for name in LanguageModel.model_fields if name not in _OF_WEIGHTS)
"""The settings of a language model that its weights do not depend on."""


def recommended(auto: Auto) -> Choice:
    return Choice(auto.made(GRPO), "the policy is a language model, which GRPO trains without a critic")


def for_network(algorithm: Algorithm, network: Network) -> Algorithm:
    """Returns the algorithm as it trains this network. Raises if it cannot, or if a setting would go unread."""
    if network.language_model is None:
        # A user's own objective may read these settings.
        if isinstance(algorithm, tuple(_FOR_LANGUAGE)) and algorithm.build.__module__.startswith("reinforge."):
            names = [name for name in ("kl_coef", "microbatch_size") if name in type(algorithm).model_fields]
            with under("algorithm"):
                algorithm.refuse_changed(names, "applies only with network.language_model")
        return algorithm
    # A subclass changes the objective of other policies, which would not be used.
    if type(algorithm) in _FOR_LANGUAGE:
        algorithm = _FOR_LANGUAGE[type(algorithm)](**algorithm.given)
    if not isinstance(algorithm, LanguageAlgorithm):
        raise SettingsError(f"algorithm: {algorithm.label} cannot train a language model. GRPO, PPO and BC can.")
    return algorithm.for_model(network.language_model)


def as_named(algorithm: Algorithm) -> Algorithm:
    """Returns the algorithm under the name that the user gave, with all its defaults, for the run's config."""
    for named, own in _FOR_LANGUAGE.items():
        if isinstance(algorithm, own):
            return named(**dict(algorithm))
    return algorithm


def inherited_model(earlier: LanguageModel, given: LanguageModel | None) -> LanguageModel:
    """Returns the settings of a model that starts as an earlier run's, which gives those that are left out."""
    changes = given.given if given else {}
    for name in changes.keys() & set(_OF_WEIGHTS):
        ours = changes.pop(name)
        theirs = getattr(earlier, name)
        # The earlier run has stored a folder by its whole path.
        is_same_folder = isinstance(ours, str) and str(Path(ours).resolve()) == theirs
        if ours not in (None, theirs) and not is_same_folder:
            raise SettingsError(
                f"init_from: network.language_model.{name} is {theirs} in that policy, but {ours} here. To change it, "
                "export that run and give the folder as `name`."
            )
    return earlier.changed(**changes)
