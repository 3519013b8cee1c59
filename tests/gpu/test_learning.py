"""The common algorithms learn on a GPU."""

import json

import pytest

import reinforge as rf
from tests.support import in_new_process, stop_halfway
from tests.toys import Recall


@pytest.mark.parametrize(
    ("algorithm", "engine"), [("ppo", "eager"), *((it, "captured") for it in ("ppo", "dqn", "sac"))]
)
def test_a_gpu_learns_and_resumes_and_its_policy_acts_without_one(algorithm, engine, device, monkeypatch):
    network = {"hidden": [64], "memory": "gru", "memory_size": 32, "window": 4}
    experiment = rf.Experiment(
        env=Recall, algorithm=algorithm, network=network, steps=14_000, device=device, engine=engine
    )
    run = rf.resume(stop_halfway(experiment))
    assert run.evaluate(device=device).mean_return == 1
    if engine == "eager":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert json.loads(in_new_process("evaluate", run.path, "--json").stdout)["mean_return"] == 1
