"""Who plays in which env, for the tools that evaluate, record and film."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reinforge.core.arguments import summarized
from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.multiagent.contestant import Contestant
from reinforge.multiagent.pool import Weights
from reinforge.policy import Policy
from reinforge.training.display import show_messages
from reinforge.training.evaluation import evaluate
from reinforge.training.evaluation_config import EvaluationConfig, baseline_of
from reinforge.training.experiment import Experiment
from reinforge.training.plan.episodes import with_episodes_counted
from reinforge.training.results import Evaluation
from reinforge.training.settings import EvaluationSettings

logger = logging.getLogger("reinforge")


@dataclass(frozen=True)
class Lineup:
    """An experiment's env, with a run's policies or with another player in their place."""

    experiment: Experiment
    policies: Mapping[str, Policy] = field(default_factory=dict)
    snapshots: Mapping[int, Weights] = field(default_factory=dict)
    stand_in: Contestant | None = None
    has_own_env: bool = True
    """Whether the env is that of the experiment's evaluation, and not one that takes its place."""

    def knows_costs(self, settings: EvaluationSettings) -> bool:
        """Returns whether the run has seen this very env give its costs. With other arguments it may give none."""
        own = self.experiment.evaluation.env_args if self.experiment.evaluation else {}
        return self.has_own_env and summarized(settings.env_args) == summarized(own)

    def config(self, settings: EvaluationSettings) -> EvaluationConfig:
        """Returns all that is needed to play, without the baselines."""
        config = EvaluationConfig.of(self.experiment, settings)
        stand_in = self.stand_in
        if stand_in:
            if settings.simulations and not stand_in.policies:
                raise SettingsError(f"simulations: need a trained policy to guide them, and {stand_in.label} is none")
            stand_in = replace(stand_in, explore=settings.explore, simulations=settings.simulations)
        knows_costs = self.knows_costs(settings)
        return replace(config, stand_in=stand_in, has_own_env=self.has_own_env, knows_costs=knows_costs, baselines={})

    def evaluation_settings(self, env_args: Mapping[str, Any] | None, **given: Any) -> EvaluationSettings:
        """Returns the settings of the experiment's evaluation, with those of `given` that are not None."""
        own = self.experiment.evaluation or EvaluationSettings()
        chosen: dict[str, Any] = {"seed": own.seed, "max_steps": own.max_steps, "metric": own.metric}
        chosen |= {name: value for name, value in given.items() if value is not None}
        if self.has_own_env:
            chosen |= {"env": own.env, "env_args": {**own.env_args, **(env_args or {})}}
        else:
            chosen["env_args"] = dict(env_args or {})
        return with_episodes_counted(self.experiment, EvaluationSettings(**chosen))

    def evaluate(self, settings: EvaluationSettings) -> Evaluation:
        """Plays the episodes, and on the run's own env lets its baselines play them too."""
        show_messages(self.experiment.log_level)
        config = self.config(settings)
        if self.has_own_env:
            config = replace(config, baselines=self._baselines_at_hand())
        return evaluate(config, self.policies, self.snapshots)

    def _baselines_at_hand(self) -> dict[str, Any]:
        """A run can still be evaluated where its baseline is not, such as a lambda of the script that trained it."""
        found = {}
        for name, player in self.experiment.baseline.items():
            try:
                baseline_of(player, f"'{name}'", {})
                found[name] = player
            except (SettingsError, CheckpointError) as error:
                logger.warning(f"A baseline does not play: {error}")
        return found
