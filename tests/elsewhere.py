"""Trains, resumes and evaluates in a process that lacks what only Linux on x86-64 has."""

import ctypes
import os
import select
import signal
import sys
from types import SimpleNamespace

import psutil  # noqa: F401 - it has its own code for each system, and that for Linux needs what is hidden below
import torch
from llvmlite import binding

HIDDEN = {
    os: "fork killpg setsid setpgid getpgid getpgrp sched_getaffinity sched_setaffinity sched_yield memfd_create",
    select: "poll epoll",
    signal: "SIGKILL SIGHUP SIGALRM",
}


class WithoutOpenMP(ctypes.CDLL):
    def __getitem__(self, name):
        if name.startswith("GOMP_"):
            raise AttributeError(name)
        return super().__getitem__(name)


def hide():
    for module, names in HIDDEN.items():
        for name in names.split():
            vars(module).pop(name, None)
    sys.modules.update(fcntl=None, resource=None)
    ctypes.CDLL = WithoutOpenMP
    binding.get_host_cpu_name = lambda: "generic"
    binding.get_host_cpu_features = lambda: SimpleNamespace(flatten=lambda: "")


def main():
    hide()
    import reinforge as rf
    from reinforge.capture.kernels.processor import has
    from reinforge.capture.threads import openmp

    assert openmp() is None
    assert not has("avx2")
    torch.set_num_threads(2)
    # These layers are wide enough for a team of threads, where there is one.
    settings = {"network": {"hidden": [256, 256]}, "num_envs": 2, "steps": 256, "evaluation": {"episodes": 1}}
    algorithm = {"rollout_length": 128, "minibatch_size": 256, "epochs": 4}
    captured, eager = (rf.train("CartPole-v1", algorithm, engine=it, **settings) for it in ("captured", "eager"))
    torch.testing.assert_close(captured.policy().state_dict(), eager.policy().state_dict(), atol=1e-4, rtol=1e-3)
    row = rf.resume(captured.path, steps=512).metrics[-1]
    print(row["steps"], row["engine"], len(captured.evaluate(2).returns))


if __name__ == "__main__":
    main()
