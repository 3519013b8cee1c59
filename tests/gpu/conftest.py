"""These tests need a real GPU. scripts/gpu_check.py runs each file in a process of its own."""

import os

import pytest
import torch


@pytest.fixture
def device():
    """The GPU, or the CPU in a rehearsal."""
    asked = os.environ.get("GPU_CHECK_DEVICE")
    if asked is None:
        pytest.skip("only `make gpu-check` runs this")
    return asked


@pytest.fixture
def gpu(device):
    """For tests of CUDA itself, which a rehearsal leaves out."""
    if device == "cpu":
        pytest.skip("this is a rehearsal")
    return torch.device(device)
