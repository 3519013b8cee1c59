"""One gradient step: a loss, its backward pass and the optimiser's update."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.capture.named import CapturedDictFunction, Tensors
from reinforge.capture.optimizer import Optimizer
from reinforge.core.distributed import LearnerGroup
from reinforge.core.errors import TrainingError
from reinforge.spaces.leaves import Array, Arrays

LossFunction = Callable[[Tensors], tuple[Tensor, Tensors]]
"""A loss takes a minibatch, and returns the loss and other results. Results that are single numbers are logged."""
Microbatches = Callable[[Tensors], Iterable[Tensors]]
"""Splits a minibatch into parts, whose losses, logged numbers and gradients add up to those of the whole."""


def _fetched(results: list[Any]) -> Array:
    if isinstance(results[0], Tensor):
        return torch.cat(results).numpy(force=True)
    return np.concatenate(results)


def _mean(results: list[Any]) -> Array:
    steps = _fetched(results)
    mean: Array = np.add.reduce(steps) / len(steps)
    return mean


class Minimizer:
    """Runs the whole gradient step as one captured function.

    With several learners it is two, and the all-reduce of the gradients lies between them. An optimiser from
    `torch.optim` runs eagerly after the first.
    """

    def __init__(
        self,
        capture: Callable[..., CapturedDictFunction],
        loss: LossFunction,
        optimizer: Optimizer,
        rate: Tensor,
        name: str,
        after: Callable[[], None] | None,
        held: tuple[list[Tensor], Tensor],
        group: LearnerGroup | None,
        microbatches: Microbatches | None = None,
    ) -> None:
        """`held` has some parameters, and a flag that keeps them unchanged while it is true."""
        self._loss = loss
        self._optimizer = optimizer
        self.rate = rate
        """The learning rate, which changes in place."""
        self._after = after
        self._held = held
        self._slowed: dict[Tensor, float] = {}
        self._microbatches = microbatches
        self.keeps_on_device = not rate.is_cpu
        self.name = name
        self.prefix = f"{name}_" if name else ""
        self._logged: list[str] = []
        self._results: list[Array] = []
        self._norms: list[Array] = []
        self._cuts: int | None = None
        label = f"{name} update".strip()
        self.label = label
        self.reads = loss, after, optimizer
        capture = partial(capture, reads=self.reads)
        self._measure = capture(lambda minibatch: {"loss": loss(minibatch)[0]}, f"validation of the {label}")
        self._finish: Callable[[], None] | None = None
        apply: Callable[[Arrays], Arrays] = self._apply_eagerly
        self._sums_gradients = group is not None
        if group is not None:
            # The all-reduce has a fixed size, so it needs room for parameters that may be unfrozen later.
            optimizer.wake()
            # Each learner contributes its gradient times its number of rows, followed by that number.
            self._terms = optimizer.gradient.new_zeros(len(optimizer.gradient) + 1)
            self._step = capture(self._weighted_gradient, label, True)
            if optimizer.is_capturable:
                apply = capture(self._apply, label, True)
            self._finish = group.add_sum(self._terms, lambda: self._norms.append(apply({})["grad_norm"][None]))
        elif optimizer.is_capturable:
            self._step = capture(self.whole_step, label, True)
        else:
            self._step = capture(self._gradient, label, True)
            self._finish = lambda: self._norms.append(apply({})["grad_norm"][None])
        self.is_one_tape = self._finish is None and not self.keeps_on_device
        """Whether a tape can hold `whole_step`, with no Python before the next."""
        self.recordings = [self._step]
        """The captured functions that contain this step."""

    def slow_down(self, parameters: Iterable[Tensor], share: float) -> None:
        """Lets these parameters take only a share of each step, with any optimiser. Call it before the first."""
        if share != 1:
            self._slowed |= dict.fromkeys(parameters, share)

    def whole_step(self, minibatch: Tensors) -> Tensors:
        """Takes the step on tensors. It returns the loss's results, the logged ones as `numbers`, and `grad_norm`."""
        return self._gradient(minibatch) | self._apply({})

    def _gradient(self, minibatch: Tensors) -> Tensors:
        if self._microbatches:
            first, *others = self._microbatches(minibatch)
        else:
            first, *others = [minibatch]
        loss, results = self._loss(first)
        self._optimizer.backward(loss)
        for more_loss, more in map(self._loss, others):
            self._optimizer.add_backward(more_loss)
            loss = loss.detach() + more_loss.detach()
            results = {name: value + more[name] for name, value in results.items()}
        numbers = {f"{self.prefix}loss": loss} | {name: value for name, value in results.items() if not value.ndim}
        self._logged = list(numbers)
        arrays = {name: value.detach() for name, value in results.items() if value.ndim}
        return arrays | {"numbers": torch.stack([value.detach().float() for value in numbers.values()])}

    @torch.no_grad()
    def _apply(self, _: Tensors) -> Tensors:
        if self._sums_gradients:
            self._optimizer.gradient.copy_(self._terms[:-1] / self._terms[-1].clamp(min=1))
        held, is_held = self._held
        before = [parameter.clone() for parameter in held]
        starts = [parameter.clone() for parameter in self._slowed]
        # A parameter that is unused here may have a gradient from another learner.
        norm = self._optimizer.step(self.rate, skip_unused=not self._sums_gradients)
        for (parameter, share), start in zip(self._slowed.items(), starts, strict=True):
            parameter.lerp_(start, 1 - share)
        for parameter, weights in zip(held, before, strict=True):
            parameter.copy_(torch.where(is_held, weights, parameter))
        if self._after is not None:
            self._after()
        return {"grad_norm": norm}

    def _weighted_gradient(self, minibatch: Tensors) -> Tensors:
        results = self._gradient(minibatch)
        if "valid" in minibatch:
            rows = minibatch["valid"].float().sum()
        else:
            rows = self._terms.new_ones(())
        torch.cat([self._optimizer.gradient * rows, rows[None]], out=self._terms)
        return results

    def _apply_eagerly(self, _: Arrays) -> Arrays:
        return {name: value.numpy(force=True) for name, value in self._apply({}).items()}

    def prepare(self) -> None:
        """Follows changes of which parameters are trained. It must come before each captured step, or run of steps."""
        if self._optimizer.dormant and any(parameter.requires_grad for parameter in self._optimizer.dormant):
            self._optimizer.wake()
        if self._cuts not in (None, len(self._optimizer.cuts)):
            # Some parameters now count their steps separately, which recordings for other shapes do not know.
            for function in self.recordings:
                function.forget()
            self._cuts = None

    def note(self, numbers: Array, norms: Array | None) -> None:
        """Takes the logged numbers [steps, names] of steps that were taken, and their gradients' norms if known."""
        if self._cuts is None:
            self._cuts = len(self._optimizer.cuts)
        self._results.append(numbers)
        if norms is not None:
            self._norms.append(norms)

    def __call__(self, minibatch: Mapping[str, Array]) -> Arrays:
        """Takes one gradient step, and returns the loss's results that are not single numbers.

        On a GPU they are tensors.
        """
        self.prepare()
        step: Callable[[Mapping[str, Array]], dict[str, Any]] = self._step
        if self.keeps_on_device:
            step = self._step.on_device
        outputs = step(minibatch)
        numbers = outputs.pop("numbers")[None]
        if self._finish is None:
            self.note(numbers, outputs.pop("grad_norm")[None])
        else:
            self.note(numbers, None)
            self._finish()
        return outputs

    def measure(self, minibatch: Mapping[str, Array]) -> float:
        """Returns the loss without learning from it."""
        return float(self._measure(minibatch)["loss"])

    def latest(self, name: str, steps: int) -> float:
        """Returns the mean of a logged number over the last `steps` gradient steps of this update."""
        return float(_fetched(self._results[-steps:])[-steps:, self._logged.index(name)].mean())

    def drain(self) -> dict[str, float]:
        """Returns the means of the logged numbers since the last call. Raises if a gradient was not finite."""
        if not self._norms:
            return {}
        results = self._results
        norm = float(_mean(self._norms))
        self._results = []
        self._norms = []
        metrics = {f"{self.prefix}grad_norm": norm}
        if results:
            metrics |= zip(self._logged, _mean(results).tolist(), strict=True)
        if not math.isfinite(norm):
            found = ", ".join(f"{name} {value:.3g}" for name, value in metrics.items())
            raise TrainingError(f"a gradient is not finite ({found}). Lower the learning rate or scale the rewards.")
        return metrics
