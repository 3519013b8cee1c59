"""What a worker needs from Linux or macOS. `windows.py` has the same names."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from socket import socketpair

from reinforge.core.processes import start_watcher

_LONGEST_POLL = 2**31 - 1


class Wire:
    """One end of a connection that carries eight bytes at a time."""

    def __init__(self, socket: int) -> None:
        self._socket = socket
        self._poller = select.poll()
        self._poller.register(socket, select.POLLIN)

    def write(self, content: bytes) -> None:
        os.write(self._socket, content)

    def read(self) -> bytes:
        content = os.read(self._socket, 8)
        if not content:
            raise EOFError
        return content

    def wait(self, seconds: float) -> bool:
        """Returns whether something arrived, or the other side closed, within the time limit."""
        return bool(self._poller.poll(min(1000 * seconds, _LONGEST_POLL)))

    def close(self) -> None:
        os.close(self._socket)


def wires() -> tuple[Wire, Wire]:
    here, there = socketpair()
    return Wire(here.detach()), Wire(there.detach())


def new_memory() -> int:
    """Returns the descriptor of a file that has no name, so nothing is left behind however the processes end."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("reinforge")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def grow(memory: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(memory, 0, size)
    elif os.fstat(memory).st_size < size:
        os.ftruncate(memory, size)


def yield_core() -> None:
    os.sched_yield()


class Child:
    """A Python process that ends with this one, and takes along all that it has started, such as a simulator."""

    def __init__(self, code: str, memory: int, stacks: int, environment: Mapping[str, str]) -> None:
        """Runs `code`, which gets its end of `wire`, and the two files, from `attach`."""
        self.wire, there = wires()
        handed = there._socket, memory, stacks
        self.process = subprocess.Popen(
            [sys.executable, "-c", code, *map(str, handed)],
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=handed,
            # Ctrl-C then reaches only the trainer, which still needs its workers to save.
            start_new_session=True,
        )
        there.close()
        try:
            # A thread in the child could not act while an env hangs in C.
            self._watcher = start_watcher([-self.process.pid])
        except OSError:
            self.process.kill()
            self.process.wait()
            self.wire.close()
            raise

    def abort(self) -> None:
        """Has the process write its stack traces and exit."""
        self.process.send_signal(signal.SIGABRT)

    def kill(self) -> None:
        # macOS refuses to signal a group whose processes have all exited.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with self._watcher:
            self._watcher.kill()
        self.process.wait()


def attach() -> tuple[Wire, int, int]:
    """Returns, in the child, its wire and its descriptors of the memory and of the file for stack traces."""
    socket, memory, stacks = map(int, sys.argv[1:])
    del sys.argv[1:]
    for descriptor in (socket, memory):
        os.set_inheritable(descriptor, False)
    return Wire(socket), memory, stacks
