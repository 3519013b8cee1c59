"""Records a function as a CUDA graph.

All graphs of a device share one pool of memory, so together they need only as much as the largest. That is safe because
they run one after another, and their inputs and outputs lie outside the pool.
"""

import gc
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from threading import get_ident
from weakref import WeakSet

import torch
from torch import Tensor

from reinforge.core.errors import CaptureError

Function = Callable[..., Sequence[Tensor]]
TOO_LARGE = "it takes about half of the GPU's free memory or more"
_SPARE_MEMORY = 1.25
# A warning of PyTorch is the only sign of these before a capture fails on them.
_OBSTACLES = {
    "called a synchronizing": "one of its operations waits for the GPU, as most of torch.linalg does",
    "AccumulateGrad node's stream": "a tensor computed from its weights is kept elsewhere. Call detach() on it",
}
_alive: defaultdict[torch.device, WeakSet[torch.cuda.CUDAGraph]] = defaultdict(WeakSet)


class NotReplayable(Exception):
    """A function cannot run as a CUDA graph. The message is a fallback reason, worded to follow "because"."""


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Returns the stream for warming up, and the one for capturing.

    They stay the same, since PyTorch reuses a pool's memory only within one stream. And they differ, so that the cuBLAS
    workspace of the graphs is in their pool. Outside it, it would be freed with the first graph that goes.
    """
    return [torch.cuda.Stream(device) for _ in range(2)]  # type: ignore[no-untyped-call]


@contextmanager
def _refusing_obstacles() -> Iterator[None]:
    by_thread = defaultdict(list)
    with warnings.catch_warnings(action="always"), ExitStack() as restoring:
        # These settings hold for the whole process, and other threads may wait for the GPU as they like.
        warnings.showwarning = lambda message, *_, **__: by_thread[get_ident()].append(str(message))
        restoring.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        restoring.callback(torch.set_warn_always, torch.is_warn_always_enabled())
        torch.cuda.set_sync_debug_mode("warn")
        torch.set_warn_always(True)
        yield
    for words, reason in _OBSTACLES.items():
        if any(words in message for message in by_thread[get_ident()]):
            raise NotReplayable(reason)


def _warm_up(function: Function, inputs: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Runs the function, and returns tensors for its outputs. It raises if that shows that a graph would fail."""
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved(device)
    try:
        with torch.cuda.stream(_streams(device)[0]), _refusing_obstacles():
            outputs = [output.detach().clone() for output in function(*inputs)]
    finally:
        torch.cuda.synchronize(device)
    # A graph keeps its memory to itself, and each check needs as much again.
    needed = torch.cuda.memory_reserved(device) - reserved
    if _SPARE_MEMORY * needed > torch.cuda.mem_get_info(device)[0]:
        raise NotReplayable(TOO_LARGE)
    return outputs


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    other = next(iter(_alive[device]), None)
    torch.cuda.empty_cache()
    # An empty graph warns, but is harmless.
    with torch.cuda.stream(_streams(device)[1]), warnings.catch_warnings(action="ignore"), ExitStack() as restoring:
        # The garbage collector could free an older graph in the middle of the capture, which would corrupt it.
        if gc.isenabled():
            restoring.callback(gc.enable)
        gc.disable()
        graph.capture_begin(other.pool() if other else None, capture_error_mode="thread_local")
        try:
            yield
        except Exception as error:
            # The function has just run well, so the capture is the cause.
            cause = str(error).partition("\n")[0]
            raise NotReplayable(f"it cannot be a CUDA graph: {cause}") from None
        finally:
            _end_capture(graph)


def _end_capture(graph: torch.cuda.CUDAGraph) -> None:
    try:
        graph.capture_end()
    except RuntimeError as error:
        # PyTorch's generator and allocator are now stuck in the capture, so not even eager code can go on.
        raise CaptureError("CUDA could not capture a step. Start a new process, and set `engine: eager`.") from error


def _replay(graph: torch.cuda.CUDAGraph, default: torch.cuda.Stream) -> None:
    """Replays on the default stream, whatever the caller's is, so that no two graphs use the pool at once."""
    current = torch.cuda.current_stream(default.device)
    if current == default:
        graph.replay()
        return
    default.wait_stream(current)
    with torch.cuda.stream(default):
        graph.replay()
    current.wait_stream(default)


def capture_graph(
    function: Function, inputs: Sequence[Tensor], device: torch.device
) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """Returns a function that replays the graph, and the tensors that get its outputs."""
    outputs = _warm_up(function, inputs, device)
    graph = torch.cuda.CUDAGraph()
    with _capturing(graph, device):
        for target, output in zip(outputs, function(*inputs), strict=True):
            target.copy_(output.detach())
    _alive[device].add(graph)
    return partial(_replay, graph, torch.cuda.default_stream(device)), outputs
