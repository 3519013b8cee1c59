"""Gradient clipping and Adam, applied at once to parameters that lie next to each other in memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from reinforge.capture.gradients import gradients_of


def flatten_parameters(parameters: Iterable[Tensor]) -> Tensor:
    """Moves the data of float32 parameters into one flat tensor, which they then share, and returns it."""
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


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _is_plain(parameter: Tensor) -> bool:
    return parameter.dtype == torch.float32 and parameter.is_contiguous()


def _adjoins(first: Tensor, second: Tensor) -> bool:
    same_storage = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    return (
        same_storage and _is_plain(first) and _is_plain(second) and first.data_ptr() + first.nbytes == second.data_ptr()
    )


class Adam(nn.Module):
    """Adam (Kingma and Ba 2015) with gradient clipping by global norm, in a form that can be captured.

    As in `torch.optim`, a parameter that is frozen or unused is skipped, and counts only its own steps.

    For speed, the parameters are moved into the flat tensor `weights`. A parameter that already shares its memory, with
    another optimiser or with cuDNN, stays where it is. One that moves later is updated in its new place.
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
        given = [it for it in dict.fromkeys(parameters) if it.is_floating_point() or it.is_complex()]
        self.optimised = [it for it in given if it.requires_grad]
        self.dormant = [it for it in given if not it.requires_grad]
        """The parameters that were frozen from the start. To save memory, they get no moments until `wake`."""
        self.cuts: set[int] = set()
        """The indices in `optimised` of the parameters whose step count may differ from the previous one's."""
        self._max_grad_norm, self._eps, self._betas = max_grad_norm, eps, betas
        self._used: list[bool] | None = None
        owners = (it for it in self.optimised if _is_plain(it) and it.untyped_storage().nbytes() == it.nbytes)
        self.weights = flatten_parameters(owners)
        self.gradient = torch.zeros(0, device=given[0].device if given else None)
        for name in ("mean", "square", "count"):
            self.register_buffer(name, self.gradient.long() if name == "count" else self.gradient)
        self._allocate()

    def _allocate(self) -> None:
        self._starts = [0, *accumulate(_real(it).numel() for it in self.optimised)]
        sizes = dict.fromkeys(("gradient", "mean", "square"), self._starts[-1]) | {"count": len(self.optimised)}
        for name, size in sizes.items():
            setattr(self, name, _padded(getattr(self, name), size))

    def wake(self) -> None:
        """Starts optimising the dormant parameters. This reallocates the moments, so it cannot be captured."""
        self.cuts.add(len(self.optimised))
        self.optimised, self.dormant = self.optimised + self.dormant, []
        self._allocate()

    def _runs(self, used: Sequence[bool], joined: Iterable[bool]) -> Iterator[tuple[int, int]]:
        """Yields the index ranges of used parameters in which each one is `joined` to the one before."""
        first = 0
        for index, is_joined in enumerate([*joined, False], 1):
            if used and not (is_joined and used[index] == used[first]):
                yield from [(first, index)] * used[first]
                first = index

    def backward(self, loss: Tensor) -> None:
        """Puts the gradient of `loss` in `gradient`. It is zero for parameters that are unused or frozen."""
        found = gradients_of(loss, self.optimised)
        self._used = [it is not None for it in found]
        parts = [torch.zeros_like(p) if it is None else it for p, it in zip(self.optimised, found, strict=True)]
        if parts:
            torch.cat([_real(part).reshape(-1).float() for part in parts], out=self.gradient)

    @torch.no_grad()
    def step(self, learning_rate: Tensor, skip_unused: bool = True) -> Tensor:
        """Clips and applies `gradient`, and returns its norm before clipping.

        If that is not finite, nothing changes.
        """
        parameters = self.optimised
        used = self._used if skip_unused and self._used else [it.requires_grad for it in parameters]
        places = range(1, len(parameters))
        self.cuts |= {at for at in places if used[at] != used[at - 1]}
        norm: Tensor = torch.linalg.vector_norm(self.gradient)
        is_finite, limit = norm < torch.inf, self._max_grad_norm
        clip = torch.ones_like(norm) if limit is None else (limit / (norm + 1e-6)).clamp(max=1)
        joined = [at not in self.cuts and _adjoins(parameters[at - 1], parameters[at]) for at in places]
        for first, end in self._runs(used, joined):
            self.count[first:end].add_(is_finite)
            rates = self._rates(self.count[first].clamp(min=1), clip, learning_rate)
            rates[:4].masked_fill_(~is_finite, 0)
            own = [it[self._starts[first] : self._starts[end]] for it in (self.mean, self.square, self.gradient)]
            weights = parameters[first].detach()
            if _is_plain(weights):
                torch.ops.reinforge.adam(weights.as_strided(own[0].shape, (1,)), *own, rates)
            else:
                mean, square, gradient = (it.view(_real(weights).shape) for it in own)
                _apply(_real(weights), mean, square, gradient, rates)
        return norm

    def _rates(self, steps: Tensor, clip: Tensor, learning_rate: Tensor) -> Tensor:
        # This is 1 - beta**steps, without the cancellation that float32 would suffer.
        mean_bias, square_bias = (-torch.expm1(steps * (math.log(beta) if beta else -math.inf)) for beta in self._betas)
        mean_rate, square_rate, eps = (
            torch.full_like(clip, number) for number in (1 - self._betas[0], 1 - self._betas[1], self._eps)
        )
        step_size = (learning_rate / mean_bias).to(clip).reshape(())
        return torch.stack([clip, mean_rate, square_rate, step_size, square_bias.rsqrt(), eps])

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        mean, square, count = (state[prefix + name] for name in ("mean", "square", "count"))
        if self.dormant and len(mean) > len(self.mean):
            self.wake()
        if len(mean) in self._starts:
            # Older checkpoints may hold one count for all parameters, and no moments for those that were frozen from
            # the start.
            count = count if count.ndim else count.expand(self._starts.index(len(mean)))
            for name, stored in (("mean", mean), ("square", square), ("count", count)):
                state[prefix + name] = _padded(stored, max(len(getattr(self, name)), len(stored)))
        super()._load_from_state_dict(state, prefix, *rest)
        self.cuts |= {at + 1 for at, gap in enumerate(self.count.diff().tolist()) if gap}


def _padded(values: Tensor, size: int) -> Tensor:
    return torch.cat([values, values.new_zeros(size - len(values))])
