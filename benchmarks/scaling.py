"""How speed and size scale: with steps, workers, several agents, a network, and a dataset's length."""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median

import gymnasium as gym
import numpy as np
import psutil
from measure import experiment_for
from workloads import WORKLOADS

import reinforge as rf
from reinforge.core.contract import AgentSpec
from reinforge.data.datasets.minari_files import MinariWriter
from reinforge.training.stages.collector import CollectRequest


class Busy(gym.Wrapper):
    """Spends 2 ms of processor time on each step."""

    def step(self, action):
        end = time.thread_time() + 0.002
        while time.thread_time() < end:
            pass
        return super().step(action)


def speed(trainer):
    before, start = trainer.steps, time.perf_counter()
    trainer.iterate()
    return (trainer.steps - before) / (time.perf_counter() - start)


def spread_of(ratios):
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def workers(folder):
    settings = {"env": lambda: Busy(gym.make("CartPole-v1")), "algorithm": {"rollout_length": 64}}
    with (
        rf.Trainer(settings | {"run_dir": folder / "0"}) as alone,
        rf.Trainer(settings | {"run_dir": folder / "2", "workers": 2}) as two,
    ):
        print("workers=2 over workers=0:", spread_of([speed(two) / speed(alone) for _ in range(6)][1:]))


def agents(folder):
    experiment = rf.preset("mappo-spread", run_dir=folder)
    env = experiment.source().make()

    def alone(steps=1000):
        actions, start = {agent: env.action_space(agent).sample() for agent in env.possible_agents}, time.perf_counter()
        for step in range(steps):
            if not step or not env.agents:
                env.reset(seed=step)
            env.step(actions)
        return steps / (time.perf_counter() - start)

    with rf.Trainer(experiment) as trainer:
        print("mappo-spread over its env alone:", spread_of([speed(trainer) / alone() for _ in range(10)][3:]))


def traffic(folder):
    print(
        "| Workload | Bytes a step | Bytes a weight sync | Runners that one learner keeps up with |\n|---|---|---|---|"
    )
    for name in ("ppo-cartpole", "ppo-cheetah", "ppo-lstm", "ppo-pong"):
        with rf.Trainer(experiment_for(WORKLOADS[name], run_dir=folder / name)) as trainer:
            rows = [trainer.iterate() for _ in range(3 if WORKLOADS[name].atari else 24)]
            warm, last = rows[len(rows) // 2], rows[-1]
            collected = trainer._loop.stages.collector.collect(CollectRequest(0, 0, 0))
            weights = {key: it.numpy() for key, it in trainer.policies["default"].state_dict().items()}
        collecting, updating = (last[key] - warm[key] for key in ("collect_seconds", "update_seconds"))
        sizes = len(pickle.dumps(collected)) // collected.steps, len(pickle.dumps(weights))
        print(f"| {name} | {sizes[0]:,} | {sizes[1]:,} | {collecting / updating:.1f} |")


def datasets(folder):
    agent = AgentSpec(observation_space=gym.spaces.Box(-1, 1, (17,)), action_space=gym.spaces.Box(-1, 1, (6,)))
    random = np.random.default_rng(0)
    seen, actions = random.uniform(-1, 1, (1001, 17)).astype(np.float32), random.uniform(-1, 1, (1000, 6))
    lines = [",".join(f"{it:.5f}" for it in (*row, *action, 1)) for row, action in zip(seen, actions, strict=False)]
    print("| Dataset | Steps | Seconds to load | Peak MB of arrays |\n|---|---|---|---|")
    for episodes in (2, 100, 1000):
        writer, table = MinariWriter(folder / str(episodes), agent, "hdf5"), folder / f"{episodes}.csv"
        with table.open("w") as file:
            print(
                "episode",
                *(f"obs{it}" for it in range(17)),
                *(f"a{it}" for it in range(6)),
                "reward",
                sep=",",
                file=file,
            )
            for episode in range(episodes):
                writer.add("agent", {"observation": seen, "reward": np.ones(1001)}, {"action": actions}, False)
                file.writelines(f"{episode},{line}\n" for line in lines)
        writer.finish()
        logged = {"path": table, "action": "a?", "end": None, "action_space": {"low": -1, "high": 1}}
        for kind, dataset in (("Minari", folder / str(episodes)), ("CSV", logged)):
            tracemalloc.start()
            start = time.perf_counter()
            rf.Trainer(
                {"dataset": dataset, "algorithm": "bc", "run_dir": folder / f"{kind}{episodes}", "log_level": "error"}
            ).close()
            seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            # The smallest only warms up.
            if episodes > 2:
                print(f"| {kind} | {episodes * 1000:,} | {seconds:.1f} | {peak / 2**20:.0f} |")


def footprint(folder):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "reinforge", "--help"], capture_output=True, check=True)
    print(f"--help: {time.perf_counter() - start:.2f} s")
    with rf.Trainer(experiment_for(WORKLOADS["ppo-cartpole"], run_dir=folder, log_level="error")) as trainer:
        for steps in (100_000, 1_000_000):
            trainer.train(until=steps)
            print(f"ppo-cartpole after {steps:,} steps: {psutil.Process().memory_info().rss / 2**20:.0f} MB resident")


STUDIES = {study.__name__: study for study in (footprint, workers, agents, traffic, datasets)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"default: {' '.join(STUDIES)}")
    for chosen in parser.parse_args().studies or STUDIES:
        with tempfile.TemporaryDirectory() as scratch:
            STUDIES[chosen](Path(scratch))
