"""Differential cases: each is a function of tensors and the kinds of input to try it on."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

import reinforge.capture.adam  # noqa: F401  It registers the operator.
from reinforge.capture import Noise

FLOATS = ("float32", "float64")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
NUMBERS = (*FLOATS, "int64", "int8")
EVERY = (*FLOATS, *INTEGERS, "bool")


class Case(NamedTuple):
    function: Callable
    dtypes: tuple
    # "map" inputs broadcast and have any rank; "cube" inputs have three axes and one shape.
    layout: str
    # Whether inputs may hold NaN and infinity, and whether gradients are compared too.
    special: bool
    gradient: bool


CASES = {}


def add(dtypes, layout, *, special=True, gradient=True, **functions):
    assert not CASES.keys() & functions.keys()
    CASES.update({name: Case(function, dtypes, layout, special, gradient) for name, function in functions.items()})


def each(*names, of=torch):
    return lambda x: [getattr(of, name)(x) for name in names]


def indices(x, shape, limit):
    """Varied indices that the tape cannot treat as constants."""
    fixed = (torch.arange(math.prod(shape)) * 7 // 3).reshape(shape)
    return (fixed + (x > 0).sum()) % limit


def in_place(x, y):
    x = x.clone()
    x.mul_(y).add_(y, alpha=2).clamp_(-3, 3)
    x[..., :1] -= y[..., :1]
    x[0].zero_()
    x[:, -1].fill_(2)
    x[-1, 0] = y[0, 0]
    return x


def convolutions(x, y):
    """Scaled down, so that rounding in the long sums stays within the tolerance."""
    x, y = x / 4, y / 4
    image = torch.stack([x, x.flip(0)])
    return [
        functional.conv1d(x, y[..., :2], y[:, 0, 0]),
        functional.conv1d(x, y[:2, :, :3], stride=3, padding=2),
        functional.conv2d(image, y[None, :, :3, :2].repeat(3, 1, 1, 1), y[0, :3, 0], stride=(2, 1), padding=1),
        functional.conv2d(image.detach(), y[None, :, :4, :4], stride=2),
        functional.conv2d(image, y[None, :, :1, :2].detach(), stride=3),
        functional.conv3d(image[:, None], y[None, None, :2, :2, :2], stride=(1, 2, 2), padding=(1, 0, 1)),
    ]


def poolings(x):
    # Rounding makes ties, of which the first must get the gradient.
    images = [x[None], (x + x.detach().round() - x.detach())[None].contiguous(memory_format=torch.channels_last)]
    results = []
    for image in images:
        results += functional.max_pool2d(image, 3, 2, 1, return_indices=True)
        results.append(functional.max_pool2d(image, (2, 1)))
        results.append(functional.avg_pool2d(image, (3, 2), (2, 1), 1))
        results.append(functional.avg_pool2d(image, (2, 1), divisor_override=3))
    return results


def attentions(x, y):
    query, key = x[None].contiguous() / 2, y[None].contiguous() / 2
    # The first query sees no key.
    seen = (key[..., 0][..., None, :] > 0) & (torch.arange(x.shape[1])[:, None] > 0)
    return [
        functional.scaled_dot_product_attention(query, key, query + key),
        functional.scaled_dot_product_attention(query[:, :, 1:], key, key, is_causal=True, scale=0.1),
        functional.scaled_dot_product_attention(query, key, query, seen),
    ]


def activated(x, y):
    """Each product ends in an activation, or in its backward pass."""
    image = x[None].contiguous(memory_format=torch.channels_last) / 4
    weight = (y[None, :, :1, :1] / 4).repeat(len(x), 1, 1, 1)
    for activation in (torch.relu, torch.tanh, torch.relu):
        image = activation(functional.conv2d(image, weight))
    left, right = (it.flatten(0, 1)[:9].repeat(1, 2) / 4 for it in (x, y))
    square = left.T @ right
    return [image, (left @ square).relu() @ square, (left @ square).tanh() @ square, (right @ square).relu_()]


def with_out(x, y):
    joined, product = x.new_empty((2 * len(x), *x.shape[1:])), torch.empty_like(x)
    return torch.cat([x, y], out=joined), torch.mul(x, y, out=product)


def written_at(x, y, accumulate):
    rows = (torch.arange(len(x)) + (x > 0).sum()) % len(x) - len(x)
    return x.index_put((rows, indices(x, rows.shape, x.shape[1])), y[:, 0], accumulate)


def saturating(x):
    return [*each("elu", "selu", "hardtanh", "relu6", of=functional)(x), functional.elu_(x * 1, 0.5)]


def adam(x, y):
    state = [x.flatten().clone(), y.flatten().clone(), y.flatten().square()]
    torch.ops.reinforge.adam(*state, (x * y).flatten(), torch.tensor([0.5, 0.1, 0.01, 0.3, 2, 1e-3]))
    return state


def noise(x):
    source = Noise(3)
    return source.uniform(x.shape), source.normal(x.shape), source.state


add(
    NUMBERS,
    "map",
    add=lambda x, y: [x + y, x + 3, torch.add(x, y, alpha=2)],
    sub=lambda x, y: [x - y, 3 - x, torch.sub(x, y, alpha=2)],
    mul=lambda x, y: [x * y, x * 2, x * 0.5],
    div=lambda x, y: [x / y, x / 3, 2 / x],
    neg=each("neg"),
    abs=each("abs"),
    sign=each("sign"),
    relu=each("relu"),
    maximum=lambda x, y: torch.maximum(x, y),
    minimum=lambda x, y: torch.minimum(x, y),
    clamp=lambda x: [x.clamp(-1, 2), x.clamp(min=0), x.clamp(max=1), x.clamp_min(1), x.clamp_max(0)],
    clamp_tensor=lambda x, y, z: [x.clamp(y, z), x.clamp(min=y), x.clamp(max=z)],
    where=lambda x, y, z: [torch.where(x > 0, y, z), torch.where(x > 0, y, 2)],
    masked_fill=lambda x, y: [(x + y).masked_fill(y > 0, -5)],
    addcmul=lambda x, y, z: [torch.addcmul(x, y, z), torch.addcmul(x, y, z, value=2)],
    square=lambda x: [x**0, x**1, x**2, x**3],
)
add(
    EVERY,
    "map",
    gradient=False,
    compare=lambda x, y: [x == y, x != y, x < y, x <= y, x > y, x >= y, x > 0.5, x == 1, x <= y.float()],
    logic=lambda x, y: [x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.logical_not()],
    classify=each("isnan", "isinf", "isfinite"),
    fills=lambda x: [
        *(torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 3), torch.empty_like(x).fill_(1)),
        *(x.new_zeros(3), x.new_ones(9), x.new_full((2, 2), 1), x.new_empty(4).zero_()),
        *(torch.zeros(2), torch.ones(3), torch.full((9,), -1.5), torch.scalar_tensor(2), torch.tensor([1.5, 2])),
        *(torch.empty(3).fill_(2), torch.empty_strided((2, 3), (1, 2)).zero_()),
        *(torch.arange(5), torch.arange(1, 4, 0.5), torch.linspace(-1, 1, 51)),
    ],
)
add(
    EVERY,
    "map",
    special=False,
    gradient=False,
    cast=lambda x: [(x.abs() if x.is_floating_point() else x).to(getattr(torch, to), copy=True) for to in EVERY],
    promote=lambda x, y: [x + y.float(), x * y.long(), x * y.double().sum(), x + y, x * (y > 0)],
)
add((*INTEGERS, "bool"), "map", bitwise=lambda x, y: [x & y, x | y, x ^ y, ~x])
add(INTEGERS, "map", floor_divide=lambda x: [x // 3, x % 3, x.div(2, rounding_mode="floor")])
add(
    FLOATS,
    "map",
    rounding=each("floor", "ceil", "round", "trunc"),
    **{name: each(name) for name in ("sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p", "tanh")},
    **{name: each(name) for name in ("sigmoid", "sin", "cos", "erf", "atanh")},
    **{name: each(name, of=functional) for name in ("logsigmoid", "silu")},
    power=lambda x: [x**0.5, x**-0.5, x**-1, x**-2, x**1.7, 2**x],
    lerp=lambda x, y, z: [x.lerp(y, 0.25), x.lerp(y, 0.75), x.lerp(y, z)],
    addcdiv=lambda x, y, z: torch.addcdiv(x, y, z, value=-2),
    nan_to_num=lambda x: [x.nan_to_num(), x.nan_to_num(1, 2, 3)],
    softplus=lambda x: [functional.softplus(x), functional.softplus(x, 2, 3)],
    leaky_relu=lambda x: [functional.leaky_relu(x), functional.leaky_relu(x, 0.2)],
)
# PyTorch's own vector and scalar loops disagree about these gradients at NaN.
add(FLOATS, "map", gradient=False, saturating=saturating)
add(
    FLOATS,
    "map",
    special=False,
    saturating_gradient=saturating,
    gelu=lambda x: [functional.gelu(x), functional.gelu(x, approximate="tanh")],
    power_tensor=lambda x, y: (x.abs() + 0.1) ** y.clamp(-3, 3),
)
add(
    FLOATS,
    "cube",
    mse=lambda x, y: [functional.mse_loss(x, y, reduction=how) for how in ("none", "mean", "sum")],
    huber=lambda x, y: [functional.huber_loss(x, y, reduction=how, delta=0.7) for how in ("none", "mean", "sum")],
    smooth_l1=lambda x, y: [functional.smooth_l1_loss(x, y, reduction=how, beta=0.7) for how in ("none", "mean")],
    mean=lambda x: [x.mean(), x.mean(0), x.mean((0, 2), keepdim=True), x[0, 0, 0].mean()],
    var=lambda x: [x.var(), x.var(1, correction=0), x.std((1, 2), keepdim=True)],
    norm=lambda x: [x.norm(), x.norm(dim=-1, keepdim=True)],
    logsumexp=lambda x: [x.logsumexp(-1), x.logsumexp((0, 1), keepdim=True)],
    softmax=lambda x: [x.softmax(-1), x.softmax(0), x.masked_fill(x < 0, -math.inf).softmax(1)],
    log_softmax=lambda x: [x.log_softmax(-1), x.log_softmax(0), x.masked_fill(x < 0, -1e9).log_softmax(1)],
    embedding=lambda x: [functional.embedding(indices(x, (3, 5), len(x)), x[:, 0], padding) for padding in (None, 0)],
    mm=lambda x, y: [x[0] @ y[0].T, x[0].T @ y[0], x[..., 0] @ y[0], x[0] @ y[0, 0], x[0, 0] @ y[0, 0]],
    bmm=lambda x, y: [x @ y.mT, x.mT @ y, x @ y[0].T],
    addmm=lambda x, y: [
        functional.linear(x, y[0], y[0, :, 0]),
        torch.addmm(x[0, :, :1], x[0], y[0].T),
        torch.addmm(x[0, 0, 0], x[0], y[0].T, beta=0.5, alpha=2),
        torch.baddbmm(x[..., :1], x, y.mT),
        torch.baddbmm(x[:, :1], x.mT, y),
    ],
)


def batch_norms(x, y):
    """Training mode with its running statistics, evaluation mode, and a batch without further axes."""
    x, y = x.transpose(0, 1), y.transpose(0, 1)
    weight, bias = y[0, :, 0], y[-1, :, -1]
    mean, variance = bias.detach().clone(), weight.detach().square() + 1
    return [
        functional.batch_norm(x, bias.detach(), weight.detach().square() + 1, weight, bias, eps=0.1),
        functional.batch_norm(x, mean, variance, weight, bias, training=True, momentum=0.3, eps=0.1),
        functional.batch_norm(x[..., 0], None, None, training=True, eps=0.1),
        mean,
        variance,
    ]


add(
    FLOATS,
    "cube",
    special=False,
    var_mean=lambda x: torch.var_mean(x, 2, correction=0),
    batch_norm=batch_norms,
    layer_norm=lambda x, y: [
        functional.layer_norm(x, x.shape[2:], y[0, 0], y[-1, -1], eps=0.1),
        functional.layer_norm(x, x.shape[1:], eps=0.1),
        functional.layer_norm(x.detach(), x.shape[2:], y[0, 0], eps=0.1),
    ],
)
add(
    NUMBERS,
    "cube",
    sum=lambda x: [x.sum(), x.sum(0), x.sum(1), x.sum(-1, keepdim=True), x.sum((0, 2)), x[:, ::2, 1:].sum()],
    amax=lambda x: [x.amax(), x.amax(0), x.amin(-1, keepdim=True), x.amin((0, 2)), x.max(), x.min()],
    max_dim=lambda x: [*x.max(0), *x.max(-1, keepdim=True), *x.min(1)],
    argmax=lambda x: [x.argmax(), x.argmin(keepdim=True), x.argmax(-1), x.argmin(0), x.argmax(1, keepdim=True)],
    cumsum=lambda x: [x.cumsum(0), x.cumsum(-1)],
    sort=lambda x: [*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True), x.sort(1).values.detach()],
    in_place=in_place,
)
add(
    (*FLOATS, "int64"),
    "cube",
    scatter_add=lambda x, y: [x.scatter_add(dim, indices(x, x.shape, x.shape[dim]), y) for dim in (0, 1, -1)],
    index_add=lambda x, y: x.index_add(1, indices(x, x.shape[1:2], x.shape[1]), y),
    index_accumulate=lambda x, y: written_at(x, y, accumulate=True),
    dot=lambda x, y: x[0] @ y[0].T,
)
add(
    EVERY,
    "cube",
    truth=lambda x: [x.any(), x.all(), x.any(0), x.all(-1, keepdim=True), x.all((0, 1))],
    join=lambda x, y: [torch.cat([x, y]), torch.cat([x, y[..., :0], y.float()], -1), torch.stack([x, y], 1)],
    views=lambda x: [x[0], x[:, -1], x[..., ::2], x[-1:], x.mT.flatten(), *x.unbind()[:1], *x.chunk(2, -1)],
    pad=lambda x: [functional.pad(x, (1, 2), value=1), functional.pad(x, (0, 1, -1, 2))],
    repeat=lambda x: [x.repeat(2, 1, 3), x[0].repeat(2, 2, 1), x.flip(0, -1)],
    gather=lambda x: [x.gather(dim, indices(x, x[:, :2].shape, x.shape[dim])) for dim in (0, 1, -1)],
    scatter=lambda x, y: [
        x.scatter(-1, indices(x, x[..., :1].shape, x.shape[-1]), y[..., :1]),
        x.scatter(-1, indices(x, x[..., :1].shape, x.shape[-1]), y.detach()),
        x.scatter(0, indices(x, x.shape, len(x)), 1),
    ],
    index_select=lambda x: [x.index_select(dim, indices(x, (5,), x.shape[dim])) for dim in (0, 1, -1)],
    index=lambda x: [
        x[indices(x, (2, 3), len(x)) - 1],
        x[:, indices(x, (4,), x.shape[1])],
        x[indices(x, (4, 1), len(x)), indices(x, (3,), x.shape[1])],
    ],
    index_put=lambda x, y: written_at(x, y, accumulate=False),
    one_hot=lambda x: functional.one_hot(indices(x, x.shape[:2], 5), 5),
)
add(NUMBERS, "cube", gradient=False, with_out=with_out)
add(
    ("float32",),
    "cube",
    special=False,
    convolution=convolutions,
    pooling=poolings,
    attention=attentions,
    activated=activated,
)
add(("float32",), "cube", special=False, gradient=False, adam=adam, noise=noise)
