"""`CapturedFunction`, which records a function of fixed-shape tensors and replays it natively where possible."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from threading import RLock
from time import perf_counter
from typing import Any, Literal
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reinforge.capture.checks import numeric_difference, state_arrays, structural_difference
from reinforge.capture.cuda import NotReplayable
from reinforge.capture.graphs import EagerRun, Graph
from reinforge.capture.guards import Guard
from reinforge.capture.spot_checks import SpotChecked
from reinforge.capture.tape import Tape, Workspace
from reinforge.capture.tracer import Recording, record
from reinforge.core.errors import CaptureError, IndexOutOfRange

Engine = Literal["auto", "eager", "captured"]
Arrays = tuple[NDArray[Any], ...]

logger = logging.getLogger(__name__)
CPU = torch.device("cpu")
# A chance near-tie does not recur, so a numeric mismatch counts only if this many calls in a row show one.
_MOST_MISMATCHES = 3
# A function may fill a cache on its first calls, so a side effect counts only if this many calls in a row have one.
_SIDE_EFFECTS = 3
# Recording costs about as much as the first number of eager calls. The second is how many recordings may be outdated
# sooner than that before the user is warned.
_CALLS_WORTH_RECORDING = 20
_WASTED_RECORDINGS = 10
# Sets and graphs of varying sizes can give hundreds of shapes, most of them rare. The first few are recorded at once, a
# further one when it has been worth it, and beyond the most all new ones run eagerly.
_SHAPES_RECORDED_AT_ONCE = 16
_MOST_SHAPES = 64
_functions: "WeakSet[CapturedFunction]" = WeakSet()
# Recording changes settings of the whole process for a moment, and adds to `_functions`, so threads take turns at it.
_recording = RLock()
_signature = attrgetter("shape", "dtype")
_guards_enabled = False


def watch_builtin_modules() -> None:
    """Turns on the guards, because a user's code has got hold of modules and may change them.

    Until this is called, the guards are not checked.
    """
    global _guards_enabled
    _guards_enabled = True


def look_for_changes() -> None:
    """Makes every captured function check, at its next call, whether a Python value that it depends on has changed."""
    if not _guards_enabled:
        return
    with _recording:
        for function in _functions:
            for guarded in function._guards.values():
                guarded.needs_check = guarded.needs_whole_check = True


@dataclass(slots=True)
class _Guarded:
    """The guard of one recording, and whether the next call must check it."""

    guard: Guard
    needs_check: bool
    needs_whole_check: bool = False
    """Whether that check includes large containers and arrays, which are too slow to compare at every call."""


@dataclass(slots=True)
class Capture(SpotChecked):
    """A tape, and the schedule for checking it against eager PyTorch."""

    tape: Tape
    is_trusted: bool = False
    """Whether it has passed the only check that it needs."""


class CapturedFunction:
    """A wrapper that calls `function(*tensors) -> tensors` with NumPy arrays, and returns new arrays.

    The function is recorded on its first call with each set of input shapes and dtypes, and replayed after that.
    Tensors that it closes over are shared with the replay, and so are its in-place changes to them. It must not be
    called from two threads at once.

    `reads` returns the modules and functions whose Python values it depends on. If one of those values changes, the
    function is recorded again at the first call after `look_for_changes`. With `vigilant`, they are checked at every
    call if they include a user's code.

    `real_time` is for a caller that cannot wait for spot checks, and that reports changes to built-in parts through
    `outdate`. Without a user's code, a tape is then checked once, as it is recorded. A function whose recordings keep
    going out of date runs eagerly.

    With `engine="auto"`, a function that cannot be replayed runs eagerly after one warning. With "captured", it raises
    `CaptureError`. The attribute `engine` tells which is in use.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        *,
        name: str,
        engine: Engine = "auto",
        device: torch.device = CPU,
        reads: Callable[[], Iterable[Any]] = tuple,
        vigilant: bool = False,
        real_time: bool = False,
    ) -> None:
        if engine not in ("auto", "eager", "captured"):
            raise ValueError(f"engine must be 'auto', 'eager' or 'captured', not {engine!r}")
        self.name = name
        self._function = function
        self._device = device
        self._is_strict = engine == "captured"
        self.engine: Literal["captured", "eager"] = "eager" if engine == "eager" else "captured"
        self._on_host = device.type == "cpu"
        self._graphs: dict[tuple[Any, ...], Graph] = {}
        self._captures: dict[tuple[Any, ...], Capture] = {}
        self._reads = reads
        self._vigilant = vigilant
        self._real_time = real_time
        self._guards: dict[tuple[Any, ...], _Guarded] = {}
        self._side_effects: Counter[tuple[Any, ...]] = Counter()
        self._calls = self._wasted = 0
        self._eager_calls: Counter[tuple[Any, ...]] = Counter()
        self._workspace: Workspace | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the recordings, since they hold memory addresses. A copy records its own."""
        return {**self.__dict__, "_captures": {}, "_graphs": {}, "_guards": {}, "_workspace": None}

    def __call__(self, *arrays: NDArray[Any]) -> Arrays:
        if self.engine == "eager" or not self._on_host:
            return _to_arrays(self.on_device(*arrays))
        key = tuple(map(_signature, arrays))
        capture = self._captures.get(key)
        if capture is None and self._is_too_rare(key):
            return _to_arrays(self._function(*self._to_tensors(arrays)))
        self._calls += 1
        try:
            if capture is None or capture.tape.has_moved() or (_guards_enabled and self._has_changed(key)):
                with _recording:
                    return self._trace(key, arrays)
            capture.countdown -= 1
            if capture.countdown > 0:
                return capture.tape.run(arrays)
            with _recording:
                return self._check(key, capture, arrays)
        except IndexOutOfRange:
            raise self._index_error() from None

    def _is_too_rare(self, key: tuple[Any, ...]) -> bool:
        """Counts a call with shapes that have no recording, and returns whether it should run eagerly."""
        recorded = len(self._captures) + len(self._graphs)
        if recorded < _SHAPES_RECORDED_AT_ONCE:
            return False
        if recorded >= _MOST_SHAPES:
            return True
        self._eager_calls[key] += 1
        return self._eager_calls[key] <= _CALLS_WORTH_RECORDING

    def _index_error(self) -> IndexError:
        return IndexError(
            f"{self.name}: an index is out of range. `engine: eager` shows which operation it was given to."
        )

    def repeat(self, times: int) -> None:
        """Calls a function without inputs or outputs this many times, and leaves the tape only for checks."""
        while times:
            self()
            capture = self._captures.get(())
            times -= 1
            if capture is None:
                continue
            unchecked = min(times, capture.unchecked)
            if unchecked:
                with self.replaying(capture, unchecked) as tape:
                    tape.repeat(unchecked)
                times -= unchecked

    def scan(self, *stacks: NDArray[Any]) -> Sequence[NDArray[Any]]:
        """Calls the function on each entry of the inputs [times, ...], and returns its outputs as [times, ...].

        It leaves the tape only for checks.
        """
        parts: list[Sequence[NDArray[Any]]] = []
        while len(stacks[0]):
            first = [stack[0] for stack in stacks]
            capture = self.capture_for(first)
            if capture is None or not capture.unchecked or len(stacks[0]) == 1:
                parts.append([output[None] for output in self(*first)])
                stacks = tuple([stack[1:] for stack in stacks])
                # That call has checked the guards, and no Python runs between the replays that follow.
                capture = self._captures.get(tuple(map(_signature, first)))
            times = min(len(stacks[0]), capture.unchecked) if capture else 0
            if capture and times:
                with self.replaying(capture, times) as tape:
                    parts.append(tape.scan([stack[:times] for stack in stacks]))
                stacks = tuple([stack[times:] for stack in stacks])
        if len(parts) == 1:
            return parts[0]
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def capture_for(self, arrays: Iterable[NDArray[Any]]) -> Capture | None:
        """Returns the capture for inputs like these, unless an ordinary call must first record or examine it."""
        key = tuple(map(_signature, arrays))
        capture = self._captures.get(key)
        if capture is None or capture.tape.has_moved() or self._guards[key].needs_check:
            return None
        return capture

    def trusted_tape(self, arrays: Iterable[NDArray[Any]]) -> Tape | None:
        """Returns the tape for inputs like these if it needs no further check. It holds until `outdate` is called."""
        capture = self._captures.get(tuple(map(_signature, arrays)))
        return capture.tape if capture is not None and capture.is_trusted else None

    @contextmanager
    def replaying(self, capture: Capture, times: int) -> Iterator[Tape]:
        """Lends a tape to a caller that replays it this many times, which must not be more than `unchecked`."""
        capture.countdown -= times
        self._calls += times
        try:
            yield capture.tape
        except IndexOutOfRange:
            raise self._index_error() from None

    def on_device(self, *inputs: NDArray[Any] | Tensor) -> Sequence[Tensor]:
        """Takes arrays or tensors, and leaves the results on the device, so that nothing waits for a GPU."""
        tensors = [_as_tensor(value) for value in inputs]
        key = tuple(map(_signature, tensors)) if self.engine == "captured" else None
        if key is not None and (key in self._graphs or not self._is_too_rare(key)):
            self._calls += 1
            graph = self._graphs.get(key)
            if graph is None or graph.has_moved() or (_guards_enabled and self._has_changed(key)):
                with _recording:
                    return self._trace_graph(key, self._to_tensors(tensors))
            graph.countdown -= 1
            if graph.countdown > 0:
                return graph.run(tensors)
            with _recording:
                try:
                    return graph.check(tensors, self._growth_of_gaps(self._guards[key].guard), _MOST_MISMATCHES)
                except NotReplayable as reason:
                    self._give_up(str(reason))
        return [output.detach().clone() for output in self._function(*self._to_tensors(tensors))]

    def forget(self) -> None:
        """Drops all recordings. Call it after a change that the guards cannot see."""
        self._captures.clear()
        self._graphs.clear()
        self._workspace = None

    def outdate(self, change: str) -> None:
        """Drops all recordings, because the value that `change` names is no longer as they have it."""
        if self._captures or self._graphs:
            self.forget()
            self._count_outdated(change)

    def _to_tensors(self, inputs: Sequence[NDArray[Any] | Tensor]) -> list[Tensor]:
        # Inputs are copied because PyTorch's results can depend on alignment, and it always aligns its own memory the
        # same way.
        return [
            tensor.to(self._device, copy=True, memory_format=torch.contiguous_format)
            for tensor in map(_as_tensor, inputs)
        ]

    def _has_changed(self, key: tuple[Any, ...]) -> bool:
        guarded = self._guards[key]
        if not guarded.needs_check:
            return False
        guarded.needs_check = self._vigilant and guarded.guard.has_users_code
        change = guarded.guard.change(whole=guarded.needs_whole_check)
        guarded.needs_whole_check = False
        if change is None:
            return False
        self._count_outdated(change)
        return True

    def _count_outdated(self, change: str) -> None:
        """Tells the user if recordings keep going out of date before they have paid for themselves."""
        if self._calls < _CALLS_WORTH_RECORDING:
            self._wasted += 1
        elif self._real_time:
            self._wasted = 0
        self._calls = 0
        if self._wasted != _WASTED_RECORDINGS:
            return
        self._wasted += 1
        reason = f"{change} keeps changing. Keep it in a buffer, and change that in place"
        if self._real_time:
            self.forget()
            self._give_up(reason)
        else:
            logger.warning(f"{self.name} is recorded again and again, which is slow, because {reason}.")

    def _is_trusted(self, guard: Guard) -> bool:
        """Returns whether one check is enough. Built-in parts read no clock or file, and have no side effects."""
        return self._real_time and not guard.has_users_code

    def _update_guard(self, key: tuple[Any, ...], before: Guard) -> tuple[bool, str | None]:
        """Stores the guard after a recorded call, and checks the call for side effects.

        It returns whether there was one, and a fallback reason if they keep happening.
        """
        # What looks like a side effect of trusted parts is the work of another thread.
        effect = None if self._is_trusted(before) else before.side_effect()
        if effect:
            self._side_effects[key] += 1
        else:
            self._side_effects[key] = 0
        if before.has_users_code:
            watch_builtin_modules()
        if effect:
            self._captures.pop(key, None)
            self._graphs.pop(key, None)
        self._guards[key] = _Guarded(before, self._vigilant and before.has_users_code)
        _functions.add(self)
        lasting_effect = effect if self._side_effects[key] >= _SIDE_EFFECTS else None
        return effect is not None, lasting_effect

    def _trace(self, key: tuple[Any, ...], arrays: Arrays) -> Arrays:
        before = Guard(self._reads())
        recording, outputs = record(self._function, self._to_tensors(arrays))
        had_effect, lasting_effect = self._update_guard(key, before)
        reason = recording.fallback_reason or lasting_effect
        if reason:
            self._captures.clear()
            return self._fall_back(reason, recording, outputs)
        if had_effect:
            return _to_arrays(outputs)
        self._workspace = self._workspace or Workspace()
        if self._is_trusted(before):
            trusted = self._captures[key] = Capture(Tape(recording, self._workspace, self._real_time))
            return self._compare(key, trusted, arrays, recording, outputs, perf_counter())
        recording.before.restore()
        capture = self._captures.get(key)
        if capture is None:
            capture = self._captures[key] = Capture(Tape(recording, self._workspace, self._real_time))
        elif capture.tape.has_moved() or structural_difference(capture.tape.recording, recording):
            capture.tape = Tape(recording, self._workspace, self._real_time)
        return capture.tape.run(arrays)

    def _trace_graph(self, key: tuple[Any, ...], tensors: list[Tensor]) -> Sequence[Tensor]:
        """Captures a CUDA graph.

        That calls the function several times, so an eager call first rules out side effects.
        """
        before = Guard(self._reads())
        first = EagerRun(self._function, [tensor.clone() for tensor in tensors], self._device)
        had_effect, lasting_effect = self._update_guard(key, before)
        reason = first.fallback_reason or lasting_effect
        if reason:
            self._give_up(reason)
        if reason or had_effect:
            return first.outputs
        try:
            self._graphs[key] = Graph(self._function, tensors, self._device, first)
        except NotReplayable as failure:
            self._give_up(str(failure))
            return self.on_device(*tensors)
        return self._graphs[key].run(tensors)

    def _check(self, key: tuple[Any, ...], capture: Capture, arrays: Arrays) -> Arrays:
        """Runs the function eagerly, and checks the tape's operations and results against that run."""
        started = perf_counter()
        recording, outputs = record(self._function, self._to_tensors(arrays))
        reason = recording.fallback_reason or structural_difference(capture.tape.recording, recording)
        if reason:
            return self._fall_back(reason, recording, outputs)
        return self._compare(key, capture, arrays, recording, outputs, started)

    def _compare(
        self,
        key: tuple[Any, ...],
        capture: Capture,
        arrays: Arrays,
        recording: Recording,
        outputs: Sequence[Tensor],
        started: float,
    ) -> Arrays:
        """Runs the tape from the state before the eager run just recorded, and keeps its run unless they disagree."""
        tape = capture.tape
        after_eager = recording.before.retake()
        recording.before.restore()
        results = tape.run(arrays)
        after_tape = recording.before.retake()
        replayed = [*results, *state_arrays(recording, after_tape)]
        eager = [*_to_arrays(outputs), *state_arrays(recording, after_eager)]
        reason = numeric_difference(tape, arrays, recording.before, replayed, eager)
        capture.note_check(differs=bool(reason))
        if reason and capture.mismatches >= _MOST_MISMATCHES:
            after_eager.restore()
            return self._fall_back(reason, recording, outputs)
        after_tape.restore()

        if not reason:
            self._plan_next_check(capture, self._guards[key].guard, started)
        return results

    def _plan_next_check(self, capture: Capture, guard: Guard, started: float) -> None:
        """Sets the countdown after a check that began at `started` and has passed."""
        if self._is_trusted(guard):
            capture.is_trusted = True
            capture.countdown = sys.maxsize
            return
        capture.plan_next(started, self._growth_of_gaps(guard))

    def _growth_of_gaps(self, guard: Guard) -> int:
        """Vigilant guards miss nothing in built-in parts, so those need the costly checks less often."""
        return 8 if self._vigilant and not guard.has_users_code else 2

    def _fall_back(self, reason: str, recording: Recording, outputs: Sequence[Tensor]) -> Arrays:
        """Falls back to eager mode and keeps the run just recorded.

        With `engine="captured"`, it undoes that and raises.
        """
        if self._is_strict:
            recording.before.restore()
        self._give_up(reason)
        return _to_arrays(outputs)

    def _give_up(self, reason: str) -> None:
        if self._is_strict:
            raise CaptureError(f"{self.name} cannot be captured: {reason}. Use `engine: auto` to run it eagerly.")
        doubt = ""
        if self._captures or self._graphs:
            doubt = " Calls since the last check may have used the old value."
            # Other captured functions probably run the same modules, so they are checked at their next call.
            for function in _functions:
                for recording in (*function._captures.values(), *function._graphs.values()):
                    recording.countdown = 1
        logger.warning("%s runs in eager PyTorch, which is slower, because %s.%s", self.name, reason, doubt)
        self.engine = "eager"
        self.forget()


def _as_tensor(value: NDArray[Any] | Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.from_numpy(np.array(value, order="C"))


def _to_arrays(tensors: Sequence[Tensor]) -> Arrays:
    return tuple(tensor.numpy(force=True).copy() for tensor in tensors)
