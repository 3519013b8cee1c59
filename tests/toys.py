"""Small envs whose right answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Shows 0, 1, 2, ... and pays 1 a step. With `reuse`, it overwrites one array, and doubles its action in place."""

    def __init__(self, length=3, truncate=False, reuse=False, nested=False, action_space=None, faults=None):
        box = spaces.Box(-1000, 1000, (1,))
        self.observation_space = spaces.Dict({"outer": spaces.Tuple([box])}) if nested else box
        self.action_space = action_space or spaces.Discrete(2)
        self.length, self.truncate, self.reuse, self.nested = length, truncate, reuse, nested
        self.faults = {int(step): fault for step, fault in (faults or {}).items()}
        self.array = np.zeros(1, np.float32)
        self.clock = 0
        self.received = []

    def observe(self):
        self.array = self.array if self.reuse else self.array.copy()
        self.array[0] = self.time
        return {"outer": (self.array,)} if self.nested else self.array

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.received.append(np.copy(action))
        if self.reuse and isinstance(action, np.ndarray):
            action *= 2
        self.time += 1
        self.clock += 1
        observation, reward, over = self.observe(), 1.0, self.time == self.length
        match self.faults.get(self.clock):
            case "nan reward":
                reward = float("nan")
            case "nan observation":
                observation = observation * np.nan
            case "raise":
                raise RuntimeError("the simulator fell over")
        return observation, reward, over and not self.truncate, over and self.truncate, {}


class Target(gym.Env):
    """One step: the reward is highest where the action, in [10, 20], is 15 plus 3 times the observation."""

    observation_space = spaces.Box(-1, 1, (1,), np.float64)
    action_space = spaces.Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.uniform(-1, 1, 1)
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.shown, -abs(float(action[0] - 15 - 3 * self.shown[0])), True, False, {}


class Patience(gym.Env):
    """Action 0 takes 1 now and ends. Action 1, three times running, ends with 5: only credit over time finds it."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        reward = 1.0 if action == 0 else 5.0 * (self.time == 3)
        return self.time, reward, action == 0 or self.time == 3, False, {}


class Unrepeatable(Counter):
    """Its observations come from a generator that nobody can seed."""

    def observe(self):
        return np.random.default_rng().uniform(size=1).astype(np.float32)


class UsesGlobalRandomness(Counter):
    def observe(self):
        return np.random.uniform(size=1).astype(np.float32)
