"""Modules that use the corners of PyTorch. Each maps [batch, 4] to [batch, 4].

`between(iteration)` is what a callback does before an iteration. `eager` is a part of the warning that a module must
give; without it, the module must stay captured.
"""

import random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

SETTINGS = {"scale": 1.0}
MODULES = []


class Odd(nn.Module):
    eager = None

    def __init_subclass__(cls):
        MODULES.append(cls)

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.build()

    def build(self):
        pass

    def middle(self, x):
        return x

    def forward(self, x):
        return self.second(self.middle(self.first(x).tanh()))

    def between(self, iteration):
        pass


class TiedWeights(Odd):
    def build(self):
        self.second.weight = self.first.weight


class TransposedWeights(Odd):
    def middle(self, x):
        return functional.linear(x, self.first.weight.T)


class UsedTwice(Odd):
    def middle(self, x):
        return self.first(x)


class ForwardHooks(Odd):
    def build(self):
        self.first.register_forward_hook(lambda module, inputs, output: output * 2)
        self.second.register_forward_pre_hook(lambda module, inputs: inputs[0].flip(-1))


class BackwardHooks(Odd):
    def build(self):
        self.second.register_full_backward_hook(lambda module, inward, outward: (-inward[0],))
        self.second.weight.register_hook(lambda gradient: gradient * torch.eye(4))


class HookAfterAccumulating(Odd):
    def build(self):
        def negate(parameter):
            parameter.grad.neg_()

        self.first.weight.register_post_accumulate_grad_hook(negate)


class HookAddedAndRemoved(Odd):
    def between(self, iteration):
        if iteration == 2:
            self.handle = self.first.register_forward_hook(lambda module, inputs, output: -output)
        if iteration == 4:
            self.handle.remove()


class GradientHookAddedLater(Odd):
    def between(self, iteration):
        if iteration == 3:
            self.first.weight.register_hook(torch.neg)


class HookThatKeepsOutputs(Odd):
    eager = "it changes"

    def build(self):
        self.seen = []
        self.first.register_forward_hook(lambda module, inputs, output: self.seen.append(output.detach()))

    def middle(self, x):
        return x + self.seen[len(self.seen) // 2].mean()


class WeightNorm(Odd):
    def build(self):
        parametrizations.weight_norm(self.first)


class SpectralNorm(Odd):
    def build(self):
        parametrizations.spectral_norm(self.first)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


class OwnParametrization(Odd):
    def build(self):
        parametrize.register_parametrization(self.first, "weight", Symmetric())


class PrunedLater(Odd):
    def between(self, iteration):
        if iteration == 3:
            prune.l1_unstructured(self.first, "weight", 0.5)


class Lazy(Odd):
    def build(self):
        self.first = nn.LazyLinear(4)
        self.first(torch.zeros(1, 4))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


class GradientReversal(Odd):
    strength = 0.0

    def middle(self, x):
        return Reverse.apply(x, self.strength)

    def between(self, iteration):
        self.strength = iteration // 2


class StraightThrough(Odd):
    def middle(self, x):
        return x + (x.sign() - x).detach()


class GradientInForward(Odd):
    def middle(self, x):
        with torch.enable_grad():
            x = x if x.requires_grad else x.requires_grad_()
            return torch.autograd.grad(self.first(x).tanh().sum(), x, create_graph=True)[0]


class BufferInPlace(Odd):
    def build(self):
        self.register_buffer("mean", torch.zeros(4))

    def middle(self, x):
        return x - self.mean.lerp_(x.detach().mean(0), 0.2)


class BufferReboundInForward(Odd):
    eager = "BufferReboundInForward.mean"

    def build(self):
        self.register_buffer("mean", torch.zeros(4))

    def middle(self, x):
        self.mean = 0.8 * self.mean + 0.2 * x.detach().mean(0)
        return x - self.mean


class BufferReboundBetween(Odd):
    def build(self):
        self.register_buffer("shift", torch.zeros(4))

    def middle(self, x):
        return x + self.shift

    def between(self, iteration):
        self.shift = torch.full((4,), iteration / 4)


class WeightsReplaced(Odd):
    def between(self, iteration):
        if iteration == 3:
            self.first.weight.data = self.first.weight.data * 0.5


class WeightsReset(Odd):
    def between(self, iteration):
        if iteration == 3:
            self.second.reset_parameters()


class WeightsClippedInForward(Odd):
    def forward(self, x):
        self.first.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


class AttentionWithPadding(Odd):
    def build(self):
        self.attention = nn.MultiheadAttention(2, 1, batch_first=True)

    def middle(self, x):
        items, padding = x.view(-1, 2, 2), torch.stack([x[:, 0] > 2, x[:, 1] > 0], 1)
        return self.attention(items, items, items, key_padding_mask=padding)[0].flatten(1)


class TransformerLayer(Odd):
    def build(self):
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def middle(self, x):
        padding = torch.stack([x[:, 0] > 2, x[:, 1] > 0], 1)
        return self.layer(torch.stack([x, -x], 1), src_key_padding_mask=padding)[:, 0]


class Checkpointed(Odd):
    def middle(self, x):
        return checkpoint(self.first, x, use_reentrant=False)


class CheckpointedReentrant(Odd):
    def build(self):
        self.inner = nn.Linear(4, 4)

    def middle(self, x):
        return checkpoint(self.inner, x, use_reentrant=True) if x.requires_grad else self.inner(x)


class CheckpointedWithDropout(Odd):
    eager = "activation checkpointing with dropout"

    def build(self):
        self.inner = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 4))

    def middle(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


class SparseEmbedding(Odd):
    eager = "not a plain dense"

    def build(self):
        self.embedding = nn.Embedding(4, 4, sparse=True)

    def middle(self, x):
        return x + self.embedding(x.argmax(1))


class EmbeddingWithMaxNorm(Odd):
    def build(self):
        self.embedding = nn.Embedding(4, 4, max_norm=1.0, padding_idx=0)

    def middle(self, x):
        return x + self.embedding(x.argmax(1))


class Recurrent(Odd):
    def build(self):
        self.lstm = nn.LSTM(2, 2, bidirectional=True)

    def middle(self, x):
        return self.lstm(x.view(-1, 2, 2).transpose(0, 1))[0][-1]


class DoublePrecision(Odd):
    def build(self):
        self.wide = nn.Linear(4, 4).double()

    def middle(self, x):
        return self.wide(x.double()).float()


class ChannelsLast(Odd):
    def build(self):
        self.convolution = nn.Conv2d(2, 2, (1, 3), padding=(0, 1)).to(memory_format=torch.channels_last)

    def middle(self, x):
        return self.convolution(x.view(-1, 2, 1, 2)).flatten(1)


class Unfrozen(Odd):
    def build(self):
        self.first.requires_grad_(False)

    def between(self, iteration):
        self.first.requires_grad_(iteration >= 3)


class FrozenForAWhile(Odd):
    def between(self, iteration):
        self.second.bias.requires_grad_(iteration not in (1, 2))


class UnusedAtFirst(Odd):
    is_deep = False

    def build(self):
        self.extra = nn.Linear(4, 4)

    def middle(self, x):
        return self.extra(x) if self.is_deep else x

    def between(self, iteration):
        self.is_deep = iteration in (2, 3, 5)


class Pretrained(Odd):
    def build(self):
        self.part = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False).eval()

    def middle(self, x):
        return self.part(x)


class ModeSwitched(Odd):
    def build(self):
        self.norm = nn.BatchNorm1d(4)

    def middle(self, x):
        return self.norm(x)

    def between(self, iteration):
        self.norm.train(iteration not in (2, 3))


class DropoutRateChanged(Odd):
    def build(self):
        self.dropout = nn.Dropout(0.1)

    def middle(self, x):
        return self.dropout(x)

    def between(self, iteration):
        self.dropout.p = 0.1 if iteration < 3 else 0.6


class LayerSwapped(Odd):
    def build(self):
        self.activation = nn.ReLU()

    def middle(self, x):
        return self.activation(x)

    def between(self, iteration):
        if iteration == 3:
            self.activation = nn.Sigmoid()


class GlobalChanged(Odd):
    def middle(self, x):
        return x * SETTINGS["scale"]

    def between(self, iteration):
        SETTINGS["scale"] = 1.0 if iteration < 3 else -1.0


class ConfigChanged(Odd):
    def build(self):
        self.config = SimpleNamespace(scales=[1.0, 1.0], shift=np.zeros(1))

    def middle(self, x):
        return x * self.config.scales[1] + float(self.config.shift[0])

    def between(self, iteration):
        self.config.scales[1], self.config.shift[0] = 1 + (iteration > 2), iteration > 4


class CountsCalls(Odd):
    eager = "CountsCalls.calls"
    calls = 0

    def middle(self, x):
        self.calls += 1
        return x * (self.calls > 20)


class FillsACache(Odd):
    table = None

    def middle(self, x):
        if self.table is None:
            self.table = torch.arange(4.0).sin()
        return x + self.table


class PythonRandom(Odd):
    eager = "random numbers from Python"

    def middle(self, x):
        return x if random.random() < 0.9 else -x


class NumpyRandom(Odd):
    eager = "random numbers from NumPy"

    def middle(self, x):
        return x.roll(np.random.randint(4), 1)


class OwnGenerator(Odd):
    eager = "random numbers from OwnGenerator.generator"

    def build(self):
        self.generator = np.random.default_rng(0)

    def middle(self, x):
        return x * self.generator.uniform()


class TorchRandom(Odd):
    def middle(self, x):
        return x + 0.1 * torch.randn_like(x)


class BranchesOnData(Odd):
    eager = "reads a tensor's value"

    def middle(self, x):
        return x if x.mean() > 0 else self.first(x)


class SelectsByMask(Odd):
    eager = "depends on the data"

    def middle(self, x):
        return x - x[x > 0].sum() / 20


class GainsALayer(Odd):
    def build(self):
        self.layers = nn.Sequential(nn.Tanh())

    def middle(self, x):
        return self.layers(x)

    def between(self, iteration):
        if iteration == 4:
            self.layers.append(nn.Sigmoid())


class ChangesADilation(Odd):
    def build(self):
        self.layer = nn.Conv1d(1, 1, 3, padding=1)

    def middle(self, x):
        return self.layer(x[:, None])[:, 0]

    def between(self, iteration):
        if iteration == 4:
            self.layer.dilation = self.layer.padding = (2,)


class ChangesASet(Odd):
    def build(self):
        self.stages = {"early"}

    def middle(self, x):
        return x if "early" in self.stages else -x

    def between(self, iteration):
        if iteration == 4:
            self.stages ^= {"early", "late"}
