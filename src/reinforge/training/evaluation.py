"""Evaluation plays whole episodes without learning, and compares the policies with their baselines."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from reinforge.multiagent.pool import Weights
from reinforge.policy import Policy
from reinforge.training.differences import Difference, by_task
from reinforge.training.evaluation_config import EvaluationConfig
from reinforge.training.games import match_results, matches_if_game
from reinforge.training.results import Evaluation


def result_of_baseline(config: EvaluationConfig, policies: Mapping[str, Policy], name: str) -> Evaluation:
    """Returns how a baseline does in the seats of the policies that learn."""
    if name not in config.known_baselines:
        config.known_baselines[name] = replace(config, stand_in=config.baseline(name, policies)).play_all(policies)[0]
    return config.known_baselines[name]


def evaluate(config: EvaluationConfig, policies: Mapping[str, Policy], snapshots: Mapping[int, Weights]) -> Evaluation:
    """Plays the policies and the baselines. In a competitive game, those are opponents, as are the snapshots.

    It uses envs and random generators of its own, so that a run in training is left as it was.
    """
    with closing(config.host):
        evaluation, env = config.play_all(policies)
        matches = matches_if_game(config, env, policies, evaluation)
        if matches:
            return replace(evaluation, **match_results(config, matches, policies, snapshots))
        baselines = {name: result_of_baseline(config, policies, name) for name in config.baselines}
    gains = {
        name: Difference.paired(by_task(evaluation.scores, env.tasks), by_task(theirs.scores, env.tasks))
        for name, theirs in baselines.items()
    }
    return replace(evaluation, baselines=baselines, gains=gains)
