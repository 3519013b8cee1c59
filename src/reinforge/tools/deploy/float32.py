"""Takes float64 out of a policy, for processors and runtimes that lack it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reinforge.policy.statistics import RunningMeanStd

KEEPS_FLOAT64 = "one of its modules computes with a float64 tensor that is neither a parameter nor a buffer."


def narrowed(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which the policy gets an input or a state of this dtype."""
    if dtype.is_floating_point:
        return torch.float32
    # PyTorch can do little with these but convert them.
    if dtype in (torch.uint16, torch.uint32, torch.uint64):
        return torch.int64
    return dtype


def _standardize(mean: Tensor, remainder: Tensor, deviation: Tensor, values: Tensor) -> Tensor:
    return (values.float() - mean - remainder) / deviation


def narrow_policy(policy: nn.Module) -> None:
    """Changes a policy's weights and statistics to float32, in place."""
    for module in policy.modules():
        if isinstance(module, RunningMeanStd):
            # Rounding the mean of a feature like 50 ± 0.01 would shift it visibly, so the remainder is kept too.
            mean = module.mean.float()
            remainder = (module.mean - mean).float()
            standardize = partial(_standardize, mean, remainder, module.deviation.float())
            module.standardize = standardize  # type: ignore[method-assign]
    policy.float()


def _narrowed_argument(argument: Any) -> Any:
    if argument is torch.float64:
        return torch.float32
    return argument


class WithoutFloat64(TorchFunctionMode):
    """Within this mode, code that asks PyTorch for float64 gets float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.double:
            func = Tensor.float
        named = {name: _narrowed_argument(value) for name, value in (kwargs or {}).items()}
        return func(*map(_narrowed_argument, args), **named)
