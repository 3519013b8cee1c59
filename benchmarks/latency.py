"""Measures one call of `actor.act`, beside ONNX Runtime's call on the exported file. It needs the `onnx` extra."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

import reinforge as rf

POLICIES = {
    "MLP, discrete": {"env": "CartPole-v1"},
    "MLP, continuous": {"env": "Pendulum-v1"},
    "LSTM": {"env": "CartPole-v1", "network": {"memory": "lstm"}},
}
CALLS_IN_A_TURN = 100


def microseconds(call):
    started = perf_counter()
    call()
    return (perf_counter() - started) * 1e6


def onnx_call(file, observation):
    """Returns a bare call of the file, with inputs that are ready and without passing any memory on."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    feed = {}
    for given in session.get_inputs():
        feed[given.name] = np.zeros((1, *given.shape[1:]), bool if "bool" in given.type else np.float32)
    feed["observation"] = observation[None]
    return partial(session.run, [output.name for output in session.get_outputs()], feed)


def measure(name, folder, calls):
    run = rf.train(**POLICIES[name], steps=2_048, run_dir=folder / "run")
    observation, _ = run.make_env().reset(seed=0)
    file = folder / "policy.onnx"
    sides = {"actor.act": partial(run.policy().actor().act, observation)}
    rf.export(run.path, file)
    sides["ONNX Runtime"] = onnx_call(file, observation)

    first = {side: microseconds(call) for side, call in sides.items()}
    times = {side: [] for side in sides}
    # The sides take turns, so that other work on the machine slows both alike.
    for _ in range(calls // CALLS_IN_A_TURN):
        for side, call in sides.items():
            times[side] += [microseconds(call) for _ in range(CALLS_IN_A_TURN)]
    for side, own in times.items():
        median, rare, longest = np.percentile(own, [50, 99, 100])
        print(f"| {name} | {side} | {median:.1f} | {rare:.1f} | {longest:,.0f} | {first[side]:,.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=20_000, help="the number of calls to time, after the first")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print("| Policy | Call | Median, µs | 99th percentile | Maximum | First call |")
    print("|---|---|---|---|---|---|")
    for name in POLICIES:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), arguments.calls)


if __name__ == "__main__":
    main()
