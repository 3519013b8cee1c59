"""The player of a `NetworkPolicy`, be it learning or frozen."""

from reinforge.algorithms import AlphaZero
from reinforge.collect import Player, PolicyPlayer, RolloutSettings
from reinforge.collect.taught_player import TaughtPlayer
from reinforge.players.seat import PlayerKind, Seat
from reinforge.policy import NetworkPolicy
from reinforge.policy.exploration import Greedy, Sample
from reinforge.policy.guided import Guided
from reinforge.search.player import PractisingPlayer, SearchPlayer


def _build(policy: NetworkPolicy, seat: Seat) -> Player:
    if seat.simulations:
        return SearchPlayer(policy, seat.simulations, seat.explore, seat.seed, seat.engine)
    if seat.learning is None:
        return PolicyPlayer(policy, Sample() if seat.explore else Greedy(), seat.seed, seat.engine)
    algorithm = seat.learning.algorithm
    if isinstance(algorithm, AlphaZero):
        symmetries = algorithm.symmetries_of(policy)
        return PractisingPlayer(
            policy, algorithm.simulations, algorithm.random_moves, symmetries, seat.seed, seat.engine
        )
    extras = seat.learning.info_columns
    if algorithm.trains_agents_as_team:
        extras += ("tick",)
    rollouts = RolloutSettings(algorithm.gamma, seat.learning.num_envs, extras)
    exploration = algorithm.build_exploration(policy)
    if seat.learning.teacher is None:
        return PolicyPlayer(policy, exploration, seat.seed, seat.engine, rollouts)
    teacher, lessons = seat.learning.teacher
    guided = Guided(exploration, policy.head.example, lessons.driving)
    return TaughtPlayer(teacher, lessons.end, policy, guided, seat.seed, seat.engine, rollouts)


NETWORK_POLICY = PlayerKind(lambda given: isinstance(given, NetworkPolicy), _build)
