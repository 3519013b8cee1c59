"""A contestant is whatever a user gives as a player, ready to take seats in any env."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from reinforge.capture import Engine
from reinforge.collect import Player, PolicyRouter
from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.core.registry import find_function
from reinforge.core.scripts import keeping_script
from reinforge.core.seeding import derive_seed
from reinforge.envs.adapter import NewAgent
from reinforge.envs.info import EnvInfo
from reinforge.multiagent.given_players import is_built_in, is_path
from reinforge.multiagent.policy_map import PolicyMap, stem_of
from reinforge.players.kinds import player_for
from reinforge.players.searchers import is_searcher
from reinforge.players.seat import Seat
from reinforge.players.uniform import RANDOM
from reinforge.policy import Policy
from reinforge.policy.policy import refuse_bad_explore
from reinforge.spaces import AgentSpec
from reinforge.storage.loading import load_all
from reinforge.storage.stable_baselines import load_stable_baselines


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


@dataclass(frozen=True)
class Contestant:
    """Plays with a run's policies, or else by `given`."""

    policies: Mapping[str, Policy] = field(default_factory=dict)
    explore: bool = False
    given: Any = RANDOM
    """Anything that a kind of player recognises, or the path of a model of Stable-Baselines3."""
    label: str = "the player"
    """What messages call it."""
    simulations: int = 0
    """How many simulations its policies search with before each action."""

    @classmethod
    def of(cls, given: Any, label: str, explore: bool = False, checkpoint: str | int | None = None) -> Self:
        """Loads or imports a player. `checkpoint` applies to a run."""
        refuse_bad_explore(explore)
        try:
            if is_path(given) and Path(given).suffix == ".zip":
                return cls({}, explore, Path(given), label)
            if is_path(given):
                with keeping_script():
                    return cls(load_all(given, checkpoint), explore, label=label)
            if isinstance(given, str) and not is_built_in(given):
                given = find_function(given)
        except (SettingsError, CheckpointError) as error:
            if "<" in str(given):
                raise SettingsError(
                    f"{label} was given as {given}, which cannot be imported. Hand it over again, as in "
                    "rf.resume(path, baseline=..., teacher=...), or write its module:name in the run's config.yaml."
                ) from None
            raise type(error)(f"{label}: {error}") from None
        if isinstance(given, Policy):
            return cls({"given": given}, explore, label=label)
        return cls({}, explore, given, label)

    @property
    def is_code(self) -> bool:
        """Whether it is the user's own code, which acts for one agent at a time and may read infos."""
        return not self.policies and not isinstance(self.given, str | Path)

    @property
    def searches(self) -> bool:
        """Whether it needs copies of the env."""
        return bool(self.simulations) or is_searcher(self.given)

    def _seat(self, spec: AgentSpec, seed: int, engine: Engine) -> Seat:
        return Seat(self.label, spec, seed, engine, self.explore, simulations=self.simulations)

    def _acting_for(self, agent: str, spec: AgentSpec) -> Any:
        try:
            if self.policies:
                return choose_policy(self.policies, "", agent, spec)
            if isinstance(self.given, Path):
                return load_stable_baselines(self.given, spec)
        except SettingsError as error:
            raise SettingsError(f"{self.label}: {str(error).removeprefix('env: ')}") from None
        return self.given

    def player(self, agent: str, spec: AgentSpec, seed: int, engine: Engine) -> Player:
        """Returns a player for this agent and others like it."""
        return player_for(self._acting_for(agent, spec), self._seat(spec, seed, engine))

    def router(self, env: EnvInfo, agents: Iterable[str], seed: int, engine: Engine) -> PolicyRouter:
        """Returns the players for these of the env's agents, and for those that join later and are like one."""
        policy_map = PolicyMap({}, env.agents)
        players = {}
        names = {}
        for agent in agents:
            spec = env.groups[env.agents[agent]]
            acting = self._acting_for(agent, spec)
            name = agent
            if isinstance(acting, Policy) and acting.spec.acts_as_team:
                # The members of a team that acts together need one player.
                name = next(iter(acting.spec.agents))
            players[name] = player_for(acting, self._seat(spec, derive_seed(seed, agent), engine))
            names[agent] = name
            names.setdefault(policy_map.known[agent], name)

        def name_of(new: NewAgent) -> str:
            if new.agent in env.agents:
                return names[new.agent]
            return names[policy_map.name_of(new)]

        return PolicyRouter(players, name_of)


def unlearned_players(policy_map: PolicyMap, env: EnvInfo, seed: int, engine: Engine) -> dict[str, Player]:
    """Returns the players of those entries of a policy map that have no policy."""
    players: dict[str, Player] = {}
    for name, settings in policy_map.settings.items():
        if settings.random or settings.script is not None:
            contestant = Contestant.of(RANDOM if settings.random else settings.script, f"the script of '{name}'")
            agent = next(iter(policy_map.members(name)))
            players[name] = contestant.player(agent, env.groups[env.agents[agent]], derive_seed(seed, name), engine)
    return players
