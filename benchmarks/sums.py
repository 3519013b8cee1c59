"""Measures the share of held-out sums that examples/sums.py gets right: untrained, after cloning and after GRPO.

The answers are checked here once more, apart from the run's own reward.
"""

import argparse
import re
import runpy
import tempfile
import time
from pathlib import Path

import reinforge as rf

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/sums.py"))
HELD_OUT = 128


def accuracy(run):
    evaluation = run.evaluate(env=EXAMPLE["task"](HELD_OUT, seed=2))
    right = 0
    for question, *_, answer in evaluation.conversations:
        total = sum(map(int, re.findall(r"\d+", question["content"])))
        right += re.findall(r"\d+", answer["content"].replace(",", ""))[-1:] == [str(total)]
    assert right == sum(evaluation.returns)
    return f"{right / HELD_OUT:.1%}"


def untrained(folder):
    """One step at a rate of 0 gives a run with the model as it is."""
    Path(folder, "one.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    settings = {"network": {"language_model": EXAMPLE["MODEL"]}, "dataset": Path(folder, "one.jsonl"), "steps": 1}
    return rf.train(EXAMPLE["task"], {"name": "bc", "learning_rate": 0}, run_dir=Path(folder, "run"), **settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--untrained", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.untrained:
            print(f"untrained {accuracy(untrained(folder))}")
            return
        began = time.process_time()
        clone = EXAMPLE["clone"](folder, options.seed)
        improved = EXAMPLE["improve"](clone, folder, options.seed)
        minutes = (time.process_time() - began) / 60
        print(f"after cloning {accuracy(clone)}, after GRPO {accuracy(improved)}, {minutes:.1f} processor minutes")


if __name__ == "__main__":
    main()
