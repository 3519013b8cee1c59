"""The learner trains one policy. It builds the algorithm's objective, and gives it what it needs to learn."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Generic

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn
from typing_extensions import TypeVar

from reinforge.capture import DeviceForUsers, Engine, Noise
from reinforge.capture.named import CapturedDictFunction, Tensors, engine_of
from reinforge.core.distributed import LearnerGroup
from reinforge.core.errors import SettingsError
from reinforge.core.keep import Keep
from reinforge.core.parts import Part
from reinforge.core.schedules import Schedule, Schedules
from reinforge.core.seeding import derive_seed
from reinforge.data.replay import Sequences
from reinforge.data.replay.hindsight import AnyHer, Hindsight
from reinforge.data.table import ROW_COLUMNS, OfflineData, Table, name_is_taken
from reinforge.learner.adaptive_rate import AdaptiveRate
from reinforge.learner.demands import Demands
from reinforge.learner.losses import build_loss, what_followed, with_added
from reinforge.learner.minibatches import MEMORIES, Splitter, by_sequence, sequences_for, uploaded
from reinforge.learner.minimizer import LossFunction, Microbatches, Minimizer
from reinforge.learner.mirror import Mirror
from reinforge.learner.objective_state import ObjectiveState
from reinforge.learner.optimizers import build_optimizer
from reinforge.learner.protocols import AlgorithmLike, Progress, Stateful
from reinforge.learner.replay import Priorities, Replay, example_row, hindsight_for
from reinforge.learner.reward_unit import RewardUnit
from reinforge.learner.stacks import Minibatches, stacks_in
from reinforge.learner.synchronizer import Synchronizer
from reinforge.learner.team_batches import by_team
from reinforge.learner.turns import Turns
from reinforge.learner.update import UpdatePlan, drain_metrics
from reinforge.policy import NetworkPolicy, Policy
from reinforge.policy.networks.modes import bfloat16, evaluating, start_training, weight_noise
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.values import as_number

AnyPolicy = TypeVar("AnyPolicy", bound=Policy, default=NetworkPolicy, covariant=True)

_ADAM = Part("optimizer", "adam")
_NO_DEMANDS = Demands()
_FEWEST_EVALUATED = 256
_RISING_CORRECTION = Schedule(start=0.4, end=1)
SHARED_STATE = "objective", "reward_model", "optimizers", "rate_factors"
"""These entries of a learner's state are the same on all learners of a cluster."""


class Learner(Generic[AnyPolicy]):
    """Trains one policy: it runs the algorithm's objective once in each iteration, and owns the optimisers.

    The objective asks it for minimizers, minibatches and rewards, and so needs no knowledge of the engine, the device
    or other learners.

    For the first `critic_warmup` env steps, the actor's weights stay as they are.
    """

    def __init__(
        self,
        policy: AnyPolicy,
        algorithm: AlgorithmLike,
        seed: int,
        engine: Engine = "auto",
        group: LearnerGroup | None = None,
        dataset: OfflineData | None = None,
        critic_warmup: int = 0,
        in_bfloat16: bool = False,
        make_env: Callable[[], Any] = lambda: None,
        demands: Demands = _NO_DEMANDS,
    ) -> None:
        self.policy = policy
        self.dataset = dataset
        seed = derive_seed(seed, group.rank if group else 0)
        self.noise = Noise(derive_seed(seed, "noise")).to(policy.device)
        """The source of random tensors for losses."""
        self.random = np.random.default_rng(derive_seed(seed, "sampling"))
        """The generator for choosing minibatches."""
        self.progress = Progress(0, 0, 0.0)
        self.demands = demands
        self.multipliers = torch.zeros(len(demands.costs), device=policy.device)
        """Each constraint's present Lagrange multiplier."""
        self.teacher_pull = torch.zeros((), device=policy.device)
        """How strongly the policy is now held to its teacher, from 1 down to 0."""
        self.replay: Stateful | None = None
        """The replay buffer, if there is one. It is saved apart, as it is too large to keep in every checkpoint."""
        self.minimizers: list[Minimizer] = []
        self._engine: Engine = engine if policy.is_capturable else "eager"
        self._group = group
        self._critic_warmup = critic_warmup
        self._warming = torch.tensor(False, device=policy.device)
        self._actor = {weights for part in policy.actor_parts.values() for weights in part.parameters()}
        self._in_teams = algorithm.trains_agents_as_team
        self._trains_critic = False
        self.in_bfloat16 = in_bfloat16
        self.learners = group.size if group else 1
        """The number of learners that split the work."""
        self.rank = group.rank if group else 0
        self._gamma = algorithm.gamma
        self._make_env = make_env
        self._hindsight: Hindsight | None = None
        self._mirror: Mirror | None = None
        self._schedules = Schedules(policy.device)
        self._adaptive_rates: dict[str, AdaptiveRate] = {}
        self._turns: dict[tuple[tuple[Minimizer, ...], str | None], Turns] = {}
        self._steps: list[CapturedDictFunction] = []
        self._optimizers = nn.ModuleList()
        self._logged: dict[str, list[float]] = defaultdict(list)
        self._others = Synchronizer(group)
        is_scaled = any(part.name == "scale_reward" for part in policy.spec.connectors)
        self.reward_unit: RewardUnit = RewardUnit(policy, self._others, algorithm.finds_reward_unit and not is_scaled)
        self._parts = nn.ModuleList([policy])
        self._inputs = policy.input_names
        reserved = [*ROW_COLUMNS, *policy.action_names]
        if self._in_teams:
            reserved += ["team", "present"]
        self.reserve(reserved)
        self._optimizer = algorithm.optimizer
        self._added_losses = nn.ModuleList(build_loss(part, policy, self) for part in algorithm.losses)
        self._has_added = False
        self.objective = algorithm.build(self).to(policy.device)
        if algorithm.losses:
            if not self._has_added:
                raise SettingsError("algorithm.losses: the algorithm has no minimizer that trains the policy")
            # As a part of the objective, they are saved, and kept equal on several learners.
            self.objective.added_losses = self._added_losses
        if critic_warmup and not self._trains_critic:
            raise SettingsError("init_from.critic_warmup: the algorithm has no critic")
        # A reward model's learning rate is chosen for Adam, whatever trains the policy.
        self._optimizer = _ADAM
        self._reward_model = algorithm.build_reward_model(self).to(policy.device)
        self._parts.extend([self.objective, self._reward_model])
        start_training(self._parts)
        policy.deployed_critic = self.objective.deployed_critic()
        self._objective_state = ObjectiveState(self.objective, policy)
        self._others.share_statistics(self._parts)

    def reserve(self, columns: Iterable[str]) -> None:
        """Refuses a policy that stores an input under one of these names, since the column would replace the input."""
        for name in self.policy.connectors.stored_spaces.keys() & set(columns):
            raise name_is_taken(name)

    def shard(self, rows: int) -> int:
        """Returns how many of these rows fall to this learner, when several split the work."""
        return -(-rows // self.learners)

    def standardized(self, values: Array, among: Array) -> Array:
        """Standardises `values` by the mean and deviation of `among`, taken over all learners.

        If `among` has only one value, there is no deviation and the values stay as they are.
        """
        return self._others.standardized(values, among)

    def summing(self, size: int, then: Callable[[Array], None]) -> Callable[[Array], None]:
        """Returns a function that adds up its argument over all learners, each of which calls `then` with the sum."""
        return self._others.summing(size, then)

    def rewards(self, table: Table, rows: Array, instead: Array | None = None) -> Array:
        """Returns the reward that follows each of these trainable rows, after scaling and curiosity.

        `instead` takes the place of the rewards that the env gave.
        """
        if instead is None:
            given = table["reward"][table["next"][rows]]
        else:
            given = instead
        rewards: Array = self._reward_model.reward(table, rows, self.policy.learned_rewards(given))
        return rewards

    def epochs(
        self: "Learner[NetworkPolicy]", table: Table, columns: Iterable[str], size: int, count: int = 1
    ) -> Iterator[Minibatches]:
        """Yields for each epoch the minibatches that cover every trainable row once, in a new order.

        A minibatch holds the policy's inputs, memory and actions, the given columns, and `valid`. If the
        agents are trained as a team, those that acted in one step are in one minibatch, with one number in `team`.
        """
        policy = self.policy
        names = [*policy.input_names, *policy.spec.critic_spaces, *policy.head.by_leaf, *columns]
        if self._mirror:
            names += self._mirror.columns
        minibatches = self._splitter(table, table.trainable)
        kept = {name: table[name] for name in (*names, *MEMORIES) if name in table.columns}
        if len(self._added_losses):
            following = what_followed(table, policy, self.rewards, self._gamma)
            kept = kept | following
            names = [*names, *following]
        table = Table(uploaded(kept, policy.device))
        for _ in range(count):
            yield Minibatches([minibatches(table, names, self.shard(size), self.random.permutation)])

    def _splitter(self: "Learner[NetworkPolicy]", table: Table, wanted: Array) -> Splitter:
        if not self._in_teams:
            return by_sequence(table, wanted, self.policy.window)
        members = None
        if self.policy.team:
            members = np.array(sorted(self.policy.spec.agents.values()))
        return by_team(table, wanted, self.policy.window, members)

    def add_columns(self: "Learner[NetworkPolicy]", table: Table, function: CapturedDictFunction, size: int) -> None:
        """Adds a function's results to the table, computed for all rows, even those that have no successor."""
        policy = self.policy
        minibatches = self._splitter(table, np.ones(len(table), np.bool_))
        names = [*policy.input_names, *policy.spec.critic_spaces, *policy.head.by_leaf, "row"]
        table["row"] = np.arange(len(table))
        columns = minibatches(table, names, max(_FEWEST_EVALUATED, size), np.arange).columns
        real = columns.pop("valid")
        rows = columns.pop("row")[real]
        for name, values in function.scan(columns).items():
            column = np.empty(len(table), np.float32)
            column[rows] = values[real]
            table[name] = column

    def sequences(
        self: "Learner[NetworkPolicy]", columns: Iterable[str], n_step: int, burn_in: int, critic: bool
    ) -> Sequences:
        """Says what a sampled minibatch holds. Without `critic`, it leaves out the inputs that only a critic sees."""
        self.reserve(["weight", "discount", "position", "burned", "bootstrap_mask", *columns])
        return sequences_for(self.policy, columns, self.rewards, self._gamma, n_step, burn_in, critic)

    def replay_buffer(
        self: "Learner[NetworkPolicy]",
        capacity: int,
        columns: Sequence[str] = (),
        *,
        n_step: int = 1,
        burn_in: int = 8,
        prioritized: bool = False,
        priority_exponent: float = 0.6,
        importance_exponent: float | Schedule = _RISING_CORRECTION,
        her: Any = None,
        critic: bool = True,
        layout: Callable[[Sequences, Arrays], tuple[Sequences, Arrays]] | None = None,
    ) -> Replay:
        """Returns a replay buffer, which is saved with the run and divided among several learners.

        It keeps the policy's inputs, memory and actions, and the named `columns` of each rollout. `layout` may change
        what a minibatch holds, and the example of a row.
        """
        if self.replay is not None:
            raise SettingsError("algorithm: a learner has only one replay buffer")
        for name, value in {"capacity": capacity, "n_step": n_step}.items():
            if not isinstance(value, int | np.integer) or value < 1:
                raise SettingsError(f"algorithm: the replay buffer's {name} should be an int from 1 up, not {value!r}")
        sequences = self.sequences(columns, n_step, burn_in, critic)
        if her:
            settings = TypeAdapter[Any](AnyHer).validate_python(her)
            self._hindsight = hindsight_for(settings, self.policy, self._make_env, self.random)
            sequences = replace(sequences, hindsight=self._hindsight)
        priorities = None
        if prioritized:
            priorities = Priorities(priority_exponent, self.schedule("importance_exponent", importance_exponent))
        example = example_row(self.policy, sequences)
        if layout:
            sequences, example = layout(sequences, example)
        self.replay = Replay(self.policy, capacity, sequences, example, priorities, self.random, self.learners)
        return self.replay

    def schedule(self, name: str, rate: float | Schedule) -> Tensor:
        """Returns a tensor that always holds the rate's present value, for use in a loss."""
        return self._schedules.add(name, rate)

    def adapt_rate(self, minimizer: Minimizer, start: float, desired_kl: float) -> Callable[[float], None]:
        """Makes a minimizer's learning rate adaptive. Call the result with each update's mean KL divergence."""
        rate = AdaptiveRate(minimizer.rate, start, desired_kl)
        self._adaptive_rates[f"{minimizer.prefix}learning_rate"] = rate

        def follow(sums: Array) -> None:
            # An actor that is held has no divergence, at whatever rate.
            if not self._warming:
                rate.follow(float(sums[0] / sums[1]))

        contribute = self.summing(2, follow)
        return lambda kl: contribute(np.array([kl, 1.0]))

    def mirror_with(self: "Learner[NetworkPolicy]", function: str | Callable[..., Any]) -> None:
        """Adds each row's mirror image to the minibatches of `epochs`, and to the observation statistics."""
        if self._in_teams:
            raise SettingsError(
                "algorithm.mirror: mirrors one agent's step, so it does not work with MAT or joint_ratio"
            )
        self._mirror = Mirror(function, self.policy)

    def capture(
        self, function: Callable[[Tensors], Tensors], name: str, training: bool = False, reads: Iterable[Any] = ()
    ) -> CapturedDictFunction:
        """Captures a function of named tensors, which is then called with arrays.

        Gradients are on only with `training`. `reads` lists the other functions and modules that it calls, so that
        changes to them are noticed.
        """
        watched = self._parts, function, *reads
        on_device = DeviceForUsers(*watched)

        def in_mode(inputs: Tensors) -> Tensors:
            with (
                nullcontext() if training else evaluating(self._parts, but=self.policy.connectors),
                on_device(self.policy.device),
                # On a GPU, the backward pass would run on another thread, which sees no ContextVar such as those below.
                torch.autograd.set_multithreading_enabled(False),
                torch.set_grad_enabled(training),
                weight_noise(self.noise if training else None),
                bfloat16(self.in_bfloat16),
            ):
                return function(inputs)

        step = CapturedDictFunction(in_mode, name, self._engine, self.policy.device, lambda: watched, vigilant=True)
        self._steps.append(step)
        return step

    def minimizer(
        self,
        loss: LossFunction,
        modules: list[nn.Module],
        learning_rate: float | Schedule,
        *,
        max_grad_norm: float | None = None,
        eps: float = 1e-8,
        name: str = "",
        after: Callable[[], None] | None = None,
        microbatches: Microbatches | None = None,
        warms_up: bool = True,
    ) -> Minimizer:
        """Returns a function that takes one gradient step of the modules on a minibatch's loss.

        `after` runs after each step, for example to move a target network. `microbatches` splits a minibatch into
        parts whose losses add up, so that only one is in memory at a time. Without `warms_up`, it also moves the
        actor while that otherwise waits for its critic.
        """
        owner = nn.ModuleList(modules).to(self.policy.device)
        if len(self._added_losses) and not self._has_added and self._actor & set(owner.parameters()):
            self._has_added = True
            # The objective is still being built, so its method can be looked up only when the loss runs.
            loss = with_added(loss, list(self._added_losses), lambda minibatch: self.objective.batch_of(minibatch))
            owner.extend(self._added_losses.to(self.policy.device))
        lazy = [key for key, weights in owner.named_parameters() if nn.parameter.is_lazy(weights)]
        if lazy:
            raise SettingsError(
                f"algorithm: the parameter {lazy[0]} has no shape yet. Call its lazy module once first."
            )
        optimizer = build_optimizer(self._optimizer, owner.parameters(), max_grad_norm, eps)
        self._optimizers.append(optimizer)
        not_of_critic = {*self._actor, *self._added_losses.parameters()}
        if not not_of_critic.issuperset(optimizer.optimised):
            self._trains_critic = True
        held: list[Tensor] = []
        if warms_up and (self._critic_warmup or self.demands.lessons):
            held = [weights for weights in owner.parameters() if weights in self._actor]
        name = self._free_name(name)
        rate = self.schedule(f"{name}_learning_rate" if name else "learning_rate", learning_rate)
        minimizer = Minimizer(
            self.capture, loss, optimizer, rate, name, after, (held, self._warming), self._group, microbatches
        )
        self.minimizers.append(minimizer)
        return minimizer

    def minimize(
        self, minibatches: Iterable[Mapping[str, Any]], *minimizers: Minimizer, priorities: str | None = None
    ) -> int:
        """Takes a step of each minimizer in turn on each minibatch, and returns the number of minibatches.

        It does what a loop over them would, in one native call for those that were gathered together. `priorities`
        names the result of the first minimizer's loss that has the errors for prioritised replay.
        """
        key = minimizers, priorities
        if key not in self._turns:
            self._turns[key] = Turns(self.capture, minimizers, priorities)
        return sum(map(self._turns[key].take, stacks_in(minibatches)))

    def _free_name(self, wanted: str) -> str:
        """Returns the name, numbered if it is taken. Each minimizer needs its own, for its rate and its metrics."""
        taken = {minimizer.name for minimizer in self.minimizers}
        name = wanted
        number = 1
        while name in taken:
            number += 1
            name = f"{wanted or 'minimizer'}_{number}"
        return name

    def log(self, name: str, value: Any) -> None:
        """Adds a number to this update's metrics. Several under one name are averaged."""
        number = as_number(value)
        if number is None:
            raise SettingsError(f"algorithm: the metric '{name}' should be one number, but is {value!r:.80}")
        self._logged[name].append(number)

    @property
    def is_imitating(self) -> bool:
        """Whether the policy still learns from its teacher alone."""
        return self.demands.lessons is not None and self.progress.before < self.demands.lessons.imitating

    @property
    def engine(self) -> str:
        return engine_of(self._steps)

    def learn(self, table: Table | None, progress: Progress) -> dict[str, float]:
        """Runs one update and returns its metrics. Without a table, it only takes part in the other learners' work."""
        self.progress = progress
        policy = self.policy
        scheduled = self._schedules.advance(progress.fraction)
        scheduled |= {name: rate.apply() for name, rate in self._adaptive_rates.items()}
        is_warming = progress.before < self._critic_warmup
        self._warming.fill_(is_warming or self.is_imitating)
        if self.demands.costs:
            self.multipliers.copy_(torch.tensor(progress.multipliers))
        if self.demands.lessons and self.demands.lessons.fading:
            scheduled["teacher_pull"] = self.demands.lessons.pull(progress.before)
            self.teacher_pull.fill_(scheduled["teacher_pull"])
        plan = UpdatePlan(
            policy=policy,
            device=self._warming.device,
            update_objective=self.objective.update,
            update_reward_model=self._reward_model.update,
            reward_unit=self.reward_unit,
            hindsight=self._hindsight,
            mirror=self._mirror,
            gamma=self._gamma,
            dataset=self.dataset,
            is_first=progress.before == 0,
            is_warming=is_warming and not self.is_imitating,
            imitate=self.objective.imitate if self.is_imitating else None,
        )
        if table:
            table.inputs = self._inputs
        for phase in plan.phases(table):
            if table:
                phase(table)
            self._others.wait_for_others()
        self._others.copy_unmerged_buffers(policy, self.objective)
        if plan.is_first:
            # Saving checks this too, but by then a tenth of the run would be lost.
            policy.refuse_unsaved_state()
            self._objective_state.refuse_unsaved_state()
        return drain_metrics(scheduled, self.minimizers, self._logged, policy.reward_scale)

    def state_dict(self) -> dict[str, Any]:
        """Returns all state but the policy and the replay buffer, which are saved by themselves."""
        return {
            "objective": self.objective.state_dict(),
            "reward_model": self._reward_model.state_dict(),
            "optimizers": self._optimizers.state_dict(),
            "rate_factors": {name: rate.factor for name, rate in self._adaptive_rates.items()},
            "objective_state": self._objective_state.state_dict(),
            "reward_unit": self.reward_unit.state_dict(),
            "noise": self.noise.state_dict(),
            "random": self.random.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any], keep: Keep) -> None:
        self.objective.load_state_dict(state["objective"])
        self._reward_model.load_state_dict(state["reward_model"])
        self.reward_unit.load_state_dict(state["reward_unit"])
        if keep.optimizers:
            self._optimizers.load_state_dict(state["optimizers"])
            for name, rate in self._adaptive_rates.items():
                # A fork's parent may have had no adaptive rate.
                rate.factor = state["rate_factors"].get(name, 1.0)
        self._objective_state.load_state_dict(state["objective_state"], keep)
        if keep.generators:
            self.noise.load_state_dict(state["noise"])
            self.random.bit_generator.state = state["random"]
