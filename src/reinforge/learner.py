"""Runs an algorithm's updates: optimisers, schedules and capture."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.capture import Adam, Noise
from reinforge.errors import TrainingError
from reinforge.policy import Policy
from reinforge.policy.layers import weight_noise
from reinforge.schedules import Schedule, Schedules
from reinforge.seeding import derive_seed
from reinforge.spaces import Array, Arrays
from reinforge.steps import Engine, NamedStep, Tensors, engine_of
from reinforge.table import Table

Loss = Callable[[Tensors], tuple[Tensor, Tensors]]
"""From a minibatch to the loss and other results. Those that are single numbers are logged."""


class Objective(nn.Module):
    """An algorithm's extra networks and its losses. Modules that it holds are saved with the run."""

    def __init__(self, learner: "Learner") -> None:
        super().__init__()
        self.learner = learner

    @property
    def policy(self) -> Policy:
        return self.learner.policy

    def update(self, table: Table) -> None:
        """Learns from one rollout."""
        raise NotImplementedError


class RewardModel(nn.Module):
    """Turns the env's rewards into those that are learned from. This one leaves them as they are."""

    def __init__(self, learner: "Learner") -> None:
        super().__init__()
        self.learner = learner

    def update(self, table: Table, rows: Array) -> None:
        """Learns from a rollout's trainable rows, before the objective does."""

    def reward(self, table: Table, rows: Array, from_env: Array) -> Array:
        return from_env


class Recipe(Protocol):
    def build(self, learner: "Learner") -> Objective: ...

    def build_reward_model(self, learner: "Learner") -> RewardModel: ...


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Minimizer:
    """A loss, its backward pass and an Adam step, captured as one."""

    def __init__(
        self, learner: "Learner", loss: Loss, adam: Adam, rate: Tensor, name: str, after: Callable[[], None] | None
    ) -> None:
        self._learner, self._loss, self._adam, self._rate, self._after = learner, loss, adam, rate, after
        self._prefix = f"{name}_" if name else ""
        self._logged: list[str] = []
        self._step = learner.capture(self._minimize, f"{name} update".strip(), training=True)
        self._results: list[Array] = []

    def _minimize(self, minibatch: Tensors) -> Tensors:
        loss, results = self._loss(minibatch)
        self._adam.backward(loss)
        norm = self._adam.step(self._rate)
        with torch.no_grad():
            if self._after is not None:
                self._after()
            numbers = {name: value for name, value in results.items() if not value.ndim}
            numbers = {f"{self._prefix}grad_norm": norm, f"{self._prefix}loss": loss, **numbers}
            self._logged = list(numbers)
            arrays = {name: value.detach() for name, value in results.items() if value.ndim}
            return arrays | {"numbers": torch.stack([value.float() for value in numbers.values()])}

    def __call__(self, minibatch: Mapping[str, Array]) -> Arrays:
        """Takes one gradient step. Returns the loss's results that are not single numbers."""
        outputs = self._step(minibatch)
        self._results.append(outputs.pop("numbers"))
        return outputs

    def latest(self, name: str, steps: int) -> float:
        """The mean of a logged number over this update's last steps."""
        return float(np.mean([numbers[self._logged.index(name)] for numbers in self._results[-steps:]]))

    def drain(self) -> dict[str, float]:
        if not self._results:
            return {}
        results, self._results = np.array(self._results), []
        if not np.isfinite(results[:, 0]).all():
            step = results[~np.isfinite(results[:, 0])][0]
            found = ", ".join(f"{name} {value:.3g}" for name, value in zip(self._logged, step, strict=True))
            raise TrainingError(f"a gradient is not finite ({found}). Lower the learning rate or scale the rewards.")
        return dict(zip(self._logged, results.mean(0).tolist(), strict=True))


@dataclass(frozen=True)
class Progress:
    before: int
    """Env steps before the rollout at hand."""
    steps: int
    """Env steps so far, including the rollout at hand."""
    share: float
    """How much of the run lay before that rollout, from 0 to 1."""


class Learner:
    """Trains one policy. An objective asks it for what it needs, and never learns where or how it runs."""

    def __init__(self, policy: Policy, algorithm: Recipe, seed: int, engine: Engine = "auto") -> None:
        self.policy = policy
        self.noise = Noise(derive_seed(seed, "noise")).to(policy.device)
        """Random tensors for losses."""
        self.random = np.random.default_rng(derive_seed(seed, "sampling"))
        """Random numbers for choosing minibatches."""
        self.progress = Progress(0, 0, 0.0)
        self.replay: Stateful | None = None
        """Stored experience, which is too large to keep in every checkpoint."""
        self._engine = engine
        self._schedules = Schedules(policy.device)
        self._steps: list[NamedStep] = []
        self._minimizers: list[Minimizer] = []
        self._optimizers = nn.ModuleList()
        self._logged: dict[str, list[float]] = defaultdict(list)
        self.objective = algorithm.build(self).to(policy.device)
        self._reward_model = algorithm.build_reward_model(self).to(policy.device)

    def share(self, rows: int) -> int:
        """This learner's part of so many rows."""
        return rows

    def rewards(self, table: Table, rows: Array) -> Array:
        """The reward that follows each of these trainable rows, as connectors and curiosity shape it."""
        from_env = self.policy.connectors.shape_reward(table["reward"][table["next"][rows]])
        return self._reward_model.reward(table, rows, from_env)

    def schedule(self, name: str, rate: float | Schedule) -> Tensor:
        """A tensor that holds the rate's present value, for use in a loss."""
        return self._schedules.add(name, rate)

    def capture(self, function: Callable[[Tensors], Tensors], name: str, training: bool = False) -> NamedStep:
        """Makes a function of named tensors callable with arrays, and fast. Only in training are gradients on."""

        def in_mode(inputs: Tensors) -> Tensors:
            self.objective.train(training)
            self._reward_model.train(training)
            self.policy.train(training)
            self.policy.connectors.train()
            with torch.set_grad_enabled(training), weight_noise(self.noise if training else None):
                return function(inputs)

        self._steps.append(NamedStep(in_mode, name, self._engine, self.policy.device))
        return self._steps[-1]

    def minimizer(
        self,
        loss: Loss,
        modules: list[nn.Module],
        learning_rate: float | Schedule,
        *,
        max_grad_norm: float | None = None,
        eps: float = 1e-8,
        name: str = "",
        after: Callable[[], None] | None = None,
    ) -> Minimizer:
        """Trains the modules on the loss. `after` runs after each step, as to move a target network."""
        together = nn.ModuleList(modules).to(self.policy.device)
        adam = Adam([it for it in together.parameters() if it.requires_grad], max_grad_norm=max_grad_norm, eps=eps)
        self._optimizers.append(adam)
        rate = self.schedule(f"{name}_learning_rate" if name else "learning_rate", learning_rate)
        self._minimizers.append(Minimizer(self, loss, adam, rate, name, after))
        return self._minimizers[-1]

    def log(self, name: str, value: float) -> None:
        self._logged[name].append(value)

    @property
    def engine(self) -> str:
        return engine_of(self._steps)

    def learn(self, table: Table, progress: Progress) -> dict[str, float]:
        """One update. Observation statistics move only after it, so it sees the inputs that acting saw."""
        self.progress = progress
        metrics = self._schedules.advance(progress.share)
        rows, policy = np.flatnonzero(table.trainable), self.policy
        policy.connectors.fit_returns(table["return"][table["next"][rows]])
        self._reward_model.update(table, rows)
        self.objective.update(table)
        for minimizer in self._minimizers:
            metrics |= minimizer.drain()
        metrics |= {name: sum(values) / len(values) for name, values in self._logged.items()}
        self._logged.clear()
        for connectors in (policy.connectors, policy.critic_connectors):
            connectors.fit(table.columns, rows, policy.device)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """All but the policy, which is saved by itself."""
        return {
            "objective": self.objective.state_dict(),
            "reward_model": self._reward_model.state_dict(),
            "optimizers": self._optimizers.state_dict(),
            "noise": self.noise.state_dict(),
            "random": self.random.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.objective.load_state_dict(state["objective"])
        self._reward_model.load_state_dict(state["reward_model"])
        self._optimizers.load_state_dict(state["optimizers"])
        self.noise.load_state_dict(state["noise"])
        self.random.bit_generator.state = state["random"]
