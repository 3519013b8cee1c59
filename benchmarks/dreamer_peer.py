"""For each line of its input, prints the milliseconds of an update of RLlib's DreamerV3. dreamer_speed.py runs it."""

import os
import sys
import tempfile
import time
from pathlib import Path

SEQUENCES = 16
LENGTH = 32
UPDATES = 4


def main(home, size):
    # Without this file and these variables, Ray queries cloud metadata addresses and binds the LAN address.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray
    from ray.rllib.algorithms.dreamerv3 import DreamerV3Config
    from ray.rllib.policy.sample_batch import SampleBatch

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    sizes = {"model_size": size, "batch_size_B": SEQUENCES, "batch_length_T": LENGTH, "horizon_H": 15}
    algorithm = DreamerV3Config().environment("HalfCheetah-v5").training(training_ratio=1, **sizes).build_algo()
    algorithm.train()
    weights = algorithm.learner_group._learner.module["default_policy"].parameters()
    print(f"RLlib's {size} has {sum(tensor.numel() for tensor in weights):,} weights.", file=sys.stderr)
    print("ready", flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        for _ in range(UPDATES):
            sample = algorithm.replay_buffer.sample(batch_size_B=SEQUENCES, batch_length_T=LENGTH)
            algorithm.learner_group.update(batch=SampleBatch(sample).as_multi_agent())
        print(1000 * (time.perf_counter() - began) / UPDATES, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder, sys.argv[1])
