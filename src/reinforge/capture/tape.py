"""Turns a recording into a tape: optimised instructions, with memory of their own, that are ready to replay."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from reinforge.capture.autotune import Autotuner
from reinforge.capture.fusion import Fusion
from reinforge.capture.lowering import lower
from reinforge.capture.operands import Entry, Instruction, Operand, operands_of
from reinforge.capture.passes import drop_dead, fold_constants, skip_copies
from reinforge.capture.plans import ThreadPlan, addresses_of, layouts_of, tensor_at, work_of
from reinforge.capture.portable import PortableTape
from reinforge.capture.product_passes import merge_activations, pack_once
from reinforge.capture.scratch import buffer_sizes
from reinforge.capture.segments import program_of
from reinforge.capture.sharing import make_portable, rows_are_independent
from reinforge.capture.tracer import Recording, bytes_of
from reinforge.capture.transfers import Transfers
from reinforge.capture.watch import watch

# Speeding a tape up takes time, so each step waits until the tape has run for this many seconds. Fusing saves about a
# tenth, and is quick if its code is cached.
_WORTH_PLANNING = 0.1
_WORTH_FUSING = 0.3
_WORTH_COMPILING = 4.0
# A tape whose single replay takes this many seconds gets its threads at once.
_LONG_REPLAY = 5e-4


def _allocate(size: int) -> torch.UntypedStorage:
    return torch.zeros(size, dtype=torch.uint8).untyped_storage()


class Workspace:
    """Scratch memory for tapes that never run at the same time. It is as large as the largest of them needs."""

    def __init__(self) -> None:
        self.memory = _allocate(0)
        self._tapes: WeakSet[Tape] = WeakSet()

    def admit(self, tape: "Tape", size: int) -> None:
        """Plans a tape in this memory. If that must grow to `size` bytes, the other tapes are planned anew."""
        if size > self.memory.nbytes():
            # Pages that no tape has written yet take no memory, so the old ones are freed before these count.
            self.memory = torch.empty(size, dtype=torch.uint8).untyped_storage()
            for other in self._tapes:
                other.plan_in(self.memory)
        self._tapes.add(tape)
        tape.plan_in(self.memory)


class Tape:
    """A recording that can be replayed on new inputs. `entries` is what remains after lowering and optimising it."""

    def __init__(self, recording: Recording, workspace: Workspace | None = None, real_time: bool = False) -> None:
        """A tape pauses a few times to make itself faster, unless it is `real_time`."""
        self.recording = recording
        builder = lower(recording)
        outputs = {operand.buffer for operand in recording.outputs}
        pinned = {*recording.shared, *outputs, *(operand.buffer for operand in recording.inputs)}
        entries = skip_copies(drop_dead(builder.entries, {*recording.shared, *outputs}), pinned)
        entries = pack_once(merge_activations(entries, pinned, builder.literals), builder)
        once, self.entries = fold_constants(entries, builder.literals, pinned - outputs)

        # Inputs, outputs and constants have memory of their own. Everything else shares the scratch memory.
        sizes = buffer_sizes([*operands_of(*entries), *recording.inputs, *recording.outputs])
        lasting = {*pinned, *builder.literals, *(operand.buffer for operand in operands_of(*once))}
        own = {buffer: size for buffer, size in sizes.items() if buffer in lasting and buffer not in recording.shared}
        block = _allocate(sum(own.values()))
        places = {
            buffer: (block, start) for buffer, start in zip(own, itertools.accumulate([0, *own.values()]), strict=False)
        }
        for buffer in own.keys() & builder.literals.keys():
            content = np.frombuffer(builder.literals[buffer][: own[buffer]], np.uint8)
            tensor_at(places, Operand.dense(buffer, torch.uint8, content.shape)).numpy()[:] = content
        places |= {buffer: (storage, 0) for buffer, storage in recording.shared.items()}
        program_of(once, addresses_of(places)).run()

        self.inputs = [tensor_at(places, operand).numpy() for operand in recording.inputs]
        self.outputs = [tensor_at(places, operand).numpy() for operand in recording.outputs]
        self.has_moved = watch(recording.shared.values())
        self._places = places
        self.size: int = sum(size for buffer, size in sizes.items() if buffer in lasting)
        """The bytes of its inputs, outputs, weights and constants."""
        self.seconds = work_of(self.entries) / 1e9
        """An estimate of the time that the native instructions take on one thread."""

        self._scratch = {buffer: size for buffer, size in sizes.items() if buffer not in lasting}
        self._workspace = workspace or Workspace()
        self._seconds_run = 0.0
        self._next_pause = math.inf if real_time else _WORTH_PLANNING
        self._is_threaded = self.seconds >= _LONG_REPLAY
        self._lay_out(self.entries)

    def _lay_out(self, entries: Sequence[Entry]) -> None:
        self._layouts = layouts_of(entries, self._scratch, self._is_threaded)
        self._workspace.admit(self, max(layout.size for layout in self._layouts))

    @cached_property
    def _fusion(self) -> Fusion:
        return Fusion(self.entries, self._places.keys())

    def fuse(self) -> None:
        """From now on, replays code that is compiled for this tape. The results stay the same to the bit."""
        self._next_pause = math.inf
        self._is_threaded = True
        self._lay_out(self._fusion.entries())

    def _speed_up(self) -> None:
        """Takes the next step that the time run so far has paid for."""
        if self._seconds_run < _WORTH_FUSING:
            self._next_pause = _WORTH_FUSING
        elif self._seconds_run < _WORTH_COMPILING and not self._fusion.is_cached:
            self._next_pause = _WORTH_COMPILING
        else:
            self.fuse()
        if not self._is_threaded:
            self._is_threaded = True
            self._lay_out(self.entries)

    def plan_in(self, scratch_memory: torch.UntypedStorage) -> None:
        """Makes the tape ready to replay, with its temporaries in this memory."""
        self.plans = [ThreadPlan(layout, self._places, scratch_memory) for layout in self._layouts]
        self._autotuner = Autotuner(len(self.plans))
        self.replay: Callable[[], None] = partial(self.repeat, 1)
        """Runs the tape on the arrays `inputs`, and leaves its results in `outputs`."""
        if len(self.plans) == 1:
            self.replay = self.plans[0].run

    def run(self, arrays: Sequence[NDArray[Any]]) -> tuple[NDArray[Any], ...]:
        """Replays the tape on these inputs, and returns copies of its outputs."""
        for target, array in zip(self.inputs, arrays):  # noqa: B905 - a keyword makes zip three times as slow.
            target[...] = array
        self.repeat(1)
        return tuple(map(np.ndarray.copy, self.outputs))

    @cached_property
    def _state(self) -> list[Operand]:
        return [x for entry in self.entries for x in entry.writes if x.buffer in self.recording.shared]

    @cached_property
    def portable(self) -> PortableTape | None:
        """The tape in a form for processes that each use some of its rows, or None if they could not.

        It refers to the tape's memory, so each pickle of it has the weights of that moment.
        """
        instructions = [entry for entry in self.entries if isinstance(entry, Instruction)]
        operands = self.recording.inputs, self.recording.outputs, self._state
        if len(instructions) < len(self.entries) or not rows_are_independent(instructions, *operands):
            return None
        contents = {buffer: bytes_of(storage).numpy()[start:] for buffer, (storage, start) in self._places.items()}
        return make_portable(instructions, *operands, contents)

    def take_state(self, changed: Sequence[NDArray[Any]]) -> None:
        """Takes over the state that replays of the portable tape have changed."""
        for operand, values in zip(self._state, changed, strict=True):
            tensor_at(self._places, operand).numpy()[...] = values

    def repeat(self, times: int, transfers: Transfers | None = None) -> None:
        """Replays the tape several times, each between the transfers if there are any."""
        if self._seconds_run >= self._next_pause:
            self._speed_up()
        self._seconds_run += times * self.seconds
        plans = self.plans
        if len(plans) == 1:
            plans[0].repeat(times, transfers)
        else:
            self._autotuner.run(times, lambda way, calls: plans[way].repeat(calls, transfers))

    def scan(self, stacks: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Replays the tape on each entry of the inputs [times, ...], and returns its outputs as [times, ...]."""
        times = len(stacks[0])
        before = list(zip(self.inputs, map(np.ascontiguousarray, stacks), strict=True))
        results = [np.empty((times, *output.shape), output.dtype) for output in self.outputs]
        self.repeat(times, Transfers(times, before, list(zip(results, self.outputs, strict=True))))
        return results
