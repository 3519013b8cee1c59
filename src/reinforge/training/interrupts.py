"""Puts off Ctrl-C and SIGTERM until a checkpoint can be written."""

import logging
import signal
import threading
from typing import Any, Self

from reinforge.envs.stepping import STEPPING

logger = logging.getLogger("reinforge")

# Windows has no SIGTERM between processes. Ctrl-Break is what a scheduler or a script can send there.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


class DeferredInterrupts:
    """Notes the first signal, and delivers it when `with` ends. A second signal is delivered at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: object) -> None:
        self.received = number
        STEPPING.is_interrupted = True
        self._restore()
        logger.warning("Stopping after this iteration, to save a checkpoint. Interrupt again to stop at once.")

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def __exit__(self, error_type: object, *_: object) -> None:
        self._restore()
        STEPPING.is_interrupted = False
        if self.received is None or error_type is not None:
            return
        if self._previous[self.received] is signal.SIG_DFL:
            # Unlike the default action, an exception lets envs and files be closed.
            raise SystemExit(128 + self.received)
        signal.raise_signal(self.received)
