"""The player of a `NetworkPolicy`, be it learning or frozen."""

from reinforge.collect import PolicyPlayer, RolloutSettings
from reinforge.players.seat import PlayerKind, Seat
from reinforge.policy import NetworkPolicy
from reinforge.policy.exploration import Greedy, Sample


def _build(policy: NetworkPolicy, seat: Seat) -> PolicyPlayer:
    if seat.learning is None:
        return PolicyPlayer(policy, Sample() if seat.explore else Greedy(), seat.seed, seat.engine)
    algorithm = seat.learning.algorithm
    extras: tuple[str, ...] = ()
    if algorithm.trains_agents_as_team:
        extras += ("tick",)
    if getattr(algorithm, "her", None):
        extras += seat.learning.hindsight_columns
    rollouts = RolloutSettings(algorithm.gamma, seat.learning.num_envs, extras)
    return PolicyPlayer(policy, algorithm.build_exploration(policy), seat.seed, seat.engine, rollouts)


NETWORK_POLICY = PlayerKind(lambda given: isinstance(given, NetworkPolicy), _build)
