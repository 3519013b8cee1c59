"""Warm start: a run begins with the policy of another run."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from reinforge.algorithms import Algorithm
from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.core.parts import Part
from reinforge.core.schedules import Schedule
from reinforge.language.planning import inherited_model
from reinforge.policy import Network, NetworkPolicy, Policy, PolicySpec
from reinforge.policy.attributes import for_acting
from reinforge.policy.building import new_policy
from reinforge.policy.connectors import REWARD_SHAPERS
from reinforge.policy.networks.continuous import Gaussian
from reinforge.spaces import AgentSpec
from reinforge.storage.loading import load_networks
from reinforge.training.experiment import Experiment

# These settings of a network may differ from those of the policy that it starts from.
_FREE = {"initialization", "window", "distribution", "critic_keys", "critic"}
_LEAST_LOG_STD = -1.5
_FINE_TUNING_RATE = Schedule(start=1e-4, end=0)


def _mismatch(part: str, theirs: object, ours: object) -> SettingsError:
    return SettingsError(f"init_from: {part} is {theirs} in that policy, but {ours} here")


def _setting(network: Network, name: str) -> object:
    """A plain body that was given no norm has none."""
    if name == "norm" and network.body.name == "mlp":
        return network.norm or "none"
    return getattr(network, name)


def _on_inputs(connectors: Sequence[Part]) -> list[Part]:
    return [part for part in connectors if part.name not in REWARD_SHAPERS]


def _input_connectors(policy: NetworkPolicy) -> list[Any]:
    """Returns the policy's built connectors, without those that only shape rewards."""
    pairs = zip(policy.connectors.connectors, policy.spec.connectors, strict=True)
    return [connector for connector, part in pairs if part.name not in REWARD_SHAPERS]


def _written(setting: object) -> object:
    if isinstance(setting, Part):
        return setting.write()
    return setting


def _is_stochastic(policy: NetworkPolicy) -> bool:
    return all(marginal.has_density for marginal in policy.head.by_leaf.values())


def _is_clone(policy: NetworkPolicy) -> bool:
    gaussians = [part for part in policy.head.by_leaf.values() if isinstance(part, Gaussian)]
    is_narrow = any(gaussian.log_std.max() < _LEAST_LOG_STD for gaussian in gaussians)
    learned_from = policy.spec.agent.learned_from
    return is_narrow or (learned_from is not None and not learned_from.is_inherited)


def adapted(algorithm: Algorithm, source: NetworkPolicy) -> Algorithm:
    """Adjusts defaults for a warm start: normalises observations only if the source did, and turns off random warm-up.

    A policy gradient takes smaller steps from a clone, whose weights are large. Settings that the user chose are kept.
    """
    normalized = any(part.name == "normalize" for part in source.spec.connectors)
    wishes: dict[str, Any] = {"normalize_observations": normalized, "random_warmup": False}
    if _is_clone(source) and not (algorithm.offline or algorithm.learns_from_replay):
        wishes["learning_rate"] = _FINE_TUNING_RATE
    known = type(algorithm).model_fields
    return algorithm.with_defaults(**{name: value for name, value in wishes.items() if name in known})


def inherited_network(source: Network, network: Network) -> Network:
    """Returns the network with the source's layers for the settings that it leaves out."""
    return source.model_copy(update={"distribution": None, "critic": None} | network.given)


def with_inherited_model(experiment: Experiment) -> Experiment:
    """Returns the experiment with the language model of the run that it starts from, if that has one.

    It comes before any env is made, since the model decides how many there are.
    """
    start = experiment.init_from
    given = experiment.network.language_model
    if start is None:
        return experiment
    earlier = None
    # Planning names what is wrong with the run. Another library's model is a file.
    with suppress(SettingsError, CheckpointError):
        if not start.path.is_file():
            earlier = load_networks(start.path, start.checkpoint)[0].language_model
    if earlier is None:
        return experiment
    return experiment.changed(network=experiment.network.changed(language_model=inherited_model(earlier, given)))


def warm_start_language(source: Policy, spec: PolicySpec) -> Policy:
    """Returns a language model with the source's weights. With LoRA, it goes on with the same adapter."""
    if not source.spec.network.language_model:
        raise SettingsError("init_from: that run's policy is no language model")
    started = new_policy(spec)
    started.load_snapshot(source.snapshot())
    return started


def warm_start_policy(
    source: NetworkPolicy,
    algorithm: Algorithm,
    agent: AgentSpec,
    network: Network,
    connectors: Sequence[Part],
    agents: Mapping[str, int],
) -> NetworkPolicy:
    """Returns a policy for the algorithm that acts as the source does. Unset settings come from the source."""
    theirs = source.spec
    agent = agent.with_columns(agent.columns or theirs.agent.columns)
    inherited = inherited_network(theirs.network, network)
    if not _on_inputs(connectors):
        connectors = [*_on_inputs(theirs.connectors), *connectors]
    spec = algorithm.policy_spec(agent, inherited, connectors, agents)
    spec = spec.changed(vector=theirs.vector, padded_cnn=theirs.padded_cnn)
    if not (algorithm.fixes_distribution or network.distribution) and _is_stochastic(source):
        spec = spec.changed(distributions=theirs.distributions)

    if spec.distributions == theirs.distributions:
        spec = spec.with_layers_of(theirs)

    for name in type(network).model_fields.keys() - _FREE:
        found = _setting(theirs.network, name)
        wanted = _setting(spec.network, name)
        if found != wanted:
            raise _mismatch(f"network.{name}", _written(found), _written(wanted))
    their_parts = _on_inputs(theirs.connectors)
    our_parts = _on_inputs(spec.connectors)
    if their_parts != our_parts:
        raise _mismatch("connectors", [part.write() for part in their_parts], [part.write() for part in our_parts])
    for leaf, part in spec.distributions.items():
        if theirs.distributions[leaf].name != part.name:
            raise _mismatch(f"the distribution of {leaf}", theirs.distributions[leaf].name, part.name)

    if theirs.team_layers != spec.team_layers:
        raise _mismatch("the number of MAT's team_layers", theirs.team_layers, spec.team_layers)

    started = NetworkPolicy(spec)
    pairs = {name: (part, started.actor_parts[name]) for name, part in source.actor_parts.items()}
    if source.seat_values and started.seat_values and theirs.seats == spec.seats:
        pairs["values"] = source.seat_values, started.seat_values
    for index, pair in enumerate(zip(_input_connectors(source), _input_connectors(started), strict=True)):
        pairs[f"connector {index}"] = pair
    for name, (giver, taker) in pairs.items():
        try:
            taker.load_state_dict(giver.state_dict())
        except RuntimeError as error:
            raise SettingsError(f"init_from: the {name} does not fit: {' '.join(str(error).split())}") from None
    started.load_attributes(for_acting(source.snapshot()))
    _set_deviations(started, network.distribution, may_widen=_is_clone(source) and not algorithm.offline)
    return started


@torch.no_grad()
def _set_deviations(policy: NetworkPolicy, given: Part | None, may_widen: bool) -> None:
    """Applies a `log_std` that the user gave. Otherwise it widens a Gaussian that is too narrow to learn from.

    The clone of a deterministic controller has almost no deviation. The smallest change of its mean then makes the
    actions that it took impossible, and a policy gradient tears it apart.
    """
    chosen = given.settings.get("log_std") if given else None
    for distribution in policy.head.by_leaf.values():
        if isinstance(distribution, Gaussian) and chosen is not None:
            distribution.log_std.fill_(chosen)
        elif isinstance(distribution, Gaussian) and may_widen:
            distribution.log_std.clamp_(min=_LEAST_LOG_STD)
