"""Finds out whether an env is a competitive game, and judges a policy there by its matches."""

import copy
from collections.abc import Collection, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from reinforge.envs import EnvInfo
from reinforge.multiagent.contestant import Contestant
from reinforge.multiagent.matches import Matches, Record
from reinforge.multiagent.pool import Weights
from reinforge.players.uniform import RANDOM
from reinforge.policy import Policy
from reinforge.training.differences import Difference
from reinforge.training.evaluation_config import PROBING_EPISODES, EvaluationConfig
from reinforge.training.results import Evaluation


def _is_competitive(games: Iterable[Collection[float]], plays_itself: bool) -> bool | None:
    """Returns whether the returns always add up to 0, or for a policy that plays itself whether they ever differ.

    It is None if all these games are draws, which leave that open.
    """
    has_winner = False
    for returns in games:
        has_winner |= len(set(returns)) > 1
        if plays_itself and has_winner:
            return True
        if not plays_itself and abs(sum(returns)) > 1e-6 * sum(map(abs, returns)):
            return False
    return has_winner or None


def _random_games(matches: Matches) -> Generator[Collection[float], None, None]:
    anyone = Contestant()
    with closing(matches.play(anyone, "", anyone, PROBING_EPISODES, at_once=1)) as episodes:
        yield from (episode.returns.values() for episode in episodes)


def _trial_games(
    config: EvaluationConfig, matches: Matches, policies: Mapping[str, Policy], played: Evaluation | None
) -> Generator[Iterable[Collection[float]], None, None]:
    """Yields sets of games, as each one's returns. Random play is first, so that all evaluations of a run agree."""
    with closing(_random_games(matches)) as random_games:
        yield random_games
    if played:
        yield zip(*played.agent_returns.values(), strict=True)
    # Equals may draw too, however well they play.
    for stand_in in (*(config.baseline(name, policies) for name in config.baselines), config.stand_in):
        # A policy that acts as a team cannot give up a seat.
        if not any(policy.spec.acts_as_team for policy in (stand_in.policies if stand_in else policies).values()):
            for is_first in (True, False):
                games = replace(config, stand_in=stand_in).play_with_random(policies, is_first)
                yield [episode.returns.values() for episode in games]


def _with_weights(policies: Mapping[str, Policy], weights: Weights) -> dict[str, Policy]:
    copies = copy.deepcopy(dict(policies))
    for name, own in weights.items():
        copies[name].load_snapshot(own)
    return copies


def matches_if_game(
    config: EvaluationConfig, env: EnvInfo, policies: Mapping[str, Policy], played: Evaluation | None = None
) -> Matches | None:
    """Returns the matches that judge a policy if the env is a competitive game, in which returns say little."""
    matches = Matches(config.host, config.seed, config.engine, config.self_play.sides if config.self_play else None)
    if config.self_play:
        return matches
    # Against a fixed opponent, a policy's own return says how it does.
    has_fixed = isinstance(config.policies, dict) and not all(entry.learns for entry in config.policies.values())
    if has_fixed or len(env.agents) < 2:
        return None
    with closing(_trial_games(config, matches, policies, played)) as trials:
        for games in trials:
            is_competitive = _is_competitive(games, config.plays_itself)
            if is_competitive is not None:
                return matches if is_competitive else None
    return None


def _ranks_by_return(config: EvaluationConfig, matches: Matches) -> bool:
    """Returns whether a game's score is its mean return, and not its share of wins."""
    if matches.has_stakes(2 * config.settings.episodes):
        return True
    if config.self_play:
        return False
    # If random play always draws, a policy that does too shows no game and scores its return. So must all others.
    with closing(_random_games(matches)) as games:
        return all(len(set(returns)) == 1 for returns in games)


def match_results(
    config: EvaluationConfig, matches: Matches, policies: Mapping[str, Policy], snapshots: Mapping[int, Weights]
) -> dict[str, Any]:
    """Returns the fields of an `Evaluation` that a competitive game adds."""
    games = config.settings.episodes
    own = config.stand_in or Contestant(policies, config.settings.explore, simulations=config.settings.simulations)
    # Snapshots sample their actions, or a game without chance would go the same way each time.
    opponents = {RANDOM: Contestant()}
    for steps, weights in snapshots.items():
        opponents[f"snapshot {steps}"] = Contestant(_with_weights(policies, weights), explore=True)
    versus = {name: matches.records(own, opponent, games) for name, opponent in opponents.items()}
    has_stakes = _ranks_by_return(config, matches)
    gains = {}
    for name in config.baselines:
        baseline = config.baseline(name, policies)
        payoffs = {side: matches.payoffs(own, side, baseline, games) for side in matches.sides.names}
        versus[name] = {side: Record.of(played) for side, played in payoffs.items()}
        gains[name] = Difference.of_games(list(payoffs.values()), has_stakes)
    return {"versus": versus, "has_stakes": has_stakes, "gains": gains}
