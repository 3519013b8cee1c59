"""A GPU that is simulated on the CPU, so that a tensor on the wrong device fails a test on any machine.

Tensors stay in ordinary memory. A mark on the storage says that it counts as being on `cuda`, and each call of PyTorch
is held to CUDA's rules on mixing devices.
"""

from contextlib import ExitStack, contextmanager
from contextvars import Context
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reinforge.capture import graphs
from reinforge.capture.tracer import unvalidated

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
META = torch.device("meta")
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "__getitem__", "__setitem__"}


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_on_gpu(tensor):
    return getattr(_storage(tensor), "is_on_gpu", False)


def _device_of(tensor):
    if tensor.is_meta:
        return META
    return GPU if is_on_gpu(tensor) else CPU


def _tensors(*values):
    return [it for it in tree_leaves(values) if isinstance(it, Tensor)]


class _Marker(TorchDispatchMode):
    """Marks what the operations inside one call of PyTorch allocate, backward passes included."""

    is_marking = False

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if self.is_marking:
            is_literal = func is torch.ops.aten.lift_fresh.default and result.ndim
            given = [] if is_literal else [_storage(it) for it in _tensors(args, kwargs)]
            for storage in map(_storage, _tensors(result)):
                if not any(storage is it for it in given):
                    storage.is_on_gpu = True
        return result


class _Rules(TorchFunctionMode):
    def __init__(self, marker):
        super().__init__()
        self._marker = marker

    def _run(self, on_gpu, func, *args, **kwargs):
        before, self._marker.is_marking = self._marker.is_marking, on_gpu
        try:
            return func(*args, **kwargs)
        finally:
            self._marker.is_marking = before

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        device = args[0].device if args and isinstance(args[0], Tensor) else device or tensor.device
        on_gpu = device.type == "cuda"
        options = {"copy": copy or on_gpu != is_on_gpu(tensor), "memory_format": memory_format or torch.preserve_format}
        return self._run(on_gpu, tensor.to, dtype or tensor.dtype, **options)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "_parse_to":
            return func(*args, **kwargs)
        # Transformers builds a model there. On any other device it would leave the model's buffers unset.
        if torch.device(kwargs.get("device") or CPU) == META:
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._move(*args, **kwargs) if name == "to" else self._move(args[0], name)
        if name == "__deepcopy__":
            return self._move(args[0].detach(), args[0].device, copy=True)
        if name in ("numpy", "__array__") and is_on_gpu(args[0]):
            if not kwargs.get("force"):
                raise TypeError("can't convert a cuda tensor to NumPy")
            return self._move(args[0].detach(), CPU).numpy()
        if kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            result = self._run(on_gpu, func, *args, **kwargs | {"device": CPU})
            return self._move(result, GPU if on_gpu else CPU)

        tensors = _tensors(args, kwargs)
        on_gpu = any(map(is_on_gpu, tensors))
        if name in _MAY_MIX:
            if name == "__getitem__" and on_gpu and not is_on_gpu(args[0]):
                raise RuntimeError("a tensor on the cpu is indexed by one on cuda")
            on_gpu = is_on_gpu(tensors[0])
        elif on_gpu:
            # Only an operand without axes may stay on the host, where it counts as a Python number.
            is_written = name.endswith("_") and not name.endswith("__")
            strict = name in ("stack", "cat")
            if any(not is_on_gpu(it) and (it.ndim or strict or (is_written and it is args[0])) for it in tensors):
                raise RuntimeError(f"{name} expected all tensors on the same device, but found cuda and cpu")
        return self._run(on_gpu, func, *args, **kwargs)


def _flatten_as_cudnn_does(layer):
    """cuDNN gives the weights of a recurrent layer new storage whenever it is asked to flatten them."""
    weights = layer._flat_weights
    if all(isinstance(it, Tensor) and is_on_gpu(it) for it in weights):
        parts = torch.cat([it.detach().ravel() for it in weights]).split([it.numel() for it in weights])
        for weight, part in zip(weights, parts, strict=True):
            weight.data = part.view(weight.shape)


def _capture_by_running_again(function, inputs, device):
    outputs = [it.detach().clone() for it in function(*inputs)]

    def replay():
        with unvalidated():
            for output, result in zip(outputs, function(*inputs), strict=True):
                output.copy_(result.detach())

    return replay, outputs


def backward_on_another_thread():
    """CUDA's backward pass has a thread of its own. That gets PyTorch's modes, but none of Python's ContextVars."""
    run = torch.autograd._engine_run_backward

    def elsewhere(*args, **kwargs):
        if torch.autograd.is_multithreading_enabled():
            return Context().run(run, *args, **kwargs)
        return run(*args, **kwargs)

    return mock.patch.object(torch.autograd, "_engine_run_backward", elsewhere)


@contextmanager
def generator_of_a_gpu():
    """Starts CUDA as far as its global generator goes, and yields that. `torch.manual_seed` seeds it too."""
    generator = torch.Generator()
    generator.seed()
    with (
        mock.patch.object(torch.cuda, "is_initialized", lambda: True),
        mock.patch.object(torch.cuda, "default_generators", (generator,)),
        mock.patch.object(torch.cuda, "manual_seed_all", generator.manual_seed),
    ):
        yield generator


@contextmanager
def simulated_gpu():
    properties = {
        "device": _device_of,
        "is_cuda": is_on_gpu,
        "is_cpu": lambda tensor: not is_on_gpu(tensor),
    }
    with ExitStack() as stack:
        for name, read in properties.items():
            stack.enter_context(mock.patch.object(Tensor, name, property(read)))
        stack.enter_context(mock.patch.object(torch.cuda, "is_available", lambda: True))
        stack.enter_context(mock.patch.object(nn.RNNBase, "flatten_parameters", _flatten_as_cudnn_does))
        stack.enter_context(mock.patch.object(graphs, "capture_graph", _capture_by_running_again))
        stack.enter_context(backward_on_another_thread())
        stack.enter_context(_Rules(stack.enter_context(_Marker())))
        yield
