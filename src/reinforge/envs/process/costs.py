"""Estimates whether workers should act for themselves. That decides where work is done, and changes no result."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reinforge.capture.tape import Tape

# These are rough times in seconds, for one worker. An exchange is a request and its answer.
_STEP_EXCHANGE = 100e-6
_UNROLL_EXCHANGE = 500e-6
_PER_BYTE = 1e-9


def sending_pays(tape: "Tape", steps: int) -> bool:
    """Returns whether workers should act for themselves for these steps, and not get their actions at each step."""
    # Each worker acts for the whole batch on one thread, where the trainer would use two or more.
    saved = steps * (_STEP_EXCHANGE - tape.seconds / 2)
    return saved > _UNROLL_EXCHANGE + _PER_BYTE * tape.size and tape.portable is not None
