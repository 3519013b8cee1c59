"""The `policies` setting, and the map from agents to policies that follows from it."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    PlainSerializer,
    PlainValidator,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    WrapSerializer,
    WrapValidator,
    model_validator,
)

from reinforge.algorithms.common.base import AnyAlgorithm
from reinforge.core.errors import SettingsError
from reinforge.core.parts import ConnectorPart
from reinforge.core.registry import find_function, write_function
from reinforge.core.settings import Settings, suggestion
from reinforge.envs.adapter import NewAgent
from reinforge.envs.info import ONLY_AGENT
from reinforge.multiagent.given_players import AnyPlayer
from reinforge.policy import Network
from reinforge.policy.networks.spec import DEFAULT_POLICY


def stem_of(agent: str) -> str:
    """Returns an agent's name without its number, so `player_0` and `player_1` both give `player`."""
    return re.sub(r"[-_ ]?\d+$", "", agent) or ONLY_AGENT


def _read_agents(given: Any) -> Any:
    if callable(given) or isinstance(given, str):
        return given
    if isinstance(given, list | tuple) and all(isinstance(pattern, str | int) for pattern in given):
        return tuple(map(str, given))
    raise ValueError(f"should be a pattern, a list of patterns, or a function of an agent's name, but is {given!r}")


Agents = Annotated[
    str | tuple[str, ...] | Callable[[str], bool], PlainValidator(_read_agents), PlainSerializer(write_function)
]


class PolicySettings(Settings):
    """One entry of `policies`. It says which agents use a policy, and how that policy learns or plays."""

    agents: Agents | None = None
    """The agents that use this policy: a pattern such as `scout_*`, a list of patterns, or a function from a name to
    true or false. Default: the entry's key.
    """
    algorithm: AnyAlgorithm | None = None
    """This policy's algorithm, in place of the experiment's."""
    network: Network | None = None
    """This policy's network, in place of the experiment's."""
    connectors: tuple[ConnectorPart, ...] | None = None
    """This policy's connectors, in place of the experiment's."""
    frozen: Path | None = None
    """A run or a checkpoint whose policy plays without learning."""
    random: bool = False
    """Whether the agents take random legal actions."""
    script: AnyPlayer | None = None
    """A player that acts for the agents, such as a function of the observation."""

    @model_validator(mode="after")
    def _one_role(self) -> Self:
        fixed = [name for name in ("frozen", "random", "script") if getattr(self, name)]
        if len(fixed) > 1:
            raise ValueError(f"cannot be both {fixed[0]} and {fixed[1]}")
        if fixed:
            self.refuse_changed(["algorithm", "network", "connectors"], f"does not apply with `{fixed[0]}`")
        return self

    @property
    def learns(self) -> bool:
        return not (self.frozen or self.random or self.script)

    def as_group(self) -> dict[str, Any]:
        """An entry that does not learn passes nothing on, since a change to it describes another kind of player."""
        return super().as_group() if self.learns else {}

    def takes(self, key: str, agent: str) -> bool:
        """Returns whether this entry, under its key in `policies`, covers the agent."""
        chosen = key if self.agents is None else self.agents
        if callable(chosen) or (
            isinstance(chosen, str) and re.fullmatch(r"[\w.]+:[\w.<>]+", chosen) and chosen != agent
        ):
            return bool(find_function(chosen)(agent))
        patterns = [chosen] if isinstance(chosen, str) else chosen
        return any(fnmatchcase(agent, pattern) or pattern in (agent, stem_of(agent)) for pattern in patterns)


def _short_form(given: Any) -> Any:
    """An entry may be written as just `random`, or as the name of an algorithm."""
    if isinstance(given, str):
        if given == "random":
            return {"random": True}
        return {"algorithm": given}
    return {} if given is None else given


AnyPolicySettings = Annotated[PolicySettings, BeforeValidator(_short_form)]


def _entries_or_function(given: Any, read: ValidatorFunctionWrapHandler) -> Any:
    if callable(given) or (isinstance(given, str) and ":" in given):
        return given
    return read(given)


def _write_entries(given: Any, write: SerializerFunctionWrapHandler) -> Any:
    if isinstance(given, dict):
        return write(given)
    return write_function(given)


Policies = Annotated[dict[str, AnyPolicySettings], WrapValidator(_entries_or_function), WrapSerializer(_write_entries)]
"""The setting holds entries by name, or a function from an agent's name to the name of its policy."""


def policy_name(key: str) -> str:
    """Returns the name of an entry's policy, which is its key without wildcards: `scout_*` gives `scout`."""
    return re.sub(r"\[.*?\]|[*?]", "", key).strip("-_ ") or DEFAULT_POLICY


def is_fixed(entries: Mapping[str, PolicySettings], agent: str) -> bool:
    """Returns whether the agent's entry is one that does not learn."""
    return next((not entry.learns for key, entry in entries.items() if entry.takes(key, agent)), False)


class PolicyMap:
    """Maps agents to policies. An agent takes the first entry that matches it.

    Agents that match none share a policy if they have the same name, but for its number, and the same spaces.
    """

    def __init__(
        self, given: Mapping[str, PolicySettings] | str | Callable[[str], str], agents: Mapping[str, int]
    ) -> None:
        self._choose: Callable[[str], Any] | None = None
        entries: Mapping[Any, PolicySettings]
        if isinstance(given, Mapping):
            entries = given
        else:
            self._choose = find_function(given)
            entries = dict.fromkeys(map(self._entry_for, agents), PolicySettings())
        self._entries = entries
        if len(set(map(policy_name, entries))) < len(entries):
            raise SettingsError(f"policies: {list(entries)} do not give distinct names. Name them, and use `agents`.")
        self.settings: dict[str, PolicySettings] = {}
        self.groups: dict[str, int] = {}
        self.known: dict[str, str] = {}
        """The policy of each agent that is known in advance."""
        self._stems: dict[tuple[str, int], str] = {}
        for agent, group in agents.items():
            key = self._entry_for(agent)
            if key is None:
                name = self._default_name(agent, group, len(agents))
                settings = PolicySettings()
            else:
                name = policy_name(key)
                settings = entries[key]
            self.known[agent] = name
            self.settings.setdefault(name, settings)
            if self.groups.setdefault(name, group) != group:
                raise SettingsError(f"policies.{key}: {agent} has other spaces than the agents before it")
        for key in entries:
            if policy_name(key) not in self.settings:
                raise SettingsError(f"policies.{key}: is left with no agent. {suggestion(key, agents)}")

    def _entry_for(self, agent: str) -> str | None:
        if self._choose is not None:
            return str(self._choose(agent))
        return next((key for key, entry in self._entries.items() if entry.takes(key, agent)), None)

    def _default_name(self, agent: str, group: int, agents: int) -> str:
        stem = stem_of(agent)
        if (stem, group) not in self._stems:
            if agent == ONLY_AGENT and agents == 1:
                name = DEFAULT_POLICY
            else:
                name = stem
            taken = {*self._stems.values(), *map(policy_name, self._entries)}
            self._stems[stem, group] = next(option for option in (name, agent, f"{agent}_own") if option not in taken)
        return self._stems[stem, group]

    def members(self, name: str) -> dict[str, int]:
        """Returns the agents that use a policy, each with its place among all the known agents."""
        return {agent: number for number, (agent, own) in enumerate(self.known.items()) if own == name}

    def name_of(self, new: NewAgent) -> str:
        """Returns the name of the policy for an agent that joins an episode. Raises if none fits it."""
        if new.agent in self.known:
            return self.known[new.agent]
        key = self._entry_for(new.agent)
        if key is None:
            name = self._stems.get((stem_of(new.agent), new.group))
        else:
            name = policy_name(key)
        if name is None and len(self.groups) == 1:
            (name,) = self.groups
        if name is None or self.groups.get(name) != new.group:
            raise SettingsError(
                f"policies: {new.agent} has joined, and no policy has its name stem and spaces. "
                "Add an entry whose pattern covers it and an agent that is there from the start."
            )
        return name
