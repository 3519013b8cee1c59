"""Players that do not learn: frozen, random and scripted ones."""

from collections.abc import Mapping

import torch

from reinforge.algorithms import PPO
from reinforge.capture import Engine
from reinforge.collect import Player, PolicyPlayer
from reinforge.core.errors import SettingsError
from reinforge.core.parts import find_function
from reinforge.core.seeding import derive_seed
from reinforge.envs import Adapter
from reinforge.multiagent.policy_map import PolicyMap, stem_of
from reinforge.players.scripted import Scripted
from reinforge.policy import Network, Policy
from reinforge.policy.exploration import Greedy, Random, Sample
from reinforge.policy.fitting import fitted_to
from reinforge.spaces import AgentSpec


def random_player(agent: AgentSpec, seed: int, engine: Engine) -> PolicyPlayer:
    """Plays random legal actions. It needs a policy only for its distributions and masks, and ignores the network."""
    plain = PPO(normalize_observations=False, scale_rewards=False)
    with torch.random.fork_rng(devices=[]):
        policy = Policy(plain.policy_spec(agent, Network(hidden=(), cnn="none", initialization="pytorch"), ()))
    return PolicyPlayer(policy, Random(), seed, engine)


def fixed_player(policy: Policy, explore: bool, seed: int, engine: Engine) -> PolicyPlayer:
    return PolicyPlayer(policy, Sample() if explore else Greedy(), seed, engine)


def unlearned_players(policy_map: PolicyMap, env: Adapter, seed: int, engine: Engine) -> dict[str, Player]:
    """Returns the random and scripted players of a policy map."""
    players: dict[str, Player] = {}
    for name, settings in policy_map.settings.items():
        agent = env.groups[policy_map.groups[name]]
        if settings.random:
            players[name] = random_player(agent, derive_seed(seed, name), engine)
        elif settings.script:
            players[name] = Scripted(name, find_function(settings.script), agent)
    return players


def choose_policy(policies: Mapping[str, Policy], name: str, agent: str, spec: AgentSpec) -> Policy:
    """Picks one of a run's policies for an agent: by name, by the agents it was trained for, or as the only one that
    fits.
    """
    policies = {key: fitted_to(spec, it) for key, it in policies.items()}
    fitting = {key: it for key, it in policies.items() if it.spec.agent.difference(spec) is None}
    for wanted in (
        lambda key: key == name,
        lambda key: agent in policies[key].spec.agents,
        lambda key: stem_of(agent) in map(stem_of, policies[key].spec.agents),
    ):
        if found := next(filter(wanted, fitting), None):
            return fitting[found]
    if len(fitting) == 1:
        return next(iter(fitting.values()))
    if fitting:
        raise SettingsError(f"none of the policies {', '.join(fitting)} was trained for {agent}, and all would fit")
    key = name if name in policies else next(iter(policies))
    raise SettingsError(f"env: the policy '{key}' cannot act here, as {policies[key].spec.agent.difference(spec)}")
