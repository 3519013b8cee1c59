"""Finds out who plays together in self-play, by playing at random."""

import logging
from contextlib import closing

from reinforge.envs import EnvInfo
from reinforge.multiagent.matches import Matches
from reinforge.multiagent.sides import Sides
from reinforge.training.evaluation_config import EvaluationConfig
from reinforge.training.experiment import Experiment

logger = logging.getLogger("reinforge")


def with_sides(experiment: Experiment, env: EnvInfo) -> Experiment:
    """Returns the experiment with self-play's sides named, if there are more than two and so may be partners."""
    self_play = experiment.self_play
    if self_play is None or self_play.sides is not None or len(Sides(env.agents).names) <= 2:
        return experiment
    config = EvaluationConfig.of(experiment, experiment.settings_to_play(1, explore=True))
    with closing(config.host) as host:
        teams = Matches(host, config.seed, experiment.engine).sides.teams
    logger.info(f"The sides of the game are {' against '.join('+'.join(team) for team in teams)}.")
    return experiment.changed(self_play=self_play.changed(sides=teams))
