"""Settles an experiment's policies and remaining defaults, once the env's agents and spaces are known."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from reinforge.algorithms import Algorithm
from reinforge.algorithms.task_defaults import Task, for_task, network_for
from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.core.parts import Part
from reinforge.envs import EnvInfo
from reinforge.envs.gym.atari import is_atari
from reinforge.language import planning as language
from reinforge.language.conversations import Conversations
from reinforge.language.envs.prompts import file_checksum
from reinforge.multiagent.contestant import choose_policy
from reinforge.multiagent.policy_map import PolicyMap
from reinforge.multiagent.sides import Sides
from reinforge.policy import Network, NetworkPolicy, Policy, PolicySpec
from reinforge.policy.building import new_policy
from reinforge.policy.connectors import REWARD_SHAPERS
from reinforge.spaces import AgentSpec
from reinforge.storage.loading import load_all
from reinforge.storage.policies import build_policy
from reinforge.storage.stable_baselines import load_stable_baselines
from reinforge.training.experiment import Experiment
from reinforge.training.plan.boards import for_board, with_one_policy
from reinforge.training.plan.plan import Plan
from reinforge.training.plan.sizing import check_policy
from reinforge.training.plan.teaching import for_student, network_for_student
from reinforge.training.plan.warm_start import adapted, inherited_network, warm_start_language, warm_start_policy


def _with_atari_clipping(env: object, connectors: tuple[Part, ...]) -> tuple[Part, ...]:
    """Adds Atari's standard reward clipping. It is a connector and no wrapper, so that the logged score stays
    unclipped.
    """
    if is_atari(env) and not any(part.name in REWARD_SHAPERS for part in connectors):
        return (*connectors, Part("connector", "clip_reward"))
    return connectors


def _algorithms(experiment: Experiment, policy_map: PolicyMap) -> dict[str, Algorithm]:
    """Returns the algorithm of each policy that learns."""
    learning = {name: settings for name, settings in policy_map.settings.items() if settings.learns}
    if not learning:
        raise SettingsError("policies: none of them learns")
    for shared in ("algorithm", "network", "connectors"):
        if all(getattr(settings, shared) is not None for settings in learning.values()):
            experiment.refuse_changed([shared], "is not used, since every policy has its own")
    algorithms = {
        name: language.for_network(settings.algorithm or experiment.algorithm, experiment.network)
        for name, settings in learning.items()
    }
    if experiment.cluster and experiment.cluster.asynchronous:
        for algorithm in algorithms.values():
            if not algorithm.takes_stale_rows:
                problem = f"{algorithm.label} needs rollouts of its present weights. APPO, IMPALA, DQN and SAC do not."
                raise SettingsError(f"cluster.asynchronous: {problem}")
    return algorithms


def _rollout_length(algorithms: Mapping[str, Algorithm], tasks: Mapping[str, Task]) -> int:
    """Returns one length for all policies, since they collect together.

    A length that the user chose wins. Otherwise it is the longest that an on-policy algorithm wants.
    """
    chosen = {
        algorithm.rollout_length for algorithm in algorithms.values() if "rollout_length" in algorithm.model_fields_set
    }
    if len(chosen) > 1:
        raise SettingsError(f"policies: all collect the same rollouts, but rollout_length is {sorted(chosen)}")
    if chosen:
        return chosen.pop()
    suited = [for_task(algorithm, tasks[name]) for name, algorithm in algorithms.items()]
    on_policy = [algorithm for algorithm in suited if not algorithm.learns_from_replay]
    return max(algorithm.rollout_length for algorithm in on_policy or suited)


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


def _earlier_policy(
    path: Path, checkpoint: str | int | None, name: str, agent: str, spec: AgentSpec, setting: str
) -> Policy:
    try:
        if setting == "init_from" and path.suffix == ".zip":
            return load_stable_baselines(path, spec)
        return choose_policy(load_all(path, checkpoint), name, agent, spec)
    except (SettingsError, CheckpointError) as error:
        raise SettingsError(f"{setting}: {str(error).removeprefix('env: ')}") from None


def _data_checksums(experiment: Experiment, env: EnvInfo) -> dict[str, str]:
    found = {"env": env.data_checksum}
    if experiment.evaluation and experiment.env:
        source = experiment.evaluation_source(experiment.evaluation)
        found["evaluation.env"] = file_checksum(source.env, source.arguments)
    return {setting: checksum for setting, checksum in found.items() if checksum}


def _refuse_misfits(
    experiment: Experiment, env: EnvInfo, policy_map: PolicyMap, algorithms: dict[str, Algorithm]
) -> None:
    for algorithm in algorithms.values():
        algorithm.check_run(experiment.steps, env.num_envs)
        if env.takes_turns and algorithm.needs_simultaneous_moves:
            raise SettingsError(
                f"algorithm: {algorithm.label} needs all agents to act in every step, but these take turns. "
                "PPO and DQN do not."
            )
    if experiment.self_play:
        _check_self_play(policy_map, algorithms, Sides(env.agents, experiment.self_play.sides))
    if experiment.dataset and len(algorithms) > 1:
        raise SettingsError(f"dataset: trains one policy, but {', '.join(algorithms)} all learn")


class _PolicyPlanner:
    """Makes the policies of a run, on the CPU. One that resumes has them in `stored`, and needs no other run again."""

    def __init__(self, experiment: Experiment, env: EnvInfo, policy_map: PolicyMap, stored: Mapping[str, Any]) -> None:
        self._experiment = experiment
        self._env = env
        self._map = policy_map
        self._stored = stored
        self.earlier = {name: self._load_earlier(name) for name in policy_map.settings}
        """The policy that each entry is frozen to or starts from, or None."""

    def _agent(self, name: str) -> AgentSpec:
        return self._env.groups[self._map.groups[name]]

    def _agent_with_history(self, name: str) -> AgentSpec:
        """Adds the dataset that the policy has learned from before, which an estimate must leave out."""
        earlier = self.earlier[name]
        learned_from = None
        if earlier is not None:
            learned_from = earlier.spec.agent.learned_from
        elif name in self._stored:
            learned_from = PolicySpec(**self._stored[name]["spec"]).agent.learned_from
        if learned_from is None:
            return self._agent(name)
        return self._agent(name).changed(learned_from=learned_from.inherited())

    def _load_earlier(self, name: str) -> Policy | None:
        settings = self._map.settings[name]
        start = self._experiment.init_from
        if name in self._stored and (settings.frozen or start):
            return build_policy(self._stored[name], trust_code=True)
        who = name, next(iter(self._map.members(name))), self._agent(name)
        if settings.frozen:
            return _earlier_policy(settings.frozen, None, *who, f"policies.{name}.frozen")
        if settings.learns and start:
            return _earlier_policy(start.path, start.checkpoint, *who, "init_from")
        return None

    def _network(self, name: str) -> Network:
        network = self._map.settings[name].network or self._experiment.network
        missing = [key for key in self._env.critic_keys if key not in network.critic_keys]
        if missing:
            return network.changed(critic_keys=(*network.critic_keys, *missing))
        return network

    def _inherited_network(self, name: str) -> Network:
        earlier = self.earlier[name]
        if earlier is None or earlier.spec.network.language_model:
            return self._network(name)
        return inherited_network(earlier.spec.network, self._network(name))

    def task(self, name: str) -> Task:
        """Returns the task of a policy's algorithm. Policies that share their settings also share the defaults."""
        entries = self._map.settings
        if entries[name].algorithm is None:
            names = [other for other, entry in entries.items() if entry.learns and entry.algorithm is None]
        else:
            names = [name]
        policies = [(self._agent(other), self._inherited_network(other)) for other in names]
        return Task(policies, self._env.num_envs, self._experiment.steps)

    def learning(self, name: str, algorithm: Algorithm) -> tuple[Algorithm, Policy]:
        """Returns a policy for the algorithm to train, and the algorithm with the defaults that suit both."""
        experiment = self._experiment
        agent = self._agent_with_history(name)
        network = self._network(name)
        members = self._map.members(name)
        connectors = self._map.settings[name].connectors
        if connectors is None:
            connectors = experiment.connectors
        connectors = _with_atari_clipping(experiment.env, connectors)

        earlier = self.earlier[name]
        if earlier is None:
            algorithm, network = for_board(algorithm, agent, network, self._env)
        if experiment.teacher is not None:
            algorithm = for_student(algorithm)
        if experiment.teacher is not None and earlier is None:
            network = network_for_student(algorithm, agent, network)
        if earlier is not None and network.language_model:
            return algorithm, warm_start_language(earlier, algorithm.policy_spec(agent, network, connectors, members))
        if earlier is not None:
            assert isinstance(earlier, NetworkPolicy)
            if earlier.spec.world_model or algorithm.layer_design.get("world_model"):
                raise SettingsError(
                    "init_from: a world model is more than its policy, and fits no other network. Fork Dreamer's run "
                    "to go on with it, or give a run as the `teacher` of PPO or SAC."
                )
            # The start's defaults come first, so that they win over the task's.
            algorithm = for_task(adapted(algorithm, earlier), self.task(name))
            check_policy(experiment, algorithm, earlier.spec, self._env.num_envs)
            return algorithm, warm_start_policy(earlier, algorithm, agent, network, connectors, members)

        algorithm = for_task(algorithm, self.task(name))
        if name in self._stored:
            saved = PolicySpec(**self._stored[name]["spec"])
            spec = algorithm.policy_spec(agent, _as_trained(network, saved.network), connectors, members)
            spec = spec.with_layers_of(saved)
        else:
            spec = algorithm.policy_spec(agent, network_for(algorithm, agent, network), connectors, members)
        check_policy(experiment, algorithm, spec, self._env.num_envs)
        return algorithm, new_policy(spec)


def _as_trained(network: Network, trained: Network) -> Network:
    """Returns the network with the defaults that its task gave it. A config lacks them if its policies' differ."""
    names = [name for name in ("activation", "distribution") if getattr(network, name) is None]
    return network.changed(**{name: getattr(trained, name) for name in names})


def make_plan(experiment: Experiment, env: EnvInfo, stored: Mapping[str, Any] | None = None) -> Plan:
    """Fills in the defaults that depend on the env, and makes the policies.

    `env` describes all the run's envs together, or its dataset. On resuming, `stored` is the checkpoint's policies.
    """
    experiment = with_one_policy(experiment, env)
    policy_map = PolicyMap(experiment.policies, env.agents)
    algorithms = _algorithms(experiment, policy_map)
    planner = _PolicyPlanner(experiment, env, policy_map, stored or {})
    length = _rollout_length(algorithms, {name: planner.task(name) for name in algorithms})
    algorithms = {name: algorithm.changed(rollout_length=length) for name, algorithm in algorithms.items()}
    if not stored:
        algorithms = {name: algorithm.for_run(experiment.steps, env.num_envs) for name, algorithm in algorithms.items()}
    _refuse_misfits(experiment, env, policy_map, algorithms)
    policies: dict[str, Policy] = {}
    for name, earlier in planner.earlier.items():
        if name in algorithms:
            algorithms[name], policies[name] = planner.learning(name, algorithms[name])
        elif earlier is not None:
            policies[name] = earlier
    return Plan(experiment, env, policy_map, algorithms, policies, _data_checksums(experiment, env))


def plan_with_conversations(experiment: Experiment, env: EnvInfo | None, stored: Mapping[str, Any] | None) -> Plan:
    """Plans a language model's cloning. Its dataset is read, and so checked, before the model is loaded."""
    assert experiment.dataset is not None
    conversations = Conversations.read(experiment.dataset, experiment.seed)
    plan = make_plan(experiment, env or EnvInfo(experiment.total_envs, [conversations.agent]), stored)
    checksums = plan.data_checksums | {"dataset": conversations.checksum}
    return replace(plan, conversations=conversations, data_checksums=checksums)


def for_whole_run(experiment: Experiment, env: EnvInfo) -> EnvInfo:
    """Returns the description of all the run's envs, given that of an adapter that may have only some of them."""
    if not env.sets_num_envs:
        return replace(env, num_envs=experiment.total_envs)
    total = env.num_envs * max(experiment.runners, 1)
    if experiment.num_envs not in (None, total):
        raise SettingsError(
            f"num_envs: is {experiment.num_envs}, but the vector env brings {total}. Leave num_envs out."
        )
    return replace(env, num_envs=total)
