"""Gradient clipping and Adam over one flat tensor of parameters."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn


def flatten_parameters(parameters: Iterable[Tensor]) -> Tensor:
    """Move the data of float32 parameters into one flat tensor, which they then share, and return it."""
    unique = list(dict.fromkeys(parameters))
    if not unique:
        return torch.zeros(0, dtype=torch.float32)
    if others := {parameter.dtype for parameter in unique} - {torch.float32}:
        raise TypeError(f"parameters must be float32, not {others.pop()}")
    flat = torch.cat([parameter.detach().reshape(-1) for parameter in unique])
    start = 0
    for parameter in unique:
        parameter.data = flat[start : start + parameter.numel()].view(parameter.shape)
        start += parameter.numel()
    return flat


def _apply(weights: Tensor, mean: Tensor, square: Tensor, gradient: Tensor, rates: Tensor) -> None:
    """What the tape does in one instruction."""
    clip, mean_rate, square_rate, step_size, correction, eps = rates.unbind()
    gradient = torch.where(clip > 0, gradient * clip, 0)
    mean.lerp_(gradient, mean_rate)
    square.lerp_(gradient.square_(), square_rate)
    weights.addcdiv_(mean * step_size, square.sqrt().mul_(correction).add_(eps), value=-1)


_library = torch.library.Library("reinforge", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "adam(Tensor(a!) weights, Tensor(b!) mean, Tensor(c!) square, Tensor gradient, Tensor rates) -> ()"
)
_library.impl("adam", _apply, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]


class Adam(nn.Module):
    """Adam (Kingma and Ba 2015) after clipping by global norm, in a form that can be captured.

    It moves its parameters into the flat tensor `weights`, so put them on their device first, and give each
    parameter to one optimiser only. The state dict holds the moments and the step count.
    """

    mean: Tensor
    square: Tensor
    count: Tensor

    def __init__(
        self,
        parameters: Iterable[Tensor],
        *,
        max_grad_norm: float | None,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        super().__init__()
        self._optimised = list(dict.fromkeys(parameters))
        self._max_grad_norm, self._eps, self._betas = max_grad_norm, eps, betas
        self.weights = flatten_parameters(self._optimised)
        self.gradient = torch.zeros_like(self.weights)
        self.register_buffer("mean", torch.zeros_like(self.weights))
        self.register_buffer("square", torch.zeros_like(self.weights))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64, device=self.weights.device))

    def backward(self, loss: Tensor) -> None:
        """Put the gradient of `loss` in `gradient`. It is zero for parameters that are unused or frozen."""
        trainable = [parameter for parameter in self._optimised if parameter.requires_grad]
        found = iter(torch.autograd.grad(loss, trainable, allow_unused=True, materialize_grads=True))
        parts = [next(found) if p.requires_grad else torch.zeros_like(p) for p in self._optimised]
        torch.cat([part.reshape(-1) for part in parts], out=self.gradient)

    @torch.no_grad()
    def step(self, learning_rate: Tensor) -> Tensor:
        """Clip and apply `gradient`, and return its norm before clipping. If that is not finite, change nothing."""
        norm: Tensor = torch.linalg.vector_norm(self.gradient)
        is_finite = norm < torch.inf
        self.count += is_finite
        limit = self._max_grad_norm
        clip = torch.ones_like(norm) if limit is None else (limit / (norm + 1e-6)).clamp(max=1)
        steps = self.count.clamp(min=1)
        # This is 1 - beta**steps, without the cancellation that float32 would suffer.
        mean_bias, square_bias = (-torch.expm1(steps * (math.log(beta) if beta else -math.inf)) for beta in self._betas)
        mean_rate, square_rate, eps = (
            torch.full_like(norm, number) for number in (1 - self._betas[0], 1 - self._betas[1], self._eps)
        )
        step_size = (learning_rate / mean_bias).to(norm).reshape(())
        rates = torch.stack([clip, mean_rate, square_rate, step_size, square_bias.rsqrt(), eps])
        rates[:4].masked_fill_(~is_finite, 0)
        torch.ops.reinforge.adam(self.weights, self.mean, self.square, self.gradient, rates)
        return norm
