"""The base class of algorithms. It has the common settings, and chooses a policy that suits the algorithm."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

from gymnasium import spaces
from pydantic import BeforeValidator, PlainSerializer, PlainValidator, model_validator

from reinforge.algorithms.common.curiosity import AnyCuriosity
from reinforge.core.errors import SettingsError
from reinforge.core.parts import ExplorationPart, LossPart, Part
from reinforge.core.registry import find, name_of
from reinforge.core.schedules import Rate
from reinforge.core.settings import Count, Fraction, InvalidSettings, Positive, Settings, listed, under
from reinforge.learner import Learner, Objective, RewardModel
from reinforge.learner.optimizers import AnyOptimizer
from reinforge.policy import Network, NetworkPolicy, PolicySpec
from reinforge.policy.connectors import REWARD_SHAPERS
from reinforge.policy.exploration import Exploration
from reinforge.policy.networks.continuous import Deterministic
from reinforge.policy.networks.distributions import Distribution
from reinforge.policy.networks.hidden import check_body, is_built_in, takes_widths
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Items, Leaf, Simplex, choices, is_text


class Algorithm(Settings):
    """The settings of an algorithm. A subclass adds its own as fields, and returns its `Objective` from `build`."""

    default_num_envs: ClassVar[int] = 8
    default_network: ClassVar[dict[str, Any]] = {
        "hidden": (64, 64),
        "activation": "tanh",
        "initialization": "orthogonal",
    }

    reads_dataset: ClassVar[bool] = False
    offline: ClassVar[bool] = False
    """Whether it learns from the dataset alone, without stepping an env."""
    reads_rewards: ClassVar[bool] = True
    searches: ClassVar[bool] = False
    """Whether it acts by a search in copies of the env, and so plays all the seats of a game itself."""
    takes_teacher: ClassVar[bool] = False
    takes_constraints: ClassVar[bool] = False
    takes_demonstrations: ClassVar[bool] = False
    """Whether it can mix a dataset's steps with those of the env."""
    takes_stale_rows: ClassVar[bool] = False
    """Whether it can learn from rollouts that older weights collected, as asynchronous training needs."""
    learns_from_replay: ClassVar[bool] = False
    """Whether it keeps its rows in a replay buffer, and so does not mind another policy's longer rollouts."""
    needs_simultaneous_moves: ClassVar[bool] = False
    """Whether all living agents must act in every step."""
    ranks_by_validation_loss: ClassVar[bool] = False
    """Whether a lower validation loss means a better policy, so that a sweep can do without an env."""
    settled_by_training: ClassVar[tuple[str, ...]] = ()
    """The settings that only give learned state its start or its meaning, so that a fork cannot change them."""
    has_critic: ClassVar[bool] = True
    """Whether it has a critic that `network.critic` can describe."""
    finds_reward_unit: ClassVar[bool] = False
    """Whether very large or very small rewards are brought near 1, even without `scale_rewards`."""
    fixes_distribution: ClassVar[bool] = False
    """Whether its losses rely on `distribution_for`, so that `network.distribution` does not apply."""

    learning_rate: Rate = 3e-4
    """The learning rate of the optimiser."""
    optimizer: AnyOptimizer = Part("optimizer", "adam")
    """`adam`, `adamw`, `rmsprop`, `sgd`, `laprop` or a class of `torch.optim`, alone or as `{name: ..., eps: ...}`."""
    losses: Annotated[tuple[LossPart, ...], BeforeValidator(listed)] = ()
    """`smooth` or your own losses, which are added to the loss that trains the policy."""
    gamma: Fraction = 0.99
    """The discount factor, applied at each of an agent's own steps."""
    rollout_length: Count = 256
    """The number of steps that each env takes between updates."""
    minibatch_size: Count = 64
    """The number of rows in one gradient step. With memory, the padding of sequences counts too."""
    max_grad_norm: Positive | None = 0.5
    """A gradient with a larger norm is scaled down to this norm."""
    exploration: ExplorationPart = Part("exploration", "sample")
    """How actions are chosen during training."""
    normalize_observations: bool = True
    """Whether to standardise observations by running statistics. This adds the `normalize` connector."""
    scale_rewards: bool = True
    """Whether to divide rewards by the deviation of returns. This adds the `scale_reward` connector, unless
    `connectors` lists it or `clip_reward`.
    """
    curiosity: AnyCuriosity = None
    """An intrinsic reward for novelty: `rnd`, `icm`, or `{name: ..., coef: ...}`."""

    @model_validator(mode="after")
    def _has_built_in_settings(self) -> Self:
        """The learner reads these two, so a subclass must not declare them as something else."""
        problem = "is a built-in setting, so give your algorithm's own another name"
        if not isinstance(self.optimizer, Part):
            raise InvalidSettings.at("optimizer", problem)
        if not all(isinstance(loss, Part) for loss in listed(self.losses)):
            raise InvalidSettings.at("losses", problem)
        return self

    def build(self, learner: Learner) -> Objective[Any]:
        """Returns the objective that trains `learner.policy`. A subclass must define it."""
        raise NotImplementedError

    def build_reward_model(self, learner: Learner) -> RewardModel:
        if self.curiosity:
            return self.curiosity.build(learner)
        return RewardModel(learner)

    def build_exploration(self, policy: NetworkPolicy) -> Exploration:
        # A tensor that stayed on the host would go into a CUDA graph as a constant.
        with under("algorithm"), policy.device:
            exploration = self.exploration.build(policy)
        if not isinstance(exploration, Exploration):
            raise SettingsError(f"algorithm.exploration: {self.exploration.name} should subclass reinforge.Exploration")
        return exploration

    @property
    def envs_per_group(self) -> int:
        """The number of envs in a row that are reset with the same seed, and whose rows go to the same learner."""
        return 1

    def check_agent(self, agent: AgentSpec) -> None:
        """Raises if the algorithm cannot learn with this agent's spaces."""

    def check_network(self, network: Network) -> None:
        """Raises if a setting does not apply with this network."""

    def for_run(self, steps: int, num_envs: int) -> Self:
        """Returns these settings with the defaults that suit a new run of this size."""
        return self

    def check_run(self, steps: int, num_envs: int) -> None:
        """Raises if a setting does not fit a run of this size."""
        if self.exploration.settings.get("spread") and num_envs < 2:
            raise SettingsError("algorithm.exploration.spread: needs several envs. Raise num_envs.")

    def misfit(self, leaf: Leaf, wanted: str) -> SettingsError:
        if choices(leaf.space):
            able = "DQN, SAC and PPO"
        elif Deterministic.fits(leaf.space):
            able = "SAC, TD3 and PPO"
        else:
            able = "PPO"
        return SettingsError(
            f"algorithm: {self.label} needs {wanted}, but {leaf.name} is {leaf.space}. {able} can use it."
        )

    def require_density(self, policy: NetworkPolicy) -> None:
        for name, marginal in policy.head.by_leaf.items():
            if not marginal.has_density:
                raise SettingsError(
                    f"network.distribution: {self.label} needs probabilities, which "
                    f"{policy.spec.distributions[name].name} does not give. TD3 trains a deterministic policy."
                )

    @property
    def trains_agents_as_team(self) -> bool:
        """Whether the agents that share its policy learn together, and so must be on one side."""
        return False

    @property
    def layer_design(self) -> Mapping[str, Any]:
        """The fields of `PolicySpec` that say which layers are noisy, and which further layers there are."""
        return {}

    def distribution_for(self, leaf: Leaf) -> Part:
        """Returns the default distribution for one leaf of the action space."""
        if choices(leaf.space):
            return Part("distribution", "bernoulli" if isinstance(leaf.space, spaces.MultiBinary) else "categorical")
        return Part("distribution", "dirichlet" if isinstance(leaf.space, Simplex) else "gaussian")

    def has_critic_body(self, agent: AgentSpec, network: Network) -> bool:
        """Whether the critic gets a body of its own, which the policy then holds and saves."""
        return False

    @property
    def reads_state(self) -> bool:
        """Whether it needs the env's global state, as a central critic or a mixer does."""
        return False

    @property
    def her_settings(self) -> Any:
        """Its setting `her`, which a user's algorithm may have too, or None."""
        return getattr(self, "her", None)

    def policy_spec(
        self, agent: AgentSpec, network: Network, connectors: Sequence[Part], agents: Mapping[str, int] | None = None
    ) -> PolicySpec:
        if is_text(agent.action_space):
            raise SettingsError("network.language_model: is required, as the env's actions are text")
        if agent.state_space is not None and not self.reads_state:
            agent = agent.with_state(None)
        self.check_agent(agent)
        if self.trains_agents_as_team and len(agents or {}) < 2:
            raise SettingsError(
                f"algorithm: {self.label} needs several agents that share a policy, to train them as a team"
            )
        network = self._with_head(agent, network)
        if network.critic and not self.has_critic:
            raise SettingsError(f"network.critic: {self.label} has no critic apart from the policy's own network")
        network = self.with_default_layers(agent, network)
        check_body(network)
        with under("algorithm"):
            self.check_network(network)
        named = {part.name for part in connectors}
        connectors = list(connectors)
        if self.normalize_observations and "normalize" not in named:
            # A user's encoder may expect integers, as tokens or pixels, so those are not normalised.
            connectors.append(Part("connector", "normalize", {"integers": False} if network.encoder else {}))
        if self.scale_rewards and not named & REWARD_SHAPERS:
            connectors.append(Part("connector", "scale_reward"))
        design = dict(self.layer_design)
        if network.pointers:
            # A pointer's scores come from the items, so its advantages need no stream of their own.
            design["streams"] = False
        spec = PolicySpec(
            agent=agent,
            network=network,
            connectors=tuple(connectors),
            distributions=self._distributions(agent, network.distribution),
            critic=self.has_critic_body(agent, network),
            agents=dict(agents or {}),
            padded_cnn=True,
            gamma=self.gamma,
            **design,
        )
        if not any(isinstance(space, Items) for space in (spec.actor_spaces | spec.critic_spaces).values()):
            with under("network"):
                network.refuse_changed(["item_size", "item_layers"], "applies only with a set, a graph or a text")
        return spec

    def _defaults(self, agent: AgentSpec, network: Network) -> dict[str, Any]:
        """Returns the algorithm's values for the settings that one network leaves out."""
        defaults = dict(self.default_network)
        has_images = network.sees_images(agent)
        if network.encoder:
            # After an encoder, hidden layers are needed only to hold a norm that the algorithm relies on.
            is_encoded = not defaults.get("norm")
        else:
            is_encoded = has_images
        if (is_encoded and network.body.name == "mlp") or not takes_widths(network):
            defaults["hidden"] = ()
        if not is_built_in(network):
            defaults["norm"] = None
        return {key: value for key, value in defaults.items() if getattr(network, key) is None}

    def with_default_layers(self, agent: AgentSpec, network: Network) -> Network:
        """Returns the network with the algorithm's values for the settings that it and its critic leave out."""
        filled = network.model_copy(update=self._defaults(agent, network))
        if network.critic and "body" in network.critic.model_fields_set:
            # A critic with another kind of body must not inherit the defaults that suit the actor's.
            critic = network.for_critic()
            own = self._defaults(agent, critic)
            if not is_built_in(critic) and not critic.norm:
                own["norm"] = "none"
            filled = filled.model_copy(update={"critic": network.critic.model_copy(update=own)})
        has_cnn = network.sees_images(agent) and not network.encoder
        has_layers = filled.hidden or has_cnn or network.critic
        if network.norm not in (None, "none") and is_built_in(network) and not has_layers:
            raise SettingsError("network.norm: there is no hidden layer to normalise")
        return filled

    def _with_head(self, agent: AgentSpec, network: Network) -> Network:
        """Refuses a head that the losses cannot train, and turns on `autoregressive` for a mask that needs it."""
        if self.fixes_distribution and (network.head or network.autoregressive or agent.dependent_masks):
            if network.head:
                cause = "network.head"
            elif network.autoregressive:
                cause = "network.autoregressive"
            else:
                cause = "env: its mask depends on earlier choices"
            raise SettingsError(f"{cause}: {self.label} needs an action whose parts are independent. PPO does not.")
        if agent.dependent_masks and not network.head:
            return network.model_copy(update={"autoregressive": True})
        return network

    def _distributions(self, agent: AgentSpec, chosen: Part | None) -> dict[str, Part]:
        if chosen is None:
            return {leaf.name: self.distribution_for(leaf) for leaf in agent.action_leaves}
        if self.fixes_distribution:
            raise SettingsError(f"network.distribution: {self.label} chooses its own. PPO takes {chosen.name}.")
        marginal = find("distribution", chosen.name)
        if not inspect.isclass(marginal) or not issubclass(marginal, Distribution):
            raise SettingsError(f"network.distribution: {chosen.name} should be a subclass of reinforge.Distribution")
        if not any(marginal.fits(leaf.space) for leaf in agent.action_leaves):
            raise SettingsError(f"network.distribution: {chosen.name} fits no part of {agent.action_space}")
        return {
            leaf.name: chosen if marginal.fits(leaf.space) else self.distribution_for(leaf)
            for leaf in agent.action_leaves
        }

    def as_group(self) -> dict[str, Any]:
        return {"name": type(self), **self.given}

    def changed(self, **changes: Any) -> Self:
        """Returns a copy with these values. It is not validated, as a user's validator may not bear a second run."""
        return self.model_copy(update=changes)

    @property
    def label(self) -> str:
        return type(self).__name__


def algorithm_class(name: Any) -> type[Algorithm]:
    """Returns the algorithm class that a registered name, a `module:name` or a class stands for."""
    if isinstance(name, str):
        found = find("algorithm", name if ":" in name else name.lower())
    else:
        found = name
    if not inspect.isclass(found) or not issubclass(found, Algorithm):
        raise SettingsError(f"algorithm: should be a name, {{name: ..., setting: value}} or an Algorithm, not {name!r}")
    return found


def _read(given: Any) -> Algorithm:
    if isinstance(given, Algorithm):
        return given
    settings = dict(given) if isinstance(given, Mapping) else {"name": given}
    return algorithm_class(settings.pop("name", "ppo"))(**{str(key): value for key, value in settings.items()})


def _write(algorithm: Algorithm) -> dict[str, Any]:
    return {"name": name_of("algorithm", type(algorithm)), **algorithm.model_dump(mode="json")}


AnyAlgorithm = Annotated[Algorithm, PlainValidator(_read), PlainSerializer(_write)]
