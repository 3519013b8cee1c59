import pytest
import torch

from reinforge.capture import autotune, eviction, plans, schedule, tape
from reinforge.capture.threads import openmp


@pytest.fixture(autouse=True)
def one_thread():
    """The tensors are tiny, and waiting for a second thread is slow on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def always_threaded(monkeypatch):
    """Share even the smallest work between threads, whether or not that pays."""
    if openmp() is None:
        pytest.skip("PyTorch has no OpenMP runtime")
    monkeypatch.setattr(plans, "_WORTH_THREADS", 0)
    monkeypatch.setattr(plans, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(eviction, "_FEWEST_LINES", 1)
    monkeypatch.setattr(plans, "STRATEGIES", [schedule.Strategy(0, 0, smallest_part=10, evict=True)])
    monkeypatch.setattr(tape, "_LONG_REPLAY", 0)
    monkeypatch.setattr(autotune.Autotuner, "run", lambda self, times, repeat: repeat(0, times))
