"""Settles the one task that all players of a comparison get."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self

from reinforge.core.errors import SettingsError
from reinforge.core.registry import path_of
from reinforge.multiagent.policy_map import is_fixed
from reinforge.tools.compare.entrants import Entrant
from reinforge.tools.lineup import Lineup
from reinforge.tools.run import EnvLike
from reinforge.training.evaluation_config import EvaluationConfig
from reinforge.training.experiment import Experiment
from reinforge.training.settings import EvaluationSettings

_EPISODES = 100
_FIRST_SEED = 1000


def _refuse_other_wrappers(entrants: Sequence[Entrant], has_env: bool) -> None:
    """A wrapper may change the reward, or what an observation means, without changing any space."""
    expected = {}
    for entrant in entrants:
        if entrant.experiment:
            expected[repr([wrapper.write() for wrapper in entrant.experiment.wrappers])] = entrant.name
        elif has_env:
            expected["[]"] = entrant.name
    if len(expected) > 1:
        found = ", and ".join(f"'{name}' has {wrappers}" for wrappers, name in expected.items())
        raise SettingsError(
            f"wrappers: all players must get the same env, but {found}. Give the list for all of them as `wrappers`, "
            "which may be []. What only changes a policy's input can be among its `connectors` instead."
        )


def _lineup(entrants: Sequence[Entrant], env: EnvLike | None, wrappers: Any) -> Lineup:
    if wrappers is None:
        _refuse_other_wrappers(entrants, has_env=env is not None)
    first = next((entrant.run for entrant in entrants if entrant.run), None)
    if first:
        return first.lineup(None, env, wrappers=wrappers, env_args=None if env is None else {})
    if env is None:
        raise SettingsError("env: is required, as no player is a run")
    return Lineup(Experiment(env=env, wrappers=wrappers or ()), has_own_env=False)


def _limits(experiments: Sequence[Experiment]) -> dict[str, float]:
    limits: dict[str, float] = {}
    for experiment in experiments:
        for name, limit in experiment.constraints.items():
            limits[name] = min(limit, limits.get(name, limit))
    return limits


@dataclass(frozen=True)
class Task:
    """An env with its fixed opponents, the episodes to play, and the limits to keep."""

    lineup: Lineup
    settings: EvaluationSettings
    limits: dict[str, float]
    """The constraints of all runs. Where they differ, the strictest holds."""
    selected_on: set[int]
    """The seeds of the episodes on which runs have picked their checkpoints."""
    in_teams: bool

    @classmethod
    def of(
        cls,
        entrants: Sequence[Entrant],
        env: EnvLike | None,
        env_args: Mapping[str, Any] | None,
        wrappers: Any,
        **given: Any,
    ) -> Self:
        """Returns the first run's evaluation unless `env` is given, with those of the settings that are not None."""
        experiments = [entrant.experiment for entrant in entrants if entrant.experiment]
        # A sweep also ranks runs that have no evaluation, on the default seed.
        selected_on = {(experiment.evaluation or EvaluationSettings()).seed for experiment in experiments}
        if given["seed"] is None:
            given["seed"] = next(seed for seed in count(_FIRST_SEED) if seed not in selected_on)
        lineup = _lineup(entrants, env, wrappers)
        if given["episodes"] is None and not lineup.experiment.network.language_model:
            given["episodes"] = _EPISODES
        settings = lineup.evaluation_settings(env_args, **given)
        if settings.episodes < 2:
            raise SettingsError("episodes: an interval needs at least 2")
        in_teams = any(own.trains_agents_as_team for experiment in experiments for own in experiment.algorithms)
        return cls(lineup, settings, _limits(experiments), selected_on, in_teams)

    def config(self, entrant: Entrant) -> EvaluationConfig:
        """Returns all that this player needs to play. Costs and metrics are left to the comparison."""
        config = replace(self.lineup, stand_in=entrant.contestant, has_own_env=False).config(self.settings)
        host = replace(config.host, source=config.host.source.with_options(in_teams=self.in_teams))
        return replace(config, host=host, limits={})

    def is_opponent(self, agent: str) -> bool:
        """Returns whether the agent is played by a fixed policy, and not by the players that are compared."""
        return is_fixed(self.lineup.experiment.entries, agent)

    def __str__(self) -> str:
        source = self.lineup.experiment.evaluation_source(self.settings)
        words = source.env if isinstance(source.env, str) else path_of(source.env)
        # A lambda or a partial has no name.
        words = "the env" if "<" in words else words.rpartition(":")[2]
        if source.arguments:
            arguments = ", ".join(f"{name}={value!r:.40}" for name, value in source.arguments.items())
            words += f"({arguments})"
        if source.wrappers:
            words += f", wrapped in {', '.join(wrapper.label for wrapper in source.wrappers)}"
        if self.settings.max_steps:
            words += f", for at most {self.settings.max_steps} steps"
        return words
