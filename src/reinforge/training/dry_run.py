"""Tries evaluation before training starts, so that its faults show at once."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace

from reinforge.collect import Runner
from reinforge.core.errors import EnvError, SettingsError
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.settings import suggestion
from reinforge.envs.copies import SharedSimulator
from reinforge.envs.infos import final_columns, total_columns
from reinforge.multiagent.contestant import Contestant
from reinforge.policy import Policy
from reinforge.training.evaluation import result_of_baseline
from reinforge.training.evaluation_config import PROBING_EPISODES, EvaluationConfig
from reinforge.training.games import matches_if_game
from reinforge.training.scoring import Metric


def _try_infos(config: EvaluationConfig, runner: Runner) -> None:
    """Raises if the infos lack the metric or a constraint's cost."""
    settings = config.settings
    played = runner.play(min(settings.episodes, PROBING_EPISODES))
    episodes = [episode.without(list(filter(config.is_fixed, episode.returns))) for episode in played]
    known = total_columns([episode.totals | episode.finals for episode in episodes])
    if settings.metric and config.is_new_run:
        Metric.read(settings.metric, known).refuse_misleading(episodes, known)
    config.note_flags(final_columns([episode.finals for episode in episodes]))
    summed = total_columns([episode.totals for episode in episodes])
    for name in config.limits:
        if config.tries_costs and name not in summed:
            raise SettingsError(
                f"constraints: the env's info had no number '{name}' in {len(episodes)} episodes. "
                f"{suggestion(name, summed)} If it appears only in some steps, let the env give 0 in the others."
            )


def dry_run(config: EvaluationConfig, policies: Mapping[str, Policy]) -> None:
    """Tries what evaluation will need, so that a fault shows before training and not after a tenth of it."""
    settings = config.settings
    with ExitStack() as playing:
        try:
            runner = playing.enter_context(config.play(policies, config.seed, settings.episodes))
        except EnvError as error:
            raise EnvError(
                f"evaluation needs envs of its own beside training's, and they failed: "
                f"{str(error).rstrip().rstrip('.')}. If the env can exist only once in a process, set workers=1. If "
                "only once at all, leave `evaluation` out and evaluate the finished run, or give another as "
                "evaluation.env."
            ) from error.__cause__
        if (config.limits and config.tries_costs) or (settings.metric and config.is_new_run):
            _try_infos(config, runner)
    if config.baselines:
        with closing(config.host):
            matches = matches_if_game(config, runner.env.info, policies)
            for name in config.baselines:
                if matches:
                    matches.records(Contestant(), config.baseline(name, policies), 1)
                else:
                    result_of_baseline(config, policies, name)


def refuse_sharing_with_training(config: EvaluationConfig) -> None:
    """Tries two copies of an env side by side, as the only training env and that of evaluation will be."""
    try:
        with GlobalRandomness(config.seed), closing(replace(config.host, most_envs=2).open(2, config.seed)):
            return
    except SharedSimulator:
        raise SharedSimulator(
            "evaluation would disturb training, as copies of the env in one process seem to share a simulator. To give "
            "each a process of its own, set workers=1."
        ) from None
    except EnvError:
        # The run needs only one copy for evaluation, and that has been tried.
        return
