"""Times an update of Dreamer with its default sizes, captured and in eager PyTorch, on HalfCheetah's spaces."""

import statistics
import tempfile
import time

import reinforge as rf

UPDATES = 16
ROUNDS = 5


def trainer_with(engine, folder):
    algorithm = rf.Dreamer(warmup_steps=0, rollout_length=UPDATES)
    experiment = rf.Experiment(
        env="HalfCheetah-v5", algorithm=algorithm, engine=engine, device="cpu", log_level="error"
    )
    return rf.Trainer(experiment.changed(run_dir=f"{folder}/{engine}"))


def milliseconds(trainer):
    began = time.perf_counter()
    trainer.iterate()
    return 1000 * (time.perf_counter() - began) / UPDATES


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        trainer_with("captured", folder) as captured,
        trainer_with("eager", folder) as eager,
    ):
        # The first updates record, fuse and choose threads.
        for _ in range(10):
            captured.iterate()
        eager.iterate()
        pairs = [(milliseconds(captured), milliseconds(eager)) for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(slow / fast for fast, slow in pairs)
    print(f"A Dreamer update takes {ours:.0f} ms captured and {theirs:.0f} ms eagerly: a ratio of {ratio:.2f}.")


if __name__ == "__main__":
    main()
