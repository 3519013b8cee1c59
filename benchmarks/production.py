"""Measures the server under load, training through `env: external`, and population-based training."""

import argparse
import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import numpy as np

import reinforge as rf

COMMAND = [sys.executable, "-m", "reinforge"]
CLIENT = Path(__file__).parent.parent / "examples/external_client.py"
PPO_SETTINGS = {
    "learning_rate": {"start": 5e-4},
    "gamma": 0.99,
    "rollout_length": 256,
    "minibatch_size": 64,
    "epochs": 10,
    "entropy_coef": 0,
}
BAD_RATES = [1e-6, 2e-6, 5e-6, 1e-5]


@contextmanager
def running(*program, stdout=subprocess.DEVNULL):
    with subprocess.Popen(list(map(str, program)), stdout=stdout, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


async def latencies(url, clients, seconds):
    """Each client sends its next request as soon as it has an answer. They use bare sockets, to cost little."""
    body = json.dumps({"observation": [0.0, 0.1, 0.02, -0.1]})
    head = f"POST /act HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    request, found, end = f"{head}\r\n\r\n{body}".encode(), [], time.perf_counter() + seconds

    async def client():
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        while (began := time.perf_counter()) < end:
            writer.write(request)
            answer = await reader.readuntil(b"}")
            assert answer.startswith(b"HTTP/1.1 200"), answer
            found.append(time.perf_counter() - began)
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return found


def serve(folder, seconds=5):
    run = rf.train("CartPole-v1", steps=2000, run_dir=folder / "run", log_level="error")
    words = "serve", run.path, "--explore", "--log", folder / "log.sqlite", "--port", 0
    with running(*COMMAND, *words, stdout=subprocess.PIPE) as server:
        url = urlsplit(server.stdout.readline().strip())
        asyncio.run(latencies(url, 64, 2))
        rounds = [[asyncio.run(latencies(url, clients, seconds)) for clients in (1, 64)] for _ in range(3)]
    for clients, own in zip((1, 64), zip(*rounds, strict=True), strict=True):
        rate, slow = median(map(len, own)) / seconds, np.percentile(np.concatenate(own), 99)
        print(f"{clients} clients: {rate:,.0f} decisions a second, 99th percentile {1000 * slow:.1f} ms")
    print(f"Ratio: {median(len(many) / len(one) for one, many in rounds):.2f}")


def external(folder, steps=100_000):
    for seed in range(3):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        spaces = {"observation_space": {"type": "Box", "shape": [4]}, "action_space": {"type": "Discrete", "n": 2}}
        settings = {"steps": steps, "seed": seed, "run_dir": folder / str(seed), "log_level": "error"}
        settings |= {"num_envs": 8, "algorithm": PPO_SETTINGS}
        with ExitStack() as stack:
            trainer = stack.enter_context(
                rf.Trainer({"env": "external", "env_args": spaces | {"port": port}} | settings)
            )
            clients = [
                stack.enter_context(running(sys.executable, CLIENT, f"http://127.0.0.1:{port}")) for _ in range(4)
            ]
            began = time.perf_counter()
            trainer.train(until=steps // 3)
            clients[0].kill()
            trainer.train()
            rate = trainer.steps / (time.perf_counter() - began)
        score = rf.Run(trainer.run_dir).evaluate(50, env="CartPole-v1").mean_return
        print(f"Seed {seed}: {score:.1f} on CartPole-v1, at {rate:,.0f} steps a second", flush=True)


def population(folder, steps=50_000):
    search = "--generations", 5, "--search", "algorithm.learning_rate={low: 1e-6, high: 1e-2, log: true}"
    for seed in range(3):
        # Member N has the seed plus N, so these leave room between them.
        grid = f"algorithm.learning_rate={BAD_RATES}"
        words = ["sweep", "InvertedPendulum-v5", "--steps", steps, f"seed={10 * seed}", "--grid", grid]
        words += [f"algorithm.{name}={value}" for name, value in PPO_SETTINGS.items() if name != "learning_rate"]
        words += ["num_envs=8", "network.activation=tanh", "network.distribution=gaussian"]
        scores = {}
        for name, own in {"alone": [], "population": ["--population", len(BAD_RATES), *search]}.items():
            out = folder / f"{name}-{seed}"
            done = subprocess.run(
                [*COMMAND, *map(str, words + own), "--out", out], capture_output=True, text=True, check=True
            )
            runs = [done.stdout.splitlines()[-2]] if own else out.glob("trial-*/seed-*")
            scores[name] = max(rf.Run(it).evaluate(50, seed=1000 + seed).mean_return for it in runs)
        print(f"Seed {10 * seed}: the best alone {scores['alone']:.1f}, the winner {scores['population']:.1f}")


def main():
    studies = {it.__name__: it for it in (serve, external, population)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    with tempfile.TemporaryDirectory() as folder:
        studies[parser.parse_args().study](Path(folder))


if __name__ == "__main__":
    main()
