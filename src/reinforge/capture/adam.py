"""Gradient clipping and Adam over one flat tensor of parameters."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


def flatten_parameters(parameters: Iterable[Tensor]) -> Tensor:
    """Move the parameters' data into one flat tensor, which they then share, and return it."""
    unique = list(dict.fromkeys(parameters))
    flat = torch.cat([parameter.detach().reshape(-1) for parameter in unique])
    for parameter, part in zip(unique, flat.split([p.numel() for p in unique]), strict=True):
        parameter.data = part.view(parameter.shape)
    return flat


class Adam(nn.Module):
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
        self._settings = (*betas, eps, float("inf") if max_grad_norm is None else max_grad_norm)
        self.weights = flatten_parameters(self._optimised)
        self.gradient = torch.zeros_like(self.weights)
        self.register_buffer("mean", torch.zeros_like(self.weights))
        self.register_buffer("square", torch.zeros_like(self.weights))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64, device=self.weights.device))

    def backward(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self._optimised, allow_unused=True, materialize_grads=True)
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self.gradient)

    @torch.no_grad()
    def step(self, learning_rate: Tensor) -> Tensor:
        beta1, beta2, eps, max_norm = self._settings
        norm: Tensor = torch.linalg.vector_norm(self.gradient)
        if norm.isfinite():
            gradient = self.gradient * (max_norm / (norm + 1e-6)).clamp(max=1)
            self.count += 1
            self.mean.lerp_(gradient, 1 - beta1)
            self.square.lerp_(gradient * gradient, 1 - beta2)
            scale = (self.square / (1 - beta2**self.count)).sqrt() + eps
            self.weights -= learning_rate / (1 - beta1**self.count) * self.mean / scale
        return norm
