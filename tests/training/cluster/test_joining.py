"""Each test has a Ray of its own, driven from other processes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from markupsafe import _speedups

from reinforge.training.cluster import session
from tests.support import COMMAND, survivors_of_sigkill

pytestmark = pytest.mark.slow

ENVS = """
from pathlib import Path
import gymnasium
import _speedups


def make():
    return gymnasium.make(Path(__file__).with_name("name.txt").read_text())
"""
DRIVER = """
import json, os, sys, time
import psutil
import ray
import reinforge as rf
from my_envs import make


def on_runner(trainer, index, function):
    actor = trainer._loop.stages.collector._runners[index].actor
    return ray.get(actor._handle.__ray_call__.remote(lambda _: function()))


def go_on_without(process, restarts):
    # Just one iteration lacks a runner, so that the final policy does not depend on Ray's speed.
    try:
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass
    metrics = trainer.iterate()
    assert (metrics["restarts"], metrics["runners"]) == (restarts, 1)
    ray.get([runner.actor.started for runner in trainer._loop.stages.collector._runners])
    assert trainer.iterate()["runners"] == 2


cluster = {"address": sys.argv[1], "runners": 2}
with rf.Trainer(rf.Experiment(env=make, cluster=cluster, algorithm={"learning_rate": 5e-4}, steps=10**9)) as trainer:
    trainer.iterate()
    head = next(node["NodeID"] for node in ray.nodes() if "node:__internal_head__" in node["Resources"])
    away = [on_runner(trainer, it, lambda: ray.get_runtime_context().get_node_id()) != head for it in range(2)]
    assert sorted(away) == [False, True]
    near, far = (psutil.Process(on_runner(trainer, away.index(it), os.getpid)) for it in (False, True))
    near.kill()
    go_on_without(near, 1)
    print("ready", flush=True)
    input()
    go_on_without(far, 2)
    trainer.train(until=trainer.steps + 20_000)
run = rf.Run(trainer.run_dir)
print(json.dumps(run.metrics[-1] | {"score": run.evaluate().mean_return}))
"""


@pytest.fixture
def cluster(tmp_path):
    """The process that holds two nodes, their address, and the environment in which to reach them."""
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": "a" * 64}
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_health_check_period_ms": "1000"}
    # By default, Ray's actors would wait for as long as other tests keep the cores busy.
    environment["RAY_worker_niceness"] = "0"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    with subprocess.Popen([sys.executable, Path(__file__).with_name("two_nodes.py")], cwd=home, **pipes) as nodes:
        yield nodes, nodes.stdout.readline().strip(), pipes


def test_training_outlives_a_runner_and_then_a_node(cluster):
    nodes, address, pipes = cluster
    # The nodes cannot import these, so they must be shipped: a package whose data git ignores, and a compiled module.
    Path("my_envs").mkdir()
    for name, content in {"__init__.py": ENVS, "name.txt": "CartPole-v1", ".gitignore": "*.txt"}.items():
        Path("my_envs", name).write_text(content)
    shutil.copy(_speedups.__file__, ".")
    Path("driver.py").write_text(DRIVER)
    with subprocess.Popen([sys.executable, "driver.py", address], **pipes) as driver:
        assert "ready\n" in iter(driver.stdout.readline, "")
        print(file=nodes.stdin, flush=True)
        assert nodes.stdout.readline() == "removed\n"
        output = driver.communicate("\n", timeout=300)[0]
    result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    assert (result["restarts"], result["runners"], result["score"] > 200) == (2, 2, True)

    words = ["train", "CartPole-v1", f"cluster.address={address}", "cluster.runners=1"]
    stranger = pipes["env"] | {"RAY_AUTH_TOKEN": "b" * 64}
    done = subprocess.run(COMMAND + words, env=stranger, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "cannot sign in" in done.stderr) == (2, True)


def test_ray_gets_no_empty_list_of_modules_with_which_it_would_start_no_actor(monkeypatch):
    monkeypatch.setattr(session, "users_modules", list)
    ray = mock.Mock()
    session._join(ray, "127.0.0.1:6379")
    assert "py_modules" not in ray.init.call_args.kwargs["runtime_env"]


def test_nothing_of_a_local_ray_outlives_a_killed_trainer():
    assert survivors_of_sigkill("CartPole-v1", "cluster.runners=1", "workers=1", "steps=1e9") == []
