"""Gradient clipping and updates, applied at once to parameters that lie next to each other in memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reinforge.capture.gradients import gradients_of


def flatten_parameters(parameters: Iterable[Tensor]) -> Tensor:
    """Moves the data of float32 parameters into one flat tensor, which they then share, and returns it."""
    unique = list(dict.fromkeys(parameters))
    if not unique:
        return torch.zeros(0, dtype=torch.float32)
    others = {parameter.dtype for parameter in unique} - {torch.float32}
    if others:
        raise TypeError(f"parameters must be float32, not {others.pop()}")
    flat = torch.cat([parameter.detach().reshape(-1) for parameter in unique])
    start = 0
    for parameter in unique:
        parameter.data = flat[start : start + parameter.numel()].view(parameter.shape)
        start += parameter.numel()
    return flat


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor


def _is_plain(parameter: Tensor) -> bool:
    return parameter.dtype == torch.float32 and parameter.is_contiguous()


def _adjoins(first: Tensor, second: Tensor) -> bool:
    same_storage = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    return (
        same_storage and _is_plain(first) and _is_plain(second) and first.data_ptr() + first.nbytes == second.data_ptr()
    )


class Update(NamedTuple):
    """One step for some parameters. Their weights, gradient and moments all have the same shape."""

    weights: Tensor
    gradient: Tensor
    moments: list[Tensor]
    steps: Tensor
    """The number of their steps, including this one."""
    clip: Tensor
    """The factor by which the gradient is clipped."""
    rate: Tensor
    is_finite: Tensor
    decay: float

    @property
    def safe_rate(self) -> Tensor:
        """The learning rate, or 0 if the gradient is not finite."""
        return torch.where(self.is_finite, self.rate, 0).float().reshape(())

    @property
    def decayed_gradient(self) -> Tensor:
        """The clipped gradient, with that of the weight decay added."""
        clipped = torch.where(self.is_finite, self.gradient * self.clip, 0)
        if self.decay:
            return clipped + self.decay * self.weights
        return clipped


class Optimizer(nn.Module):
    """The base of optimisers that can be captured. It clips by global norm, and a subclass adds `_update`.

    As in `torch.optim`, a parameter that is frozen or unused is skipped, and counts only its own steps.

    For speed, the parameters are moved into the flat tensor `weights`. A parameter that already shares its memory, with
    another optimiser or with cuDNN, stays where it is. One that moves later is updated in its new place.
    """

    count: Tensor
    is_capturable = True

    def __init__(
        self, parameters: Iterable[Tensor], max_grad_norm: float | None, moments: Sequence[str], weight_decay: float
    ) -> None:
        """`moments` names the buffers that hold one number for each weight."""
        super().__init__()
        given = [
            parameter
            for parameter in dict.fromkeys(parameters)
            if parameter.is_floating_point() or parameter.is_complex()
        ]
        self.optimised = [parameter for parameter in given if parameter.requires_grad]
        self.dormant = [parameter for parameter in given if not parameter.requires_grad]
        """The parameters that were frozen from the start. To save memory, they get no moments until `wake`."""
        self.cuts: set[int] = set()
        """The indices in `optimised` of the parameters whose step count may differ from the previous one's."""
        self._max_grad_norm = max_grad_norm
        self._moments = tuple(moments)
        self._weight_decay = weight_decay
        self._used: list[bool] | None = None
        owners = (
            parameter
            for parameter in self.optimised
            if _is_plain(parameter) and parameter.untyped_storage().nbytes() == parameter.nbytes
        )
        self.weights = flatten_parameters(owners)
        self.gradient = torch.zeros(0, device=given[0].device if given else None)
        for name in moments:
            self.register_buffer(name, self.gradient)
        self.register_buffer("count", self.gradient.long())
        self._allocate()

    def _allocate(self) -> None:
        self._starts = [0, *accumulate(_real(parameter).numel() for parameter in self.optimised)]
        sizes = dict.fromkeys(("gradient", *self._moments), self._starts[-1]) | {"count": len(self.optimised)}
        for name, size in sizes.items():
            setattr(self, name, _padded(getattr(self, name), size))

    def wake(self) -> None:
        """Starts optimising the dormant parameters. This reallocates the moments, so it cannot be captured."""
        self.cuts.add(len(self.optimised))
        self.optimised = self.optimised + self.dormant
        self.dormant = []
        self._allocate()

    def _runs(self, used: Sequence[bool], joined: Iterable[bool]) -> Iterator[tuple[int, int]]:
        """Yields the index ranges of used parameters in which each one is `joined` to the one before."""
        first = 0
        for index, is_joined in enumerate([*joined, False], 1):
            if used and not (is_joined and used[index] == used[first]):
                if used[first]:
                    yield first, index
                first = index

    def backward(self, loss: Tensor) -> None:
        """Puts the gradient of `loss` in `gradient`. It is zero for parameters that are unused or frozen."""
        found = gradients_of(loss, self.optimised)
        self._used = [gradient is not None for gradient in found]
        parts = []
        for parameter, gradient in zip(self.optimised, found, strict=True):
            if gradient is None:
                gradient = torch.zeros_like(parameter)
            parts.append(gradient)
        if parts:
            torch.cat([_real(part).reshape(-1).float() for part in parts], out=self.gradient)

    def add_backward(self, loss: Tensor) -> None:
        """Adds the gradient of a further loss to the one that `backward` has left."""
        for at, found in enumerate(gradients_of(loss, self.optimised)):
            if found is not None and self._used:
                self.gradient[self._starts[at] : self._starts[at + 1]] += _real(found).reshape(-1)
                self._used[at] = True

    @torch.no_grad()
    def step(self, learning_rate: Tensor, skip_unused: bool = True) -> Tensor:
        """Clips and applies `gradient`, and returns its norm before clipping.

        If that is not finite, the weights stay as they are.
        """
        parameters = self.optimised
        used = self._used_now(skip_unused)
        places = range(1, len(parameters))
        self.cuts |= {at for at in places if used[at] != used[at - 1]}
        norm, is_finite, clip = self._measure_gradient()
        # A single number, such as SAC's temperature, is no weight of a network, so it does not decay.
        decays = [self._weight_decay if parameter.ndim else 0.0 for parameter in parameters]
        joined = [
            at not in self.cuts and decays[at - 1] == decays[at] and _adjoins(parameters[at - 1], parameters[at])
            for at in places
        ]
        for first, end in self._runs(used, joined):
            self.count[first:end].add_(is_finite)
            own = slice(self._starts[first], self._starts[end])
            weights = parameters[first].detach()
            if _is_plain(weights):
                weights = weights.as_strided((own.stop - own.start,), (1,))
            else:
                weights = _real(weights)
            gradient = self.gradient[own].view(weights.shape)
            moments = [getattr(self, name)[own].view(weights.shape) for name in self._moments]
            steps = self.count[first].clamp(min=1)
            self._update(Update(weights, gradient, moments, steps, clip, learning_rate, is_finite, decays[first]))
        return norm

    def _used_now(self, skip_unused: bool) -> list[bool]:
        if skip_unused and self._used:
            return self._used
        return [parameter.requires_grad for parameter in self.optimised]

    def _measure_gradient(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradient's norm, whether that is finite, and the factor that clips it."""
        norm: Tensor = torch.linalg.vector_norm(self.gradient)
        is_finite = norm < torch.inf
        if self._max_grad_norm is None:
            clip = torch.ones_like(norm)
        else:
            clip = (self._max_grad_norm / (norm + 1e-6)).clamp(max=1)
        return norm, is_finite, clip

    def _update(self, update: Update) -> None:
        raise NotImplementedError

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        count = state[prefix + "count"]
        if self.dormant and count.ndim and len(count) > len(self.count):
            self.wake()
        if self._moments and prefix + self._moments[0] in state:
            size = len(state[prefix + self._moments[0]])
            if self.dormant and size > len(self.gradient):
                self.wake()
            if not count.ndim and size in self._starts:
                # A single count stands for all parameters that have moments.
                state[prefix + "count"] = count.expand(self._starts.index(size))
        # There are no moments for parameters that were frozen from the start.
        for name in (*self._moments, "count"):
            stored = state.get(prefix + name)
            if stored is not None and stored.ndim and (name == "count" or len(stored) in self._starts):
                state[prefix + name] = _padded(stored, max(len(getattr(self, name)), len(stored)))
        super()._load_from_state_dict(state, prefix, *rest)
        self.cuts |= {at + 1 for at, gap in enumerate(self.count.diff().tolist()) if gap}


def _padded(values: Tensor, size: int) -> Tensor:
    return torch.cat([values, values.new_zeros(size - len(values))])
