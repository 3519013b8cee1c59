"""Adam, whose update of a whole network is one instruction on a tape."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from reinforge.capture.optimizer import Optimizer, Update


def _apply(weights: Tensor, mean: Tensor, square: Tensor, gradient: Tensor, rates: Tensor) -> None:
    """Applies one Adam update in eager PyTorch. A tape does the same in one instruction."""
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


def _bias_correction(beta: float, steps: Tensor) -> Tensor:
    """Returns 1 - beta**steps, without the cancellation that float32 would suffer."""
    log_beta = math.log(beta) if beta else -math.inf
    return -torch.expm1(steps * log_beta)


class Adam(Optimizer):
    """Adam (Kingma and Ba 2015). With `decoupled`, weight decay shrinks the weights directly, as in AdamW."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        *,
        max_grad_norm: float | None,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        decoupled: bool = False,
    ) -> None:
        super().__init__(parameters, max_grad_norm, ("mean", "square"), weight_decay)
        self._eps = eps
        self._betas = betas
        self._decoupled = decoupled

    def _update(self, update: Update) -> None:
        weights = update.weights
        gradient = update.gradient
        clip = update.clip
        if update.decay and self._decoupled:
            weights.mul_(1 - update.safe_rate * update.decay)
        elif update.decay:
            gradient = update.decayed_gradient
            clip = torch.ones_like(clip)
        rates = self._rates(update.steps, clip, update.rate)
        rates[:4].masked_fill_(~update.is_finite, 0)
        mean, square = update.moments
        if weights.ndim == 1 and weights.is_contiguous():
            torch.ops.reinforge.adam(weights, mean, square, gradient, rates)
        else:
            _apply(weights, mean, square, gradient, rates)

    def _rates(self, steps: Tensor, clip: Tensor, learning_rate: Tensor) -> Tensor:
        """Returns the six coefficients that `_apply` unpacks, as one tensor [6]."""
        mean_beta, square_beta = self._betas
        mean_bias = _bias_correction(mean_beta, steps)
        square_bias = _bias_correction(square_beta, steps)
        mean_rate = torch.full_like(clip, 1 - mean_beta)
        square_rate = torch.full_like(clip, 1 - square_beta)
        eps = torch.full_like(clip, self._eps)
        step_size = (learning_rate / mean_bias).to(clip).reshape(())
        return torch.stack([clip, mean_rate, square_rate, step_size, square_bias.rsqrt(), eps])
