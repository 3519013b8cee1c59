"""Compares a tape with a fresh eager run of its function."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from reinforge.capture.operands import Call
from reinforge.capture.tape import Tape
from reinforge.capture.tracer import Recording, Snapshot, bytes_of

Arrays = Sequence[NDArray[Any]]
CHANGED = "it depends on a Python value that changed"
REPLACED = "a tensor that it uses was replaced by another, not changed in place"
_RELATIVE = 1e-2
_ABSOLUTE = 1e-4
_JITTER = 1e-6
_JITTER_TRIALS = 4
_JITTER_MARGIN = 10


def structural_difference(old: Recording, new: Recording) -> str | None:
    """Returns what differs between two recordings, or None. The comparison is exact, so it gives no false alarms."""
    for before, after in zip(old.calls, new.calls, strict=False):
        if before != after and _comparable(before) != _comparable(after):
            if before.function is after.function:
                return f"{CHANGED} (the arguments of {before.function} differ)"
            return f"{CHANGED} (it now runs {after.function} in place of {before.function})"
    if len(old.calls) != len(new.calls) or old.outputs != new.outputs or old.shared.keys() != new.shared.keys():
        return f"{CHANGED} (it now runs other operations)"
    if old.literals != new.literals:
        return f"{CHANGED} (a tensor built from Python numbers differs)"
    for buffer, storage in old.shared.items():
        if storage.data_ptr() != new.shared[buffer].data_ptr():
            is_constant = buffer in new.borrowed and buffer not in new.before.contents
            if not (is_constant and torch.equal(bytes_of(storage), bytes_of(new.shared[buffer]))):
                return REPLACED
    return None


def _comparable(call: Call) -> str:
    """Returns a call in a form that compares equal despite NaNs, and despite generators being new Python objects."""
    flat = [call.function, call.results]
    for argument in (*call.args, *call.kwargs.items()):
        items = argument if isinstance(argument, tuple) else (argument,)
        flat += [getattr(item, "_cdata", item) for item in items]
    return repr(flat)


def state_arrays(recording: Recording, snapshot: Snapshot) -> list[NDArray[Any]]:
    """Returns the tensors that the function changes in place, each in full, as they are in `snapshot`."""
    dtypes = {operand.buffer: operand.dtype for call in recording.calls for operand in call.writes}
    arrays = []
    for buffer, (_, content) in snapshot.contents.items():
        dtype = dtypes[buffer]
        values = content[: len(content) // dtype.itemsize * dtype.itemsize].view(dtype)
        if dtype == torch.bfloat16:
            values = values.float()
        arrays.append(values.numpy())
    return arrays


def _distance(left: NDArray[Any], right: NDArray[Any]) -> float:
    with np.errstate(all="ignore"):
        gap = np.abs(np.subtract(left, right, dtype=np.result_type(left, np.float32)), dtype=np.float64)
        same = (left == right) | ((left != left) & (right != right))
        return _norm(np.where(same, 0, np.nan_to_num(gap, nan=np.inf, posinf=np.inf)))


def _norm(values: NDArray[Any]) -> float:
    # np.linalg.norm is avoided because it would wake BLAS's threads.
    return float(np.sqrt(np.square(np.abs(values), dtype=np.float64).sum()))


def exceeds_rounding(replayed: NDArray[Any], eager: NDArray[Any]) -> float:
    """Returns the distance between the two arrays, or 0 if it is within the tolerance."""
    distance = _distance(replayed, eager)
    scale = _norm(np.where(np.isfinite(eager), eager, 0))
    if distance > _RELATIVE * scale + _ABSOLUTE * replayed.size**0.5:
        return distance
    return 0.0


def _jittered_runs(tape: Tape, inputs: Arrays, before: Snapshot) -> Iterator[Arrays]:
    generator = np.random.default_rng(0)
    for _ in range(_JITTER_TRIALS):
        before.restore()
        nudged = []
        for array in inputs:
            if array.dtype.kind == "f":
                array = array * (1 + _JITTER * generator.standard_normal(array.shape))
            nudged.append(array)
        yield [*tape.run(nudged), *state_arrays(tape.recording, before.retake())]


def numeric_difference(tape: Tape, inputs: Arrays, before: Snapshot, replayed: Arrays, eager: Arrays) -> str | None:
    """Returns which result differs by more than rounding explains, or None. It may leave the function's state changed.

    Near-ties and cancellation can magnify rounding errors without limit. They magnify a tiny change of the inputs just
    as much, so a difference counts only if it is far larger than the effect of such a change.
    """
    excess = {}
    for index, (mine, theirs) in enumerate(zip(replayed, eager, strict=True)):
        distance = exceeds_rounding(mine, theirs)
        if distance:
            excess[index] = distance
    if not excess:
        return None
    for jittered in _jittered_runs(tape, inputs, before):
        for index in list(excess):
            if excess[index] <= _JITTER_MARGIN * _distance(jittered[index], replayed[index]):
                del excess[index]
    if not excess:
        return None
    first = min(excess)
    if first < len(tape.recording.outputs):
        what = f"output {first}"
    else:
        what = "a tensor that it changes in place"
    return f"{what} differs between the tape and eager PyTorch"
