"""The seconds from launch until the greedy policy reaches a score, for Reinforge and for SB3 with the zoo's settings.

Each run has a process of its own, and the same budget of steps. The clock stops while a policy is evaluated.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

# The score to reach, and the steps. PPO's defaults were tuned on the first seven envs and on Walker2d.
TASKS = {
    "CartPole-v1": (495, 100_000),
    "Acrobot-v1": (-82, 1_000_000),
    "LunarLander-v3": (240, 1_000_000),
    "HalfCheetah-v5": (3000, 1_000_000),
    "Pendulum-v1": (-200, 100_000),
    "LunarLanderContinuous-v3": (240, 1_000_000),
    "Hopper-v5": (2300, 1_000_000),
    "MountainCar-v0": (-115, 1_000_000),
    "InvertedPendulum-v5": (950, 1_000_000),
    "InvertedDoublePendulum-v5": (9100, 1_000_000),
    "Reacher-v5": (-5, 1_000_000),
}
EPISODES, EPISODES_AT_ONCE, GROWTH_BETWEEN_EVALUATIONS = 50, 5, 1.1


def zoo_settings(env):
    """PPO's settings in rl-baselines3-zoo: the number of envs, whether it normalises, and the model's arguments."""
    from torch import nn

    wide = {"log_std_init": -2, "ortho_init": False, "activation_fn": nn.ReLU, "net_arch": [256, 256]}
    names = "n_steps batch_size n_epochs gamma gae_lambda learning_rate clip_range ent_coef".split()  # noqa: SIM905
    lander = 16, False, (1024, 64, 4, 0.999, 0.98, 3e-4, 0.2, 0.01), {}
    envs, normalizes, values, more = {
        "CartPole-v1": (8, False, (32, 256, 20, 0.98, 0.8, lambda left: 1e-3 * left, lambda left: 0.2 * left, 0), {}),
        "Acrobot-v1": (16, True, (256, 64, 4, 0.99, 0.94, 3e-4, 0.2, 0), {}),
        "LunarLander-v3": lander,
        "HalfCheetah-v5": (
            1,
            True,
            (512, 64, 20, 0.98, 0.92, 2.0633e-05, 0.1, 0.000401762),
            {"max_grad_norm": 0.8, "vf_coef": 0.58096, "policy_kwargs": wide},
        ),
        "Pendulum-v1": (4, False, (1024, 64, 10, 0.9, 0.95, 1e-3, 0.2, 0), {"use_sde": True, "sde_sample_freq": 4}),
        "MountainCar-v0": (16, True, (16, 64, 4, 0.99, 0.98, 3e-4, 0.2, 0), {}),
        "LunarLanderContinuous-v3": lander,
        "Hopper-v5": (
            1,
            True,
            (512, 32, 5, 0.999, 0.99, 9.80828e-05, 0.2, 0.00229519),
            {"max_grad_norm": 0.7, "vf_coef": 0.835671, "policy_kwargs": wide},
        ),
        "InvertedPendulum-v5": (
            1,
            True,
            (32, 64, 5, 0.999, 0.9, 0.000222425, 0.4, 1.37976e-07),
            {"max_grad_norm": 0.3, "vf_coef": 0.19816},
        ),
        "InvertedDoublePendulum-v5": (
            1,
            True,
            (128, 512, 10, 0.98, 0.8, 0.000155454, 0.4, 1.05057e-06),
            {"vf_coef": 0.695929},
        ),
        "Reacher-v5": (
            1,
            True,
            (512, 32, 5, 0.9, 1.0, 0.000104019, 0.3, 7.52585e-08),
            {"max_grad_norm": 0.9, "vf_coef": 0.950368},
        ),
    }[env]
    return envs, normalizes, dict(zip(names, values, strict=True)) | more


class Clock:
    """Evaluates whenever the time has grown by a tenth, and notes when the score is first reached."""

    def __init__(self, env, launched, limit):
        self.env, self.launched, self.limit = env, launched, limit
        self.next, self.reached, self.envs = 0, math.inf, None

    def returns(self, act, seed):
        import gymnasium as gym
        import numpy as np

        self.envs = self.envs or gym.make_vec(self.env, EPISODES_AT_ONCE, "sync")
        observations, totals = self.envs.reset(seed=seed)[0], np.zeros(EPISODES_AT_ONCE)
        going = np.ones(EPISODES_AT_ONCE, bool)
        while going.any():
            observations, rewards, terminated, truncated, _ = self.envs.step(act(observations))
            totals += rewards * going
            going &= ~(terminated | truncated)
        return totals.tolist()

    def is_over(self, make_act):
        """An evaluation ends early once the mean of its episodes so far is below the score."""
        if (seconds := time.time() - self.launched) < self.next:
            return False
        act, returns, score = make_act(), [], TASKS[self.env][0]
        while len(returns) < EPISODES and sum(returns) >= score * len(returns):
            returns += self.returns(act, 10**6 + round(1000 * seconds) + len(returns))
        if sum(returns) >= score * len(returns):
            self.reached = seconds
        self.next, self.launched = seconds * GROWTH_BETWEEN_EVALUATIONS, time.time() - seconds
        return seconds >= min(self.reached, self.limit)


def reinforge(env, seed, clock, algorithm):
    import reinforge as rf

    with tempfile.TemporaryDirectory() as folder:
        settings = {"env": env, "algorithm": algorithm, "seed": seed, "steps": TASKS[env][1], "run_dir": folder}
        with rf.Trainer(settings | {"log_level": "warning"}) as trainer:
            while trainer.steps < settings["steps"]:
                trainer.iterate()
                if clock.is_over(lambda: trainer.policies["default"].actor(batch=EPISODES_AT_ONCE).act):
                    break


def sb3(env, seed, clock):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    count, normalizes, settings = zoo_settings(env)
    # A second thread makes SB3 slower, unless its layers are wide.
    torch.set_num_threads(2 if "policy_kwargs" in settings else 1)
    envs = make_vec_env(env, count, seed)
    envs = VecNormalize(envs, gamma=settings["gamma"]) if normalizes else envs
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu", **settings)

    def act(observations):
        return model.predict(envs.normalize_obs(observations) if normalizes else observations, deterministic=True)[0]

    model.learn(TASKS[env][1], callback=lambda *_: not clock.is_over(lambda: act))


def seconds_to_score(options, side, env, seed):
    python = options.peer_python if side == "sb3" else sys.executable
    command = [python, __file__, "one", side, env, seed, options.limit, time.time()]
    seconds = float(subprocess.check_output(list(map(str, command)), text=True).splitlines()[-1])
    print(f"  {env}, {side}, seed {seed}: {seconds:.1f} s", file=sys.stderr)
    return seconds


def one_run(side, env, seed, limit, launched):
    clock = Clock(env, float(launched), float(limit))
    if side == "sb3":
        sb3(env, int(seed), clock)
    else:
        reinforge(env, int(seed), clock, side)
    print(clock.reached)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", help=f"default: {' '.join(TASKS)}")
    parser.add_argument("--sides", nargs="+", default=["auto", "sb3"], help="sb3, or Reinforge's algorithms")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--limit", type=float, default=600, help="the seconds after which a run is given up")
    parser.add_argument("--peer-python", default=Path(__file__).parent.parent / ".venv-peers/bin/python")
    options = parser.parse_args()
    print(f"| Env | Score | {' | '.join(options.sides)} |\n|---|---|{'---|' * len(options.sides)}")
    for env in options.envs or TASKS:
        by_seed = [[seconds_to_score(options, side, env, seed) for side in options.sides] for seed in options.seeds]
        cells = [f"{median(it):.1f} ({', '.join(f'{one:.1f}' for one in it)})" for it in zip(*by_seed, strict=True)]
        print(f"| {env} | {TASKS[env][0]} | {' | '.join(cells).replace('inf', 'never')} |", flush=True)


if __name__ == "__main__":
    one_run(*sys.argv[2:]) if sys.argv[1:2] == ["one"] else main()
