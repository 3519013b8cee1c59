"""What a worker needs from Windows. `posix.py` has the same names, and says what they do."""

# ruff: noqa: E402
import sys

# This tells mypy to check the rest only for Windows.
assert sys.platform == "win32"

import contextlib
import ctypes
import faulthandler
import msvcrt
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from ctypes import wintypes
from multiprocessing.connection import Pipe, PipeConnection

_LONGEST_WAIT = 2**21
_EXTENDED_LIMITS = 9
_KILL_ON_JOB_CLOSE = 0x2000
_ABORTED = 3

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = wintypes.HANDLE


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64 bits, of which only the flags are set."""

    _fields_ = (("times", ctypes.c_byte * 16), ("flags", wintypes.DWORD), ("rest", ctypes.c_byte * 124))


class Wire:
    def __init__(self, pipe: PipeConnection) -> None:
        self._pipe = pipe

    def write(self, content: bytes) -> None:
        self._pipe.send_bytes(content)

    def read(self) -> bytes:
        return self._pipe.recv_bytes()

    def wait(self, seconds: float) -> bool:
        try:
            return self._pipe.poll(min(seconds, _LONGEST_WAIT))
        except BrokenPipeError:
            return True
        except InterruptedError:  # By Ctrl-C, which the trainer has put off.
            return False

    def close(self) -> None:
        self._pipe.close()


def wires() -> tuple[Wire, Wire]:
    here, there = Pipe()
    return Wire(here), Wire(there)


def new_memory() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def grow(memory: int, size: int) -> None:
    """Windows grows a file as it is mapped, and refuses to resize one that is mapped already."""


def yield_core() -> None:
    time.sleep(0)


def _job_around(process: subprocess.Popen[bytes]) -> wintypes.HANDLE:
    """Puts a process into a job. Once that handle closes, Windows ends the process and all that it has started."""
    job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
    limits = _Limits(flags=_KILL_ON_JOB_CLOSE)
    is_set = _kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
    if not (is_set and _kernel.AssignProcessToJobObject(job, wintypes.HANDLE(process._handle))):  # type: ignore[attr-defined]
        raise ctypes.WinError(ctypes.get_last_error())
    return job


class Child:
    def __init__(self, code: str, memory: int, stacks: int, environment: Mapping[str, str]) -> None:
        self.wire, there = wires()
        self._alarm, alarm = wires()
        handed = [there._pipe.fileno(), alarm._pipe.fileno(), *map(msvcrt.get_osfhandle, (memory, stacks))]
        for handle in handed:
            os.set_handle_inheritable(handle, True)
        # A virtual environment's python.exe only starts the real one, which could then be outside the job.
        python = sys._base_executable  # type: ignore[attr-defined]
        if python != sys.executable:
            environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
        self.process = subprocess.Popen(
            [python, "-c", code, *map(str, handed)],
            env=environment,
            stdin=subprocess.DEVNULL,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handed}),
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        )
        there.close()
        alarm.close()
        try:
            self._job = _job_around(self.process)
        except OSError:
            self.process.kill()
            raise

    def abort(self) -> None:
        self._alarm.close()

    def kill(self) -> None:
        _kernel.TerminateJobObject(self._job, 1)
        _kernel.CloseHandle(self._job)
        self._alarm.close()
        self.process.wait()


def _abort_on(alarm: PipeConnection, stacks: int) -> None:
    """Stands in for SIGABRT, which one process cannot send to another here."""
    with contextlib.suppress(EOFError, OSError):
        alarm.recv_bytes()
    os.write(stacks, b"Aborted\n\n")
    faulthandler.dump_traceback(stacks)
    os._exit(_ABORTED)


def attach() -> tuple[Wire, int, int]:
    # The console signals all its processes, but the trainer still needs its workers to save.
    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, signal.SIG_IGN)
    pipe, alarm, *files = handed = list(map(int, sys.argv[1:]))
    del sys.argv[1:]
    for handle in handed:
        os.set_handle_inheritable(handle, False)
    memory, stacks = (msvcrt.open_osfhandle(handle, os.O_NOINHERIT) for handle in files)
    threading.Thread(target=_abort_on, args=(PipeConnection(alarm), stacks), daemon=True).start()
    return Wire(PipeConnection(pipe)), memory, stacks
