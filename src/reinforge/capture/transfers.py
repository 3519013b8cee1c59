"""Feeds a tape and takes its results natively, so that many replays need one call. This does not import PyTorch."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from reinforge.capture.kernels.arrays import address_of_array
from reinforge.capture.kernels.library import address_of
from reinforge.capture.program import Program

Move = tuple[NDArray[Any], NDArray[Any]]
"""A target and a source of one dtype. If one has a further axis in front, each replay takes its next entry."""


def _encode_moves(moves: Sequence[Move]) -> list[int]:
    kernel = address_of("move")
    words = []
    for target, source in moves:
        if not (target.flags.c_contiguous and source.flags.c_contiguous):
            raise ValueError("only contiguous arrays can be moved")
        size = min(target.nbytes, source.nbytes)
        target_step = size * (target.ndim > source.ndim)
        source_step = size * (source.ndim > target.ndim)
        words += [kernel, 56, size, address_of_array(target), target_step, address_of_array(source), source_step]
    return words


class Transfers:
    """The moves `before` and `after` each of at most `times` replays.

    Each array in `finite` has an entry of float32 or float64 for each replay. If that is not finite, `NotFinite` is
    raised in the replay's place.
    """

    def __init__(
        self, times: int, before: Sequence[Move], after: Sequence[Move], finite: Sequence[NDArray[Any]] = ()
    ) -> None:
        self._left = times
        # The instructions hold only addresses, so the arrays must be kept alive.
        self._arrays = before, after, finite
        self._before: list[int] = []
        for stack in finite:
            size = stack[0].nbytes
            self._before += [address_of(f"check_finite_float{8 * stack.itemsize}"), 40, size]
            self._before += [address_of_array(stack), size]
        self._before += _encode_moves(before)
        self._after = _encode_moves(after)
        self._program = Program([*self._before, address_of("call_program"), 24, 0, *self._after])
        self._callee = 1 + len(self._before) + 2

    def _use(self, times: int) -> None:
        self._left -= times
        if self._left < 0:
            raise IndexError("the arrays have no entries for further replays")

    def around_program(self, entry: int, times: int) -> None:
        """Runs the native program at this address between the moves."""
        self._use(times)
        self._program.words[self._callee] = entry
        self._program.repeat(times)

    @cached_property
    def _halves(self) -> tuple[Program, Program]:
        return Program(self._before), Program(self._after)

    def around_function(self, replay: Callable[[], None], times: int) -> None:
        """Calls a function between the moves. One object serves either this method or `around_program`."""
        self._use(times)
        before, after = self._halves
        for _ in range(times):
            before.run()
            replay()
            after.run()
