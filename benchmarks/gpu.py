"""Training speed on a GPU, in eager PyTorch and as CUDA graphs, as a multiple of that on the machine's CPU."""

import tempfile
import time

import gymnasium as gym
import numpy as np

import reinforge as rf

SECONDS = 5


class Screen(gym.Env):
    """Shows frames of Atari's size and costs nothing, so that only the network is timed."""

    observation_space, action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        return self.frames, {}

    def step(self, action):
        return self.frames, float(action == 0), self.np_random.random() < 0.01, False, {}


WORKLOADS = {
    "ppo-cartpole": {
        "env": "CartPole-v1",
        "num_envs": 8,
        "algorithm": {"rollout_length": 256, "minibatch_size": 64, "epochs": 10},
    },
    "sac-pendulum": {"env": "Pendulum-v1", "algorithm": {"name": "sac", "warmup_steps": 1}},
    "ppo-pictures": {
        "env": Screen,
        "num_envs": 8,
        "algorithm": {"rollout_length": 32, "minibatch_size": 256, "epochs": 4},
    },
}


def steps_per_second(settings, device, engine):
    with tempfile.TemporaryDirectory() as folder:
        experiment = rf.Experiment(**settings, steps=10**9, device=device, engine=engine, run_dir=f"{folder}/run")
        with rf.Trainer(experiment) as trainer:
            first = [trainer.iterate() for _ in range(3)][-1]["steps"]
            started = time.perf_counter()
            while time.perf_counter() - started < SECONDS:
                last = trainer.iterate()["steps"]
            return (last - first) / (time.perf_counter() - started)


if __name__ == "__main__":
    for name, settings in WORKLOADS.items():
        cpu = steps_per_second(settings, "cpu", "captured")
        eager, graphs = (steps_per_second(settings, "cuda", engine) / cpu for engine in ("eager", "captured"))
        print(f"{name}: CPU {cpu:,.0f} steps/s, GPU eager {eager:.2f}x, CUDA graphs {graphs:.2f}x", flush=True)
