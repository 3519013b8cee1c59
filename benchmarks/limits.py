"""Each workload's limit: its env's time alone, plus its matrix FLOPs on all cores at the measured BLAS rate."""

import tempfile
import time

from measure import env_alone, experiment_for
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS

import reinforge as rf


def best_rate(work, tries):
    """Of `work`, which returns how much it did."""
    rates = []
    for _ in range(tries):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)


def flops_per_step(work):
    with (
        tempfile.TemporaryDirectory() as folder,
        rf.Trainer(experiment_for(work, engine="eager", run_dir=folder)) as trainer,
    ):
        while work.algorithm != "ppo" and trainer.steps < 320:
            trainer.iterate()
        before = trainer.steps
        with FlopCounterMode(display=False) as counter:
            trainer.iterate()
        return counter.get_total_flops() / (trainer.steps - before)


def main():
    import numpy as np

    square = np.ones((1024, 1024), np.float32)
    blas = best_rate(lambda: 2 * (square @ square).size * len(square), 30)
    print(f"BLAS: {blas / 1e9:.0f} GFLOP/s\n\n| Workload | Env, µs | MFLOP | Limit, steps/s |\n|---|---|---|---|")
    for name, work in WORKLOADS.items():
        if work.tensor_env:
            continue
        env, flops = 1 / best_rate(env_alone(work, None), 5), flops_per_step(work)
        print(f"| {name} | {env * 1e6:.1f} | {flops / 1e6:.2f} | {1 / (env + flops / blas):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
