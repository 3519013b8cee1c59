"""Finds the players for the agents of an env, among a run's policies and its other entries of `policies`."""

from collections.abc import Mapping

from reinforge.capture import Engine
from reinforge.collect import Player
from reinforge.core.errors import SettingsError
from reinforge.core.registry import find_function
from reinforge.core.seeding import derive_seed
from reinforge.envs import EnvInfo
from reinforge.multiagent.policy_map import PolicyMap, stem_of
from reinforge.players.kinds import player_for
from reinforge.players.seat import Seat
from reinforge.players.uniform import RANDOM
from reinforge.policy import Policy
from reinforge.spaces import AgentSpec


def unlearned_players(policy_map: PolicyMap, env: EnvInfo, seed: int, engine: Engine) -> dict[str, Player]:
    """Returns the players of those entries of a policy map that have no policy."""
    players: dict[str, Player] = {}
    for name, settings in policy_map.settings.items():
        seat = Seat(name, env.groups[policy_map.groups[name]], derive_seed(seed, name), engine)
        if settings.random:
            players[name] = player_for(RANDOM, seat)
        elif settings.script is not None:
            players[name] = player_for(find_function(settings.script), seat)
    return players


def choose_policy(policies: Mapping[str, Policy], name: str, agent: str, spec: AgentSpec) -> Policy:
    """Picks one of a run's policies for an agent: by name, by the agents it was trained for, or as the only one that
    fits.
    """
    policies = {key: policy.fitted_to(spec) for key, policy in policies.items()}
    fitting = {key: policy for key, policy in policies.items() if policy.spec.agent.difference(spec) is None}
    for wanted in (
        lambda key: key == name,
        lambda key: agent in policies[key].spec.agents,
        lambda key: stem_of(agent) in map(stem_of, policies[key].spec.agents),
    ):
        found = next(filter(wanted, fitting), None)
        if found:
            return fitting[found]
    if len(fitting) == 1:
        return next(iter(fitting.values()))
    if fitting:
        raise SettingsError(f"none of the policies {', '.join(fitting)} was trained for {agent}, and all would fit")
    key = name if name in policies else next(iter(policies))
    raise SettingsError(f"env: the policy '{key}' cannot act here, as {policies[key].spec.agent.difference(spec)}")
