"""How speed and size scale: with steps, workers, cores, other runs, several agents, a network, and datasets."""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
from measure import experiment_for
from workloads import WORKLOADS

import reinforge as rf
from reinforge.data.datasets.minari_files import MinariWriter
from reinforge.envs.process.workers import WorkerEnvs
from reinforge.envs.stepping import STEPPING
from reinforge.spaces import AgentSpec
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
    algorithm = {"rollout_length": 64, "minibatch_size": 64, "epochs": 10}
    settings = {"env": lambda: Busy(gym.make("CartPole-v1")), "num_envs": 8, "algorithm": algorithm}
    with (
        rf.Trainer(settings | {"run_dir": folder / "0"}) as alone,
        rf.Trainer(settings | {"run_dir": folder / "2", "workers": 2}) as two,
    ):
        print("workers=2 over workers=0:", spread_of([speed(two) / speed(alone) for _ in range(6)][1:]))


def exchange_milliseconds(settings, workers, folder):
    """The trainer's own processor time in an unroll, which goes to sending, receiving and joining."""
    unroll, times = WorkerEnvs.unroll, []

    def timed(*given):
        start, result = time.thread_time(), unroll(*given)
        times.append(1000 * (time.thread_time() - start))
        return result

    with mock.patch.object(WorkerEnvs, "unroll", timed):
        rf.train(**settings, workers=workers, steps=4096 * 8, run_dir=folder / str(workers))
    return median(times[-5:])


def cores(folder):
    """Estimates the gain from many cores, out of the parts of an iteration with 64 envs."""
    print("| Env | Envs, ms | Rest of collecting | Joining | Each worker | Update | 8 cores | 64 cores |")
    print("|---" * 8 + "|")
    envs = {"CartPole": "CartPole-v1", "HalfCheetah": "HalfCheetah-v5", "2 ms": lambda: Busy(gym.make("CartPole-v1"))}
    for name, env in envs.items():
        algorithm = {"rollout_length": 64, "minibatch_size": 256, "epochs": 4}
        settings, parts = {"env": env, "num_envs": 64, "algorithm": algorithm, "log_level": "error"}, []
        settings["network"] = {"activation": "tanh"}
        with rf.Trainer(settings | {"run_dir": folder / name / "0"}) as trainer:
            for _ in range(4 if name == "2 ms" else 16):
                metrics = trainer.iterate()
                parts.append([STEPPING.seconds, metrics["collect_seconds"], metrics["update_seconds"]])
        stepping, collecting, updating = 1000 * np.median(np.diff(parts, axis=0), axis=0)
        two, eight = (exchange_milliseconds(settings, workers, folder / name) for workers in (2, 8))
        rest, each = collecting - stepping, (eight - two) / 6
        shared = [stepping * -(-64 // it) / 64 + rest + two + (it - 2) * each + updating for it in range(2, 65)]
        gains = " | ".join(f"{(collecting + updating) / min(shared[: most - 1]):.1f}x" for most in (8, 64))
        print(
            f"| {name} | {stepping:,.0f} | {rest:.0f} | {two - 2 * each:.1f} | {each:.2f} | {updating:.0f} | {gains} |"
        )


def sharing(folder):
    def together(count, workload):
        command = [sys.executable, Path(__file__).with_name("measure.py"), "reinforge", workload, "--workers=auto"]
        runs = [subprocess.Popen([*command, "--seconds=6"], stdout=subprocess.PIPE) for _ in range(count)]
        return sum(json.loads(run.communicate()[0].splitlines()[-1])["steps_per_second"] for run in runs)

    for workload in ("ppo-cartpole", "ppo-cheetah", "ppo-wide"):
        ratios = [together(2, workload) / together(1, workload) for _ in range(3)]
        print(f"{workload}, two runs at once over one alone:", spread_of(ratios))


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
    for name, first in (("ppo-cartpole", 200_000), ("dqn-cartpole", 110_000)):
        with rf.Trainer(experiment_for(WORKLOADS[name], run_dir=folder / name, log_level="error")) as trainer:
            for steps in (first, 10 * first):
                trainer.train(until=steps)
                print(f"{name} after {steps:,} steps: {psutil.Process().memory_info().rss / 2**20:.0f} MB resident")


def start(folder):
    # Both sides get their bytecode cached, as they are in an ordinary install.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def seconds(program):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", program], cwd=folder, env=environment, capture_output=True, check=True)
        return time.perf_counter() - began

    one_update = "import reinforge; reinforge.train('CartPole-v1', steps=1)"
    # The first run may have to compile the kernels.
    seconds(one_update)
    pairs = [(seconds(one_update), seconds("import torch, gymnasium")) for _ in range(7)]
    print(f"A run of one update: {median(run for run, _ in pairs):.2f} s")
    print("That over importing PyTorch and Gymnasium:", spread_of([run / imports for run, imports in pairs]))


STUDIES = {study.__name__: study for study in (footprint, start, workers, cores, sharing, agents, traffic, datasets)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"default: {' '.join(STUDIES)}")
    for chosen in parser.parse_args().studies or STUDIES:
        with tempfile.TemporaryDirectory() as scratch:
            STUDIES[chosen](Path(scratch))
