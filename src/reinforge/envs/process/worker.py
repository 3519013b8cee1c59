"""A worker process that hosts an adapter, and its parent's handle to it. This module does not import PyTorch."""

import contextlib
import faulthandler
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import cloudpickle

from reinforge.core.errors import BrokenContract, IndexOutOfRange, SettingsError
from reinforge.core.processes import python_path
from reinforge.envs.adapter import Adapter
from reinforge.envs.errors import NeedsThisProcess
from reinforge.envs.process.channel import Channel
from reinforge.envs.process.host import Host
from reinforge.envs.process.relay import Messages, describe_failure, relayed
from reinforge.envs.process.system import Child, attach, new_memory
from reinforge.envs.randomness import seed_globals
from reinforge.envs.stepping import STEPPING

_SECONDS_TO_CLOSE = 5
# How long a worker busy-waits before it sleeps. Waking is slow, and the kernel often wakes two workers on one core.
# This is longer than the policy takes to act between two steps.
_SECONDS_AWAKE = 0.001


class WorkerFailure(Exception):
    """The worker raised, exited or hung. The message is the cause, with the env's own traceback."""


class Worker:
    """The parent's handle to one worker process, which hosts one adapter at a time.

    Each call of `ask` must be followed by one call of `answer`.
    """

    def __init__(self) -> None:
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        memory = new_memory()
        environment = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": python_path()}
        self._child = Child(f"from {__name__} import serve; serve()", memory, self._stacks.fileno(), environment)
        self._channel = Channel(self._child.wire, memory)
        self.process = self._child.process
        self.is_busy = False

    def open(self, opener: Callable[[], Adapter], seed: int) -> None:
        """Asks the worker to open an adapter."""
        try:
            self.ask("open", cloudpickle.dumps(opener), seed)
        except (TypeError, pickle.PicklingError) as error:
            raise NeedsThisProcess(f"env: cannot be sent to a worker ({error}). Give it as module:callable.") from None

    def ask(self, method: str, *arguments: Any) -> None:
        """Asks the worker to call a method of its host or its adapter, and does not wait for the result."""
        self.is_busy = True
        self._channel.heartbeat[0] = monotonic()
        with contextlib.suppress(ConnectionError):  # `answer` reports why the connection broke.
            self._channel.send((method, arguments))

    def answer(self, seconds: float) -> Any:
        """Returns the answer. The time limit counts from the request, and again from the start of each env step."""
        try:
            while not self._channel.wait(max(self._seconds_left(seconds), 0)):
                if self._seconds_left(seconds) <= 0:
                    self._child.abort()
                    raise WorkerFailure(f"it passed env_timeout without an answer.\n{self._crash_traceback()}")
            result, messages = self._channel.receive()
        except (EOFError, OSError):
            stacks = self._crash_traceback()
            raise WorkerFailure(f"its process exited with code {self.process.returncode}.\n{stacks}") from None
        self.is_busy = False
        return relayed(result, messages)

    def _seconds_left(self, seconds: float) -> float:
        return self._channel.heartbeat[0] + seconds - monotonic()

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    def _crash_traceback(self) -> str:
        """Waits for the worker to exit, and returns the stack traces that it wrote when it crashed or was aborted."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_CLOSE)
        self._stacks.seek(0)
        return self._stacks.read().decode(errors="replace").partition("\nExtension modules")[0].partition("\n\n")[2]

    def close(self, gently: bool = True) -> None:
        """Kills the worker and what it has started. With `gently`, it first gets some seconds to close its envs."""
        if gently:
            self.ask("exit")
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_SECONDS_TO_CLOSE)
        self._child.kill()
        self._channel.close()
        self._stacks.close()


def _open(pickled_opener: bytes, seed: int) -> Adapter:
    opener: Callable[[], Adapter] = pickle.loads(pickled_opener)
    seed_globals(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    return opener()


def serve() -> None:
    """Runs a worker process: it answers the parent's requests until it is told to exit."""
    wire, memory, stacks = attach()
    faulthandler.enable(stacks)
    channel = Channel(wire, memory)
    messages = Messages()
    method = ""
    host = Host()
    STEPPING.heartbeat = channel.heartbeat
    while method != "exit":
        # An unroll is followed by an update, whose threads need this core.
        channel.linger(0 if method == "unroll" else _SECONDS_AWAKE)
        try:
            method, arguments = channel.receive()
        except EOFError:  # The parent exited without closing this worker.
            return
        result: Any
        try:
            if method == "open":
                arguments = (partial(_open, *arguments),)
            result = host.answer("close" if method == "exit" else method, arguments)
        except (BrokenContract, SettingsError, IndexOutOfRange) as error:
            result = error
        except Exception as error:
            result = WorkerFailure(describe_failure(error))
        channel.send((result, messages.take()))
