import gc
import os
import sys
from pathlib import Path

import pytest

# Test processes run side by side, so more threads in each would only contend.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Nothing here may reach beyond this machine.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "ORT_DISABLE_TELEMETRY": "1"}
os.environ |= {"HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
# Tests compare with the CPU's exact numbers, so `device: auto` must find no GPU outside `make gpu-check`.
if "GPU_CHECK_DEVICE" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
# New processes find `sitecustomize` there. Ray's actors search the trainer's own path.
sys.path.append(str(Path(__file__).with_name("startup")))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[-1], os.environ.get("PYTHONPATH")]))


def pytest_addoption(parser):
    parser.addoption("--combinations", type=int, metavar="SEED", help="run all pairwise cases, and not only a sample")


def pytest_collection_finish():
    # Otherwise each full garbage collection walks through all of PyTorch.
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    """Default run folders and relative paths land in a folder of the test's own."""
    monkeypatch.chdir(tmp_path)
    if sys.platform == "win32":
        monkeypatch.setattr("reinforge.training.cluster.session._start_here", lambda *_: pytest.skip("no local Ray"))
