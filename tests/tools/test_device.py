"""The `device` of evaluating, serving and sweeping."""

import asyncio
import threading
from pathlib import Path

import httpx
import pytest

import reinforge as rf
from reinforge.http.messages import Limits
from reinforge.policy.acting import Acting
from reinforge.tools.deploy.server import create_app
from reinforge.tools.sweep.definitions import Definitions
from reinforge.tools.sweep.on_ray import run_on_ray
from tests.simulated_gpu import simulated_gpu
from tests.support import command, quick
from tests.toys import Recall

PICTURES = {"env": "tests.toys:Spot", "env_args": {"shape": (16, 16, 1)}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device") / "run"
    return rf.train(quick(Recall, network={"memory": "gru"}, steps=32, engine="eager", run_dir=folder))


@pytest.fixture
def acted_on(monkeypatch):
    devices = set()
    real = Acting._choose
    monkeypatch.setattr(Acting, "_choose", lambda own, *given: devices.add(own.policy.device.type) or real(own, *given))
    return devices


@pytest.mark.slow
def test_a_run_is_evaluated_on_the_device_that_is_asked_for(run, acted_on):
    with simulated_gpu():
        on_cpu = run.evaluate(2)
        assert run.evaluate(2, device="auto").returns == on_cpu.returns
        assert acted_on == {"cpu"}
        acted_on.clear()
        assert run.evaluate(2, device="cuda").returns == on_cpu.returns
        assert command("evaluate", run.path, "--device", "cuda", "--episodes", 1).returncode == 0
    assert acted_on == {"cuda"}


@pytest.mark.slow
def test_a_run_is_served_and_reloaded_on_the_gpu(run, acted_on, monkeypatch):
    async def ask(policy):
        transport = httpx.ASGITransport(create_app(policy, Limits(10_000, 10, 10), explore=True))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            episode = (await client.post("/episodes")).json()
            step = {"observation": {"sign": 0, "clock": [0]}, "action_mask": [0, 0, 1, 0]}
            return (await client.post("/act", json=episode | step)).json()

    served = []
    monkeypatch.setattr(
        "reinforge.tools.deploy.serving.serve", lambda *given: served.extend([given[0], given[-2]()[0]])
    )
    with simulated_gpu():
        command("serve", run.path, "--device", "cuda")
        assert [asyncio.run(ask(policy))["action"] for policy in served] == [1, 1]
    assert acted_on == {"cuda"}


def test_a_device_that_cannot_be_used_is_refused_with_the_reason(run, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(rf.SettingsError, match="device: Apple's GPUs have no float64"):
        rf.Experiment(env="CartPole-v1", device="mps")
    with pytest.raises(rf.SettingsError, match="device: applies only to a run"):
        rf.evaluate("random", "CartPole-v1", device="cuda")
    for device, reason in {"mps": "no float64", "cuda": "finds no GPU", "gpu": "'cuda'"}.items():
        for name in ("evaluate", "serve"):
            assert reason in command(name, run.path, "--device", device).stderr


def needs_gpu_to_start():
    raise RuntimeError("No CUDA GPUs are available")


@pytest.mark.parametrize(
    ("settings", "in_cluster", "reserved"),
    [
        ({"env": "CartPole-v1"}, 1, 0),
        ({"env": "CartPole-v1", "device": "cuda"}, 1, 1),
        (PICTURES, 1, 1),
        (PICTURES, 0, 0),
        (PICTURES | {"device": "cpu"}, 1, 0),
        ({"env": "CartPole-v1", "network": {"language_model": "any"}}, 1, 1),
        ({"env": needs_gpu_to_start}, 1, 1),
    ],
)
@pytest.mark.slow
def test_a_sweep_on_ray_reserves_a_gpu_for_the_runs_that_take_one(settings, in_cluster, reserved, monkeypatch):
    from reinforge.training.cluster import actors

    class InThisProcess:
        answer = staticmethod(lambda call: call())

        def __init__(self, needs, seed, build):
            self.needs, self.stage = needs, build()

        def ask(self, method, *arguments):
            if method == "finish":
                raise actors.Lost(f"it got {self.needs.gpus:g} GPUs")
            return lambda: getattr(self.stage, method)(*arguments)

        def kill(self):
            del self.stage

    monkeypatch.setattr(actors, "ActorHandle", InThisProcess)
    monkeypatch.setattr(actors, "ready", lambda futures, _: futures)
    monkeypatch.setattr(actors.ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 1, "GPU": in_cluster}}])
    with pytest.raises(rf.ReinforgeError, match=f"it got {reserved} GPUs"):
        run_on_ray(Definitions.of(settings), settings, Path("run"), 1, threading.Event())
