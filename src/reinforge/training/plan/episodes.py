"""The default number of episodes in an evaluation."""

from contextlib import closing

from reinforge.training.experiment import Experiment
from reinforge.training.settings import EvaluationSettings

_MOST_TRAINING_PROMPTS = 100


def with_episodes_counted(experiment: Experiment, settings: EvaluationSettings) -> EvaluationSettings:
    """Returns settings that ask each prompt once, unless they name a number of episodes."""
    if "episodes" in settings.model_fields_set or not experiment.network.language_model:
        return settings
    with closing(experiment.evaluation_source(settings).make()) as env:
        count = getattr(env.unwrapped, "episode_count", settings.episodes)
    is_held_out = settings.env is not None or settings.env_args
    if not is_held_out:
        count = min(count, _MOST_TRAINING_PROMPTS)
    return settings.changed(episodes=count)
