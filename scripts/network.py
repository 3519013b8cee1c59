"""Trains on a Ray head and two nodes across a network of their own, which it then delays and breaks.

Run it as root: `python scripts/network.py [SCENARIO ...]`. Nothing that it starts has a route to any other host.
"""

import argparse
import json
import os
import secrets
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

import psutil
from namespaces import Machine, Relay, kill_below, leave_the_network

PROGRAMS = Path(sys.executable).parent
# This range is reserved for benchmarks of networks.
ADDRESSES = {"head": "198.18.0.1", "first": "198.18.0.2", "second": "198.18.0.3"}
HEAD = f"{ADDRESSES['head']}:6379"
DELAY = 0.02
PPO = ["num_envs=8", "algorithm.rollout_length=128", "algorithm.minibatch_size=256", "algorithm.epochs=4"]
RUNNERS = ["cluster.runners=2"]
# A node has three CPUs, so it holds one learner and one runner. The head has none.
LEARNERS = [*RUNNERS, "cluster.learners=2", "cluster.learner_cpus=2"]


class Failure(Exception):
    """A scenario did not go as it must."""


def expect(is_true: object, what: str) -> None:
    if not is_true:
        raise Failure(f"expected {what}")


def wait_for(what: str, condition: Callable[[], object], seconds: float = 240) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        expect(time.monotonic() < deadline, f"{what} within {seconds} seconds")
        time.sleep(0.01)


class Cluster:
    """Three machines, each with Ray and its default timeouts."""

    def __init__(self, folder: Path, resources: ExitStack) -> None:
        self.folder = folder
        # Without this file, Ray queries cloud metadata addresses.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "HOME": str(folder),
            "RAY_TMPDIR": str(folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # All three share this machine's cores.
            "RAY_worker_niceness": "0",
            "OMP_NUM_THREADS": "1",
        }
        self.relay = resources.enter_context(closing(Relay()))
        self.machines = {
            name: resources.enter_context(closing(Machine(name, address, self.relay, folder, environment)))
            for name, address in ADDRESSES.items()
        }
        self.rays = {}
        self.restart()

    def restart(self) -> None:
        self.start_ray("head")
        self.start_ray("first", "second")

    def start_ray(self, *names: str) -> None:
        """Starts Ray on these machines, in place of any that ran there."""
        for name in names:
            if name in self.rays:
                kill_below(self.rays[name])
            command = [PROGRAMS / "ray", "start", "--block", f"--node-ip-address={ADDRESSES[name]}"]
            command.append(f"--object-store-memory={2**28}")
            if name == "head":
                command += ["--head", "--num-cpus=0", "--include-dashboard=false"]
            else:
                command += [f"--address={HEAD}", "--num-cpus=3"]
            log = self.folder / f"ray-{name}.log"
            log.write_text("")
            self.rays[name] = self.machines[name].start(command, log)
        for name in names:
            log = self.folder / f"ray-{name}.log"
            wait_for(f"Ray to start on {name}", lambda log=log: "Ray runtime started" in log.read_text())

    def actors_on(self, name: str) -> int:
        processes = psutil.Process(self.rays[name].pid).children(recursive=True)
        return sum(process.name().startswith("ray::Worker") for process in processes)


class Training:
    """A run of the `reinforge` command, which is watched through its folder."""

    def __init__(self, cluster: Cluster, settings: list[str], machine: str = "head", name: str = "run") -> None:
        self._machine = cluster.machines[machine]
        self._run = cluster.folder / name
        self._log = cluster.folder / f"{name}.log"
        settings = [*PPO, *settings, f"cluster.address={HEAD}"]
        self._start("train", "CartPole-v1", "--steps", "1e9", "--run-dir", self._run, *settings)
        self.goes_on()

    def _start(self, *words: object) -> None:
        self._process = self._machine.start([PROGRAMS / "reinforge", *words], self._log)

    def _lines(self) -> list[str]:
        path = self._run / "metrics.jsonl"
        return path.read_text().split("\n")[:-1] if path.exists() else []

    @property
    def rows(self) -> list[dict]:
        return [json.loads(line) for line in self._lines()]

    @property
    def output(self) -> str:
        return self._log.read_text()

    def goes_on(self, iterations: int = 3) -> None:
        wanted = len(self._lines()) + iterations

        def is_there() -> bool:
            expect(self._process.poll() is None, "training to go on")
            return len(self._lines()) >= wanted

        wait_for("training to go on", is_there)

    def _has_saved_all(self) -> None:
        wait_for("the trainer to end", lambda: self._process.poll() is not None)
        saved = [int(path.name) for path in self._run.glob("checkpoints/[0-9]*")]
        expect(self.rows[-1]["steps"] in saved, "a checkpoint of the last iteration")

    def stops(self, cause: str) -> None:
        """Expects the run to stop by itself, with all its work saved, and to name the cause and the checkpoint."""
        self._has_saved_all()
        expect(self._process.returncode, "a status that tells of the failure")
        expect(cause in self.output, f"the cause '{cause}'")
        expect("last good checkpoint" in self.output, "the checkpoint to be named")

    def interrupt(self) -> None:
        (trainer,) = psutil.Process(self._process.pid).children()
        trainer.terminate()
        self._has_saved_all()

    def resumes(self) -> None:
        before = self.rows
        self._start("resume", self._run)
        self.goes_on()
        self.interrupt()
        rows = self.rows
        expect(rows[: len(before)] == before, "the earlier metrics to stay")
        expect(
            all(one["steps"] < two["steps"] for one, two in pairwise(rows)), "the steps to go on from the checkpoint"
        )


def train(cluster: Cluster) -> None:
    """Each node has a runner and a learner, and the policy learns."""
    training = Training(cluster, LEARNERS)
    expect([cluster.actors_on(name) for name in ADDRESSES] == [0, 2, 2], "two actors on each node")
    training.goes_on(40)
    expect(max(row.get("episode_return", 0) for row in training.rows) > 100, "a return above 100")
    training.interrupt()
    training.resumes()


def delay(cluster: Cluster) -> None:
    """Packets take 20 ms each way, and nothing is restarted."""
    training = Training(cluster, LEARNERS)
    cluster.relay.delay = DELAY
    training.goes_on()
    training.interrupt()
    training.resumes()
    expect(training.rows[-1]["restarts"] == 0, "no restart")


def short_cut(cluster: Cluster) -> None:
    """A node is cut off for five seconds, and training only waits."""
    training = Training(cluster, LEARNERS)
    cluster.relay.cut.add(ADDRESSES["second"])
    time.sleep(5)
    cluster.relay.cut.clear()
    training.goes_on()
    expect(training.rows[-1]["restarts"] == 0, "no restart")
    training.interrupt()
    training.resumes()


def long_cut(cluster: Cluster) -> None:
    """A node is cut off until Ray gives it up. When it has joined again, training goes on with all actors."""
    training = Training(cluster, LEARNERS)
    cluster.relay.cut.add(ADDRESSES["second"])
    wait_for("the loss to be noticed", lambda: "is replaced" in training.output)
    cluster.relay.cut.clear()
    # Ray never takes back a node that it has given up.
    cluster.start_ray("second")
    training.goes_on()
    wait_for("both runners to work", lambda: training.rows[-1]["runners"] == 2)
    training.interrupt()
    training.resumes()


def lost_node(cluster: Cluster) -> None:
    """A node stays away, so a learner has no room. The run stops, and resumes when the node is back."""
    training = Training(cluster, [*LEARNERS, "cluster.start_timeout=90"])
    cluster.relay.cut.add(ADDRESSES["second"])
    training.stops("cluster.start_timeout")
    cluster.relay.cut.clear()
    cluster.start_ray("second")
    training.resumes()


def killed_head(cluster: Cluster) -> None:
    """Ray is killed on the head, where the trainer runs. The run stops, and resumes on a new cluster."""
    training = Training(cluster, LEARNERS)
    kill_below(cluster.rays["head"])
    training.stops("the cluster's head")
    cluster.restart()
    training.resumes()


def silent_head(cluster: Cluster) -> None:
    """The head vanishes without closing a connection, while the trainer runs on a node."""
    training = Training(cluster, LEARNERS, machine="first")
    cluster.relay.cut.add(ADDRESSES["head"])
    kill_below(cluster.rays["head"])
    training.stops("the cluster's head")
    cluster.relay.cut.clear()
    cluster.restart()
    training.resumes()


def speed(cluster: Cluster) -> None:
    """Prints the steps a second at each delay, and the round trips of an iteration. Each is a median of eight."""
    layouts = {"runners": RUNNERS, "learner": [*RUNNERS, "cluster.learners=1"], "learners": LEARNERS}
    for name, settings in layouts.items():
        cluster.relay.delay = 0
        training = Training(cluster, settings, name=name)
        for cluster.relay.delay in (0, 0.001, 0.005, DELAY):
            training.goes_on(2)
            marks = []
            for _ in range(9):
                training.goes_on(1)
                marks.append((len(training.rows), cluster.relay.crossings[ADDRESSES["head"]]))
            rate = statistics.median(row["steps_per_second"] for row in training.rows[-8:])
            print(f"  {name}, {1000 * cluster.relay.delay:g} ms: {rate:,.0f} steps a second", flush=True)
        crossings = statistics.median((two[1] - one[1]) / (two[0] - one[0]) for one, two in pairwise(marks))
        print(f"  {name}: {crossings / 2:.1f} round trips an iteration", flush=True)
        training.interrupt()


SCENARIOS = {
    scenario.__name__.replace("_", "-"): scenario
    for scenario in (train, delay, short_cut, long_cut, lost_node, killed_head, silent_head, speed)
}


def passes(name: str) -> bool:
    """Runs a scenario on a cluster of its own. Its folder, with all logs, stays only if it fails."""
    print(f"{name}: {SCENARIOS[name].__doc__}", flush=True)
    began = time.monotonic()
    with ExitStack() as removal:
        # Ray's sockets need a short path.
        folder = Path(tempfile.mkdtemp(prefix="rf"))
        removal.callback(shutil.rmtree, folder)
        try:
            with ExitStack() as resources:
                SCENARIOS[name](Cluster(folder, resources))
        except Failure as failure:
            removal.pop_all()
            print(f"  FAILED: {failure}. The logs are in {folder}.", flush=True)
            return False
    print(f"  passed in {time.monotonic() - began:.0f} seconds", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"any of {', '.join(SCENARIOS)}. Default: all")
    names = parser.parse_args().scenarios or list(SCENARIOS)
    for name in set(names) - set(SCENARIOS):
        parser.error(f"there is no scenario '{name}'. Choose from {', '.join(SCENARIOS)}")
    leave_the_network()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    failed = [name for name in names if not passes(name)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
