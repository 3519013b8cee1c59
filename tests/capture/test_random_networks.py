"""Networks built at random from the operations that run natively give the same numbers under every engine."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from reinforge.capture import CapturedFunction
from reinforge.capture.tape import Tape
from reinforge.capture.tracer import record

# Each layer maps two tensors [batch, width] and a weight [width, width] to one such tensor.
LAYERS = {
    "linear": lambda x, y, w: functional.linear(x, w, w[0]),
    "product": lambda x, y, w: (x @ y.T).tanh() @ x / len(x),
    "batched product": lambda x, y, w: (x[:, :, None] @ y[:, None, :] * w).mean(1),
    "add": lambda x, y, w: torch.add(x, y, alpha=0.5) - w[-1],
    "gate": lambda x, y, w: x * (y @ w).sigmoid(),
    "divide": lambda x, y, w: x / (1 + y.square()),
    "activations": lambda x, y, w: functional.gelu(x) + functional.elu(y) - functional.silu(x * w[0]),
    "relu": lambda x, y, w: (x @ w).relu(),
    "exponentials": lambda x, y, w: functional.softplus(x).log1p() + (-y.square()).exp(),
    "waves": lambda x, y, w: x.sin().lerp(y.cos(), 0.3),
    "softmax": lambda x, y, w: x.softmax(0) + (y @ w).log_softmax(1) / 4,
    "layer norm": lambda x, y, w: functional.layer_norm(x, x.shape[1:], w[0], w[1], eps=0.1),
    "reductions": lambda x, y, w: x - y.mean(0) + x.logsumexp(1, keepdim=True) / 4 - (y @ w).amax(),
    "variance": lambda x, y, w: x * (y.var(1, keepdim=True) + 1).rsqrt(),
    "join": lambda x, y, w: torch.cat([x, y], 1)[:, 1::2],
    "stack": lambda x, y, w: torch.stack([x, y], 2).flatten(1)[:, : len(w)].flip(1),
    "transpose": lambda x, y, w: x.T.reshape(y.shape),
    "index": lambda x, y, w: x[torch.arange(len(x)) // 2] + w[torch.arange(len(x)) % len(w)],
    "gather": lambda x, y, w: x.gather(1, (torch.arange(x.numel()) * 3 % len(w)).view(x.shape)),
    "mask": lambda x, y, w: torch.where(torch.arange(len(w)) % 2 == 0, x, y).masked_fill(w[0] > 0.3, 0.5),
    "in place": lambda x, y, w: (x + 1).mul_(0.5).add_(y.detach()),
    "slice assignment": lambda x, y, w: (z := x.clone(), z[:, :1].copy_(y[:, -1:]))[0],
    "convolution": lambda x, y, w: functional.conv1d(torch.stack([x, y], 1), w[None, :2, :3], padding=1)[:, 0],
    "double": lambda x, y, w: (x.double() * y.double().tanh()).float(),
    "cell": lambda x, y, w: torch.gru_cell(x, y, w.repeat(3, 1), w.T.repeat(3, 1)),
}


def random_network(random):
    """A function that gives outputs and gradients. Each layer reads any two earlier results, so they branch."""
    width, depth = random.choice([3, 8, 17, 40]), random.integers(4, 14)
    weights = [nn.Parameter(torch.tensor(random.normal(size=(width, width)) / width**0.5).float()) for _ in range(3)]
    names = random.choice(list(LAYERS), depth)
    wiring = [(*random.integers(max(at - 2, 0), at + 1, 2), random.integers(3)) for at in range(depth)]

    def outputs_and_gradients(x):
        results = [x.requires_grad_() @ weights[0]]
        for name, (left, right, weight) in zip(names, wiring, strict=True):
            results.append(LAYERS[name](results[left], results[right], weights[weight]))
        loss = sum(it.square().mean() for it in results[-3:])
        return [results[-1], loss, *torch.autograd.grad(loss, [x, *weights], materialize_grads=True)]

    return outputs_and_gradients, (random.choice([1, 5, 32]), width), ", ".join(names)


@pytest.mark.parametrize("seed", range(40))
def test_outputs_and_gradients_agree_on_one_thread_and_on_several(seed, always_threaded):
    random = np.random.default_rng(seed)
    function, shape, layers = random_network(random)
    inputs = random.normal(size=(3, *shape)).astype(np.float32)

    def results(engine, threads):
        torch.set_num_threads(threads)
        return list(map(CapturedFunction(function, name=layers, engine=engine), inputs))

    expected, alone, together = results("eager", 1), results("captured", 1), results("captured", 2 + seed % 2)
    torch.testing.assert_close(alone, expected, rtol=1e-3, atol=1e-4, msg=lambda text: f"{layers}: {text}")
    torch.testing.assert_close(together, alone, rtol=0, atol=0, msg=lambda text: f"{layers}: {text}")
    for threads in (1, 2 + seed % 2):
        torch.set_num_threads(threads)
        tape = Tape(record(function, [torch.tensor(inputs[0])])[0])
        tape.fuse()
        fused = list(zip(*tape.scan([inputs]), strict=True))
        fused = [tuple(map(np.asarray, outputs)) for outputs in fused]
        torch.testing.assert_close(fused, alone, rtol=0, atol=0, msg=lambda text: f"fused {layers}: {text}")
