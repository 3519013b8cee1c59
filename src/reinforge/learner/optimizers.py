"""The choices of `algorithm.optimizer`. Their settings have the names and defaults of those in `torch.optim`."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from reinforge.capture import Adam
from reinforge.capture.optimizer import Optimizer, Update
from reinforge.core.errors import SettingsError
from reinforge.core.parts import OptimizerPart, Part
from reinforge.core.registry import find, register, registered
from reinforge.core.settings import Count, InvalidSettings, NonNegative, Positive, under

Decay = Annotated[float, Field(ge=0, lt=1)]
_UNFIT = {"LBFGS": "must compute the loss several times in each step", "SparseAdam": "needs sparse gradients"}


@register("optimizer", "adam")
def adam(
    parameters: Iterable[Tensor],
    max_grad_norm: float | None,
    betas: tuple[Decay, Decay] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> Adam:
    """Adam. PPO, A2C and their variants default to an `eps` of 1e-5."""
    return Adam(parameters, max_grad_norm=max_grad_norm, eps=eps, betas=betas, weight_decay=weight_decay)


@register("optimizer", "adamw")
def adamw(
    parameters: Iterable[Tensor],
    max_grad_norm: float | None,
    betas: tuple[Decay, Decay] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
) -> Adam:
    """Adam with decoupled weight decay."""
    return Adam(
        parameters, max_grad_norm=max_grad_norm, eps=eps, betas=betas, weight_decay=weight_decay, decoupled=True
    )


@register("optimizer", "rmsprop")
class RMSprop(Optimizer):
    """Divides the gradient by its running root mean square. PPO, A2C and their variants default to an `eps` of 1e-5."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        max_grad_norm: float | None,
        alpha: Decay = 0.99,
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0.0,
        momentum: Decay = 0.0,
        centered: bool = False,
    ) -> None:
        moments = ["square"]
        if centered:
            moments.append("mean")
        if momentum:
            moments.append("velocity")
        super().__init__(parameters, max_grad_norm, moments, weight_decay)
        self._alpha = alpha
        self._eps = eps
        self._momentum = momentum
        self._centered = centered

    def _update(self, update: Update) -> None:
        gradient = update.decayed_gradient
        square = update.moments[0].lerp_(gradient.square(), 1 - self._alpha)
        if self._centered:
            square = (square - update.moments[1].lerp_(gradient, 1 - self._alpha).square()).clamp(min=0)
        direction = gradient / (square.sqrt() + self._eps)
        if self._momentum:
            direction = update.moments[-1].mul_(self._momentum).add_(direction)
        update.weights.sub_(update.safe_rate * direction)


@register("optimizer", "sgd")
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        max_grad_norm: float | None,
        momentum: Decay = 0.0,
        weight_decay: NonNegative = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and not momentum:
            raise SettingsError("algorithm.optimizer.nesterov: needs a momentum above 0")
        moments = ["velocity"] if momentum else []
        super().__init__(parameters, max_grad_norm, moments, weight_decay)
        self._momentum = momentum
        self._nesterov = nesterov

    def _update(self, update: Update) -> None:
        gradient = update.decayed_gradient
        direction = gradient
        if self._momentum:
            velocity = update.moments[0].mul_(self._momentum).add_(gradient)
            if self._nesterov:
                direction = gradient + self._momentum * velocity
            else:
                direction = velocity
        update.weights.sub_(update.safe_rate * direction)


@register("optimizer", "laprop")
class LaProp(Optimizer):
    """DreamerV3's optimiser. It clips each tensor's gradient to `clip` times the norm of its weights, divides by the
    root mean square, and only then adds momentum. The rate rises from 0 over `warmup` steps.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        max_grad_norm: float | None,
        betas: tuple[Decay, Decay] = (0.9, 0.999),
        eps: NonNegative = 1e-8,
        clip: Positive = 0.3,
        warmup: Count = 1000,
    ) -> None:
        super().__init__(parameters, max_grad_norm, ["velocity", "square"], 0.0)
        self._betas = betas
        self._eps = eps
        self._clip = clip
        self._warmup = warmup

    @torch.no_grad()
    def step(self, learning_rate: Tensor, skip_unused: bool = True) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(self.gradient)
        sizes = [parameter.numel() for parameter in self.optimised]
        for weights, gradient in zip(self.optimised, self.gradient.split(sizes), strict=True):  # type: ignore[no-untyped-call]
            most = self._clip * torch.linalg.vector_norm(weights).clamp(min=1e-3)
            gradient.div_((torch.linalg.vector_norm(gradient) / most).clamp(min=1))
        super().step(learning_rate, skip_unused)
        return norm

    def _update(self, update: Update) -> None:
        first, second = self._betas
        steps = update.steps.float()
        gradient = update.decayed_gradient
        square = update.moments[1].lerp_(gradient.square(), 1 - second)
        scaled = gradient / ((square / (1 - second**steps)).sqrt() + self._eps)
        velocity = update.moments[0].lerp_(scaled, 1 - first)
        rate = update.safe_rate * (steps / self._warmup).clamp(max=1) / (1 - first**steps)
        update.weights.sub_(rate * velocity)


class TorchOptimizer(Optimizer):
    """Hands the clipped gradient to an optimiser of `torch.optim`, which runs eagerly."""

    is_capturable = False

    def __init__(self, parameters: Iterable[Tensor], max_grad_norm: float | None, part: Part) -> None:
        super().__init__(parameters, max_grad_norm, (), 0.0)
        self.wake()
        weights = [parameter for parameter in self.optimised if parameter.ndim]
        numbers = [parameter for parameter in self.optimised if not parameter.ndim]
        others: list[torch.optim.Optimizer] = []
        if find("optimizer", part.name) is torch.optim.Muon:
            # Muon is defined only for matrices, and its authors leave the other parameters to AdamW.
            rest = [parameter for parameter in self.optimised if parameter.ndim != 2]
            weights = [parameter for parameter in weights if parameter.ndim == 2]
            numbers = []
            if rest:
                others.append(torch.optim.AdamW(rest, weight_decay=0))
        groups: list[dict[str, Any]] = [{"params": weights}, {"params": numbers, "weight_decay": 0}]
        try:
            # The rate is set before each step, but some classes need one to start with.
            self._inner = [part.build([group for group in groups if group["params"]], lr=1e-3), *others]
        except ValueError as error:
            if isinstance(error, InvalidSettings):
                raise
            raise SettingsError(f"algorithm.optimizer: {part.name} raised ValueError: {error}") from error
        self._initial_groups = [[dict(group) for group in inner.param_groups] for inner in self._inner]

    @torch.no_grad()
    def step(self, learning_rate: Tensor, skip_unused: bool = True) -> Tensor:
        norm, is_finite, clip = self._measure_gradient()
        if is_finite:
            sizes = [parameter.numel() for parameter in self.optimised]
            gradients = (self.gradient * clip).split(sizes)  # type: ignore[no-untyped-call]
            for parameter, gradient, used in zip(self.optimised, gradients, self._used_now(skip_unused), strict=True):
                if used:
                    parameter.grad = gradient.view(parameter.shape).to(parameter.dtype)
                else:
                    parameter.grad = None
            for inner in self._inner:
                for group in inner.param_groups:
                    group["lr"] = float(learning_rate)
                inner.step()
                inner.zero_grad()
        return norm

    def get_extra_state(self) -> list[Any]:
        states = []
        for inner, initial in zip(self._inner, self._initial_groups, strict=True):
            # Some classes keep a step count or a step size among a group's settings.
            groups = [
                {
                    key: value
                    for key, value in group.items()
                    if key not in ("params", "lr") and value is not before.get(key)
                }
                for group, before in zip(inner.param_groups, initial, strict=True)
            ]
            # A checkpoint's keys are strings, so the parameters' numbers are stored in pairs with their state.
            states.append({"state": list(inner.state_dict()["state"].items()), "groups": groups})
        return states

    def set_extra_state(self, state: list[Any]) -> None:
        for inner, own in zip(self._inner, state, strict=True):
            whole = inner.state_dict()
            groups = [group | changed for group, changed in zip(whole["param_groups"], own["groups"], strict=True)]
            inner.load_state_dict({"state": dict(own["state"]), "param_groups": groups})


def _is_torch_optimizer(factory: Any) -> bool:
    return inspect.isclass(factory) and issubclass(factory, torch.optim.Optimizer)


_TORCH_CLASSES = {name.lower(): value for name, value in vars(torch.optim).items() if _is_torch_optimizer(value)}


def _by_full_name(part: Part) -> Part:
    """Lets a class of `torch.optim` go by its bare name, in any case. A built-in optimiser of that name comes first."""
    if part.name in registered("optimizer"):
        return part
    if part.name.lower() in registered("optimizer"):
        return replace(part, name=part.name.lower())
    short = part.name.removeprefix("torch.optim.").lower()
    if short in _TORCH_CLASSES:
        return replace(part, name=f"torch.optim:{_TORCH_CLASSES[short].__name__}")
    return part


AnyOptimizer = Annotated[OptimizerPart, AfterValidator(_by_full_name)]


def build_optimizer(part: Part, parameters: Iterable[Tensor], max_grad_norm: float | None, eps: float) -> Optimizer:
    """Builds the optimiser. `eps` is the algorithm's default for the built-in ones."""
    taken = {"lr", "max_grad_norm"} & part.settings.keys()
    if taken:
        raise SettingsError(
            f"algorithm.optimizer.{taken.pop()}: use algorithm.learning_rate and algorithm.max_grad_norm"
        )
    factory = find("optimizer", part.name)
    reason = _UNFIT.get(factory.__name__)
    if reason:
        raise SettingsError(f"algorithm.optimizer: {factory.__name__} {reason}, which training cannot offer")
    if not _is_torch_optimizer(factory) and factory.__module__ != __name__:
        raise SettingsError(f"algorithm.optimizer: {part.name} should be a subclass of torch.optim.Optimizer")
    with under("algorithm"):
        if _is_torch_optimizer(factory):
            return TorchOptimizer(parameters, max_grad_norm, part)
        own = inspect.signature(factory).parameters
        theirs = inspect.signature(_TORCH_CLASSES.get(part.name, factory)).parameters
        setting = next((key for key in part.settings if key in theirs and key not in own), None)
        if setting:
            name = f"torch.optim.{_TORCH_CLASSES[part.name].__name__}"
            raise SettingsError(
                f"algorithm.optimizer.{setting}: the built-in {part.name} lacks it. Name {name} instead."
            )
        built: Optimizer = part.build(parameters, max_grad_norm=max_grad_norm, eps=eps)
    return built
