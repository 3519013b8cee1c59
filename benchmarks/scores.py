"""Trains each entry on its seeds and prints the greedy returns, over 50 episodes each."""

import argparse
import tempfile
from statistics import fmean

import reinforge as rf

FIVE, THREE = range(5), range(3)
ENTRIES = {
    "ppo-defaults-cartpole": ({"env": "CartPole-v1", "steps": 100_000}, FIVE),
    "ppo-defaults-acrobot": ({"env": "Acrobot-v1", "steps": 100_000}, THREE),
    "ppo-defaults-pendulum": ({"env": "Pendulum-v1", "steps": 300_000}, THREE),
    "ppo-defaults-cheetah": ({"env": "HalfCheetah-v5", "steps": 1_000_000}, [0]),
    "ppo-defaults-hopper": ({"env": "Hopper-v5", "steps": 1_000_000}, [0]),
    "a2c-defaults-cartpole": ({"env": "CartPole-v1", "algorithm": "a2c", "steps": 500_000}, THREE),
}


def score(settings, seed):
    with tempfile.TemporaryDirectory() as folder:
        return rf.train(**settings, seed=seed, run_dir=folder, log_level="warning").evaluate(50).mean_return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", help=f"default: {' '.join(ENTRIES)}")
    names = parser.parse_args().entries or ENTRIES
    if unknown := set(names) - set(ENTRIES):
        parser.error(f"no such entry: {', '.join(unknown)}")
    print("| Entry | Steps | Mean | By seed |\n|---|---|---|---|")
    for name in names:
        settings, seeds = ENTRIES[name]
        scores = [score(settings, seed) for seed in seeds]
        by_seed = ", ".join(f"{it:.0f}" for it in scores)
        print(f"| {name} | {settings['steps']:,} | {fmean(scores):.0f} | {by_seed} |", flush=True)


if __name__ == "__main__":
    main()
