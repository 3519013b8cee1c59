"""The actor-critic that PPO and A2C share. It computes a rollout's values and advantages, and its minibatches."""

from collections.abc import Iterator
from typing import ClassVar

from torch import Tensor

from reinforge.algorithms.common.base import Algorithm
from reinforge.algorithms.common.cost_values import COST_TARGET, CostValues
from reinforge.algorithms.common.imitation import Apprenticeship, imitation_loss, label_columns
from reinforge.algorithms.common.returns import arriving_rewards, generalized_advantages
from reinforge.capture import Noise
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.schedules import Rate
from reinforge.core.settings import Fraction
from reinforge.data.table import Table
from reinforge.learner import Learner, Objective
from reinforge.learner.stacks import Minibatches
from reinforge.policy import Network, NetworkPolicy
from reinforge.policy.acting import Acting
from reinforge.policy.exploration import Exploration
from reinforge.policy.networks.joint import JointDistribution
from reinforge.policy.networks.layers import linear
from reinforge.policy.policy import DeployedCritic
from reinforge.policy.statistics import RunningMeanStd, variance_of
from reinforge.policy.values import state_critic
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Array

# The pull toward the teacher at its strongest, against advantages of size 1.
_TEACHER_PULL = 0.3
_FEWEST_LABELLED_ROWS = 10_000
_MOST_LABELLED_ROWS = 100_000


class OnPolicy(Algorithm):
    """The settings of an actor-critic that learns from its latest rollout."""

    takes_teacher: ClassVar[bool] = True
    takes_constraints: ClassVar[bool] = True

    gae_lambda: Fraction = 0.95
    """The lambda of generalised advantage estimation. 0 gives one-step TD errors, and 1 Monte Carlo returns."""
    entropy_coef: Rate = 0.0
    """The weight of the entropy bonus."""
    value_coef: Rate = 0.5
    """The weight of the critic's loss."""
    normalize_advantages: bool = True
    """Whether advantages are standardised over each rollout."""
    normalize_values: bool | None = None
    """Whether the critic learns standardised targets. Default: only a central critic does."""
    central_critic: bool = False
    """Whether the critic also sees the env's `state()`, or else all agents' observations, as in MAPPO."""
    shared_critic: bool | None = None
    """Whether the critic shares the actor's body. Default: only with images, and if no input is for the critic only."""

    @property
    def reads_state(self) -> bool:
        return self.central_critic

    def check_network(self, network: Network) -> None:
        if network.hidden == () and network.activation not in (None, self.default_network["activation"]):
            raise SettingsError("network.activation: applies only to hidden layers, and there are none")

    def build_exploration(self, policy: NetworkPolicy) -> Exploration:
        self.require_density(policy)
        exploration = super().build_exploration(policy)
        if "log_prob" not in Acting(policy, exploration, Noise(0)).example():
            raise SettingsError(
                f"algorithm.exploration: {self.label} needs each action's `log_prob`, which {self.exploration.name} "
                "does not give. DQN, SAC and TD3 can do without; for more exploration here, raise entropy_coef."
            )
        return exploration

    def has_critic_body(self, agent: AgentSpec, network: Network) -> bool:
        private = network.critic_leaves(agent)
        if self.shared_critic and private:
            raise SettingsError(f"algorithm.shared_critic: a shared critic cannot see {private[0].name}")
        if self.shared_critic and network.critic:
            raise SettingsError("algorithm.shared_critic: a critic with its own `network.critic` cannot be shared")
        if private or network.critic:
            return True
        if self.shared_critic is None:
            return not network.sees_images(agent)
        return not self.shared_critic


class ActorCritic(Objective):
    """A policy with a critic. A subclass adds `loss`, and an `update` that calls `minimize` on each minibatch."""

    def __init__(self, settings: OnPolicy, learner: Learner) -> None:
        super().__init__(learner)
        self._settings = settings
        policy = learner.policy
        features = (policy.critic or policy.body).size
        self.value = linear(features, 1, policy.spec.network.for_critic(), gain=1.0)
        self.targets = RunningMeanStd()
        self.entropy_coef = learner.schedule("entropy_coef", settings.entropy_coef)
        self.value_coef = learner.schedule("value_coef", settings.value_coef)
        trained = [policy, self.value]
        self._columns = ["log_prob", "value", "target", "advantage"]
        self.costs: CostValues | None = None
        if learner.demands.costs:
            self.costs = CostValues(learner, features, settings.gamma)
            trained.append(self.costs)
            self._columns.append(COST_TARGET)
        self.minimize = learner.minimizer(
            self.loss, trained, settings.learning_rate, max_grad_norm=settings.max_grad_norm, eps=1e-5
        )
        self._estimates = learner.capture(self.estimates, "values")
        lessons = learner.demands.lessons
        if lessons:
            self._columns += label_columns(policy)
            capacity = min(2 * lessons.imitating + _FEWEST_LABELLED_ROWS, _MOST_LABELLED_ROWS)
            self._labelled = learner.replay_buffer(capacity, label_columns(policy), critic=False)
            self._apprenticeship = Apprenticeship(learner, self._labelled)

    def imitate(self) -> None:
        self._apprenticeship.update()

    def deployed_critic(self) -> DeployedCritic:
        return state_critic(self.value, self.targets)

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        """Returns the loss and its metrics.

        The minibatch has the policy's inputs, the actions, `valid`, `log_prob`, `value`, `target` and `advantage`.
        """
        raise NotImplementedError

    def _critic_features(self, sequences: Tensors, of_actor: Tensor | None = None) -> Tensor:
        if self.policy.critic is not None:
            return self.policy.critic_features(sequences, sequences)[0]
        if of_actor is None:
            of_actor = self.policy.features(sequences, sequences)[0]
        return self.policy.body.without_items(of_actor)

    def evaluate(self, sequences: Tensors) -> tuple[JointDistribution, Tensor]:
        """Returns the policy's action distribution and the critic's features, both for [length, batch]."""
        features = self.policy.features(sequences, sequences)[0]
        return self.policy.distribution(features, sequences), self._critic_features(sequences, features)

    def value_of(self, features: Tensor) -> Tensor:
        """Returns the critic's values [length, batch], given its features."""
        value: Tensor = self.value(features)
        return value.squeeze(-1)

    def _all_values(self, features: Tensor) -> Tensors:
        values = {"value": self.value_of(features)}
        if self.costs:
            values |= self.costs.estimates(features)
        return values

    def estimates(self, sequences: Tensors) -> Tensors:
        """Returns the columns that are computed for every row before an update."""
        return self._all_values(self._critic_features(sequences))

    def with_demands(
        self, loss: Tensor, results: Tensors, minibatch: Tensors, distribution: JointDistribution, features: Tensor
    ) -> tuple[Tensor, Tensors]:
        """Adds the error of the costs' values and the pull toward the teacher to a loss and its metrics."""
        if self.costs:
            results["cost_value_loss"] = self.costs.loss(features, minibatch)
            loss = loss + self.value_coef * results["cost_value_loss"]
        if self.learner.demands.lessons:
            # The teacher was not asked about mirrored rows.
            asked = minibatch | {"valid": minibatch.get("original", minibatch["valid"])}
            results["teacher_distance"] = imitation_loss(distribution, asked)
            loss = loss + _TEACHER_PULL * self.learner.teacher_pull * results["teacher_distance"]
        return loss, results

    def advantages(self, table: Table, reward: Array, value: Array) -> tuple[Array, Array]:
        """Returns each row's advantage for the actor, and the amount by which the critic's target exceeds its value."""
        gamma = self._settings.gamma
        gae_lambda = self._settings.gae_lambda
        advantage = generalized_advantages(table["next"], reward, table["terminated"], value, gamma, gae_lambda)
        return advantage, advantage

    def add_targets(self, table: Table) -> None:
        """Adds the columns `advantage`, `value` and `target`. The last two are in the units that the critic learns."""
        settings = self._settings
        trainable = table.trainable
        self.learner.add_columns(table, self._estimates, settings.minibatch_size)
        mean, deviation = self.targets.mean_and_deviation()
        value = table["value"] * deviation + mean
        reward = arriving_rewards(self.learner, table)
        advantage, correction = self.advantages(table, reward, value)
        target = value + correction
        learned = correction[trainable]
        self.learner.log("explained_variance", 1 - variance_of(learned) / (variance_of(target[trainable]) + 1e-8))
        normalize_values = settings.normalize_values
        if normalize_values is None:
            normalize_values = settings.central_critic
        if normalize_values:
            self.targets.update(target[trainable])
            mean, deviation = self.targets.mean_and_deviation()
        table["target"] = (target - mean) / deviation
        if self.costs:
            advantage = self.costs.penalised(table, advantage, self.advantages)
        if settings.normalize_advantages:
            advantage = self.learner.standardized(advantage, advantage[trainable])
        table["advantage"] = advantage

    def epochs(self, table: Table, count: int) -> Iterator[Minibatches]:
        """Computes the targets, then yields each epoch's minibatches, which cover every trainable row once."""
        if self.learner.is_imitating:
            self._labelled.add(table)
        if not table.trainable.any():
            return
        self.add_targets(table)
        yield from self.learner.epochs(table, self._columns, self._settings.minibatch_size, count)
