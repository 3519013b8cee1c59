"""Trains the preset ppo-deep-sea with and without curiosity. Each seed has its own mapping of actions."""

import argparse
import tempfile
from pathlib import Path

import gymnasium as gym

import reinforge as rf

VARIANTS = {
    "`rnd`": {},
    "`icm`": {"curiosity": "icm"},
    "`rnd` with `scale_rewards: true`": {"scale_rewards": True},
    "None": {"curiosity": None},
}


def measure(algorithm, seed):
    """Returns the first training episode that found the treasure, or None, and the final greedy return."""
    successes = []

    class Log(gym.Wrapper):
        def step(self, action):
            result = super().step(action)
            if result[2]:
                successes.append(result[4]["is_success"])
            return result

    with tempfile.TemporaryDirectory() as folder:
        preset = rf.preset("ppo-deep-sea", algorithm=algorithm, env_args={"mapping_seed": seed}, wrappers=[Log])
        run = rf.train(preset, seed=seed, run_dir=Path(folder, "run"), log_level="error")
        first = successes.index(True) + 1 if any(successes) else None
        return first, run.evaluate(1).mean_return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    seeds = parser.parse_args().seeds
    print("| Curiosity | First episode with the treasure | Final greedy return, at most 0.99 |\n|---|---|---|")
    for name, algorithm in VARIANTS.items():
        results = [measure(algorithm, seed) for seed in seeds]
        firsts = ", ".join(str(first or "never") for first, _ in results)
        returns = ", ".join(f"{final:.2f}" for _, final in results)
        print(f"| {name} | {firsts} | {returns} |", flush=True)


if __name__ == "__main__":
    main()
