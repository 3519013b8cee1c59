"""Tries an env with an untrained policy, and reports in plain words."""

from contextlib import closing

import numpy as np
import torch
from gymnasium.spaces import Box

from reinforge.checking.report import Report
from reinforge.contract import AgentSpec
from reinforge.envs import Adapter
from reinforge.envs.adapter import same_rows
from reinforge.errors import EnvError, SettingsError
from reinforge.experiment import Experiment
from reinforge.global_randomness import GlobalRandomness
from reinforge.league.lineup import DEFAULT_POLICY
from reinforge.policy import Policy
from reinforge.runner import Rollout
from reinforge.stages.collector import Collector
from reinforge.stages.plan import make_plan
from reinforge.table import Table

_MASK_PLACES = {
    None: "none found in the observation, in info, or as an action_masks() method",
    "observation": "in the observation",
    "info": "in info",
    "method": "from action_masks()",
}


def _describe(name: str, policy: Policy) -> list[str]:
    spec, agent, network = policy.spec, policy.spec.agent, policy.spec.network
    size = sum(parameter.numel() for part in (policy.body, policy.head) for parameter in part.parameters())
    lines = [f"Policy '{name}', with {size:,} parameters in its actor"]
    if len(spec.agents) > 1 or name != DEFAULT_POLICY:
        lines.append(f"  agents: {', '.join(spec.agents)}")
    encodings = policy.body.encoder.describe()
    inputs = policy.connectors.spaces | spec.actor_spaces
    lines += [f"  input {key}: {space} -> {encodings[key]}" for key, space in inputs.items()]
    lines += [f"  input {key}: {space} -> the critic only" for key, space in spec.critic_spaces.items()]
    lines.append(f"  connectors: {', '.join(part.name for part in spec.connectors) or 'none'}")
    hidden = f"{list(network.hidden)}, {network.activation}" if network.hidden else "none"
    lines.append(f"  hidden layers after {policy.body.encoder.size} features: {hidden}")
    lines.append(f"  memory: {network.memory.name + f', {policy.body.size} wide' if network.memory else 'none'}")
    lines += [f"  {leaf.name}: {leaf.space} <- {spec.distributions[leaf.name].name}" for leaf in agent.action_leaves]
    lines.append(f"  action mask: {_MASK_PLACES[agent.mask]}" + (f", {agent.mask_size} slots" if agent.mask else ""))
    return lines


def _open(experiment: Experiment) -> Adapter:
    return experiment.source(training=True).open(experiment.num_envs or 1, experiment.seed)


def _play(experiment: Experiment, env: Adapter, steps: int) -> Rollout:
    """The same policy each time, without connectors, so that the tables hold what the env gave."""
    torch.default_generator.manual_seed(0)
    entries = {key: it.model_copy(update={"connectors": None}) for key, it in experiment.entries.items()}
    plain = experiment.model_copy(update={"connectors": (), "policies": entries or experiment.policies})
    return Collector(*make_plan(plain, env, env.worlds), env, experiment.seed).runner.collect(steps)


def _inspect_table(agent: AgentSpec, table: Table, report: Report) -> None:
    for leaf in agent.observation_leaves:
        values = table[leaf.name]
        if isinstance(leaf.space, Box) and (outside := (values < leaf.space.low) | (values > leaf.space.high)).any():
            row, *position = np.argwhere(outside)[0].tolist()
            low, high, value = (it[tuple(position)] for it in (leaf.space.low, leaf.space.high, values[row]))
            report.problems.append(
                f"{leaf.name}{position or ''} was {value:g}, outside its declared bounds [{low:g}, {high:g}]."
            )
    rewards = table["reward"][table["next"][table.trainable]]
    if len(rewards) and not rewards.any():
        report.notes.append("Every reward was 0. If rewards are this sparse, the policy may never find one.")


def _inspect(experiment: Experiment, steps: int, report: Report) -> None:
    with GlobalRandomness(1), closing(_open(experiment)) as env:
        policies = make_plan(experiment, env, env.worlds)[1]
        report.description += [line for it in policies.items() for line in _describe(*it)]
        rollout = _play(experiment, env, steps)
        for reader in env.readers:
            for name, (found, declared) in reader.casts.items():
                report.notes.append(f"{name} is {found}, but its space declares {declared}. It is converted.")
    for name, table in rollout.tables.items():
        _inspect_table(policies[name].spec.agent, table, report)
    if not rollout.episodes:
        report.notes.append(f"No episode ended in {steps:,} steps. Evaluation needs them to end: add a TimeLimit.")

    # Other global random numbers than before show up an env that draws on them.
    with GlobalRandomness(2), closing(_open(experiment)) as env:
        again = _play(experiment, env, steps).tables
    if not all(name in again and same_rows(it.columns, again[name].columns) for name, it in rollout.tables.items()):
        report.problems.append(
            "The same seed and actions gave different episodes, so a run cannot be resumed exactly. "
            "Call super().reset(seed=seed) in reset, and draw all random numbers from self.np_random."
        )


def check(experiment: Experiment, steps: int) -> Report:
    if experiment.algorithm.offline:
        raise SettingsError(f"algorithm: {experiment.algorithm.label} steps no env. Check the env by itself.")
    report = Report()
    try:
        _inspect(experiment, steps, report)
    except EnvError as error:
        report.problems.append(f"{error} Training would stop here.")
    return report
