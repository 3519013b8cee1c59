"""What a process needs to start others that import as it does, and that end with it."""

import os
import subprocess
import sys
from collections.abc import Iterable


def python_path() -> str:
    """Returns the PYTHONPATH with which another process finds the modules that this one does."""
    return os.pathsep.join(map(os.path.abspath, sys.path))


def start_watcher(pids: Iterable[int]) -> "subprocess.Popen[bytes]":
    """Starts a shell that kills these processes when this one ends, even by SIGKILL. A negative id names a group."""
    # The shell waits for its input to close.
    command = ["/bin/sh", "-c", 'read line; kill -9 "$@" 2>/dev/null', "sh", *map(str, pids)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
