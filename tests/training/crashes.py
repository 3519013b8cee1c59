"""Kills forked trainers at random moments, resumes each, and prints the folders: the unbroken run's first."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import reinforge as rf

settings, kills = json.loads(sys.argv[1]) | {"log_level": "error"}, int(sys.argv[2])
random.seed(0)


def finish(folder):
    return rf.resume(folder) if Path(folder, "config.yaml").exists() else rf.train(**settings, run_dir=folder)


print(finish("whole").path)
started = time.monotonic()
finish("again")
seconds, killed, attempt = time.monotonic() - started, 0, 0
while killed < kills:
    folder, attempt = f"killed-{attempt}", attempt + 1
    if not (child := os.fork()):
        finish(folder)
        os._exit(0)
    time.sleep(random.uniform(0.1, 1) * seconds)
    os.kill(child, signal.SIGKILL)
    if os.WIFSIGNALED(os.waitpid(child, 0)[1]):
        killed += 1
        print(finish(folder).path)
