"""Training speed on a GPU, in eager PyTorch and as CUDA graphs, beside plain PyTorch and the machine's CPU."""

import argparse
import statistics
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np

import reinforge as rf
from benchmarks import plain_ppo
from reinforge.presets.tensor_envs import CartPole

SECONDS_TO_WARM_UP = 3
SECONDS = 1
ROUNDS = 3


class Screen(gym.Env):
    """Shows frames, by default of Atari's size, and costs nothing, so that only the network is timed."""

    def __init__(self, shape=(4, 84, 84)):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gym.spaces.Discrete(6)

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
    "dqn-pictures": {"env": Screen, "algorithm": {"name": "dqn", "warmup_steps": 1, "replay_capacity": 20_000}},
    "dreamer-12m": {
        "env": partial(Screen, (64, 64, 3)),
        "num_envs": 1,
        "algorithm": rf.Dreamer(
            size="12m", minibatch_size=1024, sequence_length=64, imagined_starts=64, warmup_steps=0, rollout_length=4
        ),
    },
}


def steps_per_second(steps, seconds):
    """Times an iterator that trains, and gives the number of steps so far."""
    first = next(steps)
    started = time.perf_counter()
    while time.perf_counter() - started < seconds:
        last = next(steps)
    return (last - first) / (time.perf_counter() - started)


def of_reinforge(settings, device, engine, closing):
    folder = closing.enter_context(tempfile.TemporaryDirectory())
    experiment = rf.Experiment(**settings, steps=10**12, device=device, engine=engine, run_dir=f"{folder}/run")
    trainer = closing.enter_context(rf.Trainer(experiment))
    return (trainer.iterate()["steps"] for _ in count())


def of_plain_pytorch(settings, device):
    iterations = plain_ppo.iterations(settings["env"], settings["num_envs"], device, **settings["algorithm"])
    return (steps for steps, _ in iterations)


def speeds(name, device):
    """Returns each way's steps a second in each round. The ways take turns, since a machine's speed drifts."""
    settings = WORKLOADS[name]
    with ExitStack() as closing:
        ways = {engine: of_reinforge(settings, device, engine, closing) for engine in ("captured", "eager")}
        if name.startswith("ppo"):
            ways["plain PyTorch"] = of_plain_pytorch(settings, device)
        # An update of Dreamer's published size takes too long there.
        if not name.startswith("dreamer"):
            ways["the CPU"] = of_reinforge(settings, "cpu", "captured", closing)
        for steps in ways.values():
            steps_per_second(steps, SECONDS_TO_WARM_UP)
        rounds = [{way: steps_per_second(steps, SECONDS) for way, steps in ways.items()} for _ in range(ROUNDS)]
    return {way: [each[way] for each in rounds] for way in ways}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses without a GPU")
    device = parser.parse_args().device
    has_failed = False
    for name in WORKLOADS:
        if device == "cpu" and name.startswith("dreamer"):
            continue
        try:
            for way, found in speeds(name, device).items():
                spread = f"{min(found):,.1f} to {max(found):,.1f}"
                print(f"{name}, {way}: {statistics.median(found):,.1f} steps/s ({spread})", flush=True)
        except Exception:
            has_failed = True
            print(f"{name}: failed\n{traceback.format_exc()}", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
