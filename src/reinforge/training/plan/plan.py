"""Settles an experiment's policies and remaining defaults, once the env's agents and spaces are known."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from reinforge.algorithms import Algorithm
from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.core.parts import Part
from reinforge.envs.adapter import ONLY_AGENT
from reinforge.envs.external import EXTERNAL
from reinforge.envs.gym.atari import is_atari
from reinforge.language.envs.prompts import file_checksum
from reinforge.multiagent.players import choose_policy
from reinforge.multiagent.policy_map import PolicyMap, policy_name
from reinforge.multiagent.sides import Sides
from reinforge.policy import Policy, PolicySpec
from reinforge.policy.building import new_policy
from reinforge.policy.connectors import REWARD_SHAPERS
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import is_text
from reinforge.storage.loading import load_all
from reinforge.storage.policies import build_policy
from reinforge.storage.stable_baselines import load_stable_baselines
from reinforge.training.dataset import DatasetConfig
from reinforge.training.experiment import Experiment
from reinforge.training.plan.sizing import check_policy
from reinforge.training.plan.warm_start import adapted, warm_start_policy
from reinforge.training.stages.collector import CollectorConfig
from reinforge.training.stages.updater import UpdaterConfig


@dataclass(frozen=True)
class Plan:
    """An experiment after a look at its env, which has settled the agents, the policies and the remaining defaults."""

    experiment: Experiment
    policy_map: PolicyMap
    algorithms: dict[str, Algorithm]
    """The algorithm of each policy that learns."""
    num_envs: int
    prompt_checksums: dict[str, str] = field(default_factory=dict)
    """The checksum of each file of prompts as the run has read it, by the setting that names it."""

    def refuse_other_prompts(self, stored: Mapping[str, str]) -> None:
        for setting, checksum in stored.items():
            if self.prompt_checksums.get(setting, checksum) != checksum:
                raise CheckpointError(
                    f"the file of prompts in `{setting}` has changed since the run was saved. Put the old one back, or "
                    "fork the run to go on with the new one."
                )

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys(algorithm.label for algorithm in self.algorithms.values()))

    def collector_config(self) -> CollectorConfig:
        experiment = self.experiment
        return CollectorConfig(self.policy_map, self.algorithms, self.num_envs, experiment.engine, experiment.self_play)

    def dataset_config(self) -> DatasetConfig | None:
        experiment, policy = self.experiment, next(iter(self.algorithms))
        settings = experiment.dataset
        return DatasetConfig(settings, policy, experiment.env is not None, experiment.seed) if settings else None

    def updater_config(self) -> UpdaterConfig:
        experiment = self.experiment
        warmup = experiment.init_from.critic_warmup if experiment.init_from else 0
        env = None
        if experiment.env != EXTERNAL and any(getattr(it, "her", None) for it in self.algorithms.values()):
            # The indices before these belong to the envs of training and of each evaluator.
            first = self.num_envs * (2 + (experiment.evaluation.runners if experiment.evaluation else 0))
            env = replace(experiment.source().portable(), first_index=first)
        return UpdaterConfig(self.algorithms, experiment.seed, experiment.engine, experiment.precision, warmup, env)


def _with_atari_clipping(env: object, connectors: tuple[Part, ...]) -> tuple[Part, ...]:
    """Adds Atari's standard reward clipping. It is a connector and no wrapper, so that the logged score stays
    unclipped.
    """
    if is_atari(env) and not any(part.name in REWARD_SHAPERS for part in connectors):
        return (*connectors, Part("connector", "clip_reward"))
    return connectors


def _algorithms(experiment: Experiment, policy_map: PolicyMap) -> dict[str, Algorithm]:
    """Returns each learning policy's algorithm, all with one rollout length, since they collect together.

    A length that the user chose wins. Otherwise it is the longest that an on-policy algorithm wants.
    """
    learning = {name: settings for name, settings in policy_map.settings.items() if settings.learns}
    if not learning:
        raise SettingsError("policies: none of them learns")
    for shared in ("algorithm", "network", "connectors"):
        if all(getattr(settings, shared) is not None for settings in learning.values()):
            experiment.refuse_changed([shared], "is not used, since every policy has its own")
    algorithms = {name: settings.algorithm or experiment.algorithm for name, settings in learning.items()}
    if model := experiment.network.language_model:
        algorithms = {name: it.for_language_model(model) for name, it in algorithms.items()}
    if experiment.cluster and experiment.cluster.asynchronous:
        for algorithm in algorithms.values():
            if not algorithm.takes_stale_rows:
                problem = f"{algorithm.label} needs rollouts of its present weights. APPO, IMPALA, DQN and SAC do not."
                raise SettingsError(f"cluster.asynchronous: {problem}")
    on_policy = [it for it in algorithms.values() if not it.learns_from_replay] or list(algorithms.values())
    chosen = {it.rollout_length for it in algorithms.values() if "rollout_length" in it.model_fields_set}
    if len(chosen) > 1:
        raise SettingsError(f"policies: all collect the same rollouts, but rollout_length is {sorted(chosen)}")
    length = chosen.pop() if chosen else max(it.rollout_length for it in on_policy)
    return {name: it.model_copy(update={"rollout_length": length}) for name, it in algorithms.items()}


def _check_self_play(policy_map: PolicyMap, algorithms: Mapping[str, Algorithm], sides: Sides) -> None:
    if len(sides.names) < 2:
        raise SettingsError("self_play: needs an env with at least two agents")
    for name in policy_map.settings:
        if name not in algorithms:
            raise SettingsError(f"self_play: needs all policies to learn, but '{name}' does not")
        if algorithms[name].trains_agents_as_team and len(set(map(sides.of, policy_map.members(name)))) > 1:
            raise SettingsError(
                f"self_play: {algorithms[name].label} would take opponents for one team. DQN and plain PPO do not."
            )


def _resolved(experiment: Experiment, policy_map: PolicyMap, found: Mapping[str, Mapping[str, Any]]) -> Experiment:
    """Writes each policy's completed algorithm and network back into the settings, unless policies that share them
    differ.
    """
    entries, changes = dict(experiment.entries), {}
    for setting in ("algorithm", "network"):
        shared = [own[setting] for name, own in found.items() if getattr(policy_map.settings[name], setting) is None]
        if shared and all(it == shared[0] for it in shared):
            changes[setting] = shared[0]
        for key, entry in entries.items():
            if getattr(entry, setting) is not None:
                entries[key] = entry.model_copy(update={setting: found[policy_name(key)][setting]})
    if experiment.dataset:
        paths = [str(Path(it).resolve()) if Path(it).exists() else it for it in experiment.dataset.path]
        changes["dataset"] = experiment.dataset.model_copy(update={"path": tuple(paths)})
    return experiment.model_copy(update=changes | {"policies": entries or experiment.policies})


class AgentSpaces(Protocol):
    """The agents of an env or a dataset, and the spaces of each group of them."""

    critic_keys: tuple[str, ...]
    takes_turns: bool

    @property
    def agents(self) -> dict[str, int]: ...

    @property
    def groups(self) -> list[AgentSpec]: ...


class OneAgent:
    """The single agent of a dataset."""

    critic_keys: tuple[str, ...] = ()
    takes_turns = False

    def __init__(self, agent: AgentSpec) -> None:
        self.agents, self.groups = {ONLY_AGENT: 0}, [agent]


def _earlier_policy(path: Path, checkpoint: str | int, name: str, agent: str, spec: AgentSpec, setting: str) -> Policy:
    try:
        if setting == "init_from" and path.suffix == ".zip":
            return load_stable_baselines(path, spec)
        return choose_policy(load_all(path, checkpoint), name, agent, spec)
    except (SettingsError, CheckpointError) as error:
        raise SettingsError(f"{setting}: {str(error).removeprefix('env: ')}") from None


def _prompt_checksums(experiment: Experiment, env: AgentSpaces) -> dict[str, str]:
    # The adapter also knows a file that the user's own function has opened.
    found = {"env": getattr(env, "prompts_checksum", None) or file_checksum(experiment.env, experiment.env_args)}
    if experiment.evaluation and experiment.network.language_model:
        source = experiment.evaluation_source(experiment.evaluation)
        found["evaluation.env"] = file_checksum(source.env, source.arguments)
    return {setting: checksum for setting, checksum in found.items() if checksum}


def resolve(
    experiment: Experiment, env: AgentSpaces, num_envs: int, stored: Mapping[str, Any] | None = None
) -> tuple[Plan, dict[str, Policy]]:
    """Returns the resolved experiment and its policies, on the CPU.

    A resumed run takes its frozen and warm-started policies from `stored`, so it does not need their runs again.
    """
    policy_map, start = PolicyMap(experiment.policies, env.agents), experiment.init_from
    algorithms, policies = _algorithms(experiment, policy_map), {}
    if not stored:
        algorithms = {name: algorithm.for_run(experiment.steps, num_envs) for name, algorithm in algorithms.items()}
    for algorithm in algorithms.values():
        algorithm.check_run(experiment.steps, num_envs)
        if env.takes_turns and algorithm.needs_simultaneous_moves:
            raise SettingsError(
                f"algorithm: {algorithm.label} needs all agents to act in every step, but these take turns. "
                "PPO and DQN do not."
            )
    if experiment.self_play:
        _check_self_play(policy_map, algorithms, Sides(env.agents, experiment.self_play.sides))
    if experiment.dataset and len(algorithms) > 1:
        raise SettingsError(f"dataset: trains one policy, but {', '.join(algorithms)} all learn")
    for name, settings in policy_map.settings.items():
        agent, members = env.groups[policy_map.groups[name]], policy_map.members(name)
        if experiment.network.language_model and not is_text(agent.action_space):
            raise SettingsError(f"network.language_model: needs Text actions, but the env has {agent.action_space}")
        earlier, who = None, (name, next(iter(members)), agent)
        if stored and name in stored and (settings.frozen or start):
            earlier = build_policy(stored[name], trust_code=True)
        elif settings.frozen:
            earlier = _earlier_policy(settings.frozen, "latest", *who, f"policies.{name}.frozen")
        elif settings.learns and start:
            earlier = _earlier_policy(start.path, start.checkpoint, *who, "init_from")
        connectors = experiment.connectors if settings.connectors is None else settings.connectors
        network = settings.network or experiment.network
        if missing := [key for key in env.critic_keys if key not in network.critic_keys]:
            network = network.model_copy(update={"critic_keys": (*network.critic_keys, *missing)})
        design = agent, network, _with_atari_clipping(experiment.env, connectors), members
        if settings.learns and earlier:
            check_policy(experiment, algorithms[name], earlier.spec, num_envs)
            algorithms[name] = adapted(algorithms[name], earlier)
            policies[name] = warm_start_policy(earlier, algorithms[name], *design)
        elif earlier:
            policies[name] = earlier
        elif settings.learns:
            spec = algorithms[name].policy_spec(*design)
            if stored and name in stored:
                spec = spec.with_layers_of(PolicySpec(**stored[name]["spec"]))
            check_policy(experiment, algorithms[name], spec, num_envs)
            policies[name] = new_policy(spec)
    found = {name: {"algorithm": it, "network": policies[name].spec.network} for name, it in algorithms.items()}
    resolved = _resolved(experiment, policy_map, found).model_copy(update={"num_envs": experiment.env and num_envs})
    return Plan(resolved, policy_map, algorithms, num_envs, _prompt_checksums(experiment, env)), policies
