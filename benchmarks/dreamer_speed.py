"""Times an update of Dreamer on HalfCheetah's spaces: captured, in eager PyTorch, and in RLlib."""

import argparse
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from dreamer_peer import LENGTH, SEQUENCES

import reinforge as rf

HERE = Path(__file__).parent
UPDATES = 16
ROUNDS = 5


def ours(engine, folder, closing):
    # RLlib imagines from every row.
    sizes = {"minibatch_size": SEQUENCES * LENGTH, "sequence_length": LENGTH, "imagined_starts": LENGTH, "horizon": 15}
    algorithm = rf.Dreamer(warmup_steps=0, rollout_length=UPDATES, **sizes)
    settings = {"engine": engine, "device": "cpu", "log_level": "error", "run_dir": f"{folder}/{engine}"}
    trainer = closing.enter_context(rf.Trainer(rf.Experiment(env="HalfCheetah-v5", algorithm=algorithm, **settings)))
    # The first updates record, fuse and choose threads.
    for _ in range(10 if engine == "captured" else 2):
        trainer.iterate()
    return partial(milliseconds, trainer)


def milliseconds(trainer):
    """This includes acting and the env's steps."""
    began = time.perf_counter()
    trainer.iterate()
    return 1000 * (time.perf_counter() - began) / UPDATES


def rllib(python, size, closing):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    peer = closing.enter_context(subprocess.Popen([python, HERE / "dreamer_peer.py", size], **pipes))
    if "ready\n" not in peer.stdout:
        raise SystemExit("RLlib's DreamerV3 did not start.")

    def ask():
        print(file=peer.stdin, flush=True)
        return float(peer.stdout.readline())

    return ask


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=HERE.parent / ".venv-peers/bin/python")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as closing:
        timers = {engine: ours(engine, folder, closing) for engine in ("captured", "eager")}
        # RLlib has no size with the layers of our 1m. These are the nearest.
        timers |= {f"RLlib's {size}": rllib(options.peer_python, size, closing) for size in ("mini", "XXS")}
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    for name in timers:
        ratios = [times[name] / times["captured"] for times in rounds]
        spread = f"{statistics.median(ratios):.2f} times captured ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name}: {statistics.median(times[name] for times in rounds):.0f} ms, {spread}")


if __name__ == "__main__":
    main()
