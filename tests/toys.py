"""Small envs whose right answers are known."""

import copy
import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

from reinforge.spaces.leaves import choices, leaves
from reinforge.spaces.spec import MASK_KEYS
from reinforge.spaces.values import pick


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


class Tiers(Counter):
    """Pays the sum of `base` and `tiers` as they were at the reset. It fails once if there is a folder `fail`."""

    base = 0
    tiers = ()

    def reset(self, **arguments):
        self.pay = self.base + sum(self.tiers)
        return super().reset(**arguments)

    def step(self, action):
        if os.path.exists("fail"):
            os.rmdir("fail")
            raise RuntimeError("the simulator fell over")
        self.base = 10
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest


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


class Anything(gym.Env):
    """Random observations of any space, and episodes of random length. It checks each action against its mask."""

    def __init__(self, observations=None, actions=None, mask=None):
        self.plain, self.place = observations or spaces.Box(-1, 1, (3,)), mask
        self.action_space = actions or spaces.Discrete(3)
        self.observation_space = self.plain
        self.branches = [
            (leaf, index, int(start), int(count))
            for leaf in leaves(self.action_space, "action")
            for index, (start, count) in enumerate(zip(*map(np.ravel, choices(leaf.space) or ([], [])), strict=True))
        ]
        if mask == "observation":
            size = sum(count for *_, count in self.branches)
            self.observation_space = spaces.Dict(observation=self.plain, action_mask=spaces.MultiBinary(size))
        if mask == "method":
            self.action_masks = lambda: np.concatenate(self.legal)
        self.received = []

    def observe(self):
        self.legal = [
            self.np_random.permutation(count) <= self.np_random.integers(count) for *_, count in self.branches
        ]
        observation = self.plain.sample()
        if self.place == "observation":
            return {"observation": observation, "action_mask": np.concatenate(self.legal).astype(np.int8)}, {}
        return observation, {self.place: np.concatenate(self.legal)} if self.place in MASK_KEYS else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.plain = copy.deepcopy(self.plain)
        self.plain.seed(int(self.np_random.integers(2**31)))
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        self.received.append(action)
        for (leaf, index, start, _), legal in zip(self.branches, self.legal, strict=True):
            assert not self.place or legal[np.ravel(pick(action, leaf.path))[index] - start], "an illegal action"
        observation, info = self.observe()
        ending = self.np_random.uniform()
        return observation, self.np_random.normal(), ending < 0.05, ending > 0.95, info


class Recall(gym.Env):
    """Shows one of three signs, then nothing for `delay` steps; naming the sign at the end pays 1.

    A fourth action would pay 5, but is masked. Without memory, the best mean return is 1/3.
    """

    observation_space = spaces.Dict(sign=spaces.Discrete(4, start=-1), clock=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(4, start=-1)

    def __init__(self, delay=3):
        self.delay = delay

    def observe(self):
        clock = np.array([min(self.time / self.delay, 1)], np.float32)
        return {"sign": -1 if self.time else self.sign, "clock": clock}, {
            "action_mask": np.array([0, 1, 1, 1], np.int8)
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.sign = 0, int(self.np_random.integers(3))
        return self.observe()

    def step(self, action):
        over = self.time == self.delay
        self.time += 1
        observation, info = self.observe()
        return observation, 5.0 if action == -1 else float(over and action == self.sign), over, False, info


class Spot(gym.Env):
    """One step: one half of a picture, the left or the right, is lit with `value`. Naming it pays 1."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(5, 5), width_axis=1, value=1):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.width_axis, self.value = width_axis, value

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.picture = self.np_random.integers(2), np.zeros(self.observation_space.shape, np.uint8)
        np.array_split(self.picture, 2, self.width_axis)[self.side][...] = self.value
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.side), True, False, {}


class Corridor(gym.Env):
    """In each cell one of three actions leads on, and the others lead back to the start. Only the last cell pays."""

    action_space = spaces.Discrete(3)

    def __init__(self, length=14):
        self.length, self.observation_space = length, spaces.Discrete(length + 1)
        self.onward = np.random.default_rng(0).integers(3, size=length)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.time = 0
        return 0, {}

    def step(self, action):
        self.cell = self.cell + 1 if action == self.onward[self.cell] else 0
        self.time += 1
        arrived = self.cell == self.length
        return self.cell, float(arrived), arrived, self.time == 2 * self.length, {}


class Flaky(Counter):
    """After `at` steps, the first env to claim the file fails in the given way. Without a file, every env does."""

    def __init__(self, fault, claim=None, length=100, at=6):
        super().__init__(length)
        self.fault, self.claim, self.at = fault, claim, at

    def claimed(self):
        try:
            if self.claim:
                os.mkdir(self.claim)
        except FileExistsError:
            return False
        return True

    def step(self, action):
        if self.clock == self.at and self.claimed():
            match self.fault:
                case "raise":
                    raise RuntimeError("the simulator fell over")
                case "exit":
                    os._exit(3)
                case "hang":
                    time.sleep(600)
                case "slow":
                    time.sleep(0.5)
                case "nan":
                    return self.observe(), np.nan, False, False, {}
        return super().step(action)


class Maze(gym.Env):
    """From the top left to the bottom right, at a cost of 1 a step. The shortest path takes 8."""

    WALLS = ("..#..", ".##.#", "...#.", "#.#..", "#....")
    MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))
    observation_space, action_space = spaces.Discrete(25), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = (0, 0), 0
        return 0, {}

    def step(self, action):
        row, column = np.add(self.place, self.MOVES[action])
        if 0 <= row < 5 and 0 <= column < 5 and self.WALLS[row][column] == ".":
            self.place = row, column
        self.time += 1
        return 5 * self.place[0] + self.place[1], -1.0, self.place == (4, 4), self.time == 100, {}


class Cue(gym.Env):
    """Ten steps, each paying 1 if the action matches the sign of the cue. Chance earns 5."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def show(self, cue):
        return np.array([cue], np.float32)

    def observe(self):
        self.cue = self.np_random.choice([-1.0, 1.0])
        return self.show(self.cue)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        reward = float(action == (self.cue > 0))
        return self.observe(), reward, self.time == 10, False, {}


class SharedCue(Cue):
    """All copies in a process keep their cue in one simulator."""

    simulator = {}
    cue = property(lambda self: self.simulator["cue"], lambda self, value: self.simulator.update(cue=value))


class Device(Cue):
    """It holds a file that only one env can hold, in any process."""

    def __init__(self):
        os.mkdir("device")

    def close(self):
        os.rmdir("device")


class RacedDevice(Cue):
    """Of the processes that race for a device, the one with the env `winner` always gets it."""

    def __init__(self, env_index, winner):
        if env_index != winner:
            raise FileExistsError("device")


class Port(Cue):
    """Holds a port for its `env_index`, and tells that number and its process at an episode's end."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, env_index, folder, render_mode=None):
        self.index, self.port = env_index, os.path.join(folder, f"port-{env_index}")
        os.mkdir(self.port)
        os.makedirs(os.path.join(folder, f"used-{env_index}"), exist_ok=True)

    def step(self, action):
        return *super().step(action)[:4], {"index": self.index, "process": os.getpid()}

    def render(self):
        return np.full((16, 16, 3), 20 * self.time, np.uint8)

    def close(self):
        os.rmdir(self.port)


class SlowPole(CartPoleEnv):
    """Its trainer spends nearly all its time waiting for steps."""

    def step(self, action):
        time.sleep(0.03)
        return super().step(action)


class Dial(gym.Env):
    """It shows nothing, and pays the action."""

    observation_space = action_space = spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0]), True, False, {}
