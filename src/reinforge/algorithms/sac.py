"""Soft Actor-Critic (Haarnoja et al. 2018), with discrete actions as in Christodoulou 2019."""

import math
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import BeforeValidator, model_validator
from torch import Tensor, nn

from reinforge.algorithms.common.cost_critics import CostCritics, advantage_size
from reinforge.algorithms.common.critics import Target
from reinforge.algorithms.common.imitation import Apprenticeship, imitation_loss, label_columns
from reinforge.algorithms.common.off_policy import OffPolicy
from reinforge.algorithms.common.sampling import Bootstrapping, ReplayObjective
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.core.registry import register
from reinforge.core.schedules import Rate
from reinforge.core.settings import Count, Positive
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.learner.batch import Batch
from reinforge.learner.minimizer import Minimizer
from reinforge.policy.critics import Critics
from reinforge.policy.networks.continuous import SquashedGaussian
from reinforge.policy.networks.distributions import Choice, is_legal
from reinforge.policy.networks.joint import ActionDistribution, total
from reinforge.policy.policy import DeployedCritic
from reinforge.policy.values import action_critic
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Leaf, choices
from reinforge.spaces.step_infos import SPENT

_DISCRETE_ENTROPY_SHARE = 0.3
_COST_TAU = 0.005


def _not_auto(given: Any) -> Any:
    if isinstance(given, str) and given.startswith("auto"):
        raise ValueError("is learned if you leave it out. `initial_temperature` sets where it starts")
    return given


def _none_for_auto(given: Any) -> Any:
    return None if given == "auto" else given


class SoftActorCritic(Bootstrapping):
    """The settings of an actor that maximises its critics' values plus its own entropy."""

    settled_by_training: ClassVar[tuple[str, ...]] = ("initial_temperature",)
    takes_discrete: ClassVar[bool] = True

    learning_rate: Rate = 1e-3
    critics: Count = 2
    """The number of critics. Taking the lowest of their values counters overestimation."""
    entropy_coef: Annotated[Rate | None, BeforeValidator(_not_auto)] = None
    """A fixed temperature. Default: the temperature is learned, so that the entropy meets its target."""
    target_entropy: Annotated[float | None, BeforeValidator(_none_for_auto)] = None
    """The entropy that the learned temperature aims for. Default: -1 for each continuous element, and for a discrete
    one 0.3 of the largest entropy that its mask allows.
    """
    initial_temperature: Positive = 1.0
    """The value at which the learned temperature starts."""

    @model_validator(mode="after")
    def _one_temperature(self) -> Self:
        if self.entropy_coef is not None:
            self.refuse_changed(["target_entropy", "initial_temperature"], "does not apply with a fixed entropy_coef")
        return self

    def distribution_for(self, leaf: Leaf) -> Part:
        if self.takes_discrete and choices(leaf.space):
            return super().distribution_for(leaf)
        if not SquashedGaussian.fits(leaf.space):
            wanted = "a Box with both bounds"
            if self.takes_discrete:
                wanted = f"discrete actions, or {wanted}"
            raise self.misfit(leaf, wanted)
        return Part("distribution", "squashed_gaussian")

    def check_agent(self, agent: AgentSpec) -> None:
        refuse_hybrid(self.label, agent)


def refuse_hybrid(label: str, agent: AgentSpec) -> None:
    """Raises if the action has both discrete and continuous leaves. `label` names the algorithm."""
    if len({choices(leaf.space) is None for leaf in agent.action_leaves}) > 1:
        raise SettingsError(f"algorithm: {label} cannot mix discrete and continuous actions. PPO and BC can.")


@register("algorithm", "sac")
class SAC(SoftActorCritic, OffPolicy):
    """Soft actor-critic. It learns from replay a policy that maximises its return plus its entropy."""

    takes_teacher: ClassVar[bool] = True
    takes_constraints: ClassVar[bool] = True

    rollout_length: Count = 256

    def build(self, learner: Learner) -> "SACObjective":
        return SACObjective(self, learner)


class SACObjective(ReplayObjective):
    """Takes one step of the critics and then one of the actor and the temperature, on each minibatch."""

    backs_up_entropy = True
    has_target = True
    policy_delay = 1

    def __init__(self, settings: SoftActorCritic, learner: Learner, outputs: int = 1) -> None:
        policy = learner.policy
        demands = learner.demands
        columns = label_columns(policy) if demands.lessons else []
        if demands.costs:
            columns.append(SPENT)
        super().__init__(learner, settings.source(learner, columns), settings.minibatch_size)
        self._target_entropy = settings.target_entropy
        self.discrete = isinstance(next(iter(policy.head.by_leaf.values())), Choice)
        self.critics = Critics(policy, settings.critics, outputs)
        if self.has_target:
            self.target = Target(self.critics, settings.tau, settings.target_update_every)
        self.log_temperature = nn.ParameterList([torch.tensor(math.log(settings.initial_temperature))])
        self._fixed: Tensor | None = None
        if settings.entropy_coef is not None:
            self._fixed = learner.schedule("temperature", settings.entropy_coef)
        rate = settings.learning_rate
        norm = settings.max_grad_norm
        follow = self.target.follow if self.has_target else None
        self.train_critics = learner.minimizer(
            self.critic_loss, [self.critics], rate, max_grad_norm=norm, name="critic", after=follow
        )
        self.train_actor = learner.minimizer(
            self.actor_loss, [policy, self.log_temperature], rate, max_grad_norm=norm, name="actor"
        )
        self.costs: CostCritics | None = None
        if demands.costs:
            # An algorithm without target networks has no `tau` of its own.
            tau = settings.tau if self.has_target else _COST_TAU
            self.costs = CostCritics(settings, learner, self.expected_values, tau)
        if demands.lessons:
            self._apprenticeship = Apprenticeship(learner, self.source.samples)

    def deployed_critic(self) -> DeployedCritic:
        return action_critic(self.critics)

    @property
    def temperature(self) -> Tensor:
        if self._fixed is None:
            learned: Tensor = self.log_temperature[0]
            return learned.detach().exp()
        # The user gives it in the env's own reward units.
        return self._fixed / self.learner.reward_unit.tensor

    def sample(self, distribution: ActionDistribution) -> tuple[Tensors, Tensor]:
        """Returns a reparameterised sample of a continuous action, and its log-probability."""
        action = {}
        log_probs = []
        for name, (marginal, parameters) in distribution.parts.items():
            assert isinstance(marginal, SquashedGaussian)
            action[name], log_prob = marginal.sample_with_log_prob(parameters, self.learner.noise)
            log_probs.append(log_prob)
        return action, total(log_probs)

    def expected_values(
        self, critics: Critics, features: Tensor, distribution: ActionDistribution
    ) -> tuple[Tensor, Tensor]:
        """Returns the critics' expected values under the policy, as [critics, length, batch, outputs], and its entropy.

        The expectation over discrete actions is exact. For continuous ones, it is estimated from one sample.
        """
        if not self.discrete:
            action, log_prob = self.sample(distribution)
            return critics(features, action), -log_prob
        lowest = {name: values.amin(0, keepdim=True) for name, values in critics.of_each_choice(features).items()}
        terms = [(log_probs.exp() * lowest[name]).sum((-2, -1)) for name, (_, log_probs) in distribution.parts.items()]
        return total(terms)[..., None], distribution.entropy()

    def target_value(self, values: Tensor) -> Tensor:
        """Combines the critics into the value that the target bootstraps from, as [length, batch, outputs]."""
        return values.amin(0)

    def actor_value(self, values: Tensor) -> Tensor:
        """Combines the critics into the value that the actor maximises, as [length, batch]."""
        return values.amin(0).squeeze(-1)

    def errors(self, values: Tensor, target: Tensor) -> Tensor:
        """Returns each step's loss [length, batch], for values [critics, length, batch, outputs] and their target."""
        return 0.5 * (values - target).square().sum((0, -1))

    @torch.no_grad()
    def soft_target(self, batch: Batch) -> Tensor:
        """Returns r + gamma^n * (Q'(s', a') - temperature * log pi(a' | s')), with a' from the policy (eq. 3 and 5)."""
        critics = self.target.network
        distribution = self.policy.head(batch.bootstrap(self.policy.body), batch.bootstrap_mask)
        values, entropy = self.expected_values(critics, batch.bootstrap(critics.body, critic=True), distribution)
        return batch.target(self.target_value(values) + self.backs_up_entropy * self.temperature * entropy[..., None])

    def critic_loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        batch = Batch(minibatch, self.policy)
        features = batch.now(self.critics.body, critic=True)
        return self.fit(batch, features, self.critics(features, minibatch))

    def fit(self, batch: Batch, features: Tensor, values: Tensor) -> tuple[Tensor, Tensors]:
        """Returns the critics' loss and results, given their features and their values of the actions taken."""
        return self.regression(batch, values, self.soft_target(batch))

    def regression(self, batch: Batch, values: Tensor, target: Tensor) -> tuple[Tensor, Tensors]:
        """Returns the loss of values [critics, length, batch, outputs], with the mean value and the TD errors."""
        mean = values.mean((0, -1))
        results = {"q_value": batch.mean(mean), "error": (mean - target.mean(-1)).abs()}
        return batch.weighted_mean(self.errors(values, target)), results

    def wanted_entropy(self, distribution: ActionDistribution) -> Tensor | float:
        """Returns the entropy that the temperature aims for. For discrete actions, the default is [length, batch]."""
        if self._target_entropy is not None:
            return self._target_entropy
        if not self.discrete:
            return -self.policy.head.encoded_size
        counts = [is_legal(scores).float().sum(-1) for _, scores in distribution.parts.values()]
        return _DISCRETE_ENTROPY_SHARE * total(count.log().sum(-1) for count in counts)

    def _as_demanded(
        self, value: Tensor, features: Tensor, batch: Batch, distribution: ActionDistribution, results: Tensors
    ) -> Tensor:
        """Takes the costs and the distance from the teacher off the value, each in the size of its advantages."""
        with torch.no_grad(), self.critics.judging():
            size = advantage_size(value, self.actor_value(self.critics(features, batch.columns)), batch)
        if self.costs:
            value = self.costs.penalised(value, size, batch, distribution)
        if self.learner.demands.lessons:
            # A squared distance lets the actor leave little by little, so that the critics see where it is going.
            results["teacher_distance"] = imitation_loss(distribution, batch.columns, squared=True)
            value = value - self.learner.teacher_pull * size * results["teacher_distance"]
        return value

    def actor_loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        batch = Batch(minibatch, self.policy)
        distribution = self.policy.head(batch.now(self.policy.body), batch.mask)
        with torch.no_grad():
            features = batch.now(self.critics.body, critic=True)
        with self.critics.judging():
            values, entropy = self.expected_values(self.critics, features, distribution)
        value = self.actor_value(values)
        results = {"entropy": batch.mean(entropy)}
        if self.costs or self.learner.demands.lessons:
            value = self._as_demanded(value, features, batch, distribution, results)
        loss = -batch.mean(value + self.temperature * entropy)
        if self._fixed is None:
            surplus = batch.mean(entropy.detach() - self.wanted_entropy(distribution))
            # The temperature's loss is written so that it has its gradient but adds 0 to the logged loss.
            loss = loss + (self.log_temperature[0] - self.log_temperature[0].detach()) * surplus
            results["temperature"] = self.temperature
        return loss, results

    def minimizers_of(self, update: int) -> tuple[Minimizer, ...]:
        minimizers = [self.train_critics]
        if self.costs:
            minimizers.append(self.costs.minimize)
        if update % self.policy_delay == 0 and not self.learner.is_imitating:
            minimizers.append(self.train_actor)
        return tuple(minimizers)

    def update(self, table: Table) -> None:
        if self.costs:
            self.costs.observe(table)
        super().update(table)

    def imitate(self) -> None:
        self._apprenticeship.update()
