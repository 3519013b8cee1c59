"""Rules for activations, losses, softmax and normalisation, with their backward passes."""

import math
from collections.abc import Sequence

import torch

from reinforge.capture.lowering.builder import Builder, lowers, require
from reinforge.capture.lowering.elementwise import rsqrt, same_name
from reinforge.capture.lowering.reductions import average, axes_of, total
from reinforge.capture.operands import Operand

_NONE = 0
_MEAN = 1

same_name("relu", "threshold_backward", "tanh", "tanh_backward", "sigmoid", "sigmoid_backward")
same_name("silu", "silu_backward", "softplus_backward")


@lowers("softplus")
def softplus(b: Builder, x: Operand, beta: float = 1, threshold: float = 20) -> Operand:
    return b.map("softplus", x, beta, threshold)


@lowers("log_sigmoid_forward")
def log_sigmoid(b: Builder, x: Operand) -> list[Operand]:
    return [b.map("log_sigmoid", x), b.map("exp", b.map("neg", b.map("abs", x)))]


@lowers("log_sigmoid_backward")
def log_sigmoid_backward(b: Builder, grad: Operand, x: Operand, saved: Operand) -> Operand:
    return b.map("mul", grad, b.map("sigmoid", b.map("neg", x)))


@lowers("leaky_relu")
def leaky_relu(b: Builder, x: Operand, slope: float = 0.01) -> Operand:
    return b.map("leaky_relu_backward", x, x, slope)


@lowers("leaky_relu_backward")
def leaky_relu_backward(b: Builder, grad: Operand, x: Operand, slope: float, is_result: bool) -> Operand:
    return b.map("leaky_relu_backward", grad, x, slope)


@lowers("hardtanh")
def hardtanh(b: Builder, x: Operand, low: float = -1, high: float = 1) -> Operand:
    return b.map("clamp", x, low, high)


@lowers("hardtanh_backward")
def hardtanh_backward(b: Builder, grad: Operand, x: Operand, low: float, high: float) -> Operand:
    return b.map("where", b.map("bitwise_and", b.map("gt", x, low), b.map("lt", x, high), dtype=torch.bool), grad, 0)


@lowers("elu")
def elu(b: Builder, x: Operand, alpha: float = 1, scale: float = 1, rate: float = 1) -> Operand:
    return b.map("elu", x, alpha * scale, scale, rate)


@lowers("elu_backward")
def elu_backward(
    b: Builder, grad: Operand, alpha: float, scale: float, rate: float, is_result: bool, x: Operand
) -> Operand:
    if is_result:
        slope = b.map("muladd", x, rate, alpha * scale * rate)
    else:
        slope = b.map("mul", b.map("exp", b.map("mul", x, rate)), alpha * scale * rate)
    return b.map("mul", grad, b.map("where", b.map("le", x, 0), slope, scale))


@lowers("gelu")
def gelu(b: Builder, x: Operand, approximate: str = "none") -> Operand:
    return b.map("gelu" if approximate == "none" else "gelu_tanh", x)


@lowers("gelu_backward")
def gelu_backward(b: Builder, grad: Operand, x: Operand, approximate: str = "none") -> Operand:
    return b.map("gelu_backward" if approximate == "none" else "gelu_tanh_backward", grad, x)


def _reduce_loss(b: Builder, loss: Operand, reduction: int) -> Operand:
    if reduction == _NONE:
        return loss
    if reduction == _MEAN:
        return average(b, loss)
    return total(b, loss)


def _loss_gradient(b: Builder, grad: Operand, slope: Operand, factor: float, reduction: int) -> Operand:
    if reduction == _MEAN:
        factor /= slope.size
    return b.map("mul", slope, b.map("mul", grad, float(factor)))


@lowers("mse_loss")
def mse(b: Builder, x: Operand, target: Operand, reduction: int = _MEAN) -> Operand:
    error = b.map("sub", x, target)
    return _reduce_loss(b, b.map("mul", error, error), reduction)


@lowers("mse_loss_backward")
def mse_backward(b: Builder, grad: Operand, x: Operand, target: Operand, reduction: int) -> Operand:
    return _loss_gradient(b, grad, b.map("sub", x, target), 2, reduction)


@lowers("huber_loss")
def huber(b: Builder, x: Operand, target: Operand, reduction: int = _MEAN, delta: float = 1) -> Operand:
    return _reduce_loss(b, b.map("huber", b.map("sub", x, target), delta), reduction)


@lowers("huber_loss_backward")
def huber_backward(b: Builder, grad: Operand, x: Operand, target: Operand, reduction: int, delta: float) -> Operand:
    return _loss_gradient(b, grad, b.map("clamp", b.map("sub", x, target), -delta, delta), 1, reduction)


@lowers("smooth_l1_loss")
def smooth_l1(b: Builder, x: Operand, target: Operand, reduction: int = _MEAN, beta: float = 1) -> Operand:
    require(beta > 0)
    return b.map("div", huber(b, x, target, reduction, beta), beta)


@lowers("smooth_l1_loss_backward")
def smooth_l1_backward(b: Builder, grad: Operand, x: Operand, target: Operand, reduction: int, beta: float) -> Operand:
    require(beta > 0)
    return huber_backward(b, b.map("div", grad, beta), x, target, reduction, beta)


def _below_maximum(b: Builder, x: Operand, dim: int) -> Operand:
    return b.map("sub", x, b.reduce("amax", [x], axes_of(x, dim)))


@lowers("_softmax")
def softmax(b: Builder, x: Operand, dim: int, half_to_float: bool) -> Operand:
    weights = b.map("exp", _below_maximum(b, x, dim))
    return b.map("div", weights, total(b, weights, dim, True))


@lowers("_log_softmax")
def log_softmax(b: Builder, x: Operand, dim: int, half_to_float: bool) -> Operand:
    shifted = _below_maximum(b, x, dim)
    return b.map("sub", shifted, b.map("log", total(b, b.map("exp", shifted), dim, True)))


@lowers("_softmax_backward_data")
def softmax_backward(b: Builder, grad: Operand, y: Operand, dim: int, input_dtype: torch.dtype) -> Operand:
    return b.map("mul", y, b.map("sub", grad, b.reduce("dot", [grad, y], axes_of(y, dim))))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(b: Builder, grad: Operand, y: Operand, dim: int, input_dtype: torch.dtype) -> Operand:
    return b.map("muladd", b.map("exp", y), b.map("neg", total(b, grad, dim, True)), grad)


@lowers("native_layer_norm")
def layer_norm(
    b: Builder, x: Operand, shape: Sequence[int], weight: Operand | None, bias: Operand | None, eps: float
) -> list[Operand]:
    axes = range(x.ndim - len(shape), x.ndim)
    mean = average(b, x, axes, True)
    centred = b.map("sub", x, mean)
    scale = rsqrt(b, b.map("muladd", b.reduce("dot", [centred, centred], axes), 1 / math.prod(shape), eps))
    return [b.map("muladd", b.map("mul", centred, scale), weight or 1, bias or 0), mean, scale]


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    b: Builder,
    grad: Operand,
    x: Operand,
    shape: Sequence[int],
    mean: Operand,
    scale: Operand,
    weight: Operand | None,
    bias: Operand | None,
    wanted: Sequence[bool],
) -> list[Operand]:
    outer = range(x.ndim - len(shape))
    axes = range(x.ndim - len(shape), x.ndim)
    normal = b.map("mul", b.map("sub", x, mean), scale)
    if weight:
        weighted = b.map("mul", grad, weight)
    else:
        weighted = grad
    slope = b.map("mul", b.reduce("dot", [weighted, normal], axes), -1 / math.prod(shape))
    results = [
        b.map("mul", b.map("muladd", normal, slope, b.map("sub", weighted, average(b, weighted, axes, True))), scale),
        b.reduce("dot", [grad, normal], outer).permute(axes),
        b.reduce("sum", [grad], outer).permute(axes),
    ]
    return [result for result, is_wanted in zip(results, wanted, strict=True) if is_wanted]


def _by_channel(x: Operand, like: Operand) -> Operand:
    """Returns a vector with one number for each channel, in a shape that broadcasts against [batch, channels, ...]."""
    for _ in like.shape[2:]:
        x = x.unsqueeze(-1)
    return x


@lowers("native_batch_norm")
def batch_norm(
    b: Builder,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand | None,
    running_variance: Operand | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Operand]:
    require(x.size and all(operand.dtype == x.dtype for operand in (weight, bias, running_mean) if operand))
    axes = [0, *range(2, x.ndim)]
    count = x.size // x.shape[1]
    if training:
        mean = average(b, x, axes, True)
        centred = b.map("sub", x, mean)
        squares = b.reduce("dot", [centred, centred], axes).permute([1])
        mean = mean.permute([1])
        scale = rsqrt(b, b.map("muladd", squares, 1 / count, eps))
        if running_mean and running_variance:
            b.copy(running_mean, b.map("lerp", running_mean, mean, momentum))
            b.copy(running_variance, b.map("lerp", running_variance, b.map("div", squares, count - 1), momentum))
    else:
        assert running_mean and running_variance
        centred = b.map("sub", x, _by_channel(running_mean, x))
        scale = rsqrt(b, b.map("add", running_variance, eps))
    if weight:
        factor = b.map("mul", scale, weight)
    else:
        factor = scale
    result = b.map("muladd", centred, _by_channel(factor, x), _by_channel(bias, x) if bias else 0)
    # In evaluation mode, PyTorch returns empty statistics.
    if training:
        return [result, mean, scale]
    return [result]


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    b: Builder,
    grad: Operand,
    x: Operand,
    weight: Operand | None,
    running_mean: Operand | None,
    running_variance: Operand | None,
    mean: Operand,
    scale: Operand,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> list[Operand]:
    require(x.size and all(operand.dtype == x.dtype for operand in (weight, running_mean) if operand))
    axes = [0, *range(2, x.ndim)]
    count = x.size // x.shape[1]
    if not training:
        assert running_mean and running_variance
        mean = running_mean
        scale = rsqrt(b, b.map("add", running_variance, eps))
    centred = b.map("sub", x, _by_channel(mean, x))
    if weight:
        factor = b.map("mul", scale, weight)
    else:
        factor = scale
    of_weight = b.map("mul", b.reduce("dot", [grad, centred], axes).permute([1]), scale)
    of_bias = b.reduce("sum", [grad], axes).permute([1])
    shift: Operand | float = 0
    if training:
        # The batch's own mean and variance depend on the input too.
        share = b.map("mul", factor, -1 / count)
        slope = b.map("mul", b.map("mul", of_weight, scale), share)
        offset = b.map("mul", of_bias, share)
        shift = b.map("muladd", centred, _by_channel(slope, x), _by_channel(offset, x))
    results = [b.map("muladd", grad, _by_channel(factor, x), shift), of_weight, of_bias]
    return [result for result, is_wanted in zip(results, wanted, strict=True) if is_wanted]
