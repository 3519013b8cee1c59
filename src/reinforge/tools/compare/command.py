"""The entry point for comparisons."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from reinforge.core.errors import SettingsError
from reinforge.core.settings import suggestion
from reinforge.envs import EnvInfo
from reinforge.spaces.leaves import Array
from reinforge.tools.compare.comparison import Comparison
from reinforge.tools.compare.entrants import Entrant, read_entrants
from reinforge.tools.compare.outcomes import Outcome
from reinforge.tools.compare.task import Task
from reinforge.tools.compare.trace import trace_of
from reinforge.tools.run import EnvLike
from reinforge.training.differences import Cost
from reinforge.training.display import show_messages
from reinforge.training.games import matches_if_game
from reinforge.training.results import Evaluation
from reinforge.training.scoring import Metric


def _play(task: Task, entrant: Entrant) -> tuple[Evaluation, EnvInfo]:
    config = task.config(entrant)
    with closing(config.host):
        evaluation, env = config.play_all(task.lineup.policies)
        if len(evaluation.by_agent) > 1 and matches_if_game(config, env, task.lineup.policies, evaluation):
            raise SettingsError(
                "env: is a competitive game, in which a player's return against itself says nothing. To play them "
                "against each other from each seat, use `reinforge arena ENV PLAYER...`."
            )
    return evaluation, env


def _scores(task: Task, entrant: Entrant, played: Sequence[Evaluation]) -> list[Array]:
    """Returns each entrant's scores. The others show what a metric means that one of them never gave."""
    config = task.config(entrant)
    for own in played:
        config.note_flags(own.own_finals)
    return [config.with_absent_metric(own, task.lineup.policies).scores for own in played]


def _outcome(task: Task, played: Sequence[Evaluation], scores: Array, zeros: dict[str, Array], env: EnvInfo) -> Outcome:
    """Joins the seeds of one player. `zeros` stand in for sums that only other players' infos had."""
    totals = {name: np.array([own.totals.get(name, zero) for own in played]) for name, zero in zeros.items()}
    costs = {}
    for name, limit in task.limits.items():
        if name in totals:
            costs[name] = [Cost.of(own.own_totals.get(name, zeros[name]), limit) for own in played]
    return Outcome(scores, np.array([own.lengths for own in played]), totals, costs, env.tasks)


def _info_names(task: Task, played: Sequence[Evaluation]) -> list[str]:
    names = {name: None for own in played for name in own.totals | own.finals}
    own_settings = task.lineup.experiment.evaluation
    if task.lineup.knows_costs(task.settings):
        # The run has shown that its env knows these. It may give them only on the steps where they are not 0.
        names |= dict.fromkeys(task.lineup.experiment.constraints)
    if task.settings.metric:
        key = Metric.read(task.settings.metric, dict.fromkeys(names, np.empty(0))).key
        is_own = task.lineup.has_own_env and own_settings and own_settings.metric == task.settings.metric
        of_fixed = {name for own in played for name in own.totals | own.finals}
        of_fixed -= {name for own in played for name in own.own_totals | own.own_finals}
        known = names.keys() - of_fixed
        if key not in known and not is_own:
            raise SettingsError(f"metric: the env's info has no number '{key}'. {suggestion(key, known)}")
        names[key] = None
    return list(names)


def _notes(task: Task, entrants: Sequence[Entrant], agents: Sequence[str], infos: Sequence[str]) -> Iterator[str]:
    """Yields what a reader must know so as not to read too much into the numbers."""
    names = [entrant.name for entrant in entrants]
    for entrant in entrants:
        if entrant.contestant.policies and names.count(entrant.name) == 1:
            yield (
                f"{entrant.name} is one trained policy. The intervals hold for it and not for its method, as training "
                "with another seed may end better or worse."
            )
        if entrant.experiment and entrant.experiment.env:
            own = entrant.experiment
            trained_on = own.source()
            played_on = task.lineup.experiment.evaluation_source(task.settings)
            if repr(sorted(trained_on.arguments.items())) != repr(sorted(played_on.arguments.items())):
                yield f"{entrant.name} was trained with other env_args: {own.env_args!r:.200}."
            if own.wrappers != played_on.wrappers:
                yield f"{entrant.name} was trained with other wrappers: {[it.label for it in own.wrappers]}."
    if task.settings.seed in task.selected_on:
        yield "A run may have picked its checkpoint on these very episodes, which flatters it. Leave `seed` out."
    own_agents = [agent for agent in agents if not task.is_opponent(agent)]
    if len(own_agents) > 1:
        yield f"Each player acts for {len(own_agents)} agents. Their returns are added up, and their infos averaged."
    if len(own_agents) < len(agents):
        yield f"The first run's fixed players act for {', '.join(filter(task.is_opponent, agents))}."
    for name in task.limits:
        if name not in infos:
            yield f"The limit on {name} was not checked, as the env never gave that number."


def compare(
    players: Mapping[str, Any],
    env: EnvLike | None = None,
    episodes: int | None = None,
    *,
    env_args: Mapping[str, Any] | None = None,
    wrappers: Any = None,
    metric: str | None = None,
    explore: bool = False,
    seed: int | None = None,
    checkpoint: str | int | None = None,
    max_steps: int | None = None,
) -> Comparison:
    """Plays all players on the same episodes: 100 by default, or each prompt once. A list is the seeds of one method.

    Without `env`, they play the first run's evaluation env, and `env_args` override its own. The default `seed` is one
    on which no run has picked its checkpoint. `metric` is as `evaluation.metric`, and by default the first run's.
    """
    entrants = read_entrants(players, checkpoint)
    given = {"episodes": episodes, "metric": metric, "explore": explore, "seed": seed, "max_steps": max_steps}
    task = Task.of(entrants, env, env_args, wrappers, **given)
    show_messages(task.lineup.experiment.log_level)
    first, env_info = _play(task, entrants[0])
    agents = list(first.by_agent)
    played = [first, *(_play(task, entrant)[0] for entrant in entrants[1:])]
    infos = _info_names(task, played)
    zeros = dict.fromkeys(infos, np.zeros(task.settings.episodes))
    scores = np.array(_scores(task, entrants[0], played))
    outcomes = {}
    traces = {}
    for name in players:
        seeds = [number for number, entrant in enumerate(entrants) if entrant.name == name]
        outcomes[name] = _outcome(task, [played[number] for number in seeds], scores[seeds], zeros, env_info)
        traces[name] = trace_of(task, entrants[seeds[0]])
    notes = list(dict.fromkeys(_notes(task, entrants, agents, infos)))
    return Comparison(outcomes, str(task), task.settings.seed, task.settings.metric, notes, traces)
