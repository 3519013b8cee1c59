"""The defaults of evaluation that depend on other settings."""

from reinforge.training.evaluation_config import count_prompts
from reinforge.training.experiment import Experiment
from reinforge.training.settings import EvaluationSettings

_MOST_TRAINING_PROMPTS = 100
# Ten episodes can seldom tell two players apart, or a cost from its limit.
_EPISODES_TO_JUDGE = 50


def with_episodes_counted(experiment: Experiment, settings: EvaluationSettings) -> EvaluationSettings:
    """Returns settings with a number of episodes that suits the run, unless they name one."""
    if "episodes" in settings.model_fields_set:
        return settings
    if not experiment.network.language_model:
        if experiment.baseline or experiment.constraints:
            return settings.changed(episodes=_EPISODES_TO_JUDGE)
        return settings
    count = count_prompts(experiment, settings) or settings.episodes
    if not settings.has_other_env:
        count = min(count, _MOST_TRAINING_PROMPTS)
    return settings.changed(episodes=count)


def with_evaluation(experiment: Experiment) -> Experiment:
    """Returns the experiment with its evaluation filled in. A baseline or a constraint turns that on."""
    settings = experiment.evaluation
    if settings is None and (experiment.baseline or experiment.constraints):
        settings = EvaluationSettings()
    if settings is None or experiment.env is None:
        return experiment
    if experiment.constraints and settings.every is None:
        # Evaluations also tell training how far the deployed policy is from each limit.
        settings = settings.changed(every=max(experiment.steps // 20, 1))
    return experiment.changed(evaluation=with_episodes_counted(experiment, settings))
