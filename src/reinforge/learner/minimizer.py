"""One gradient step: a loss, its backward pass and Adam."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.capture import Adam
from reinforge.capture.named import CapturedDictFunction, Tensors
from reinforge.core.distributed import LearnerGroup
from reinforge.core.errors import TrainingError
from reinforge.core.spaces import Array, Arrays

Loss = Callable[[Tensors], tuple[Tensor, Tensors]]
"""A loss takes a minibatch, and returns the loss and other results. Results that are single numbers are logged."""


def _fetched(results: list[Any]) -> Array:
    return torch.stack(results).numpy(force=True) if isinstance(results[0], Tensor) else np.array(results)


class Minimizer:
    """Runs the whole gradient step as one captured function.

    With several learners it is two captured functions, and the all-reduce of the gradients lies between them.
    """

    def __init__(
        self,
        capture: Callable[..., CapturedDictFunction],
        loss: Loss,
        adam: Adam,
        rate: Tensor,
        name: str,
        after: Callable[[], None] | None,
        held: tuple[list[Tensor], Tensor],
        group: LearnerGroup | None,
    ) -> None:
        """`held` has some parameters, and a flag that keeps them unchanged while it is true."""
        self._loss, self._adam, self._rate, self._after, self._held = loss, adam, rate, after, held
        self.keeps_on_device = not rate.is_cpu
        self.name = name
        self.prefix = f"{name}_" if name else ""
        self._logged: list[str] = []
        self._results: list[Array] = []
        self._norms: list[Array] = []
        self._cuts: int | None = None
        label = f"{name} update".strip()
        capture = partial(capture, reads=(loss, after, adam))
        self._measure = capture(lambda minibatch: {"loss": loss(minibatch)[0]}, f"validation of the {label}")
        self._combine: Callable[[], None] | None = None
        if group is None:
            self._step = capture(lambda minibatch: self._gradient(minibatch) | self._apply(), label, True)
        else:
            # The all-reduce has a fixed size, so it needs room for parameters that may be unfrozen later.
            adam.wake()
            # Each learner contributes its gradient times its number of rows, followed by that number.
            self._terms = adam.gradient.new_zeros(len(adam.gradient) + 1)
            self._step = capture(self._weighted_gradient, label, True)
            apply = capture(self._apply_mean, label, True)
            self._combine = group.add_sum(self._terms, lambda: self._norms.append(apply({})["grad_norm"]))

    def _gradient(self, minibatch: Tensors) -> Tensors:
        loss, results = self._loss(minibatch)
        self._adam.backward(loss)
        numbers = {f"{self.prefix}loss": loss} | {name: value for name, value in results.items() if not value.ndim}
        self._logged = list(numbers)
        arrays = {name: value.detach() for name, value in results.items() if value.ndim}
        return arrays | {"numbers": torch.stack([value.detach().float() for value in numbers.values()])}

    @torch.no_grad()
    def _apply(self) -> Tensors:
        held, is_held = self._held
        before = [it.clone() for it in held]
        # A parameter that is unused here may have a gradient from another learner.
        norm = self._adam.step(self._rate, skip_unused=self._combine is None)
        for parameter, weights in zip(held, before, strict=True):
            parameter.copy_(torch.where(is_held, weights, parameter))
        if self._after is not None:
            self._after()
        return {"grad_norm": norm}

    def _weighted_gradient(self, minibatch: Tensors) -> Tensors:
        results = self._gradient(minibatch)
        rows = minibatch["valid"].float().sum() if "valid" in minibatch else self._terms.new_ones(())
        torch.cat([self._adam.gradient * rows, rows[None]], out=self._terms)
        return results

    def _apply_mean(self, _: Tensors) -> Tensors:
        self._adam.gradient.copy_(self._terms[:-1] / self._terms[-1].clamp(min=1))
        return self._apply()

    def __call__(self, minibatch: Mapping[str, Array]) -> Arrays:
        """Takes one gradient step, and returns the loss's results that are not single numbers. On a GPU they are
        tensors.
        """
        if self._adam.dormant and any(it.requires_grad for it in self._adam.dormant):
            self._adam.wake()
        if self._cuts not in (None, len(self._adam.cuts)):
            # Some parameters now count their Adam steps separately, which recordings for other shapes do not know.
            self._step.forget()
            self._cuts = None
        outputs: dict[str, Any] = self._step.on_device(minibatch) if self.keeps_on_device else self._step(minibatch)
        if self._cuts is None:
            self._cuts = len(self._adam.cuts)
        self._results.append(outputs.pop("numbers"))
        if self._combine is None:
            self._norms.append(outputs.pop("grad_norm"))
        else:
            self._combine()
        return outputs

    def measure(self, minibatch: Mapping[str, Array]) -> float:
        """Returns the loss without learning from it."""
        return float(self._measure(minibatch)["loss"])

    def latest(self, name: str, steps: int) -> float:
        """Returns the mean of a logged number over the last `steps` gradient steps of this update."""
        return float(_fetched(self._results[-steps:])[:, self._logged.index(name)].mean())

    def drain(self) -> dict[str, float]:
        if not self._norms:
            return {}
        results, norm = self._results, float(_fetched(self._norms).mean())
        self._results, self._norms = [], []
        metrics = {f"{self.prefix}grad_norm": norm}
        if results:
            metrics |= zip(self._logged, _fetched(results).mean(0).tolist(), strict=True)
        if not np.isfinite(norm):
            found = ", ".join(f"{name} {value:.3g}" for name, value in metrics.items())
            raise TrainingError(f"a gradient is not finite ({found}). Lower the learning rate or scale the rewards.")
        return metrics
