"""Computes the gradient of a loss as `loss.backward()` would, without changing any parameter's `.grad`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _graph_of(loss: Tensor) -> set[Any]:
    nodes = set()
    pending = [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    return nodes


def _by_backward(loss: Tensor, parameters: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor | None]:
    before = {tensor: tensor.grad for tensor in (*parameters, *leaves)}
    for tensor in before:
        tensor.grad = None
    loss.backward()  # type: ignore[no-untyped-call]
    found = [parameter.grad for parameter in parameters]
    for tensor, gradient in before.items():
        tensor.grad = gradient
    return found


def gradients_of(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Returns each parameter's gradient as a dense tensor, or None if the parameter is frozen or unused."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if not trainable or not loss.requires_grad:
        return [None] * len(parameters)
    nodes = _graph_of(loss)
    # `autograd.grad` skips needless work, but it cannot enter a reentrant checkpoint, nor call these hooks.
    has_checkpoint = any(node.name() == "CheckpointFunctionBackward" for node in nodes)
    if has_checkpoint or any(parameter._post_accumulate_grad_hooks for parameter in trainable):
        found = _by_backward(loss, trainable, [node.variable for node in nodes if hasattr(node, "variable")])
    else:
        found = list(torch.autograd.grad(loss, trainable, allow_unused=True))
    by_parameter = {}
    for parameter, gradient in zip(trainable, found, strict=True):
        if gradient is not None and gradient.is_sparse:
            gradient = gradient.to_dense()
        by_parameter[parameter] = gradient
    return [by_parameter.get(parameter) for parameter in parameters]
