"""Trains PPO with default settings, ours and Stable-Baselines3's, on three suites that others wrote.

It needs the packages in suites.txt. Both policies are scored by the same plain loop, on the same episodes.
"""

import argparse
import tempfile
from functools import partial

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from bsuite import bsuite
from probing_environments import envs as probes
from stable_baselines3.common import envs as identities

import reinforge as rf

# The scored episodes end at whichever of these comes first.
EPISODES = 2000
STEPS = 40_000
# One setting of each experiment without MNIST. The noise is 1, and the scales are the smallest and the largest.
BSUITE = [
    *("bandit/0", "bandit_noise/8", "bandit_scale/0", "catch/0", "catch_noise/8", "catch_scale/16"),
    *("cartpole/0", "cartpole_noise/8", "cartpole_scale/0", "cartpole_swingup/0"),
    *("mountain_car/0", "mountain_car_noise/8", "mountain_car_scale/16"),
    *("deep_sea/0", "deep_sea_stochastic/0", "discounting_chain/0"),
    *("memory_len/2", "memory_size/2", "umbrella_length/9", "umbrella_distract/9"),
]
IDENTITIES = {
    "IdentityEnv": {"dim": 4},
    "IdentityEnvMultiDiscrete": {"dim": 4},
    "IdentityEnvMultiBinary": {"dim": 4},
    "IdentityEnvBox": {"eps": 0.5},
}
POLICY_PROBES = [
    f"{name}{kind}"
    for name in ("AdvantagePolicyLossPolicyUpdateEnv", "PolicyAndValueEnv")
    for kind in ("", "Continuous")
]
VALUE_PROBES = ["ValueLossOrOptimizerEnv", "ValueBackpropEnv", "RewardDiscountingEnv"]


class Bsuite(gym.Env):
    """With `plain`, rewards come without the experiment's noise and scale."""

    def __init__(self, name, plain=False):
        self.env = bsuite.load_from_id(name)
        if plain:
            self.env = getattr(self.env, "_env", self.env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (np.prod(self.env.observation_spec().shape),))
        self.action_space = gym.spaces.Discrete(self.env.action_spec().num_values)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            for layer in (self.env, getattr(self.env, "_env", self.env)):
                layer._rng = np.random.RandomState(self.np_random.integers(2**31))
        return np.float32(self.env.reset().observation).ravel(), {}

    def step(self, action):
        step = self.env.step(int(action))
        return np.float32(step.observation).ravel(), float(step.reward), step.last(), False, {}


def ours(make, steps, seed):
    """Returns the policy's action and its value as functions of an observation, and the discount."""
    with tempfile.TemporaryDirectory() as folder:
        run = rf.train(make, steps=steps, seed=seed, run_dir=f"{folder}/run", log_level="error")
        actor = run.policy().actor()
        return actor.act, lambda observation: actor.decide(observation).value, run.policy().spec.gamma


def theirs(make, steps, seed):
    model = stable_baselines3.PPO("MlpPolicy", make(), seed=seed, device="cpu").learn(steps)

    @torch.no_grad()
    def value(observation):
        return model.policy.predict_values(model.policy.obs_to_tensor(observation)[0]).item()

    return lambda observation: model.predict(observation, deterministic=True)[0], value, model.gamma


def episodes(env, act):
    """Yields each episode's first observation and its rewards."""
    steps = 0
    for seed in range(1000, 1000 + EPISODES):
        env.action_space.seed(seed)
        first = observation = env.reset(seed=seed)[0]
        rewards = []
        is_over = False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            rewards.append(float(reward))
            is_over = terminated or truncated
        yield first, rewards
        steps += len(rewards)
        if steps >= STEPS:
            return


def mean_return(env, act, value, gamma):
    return np.mean([sum(rewards) for _, rewards in episodes(env, act)])


def value_error(env, act, value, gamma):
    errors = [value(first) - np.polyval(rewards[::-1], gamma) for first, rewards in episodes(env, act)]
    return np.abs(errors).max()


def tasks():
    """Returns for each name the training env's factory, that of the scored env, the steps and the figure."""
    found = {name: (partial(Bsuite, name), partial(Bsuite, name, True), 50_000, mean_return) for name in BSUITE}
    for name, arguments in IDENTITIES.items():
        make = partial(getattr(identities, name), **arguments)
        found[name] = make, make, 20_000, mean_return
    for name in POLICY_PROBES + VALUE_PROBES:
        make = getattr(probes, name)
        found[name] = make, make, 10_000, value_error if name in VALUE_PROBES else mean_return
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="default: all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=["ours", "theirs"])
    options = parser.parse_args()
    trainers = [trainer for trainer in (ours, theirs) if options.only in (None, trainer.__name__)]
    for name, (make, make_scored, steps, figure) in tasks().items():
        if name in options.tasks or not options.tasks:
            figures = []
            for train in trainers:
                try:
                    figures.append(f"{figure(make_scored(), *train(make, steps, options.seed)):.2f}")
                except rf.ReinforgeError as error:
                    figures.append(f"stopped: {error}")
            print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
