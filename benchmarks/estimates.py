"""Measures how often the estimate's 95% interval covers the true value, and whether it ranks three policies rightly."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import reinforge as rf

sys.path.insert(0, str(Path(__file__).parent.parent))
from reinforge.presets.restocking import true_value, write_log

RULES = {
    "good": lambda day, stock: 2 if stock < 2 else 1 if stock < 3 and day < 6 else 0,
    "middling": lambda day, stock: 1,
    "bad": lambda day, stock: 2 if day > 3 else 0,
}


def cloned(rule, folder):
    write_log(log := folder.with_suffix(".csv"), 100, chances=lambda *seen: np.eye(3)[rule(*seen)])
    dataset = {"path": log, "action_space": {"n": 3}}
    return rf.train(dataset=dataset, algorithm="bc", steps=500, run_dir=folder, log_level="error")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=100)
    parser.add_argument("--weeks", type=int, default=5000, help="the number of episodes in each")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs = [cloned(rule, Path(folder, name)) for name, rule in RULES.items()]
        truths, found = [true_value(it.policy().actor().act) for it in runs], []
        for seed in range(options.datasets):
            write_log(log := Path(folder, "log.csv"), options.weeks, seed)
            found.append([rf.estimate(it.path, {"path": log, "probability": "chance"}, seed=seed) for it in runs])
    print("| Policy | True value | Method | Mean error | Mean width | Covered |\n|---|---|---|---|---|---|")
    for name, truth, estimates in zip(RULES, truths, zip(*found, strict=True), strict=True):
        methods = {"chosen": estimates}
        for key, it in (pair for estimate in estimates for pair in estimate.methods.items()):
            methods.setdefault(key, []).append(it)
        for method, own in methods.items():
            error, (low, high) = np.mean([abs(it.value - truth) for it in own]), np.array([it.interval for it in own]).T
            covered = f"{((low <= truth) & (truth <= high)).sum()} of {len(own)}"
            print(f"| {name} | {truth:.2f} | {method} | {error:.2f} | {np.mean(high - low):.2f} | {covered} |")
    right = sum(good.value > middling.value > bad.value for good, middling, bad in found)
    print(f"Ranked rightly in {right} of {options.datasets} datasets.")


if __name__ == "__main__":
    main()
