"""Training speed on a GPU, in eager PyTorch and as CUDA graphs, beside plain PyTorch and the machine's CPU."""

import argparse
import sys
import tempfile
import time
import traceback
from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np

import reinforge as rf
from benchmarks import plain_ppo
from reinforge.presets.tensor_envs import CartPole

SECONDS = 2


class Screen(gym.Env):
    """Shows frames of Atari's size and costs nothing, so that only the network is timed."""

    observation_space, action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        return self.frames, {}

    def step(self, action):
        return self.frames, float(action == 0), self.np_random.random() < 0.01, False, {}


WORKLOADS = {
    "ppo-tensor-4096": {
        "env": CartPole,
        "num_envs": 4096,
        "algorithm": {"rollout_length": 32, "minibatch_size": 16384, "epochs": 4},
    },
    "ppo-pictures": {
        "env": Screen,
        "num_envs": 8,
        "algorithm": {"rollout_length": 32, "minibatch_size": 256, "epochs": 4},
    },
    "ppo-cartpole": {
        "env": partial(gym.make, "CartPole-v1"),
        "num_envs": 8,
        "algorithm": {"rollout_length": 256, "minibatch_size": 64, "epochs": 10},
    },
    "sac-pendulum": {"env": "Pendulum-v1", "algorithm": {"name": "sac", "warmup_steps": 1}},
}


def steps_per_second(steps):
    """Times an iterator that trains, and gives the number of steps so far. Its first iterations capture."""
    next(steps)
    first = next(steps)
    started = time.perf_counter()
    while time.perf_counter() - started < SECONDS:
        last = next(steps)
    return (last - first) / (time.perf_counter() - started)


def of_reinforge(settings, device, engine):
    with tempfile.TemporaryDirectory() as folder:
        experiment = rf.Experiment(**settings, steps=10**12, device=device, engine=engine, run_dir=f"{folder}/run")
        with rf.Trainer(experiment) as trainer:
            return steps_per_second(trainer.iterate()["steps"] for _ in count())


def of_plain_pytorch(settings, device):
    iterations = plain_ppo.iterations(settings["env"], settings["num_envs"], device, **settings["algorithm"])
    return steps_per_second(steps for steps, _ in iterations)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses without a GPU")
    device = parser.parse_args().device
    has_failed = False
    for name, settings in WORKLOADS.items():
        ways = {}
        if name.startswith("ppo"):
            ways[f"plain PyTorch on {device}"] = partial(of_plain_pytorch, settings, device)
        for place, engine in [(device, "eager"), (device, "captured"), ("cpu", "captured")]:
            ways[f"{engine} on {place}"] = partial(of_reinforge, settings, place, engine)
        for way, measure in ways.items():
            try:
                print(f"{name}, {way}: {measure():,.0f} steps/s", flush=True)
            except Exception:
                has_failed = True
                print(f"{name}, {way}: failed\n{traceback.format_exc()}", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
