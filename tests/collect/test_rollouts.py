"""Each way of collecting gives the rollouts that are on record: the same ids, links, actions and numbers.

A change that is meant to alter them writes the record anew, with `python -m tests.collect.test_rollouts`.
"""

import hashlib
import json
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import httpx
import numpy as np
import pytest

import reinforge as rf
from tests.combinations import envs
from tests.combinations.tensor_env import OnTensors
from tests.language_toys import talking, tiny_model
from tests.support import quick, replayed, watch_tables
from tests.tensor_toys import IsaacCue

RECORD = Path(__file__).with_name("rollouts.json")
SMALL = {"hidden": [8]}
MEMORY = {"hidden": [8], "memory": "gru"}


def toy(env, observation, action, network=SMALL, **settings):
    return quick(env, env_args={"observation": observation, "action": action}, network=network, **settings)


def external():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    spaces = {"observation_space": {"type": "Box", "shape": 1}, "action_space": {"type": "Discrete", "n": 3}}
    return quick("external", {"rollout_length": 8}, env_args=spaces | {"port": port}, network=SMALL)


def simulate(port, steps):
    """Plays episodes of five steps, one at a time, until the trainer has had enough."""
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
        for _ in range(steps):
            episode = client.post("/episodes").json()["episode"]
            for step in range(6):
                body = {"episode": episode, "step": step, "observation": [step], "reward": step or None}
                client.post("/act", json=body | {"terminated": step == 5}).raise_for_status()


EXPERIMENTS = {
    "ordinary steps": lambda: toy(envs.Single, "box", "masked", MEMORY, engine="eager"),
    "unrolled": lambda: toy(envs.Single, "nested", "mixed", MEMORY),
    "unrolled in workers": lambda: toy(envs.Single, "box", "box", MEMORY, workers=2, num_envs=4),
    "replay": lambda: replayed(envs.Single, env_args={"observation": "box", "action": "discrete"}),
    "vector env": lambda: toy(envs.Vector, "box", "multi"),
    "simultaneous agents": lambda: toy(envs.Parallel, "box", "discrete"),
    "team": lambda: toy(envs.Parallel, "box", "masked", algorithm={"name": "mat"}),
    "self-play in turns": lambda: toy(envs.in_turns, "box", "masked", self_play=True),
    "tensor env": lambda: toy(OnTensors, "nested", "discrete", MEMORY),
    "stateful tensor env": lambda: quick(IsaacCue, network=MEMORY),
    "vmas": lambda: quick("vmas:balance", env_args={"max_steps": 5, "n_agents": 2}, network=SMALL),
    "external": external,
    "language": lambda: talking(tiny_model(Path("tiny"))),
}


def rollouts(kind):
    """Returns the tables and the metrics of three iterations."""
    experiment = EXPERIMENTS[kind]()
    with ThreadPoolExecutor() as pool, rf.Trainer(experiment) as trainer:
        if kind == "external":
            pool.submit(simulate, experiment.env_args["port"], 100)
        tables = watch_tables(trainer)
        metrics = [trainer.iterate() for _ in range(3)]
    return tables, metrics


def summary(tables, metrics):
    """Integers go into a digest. Floats get a weighted sum, since processors round differently."""
    digest = hashlib.sha256()
    sums = {}
    for table in tables:
        for name, column in sorted(table.columns.items()):
            values = np.concatenate([np.ravel(row) for row in column])
            if values.dtype.kind == "f":
                sums[name] = sums.get(name, 0.0) + float(np.abs(values) @ np.linspace(1, 2, len(values)))
            else:
                digest.update(repr((name, values.tolist())).encode())
    for name in ("episodes", "episode_length", "episode_return"):
        sums[name] = sum(row.get(name, 0) for row in metrics)
    return {"integers": digest.hexdigest()[:16], "floats": sums}


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[pytest.mark.xdist_group("language")] * (kind == "language")) for kind in EXPERIMENTS],
)
def test_the_rollouts_are_those_on_record(kind):
    found = summary(*rollouts(kind))
    expected = json.loads(RECORD.read_text())[kind]
    assert found["integers"] == expected["integers"]
    assert found["floats"] == pytest.approx(expected["floats"], rel=1e-3, abs=1e-3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        record = {kind: summary(*rollouts(kind)) for kind in EXPERIMENTS}
    RECORD.write_text(json.dumps(record, indent=1) + "\n")
