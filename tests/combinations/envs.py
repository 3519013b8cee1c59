"""One task in every env API, with any spaces. Its reward is a checksum of the action, so equal returns show equal play.

It wanders among a few observations at random. With `fixed`, it always shows them in order.
"""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

NUMBERS = spaces.Box(-2, 3, (3,))
OBSERVATIONS = {
    "box": NUMBERS,
    "discrete": spaces.Discrete(5, start=2),
    "image": spaces.Box(0, 255, (12, 12, 3), np.uint8),
    "nested": spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Tuple([NUMBERS, spaces.MultiDiscrete([2, 3])])),
    "sequence": spaces.Sequence(NUMBERS, stack=True),
    "graph": spaces.Graph(NUMBERS, spaces.Discrete(2)),
    "text": spaces.Text(12),
}
ACTIONS = {
    "discrete": spaces.Discrete(3, start=-1),
    "masked": spaces.Discrete(4),
    "multi": spaces.MultiDiscrete([2, 3]),
    "box": spaces.Box(-1, 2, (2,)),
    "mixed": spaces.Dict(pick=spaces.Discrete(3), push=spaces.Box(0, 1, (2,))),
}
PLACES, LENGTH = 8, 6


def masks():
    return np.array([[place % 4 != it for it in range(4)] for place in range(PLACES)], np.int8)


def spaces_and_sights(observation, action):
    """Returns the two spaces, and the observation at each place."""
    space = copy.deepcopy(OBSERVATIONS[observation])
    space.seed(0)
    sights = [space.sample() for _ in range(PLACES)]
    if action == "masked":
        space = spaces.Dict(observation=space, action_mask=spaces.MultiBinary(4))
        sights = [{"observation": it, "action_mask": mask} for it, mask in zip(sights, masks(), strict=True)]
    return space, ACTIONS[action], sights


def checksum(action, place):
    parts = action.values() if isinstance(action, dict) else [action]
    numbers = np.concatenate([np.ravel(it) for it in parts])
    return float(numbers @ np.arange(1, len(numbers) + 1)) * (1 + place / 7)


def first_legal(observation):
    return int(np.argmax(observation["action_mask"]))


def lowest(observation):
    return -1


def one_and_two(observation):
    return np.array([1, 2])


def halfway(observation):
    return np.full(2, 0.5, np.float32)


def pick_and_push(observation):
    return {"pick": 1, "push": halfway(observation)}


RULES = {"discrete": lowest, "masked": first_legal, "multi": one_and_two, "box": halfway, "mixed": pick_and_push}


class Single(gym.Env):
    def __init__(self, observation, action, fixed=False, wears=False):
        self.wears = wears
        self.observation_space, self.action_space, self.sights = spaces_and_sights(observation, action)
        self.is_masked, self.fixed = action == "masked", fixed

    def observe(self):
        self.place = self.time if self.fixed else int(self.np_random.integers(PLACES))
        return copy.deepcopy(self.sights[self.place])

    def pay(self, action):
        assert self.action_space.contains(action), action
        assert not self.is_masked or masks()[self.place, action], "an illegal action"
        return checksum(action, self.place)

    def info(self):
        return {"wear": float(self.place % 2)} if self.wears else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.time = self.pay(action), self.time + 1
        return self.observe(), reward, self.place == PLACES - 1, self.time == LENGTH, self.info()


class Vector(gym.vector.SyncVectorEnv):
    """It is a subclass, since a plain `SyncVectorEnv` would be taken apart."""

    def __init__(self, observation, action, **options):
        super().__init__([lambda: Single(observation, action, **options)] * 2)


class Parallel(ParallelEnv):
    """Two agents, of which the second is always one step further on."""

    metadata, render_mode = {"name": "pair", "is_parallelizable": True}, None
    possible_agents = ["player_0", "player_1"]

    def __init__(self, observation, action, **options):
        self.envs = {agent: Single(observation, action, **options) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def observe(self):
        for lead, env in enumerate(self.envs.values()):
            env.time = self.time + lead
        return {agent: env.observe() for agent, env in self.envs.items()}

    def reset(self, seed=None, options=None):
        for lead, env in enumerate(self.envs.values()):
            env.reset(seed=None if seed is None else seed + lead)
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards, self.time = {agent: self.envs[agent].pay(it) for agent, it in actions.items()}, self.time + 1
        self.agents = [] if (over := self.time == LENGTH) else self.agents
        flags = dict.fromkeys(actions, over), dict.fromkeys(actions, False)
        return self.observe(), rewards, *flags, {agent: self.envs[agent].info() for agent in actions}


def in_turns(observation, action, **options):
    return parallel_to_aec(Parallel(observation, action, **options))


class InDict(gym.ObservationWrapper):
    """Adds a number beside the observation."""

    def __init__(self, env):
        super().__init__(env)
        inner = env.observation_space
        self.is_dict = isinstance(inner, spaces.Dict)
        self.observation_space = spaces.Dict({**(inner if self.is_dict else {"inner": inner}), "added": NUMBERS})

    def observation(self, observation):
        return {**(observation if self.is_dict else {"inner": observation}), "added": np.ones(3, np.float32)}
