"""Small envs with known answers, and players for them."""

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv, ParallelEnv


class Ladder(gym.Env):
    """Step k pays k for the action k. Every step costs 1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}
    observation_space = gym.spaces.Box(0, 9, (1,))
    action_space = gym.spaces.Discrete(5)

    def __init__(self, rungs=4, render_mode=None):
        self.rungs = rungs
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {"wanted": 1}

    def step(self, action):
        self.time += 1
        info = {"wanted": self.time + 1, "cost": 1}
        return np.float32([self.time]), self.time * (action == self.time), self.time == self.rungs, False, info

    def render(self):
        return np.full((16, 16, 3), 50 * self.time, np.uint8)


def climb(observation):
    return int(observation[0]) + 1


class Tally:
    def __init__(self, start=0):
        self.start = start

    def reset(self):
        self.count = self.start

    def act(self, observation):
        self.count += 1
        return self.count


class Nim(AECEnv):
    """Take one or two of ten stones. Whoever takes the last wins, and the first player can force that."""

    metadata = {"name": "nim"}
    possible_agents = ["player_0", "player_1"]

    def observation_space(self, agent):
        return gym.spaces.Box(0, 1, (11,))

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.stones = 10
        self.agent_selection = "player_0"
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {"stones": 10} for agent in self.agents}

    def observe(self, agent):
        return np.eye(11, dtype=np.float32)[self.stones]

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self.stones = max(self.stones - action - 1, 0)
        self.infos = {agent: {"stones": self.stones} for agent in self.agents}
        if not self.stones:
            self.rewards = {agent: 1 if agent == mover else -1 for agent in self.agents}
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = self.agents[1 - self.agents.index(mover)]
        self._accumulate_rewards()


def perfect_nim(observation):
    return int(observation.argmax() % 3 == 2)


def take_one(observation):
    return 0


class Throttles(gym.Env):
    """Two throttles from 0 to 1 each pay their setting for ten steps. One makes `heat`, and the other `noise/loud`."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(0, 1, (2,))

    def __init__(self, scale=1.0):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        info = {"heat": self.scale * float(action[0]), "noise": {"loud": float(action[1])}}
        return np.float32([self.time / 10]), float(action.sum()), self.time == 10, False, info


class Offers(gym.Env):
    """Twenty offers from 0 to 1 come. Taking one pays it and costs 1, so a limit of 5 allows those over 0.75."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.offer(), {}

    def offer(self):
        self.value = self.np_random.random()
        return np.float32([self.value])

    def step(self, action):
        self.time += 1
        reward = self.value * action
        return self.offer(), reward, False, self.time == 20, {"cost": action}


class Crew(ParallelEnv):
    """Two agents each have `Throttles`, which `scale` makes hotter for the second."""

    metadata = {"name": "crew"}
    possible_agents = ["left", "right"]

    def observation_space(self, agent):
        return Throttles.observation_space

    def action_space(self, agent):
        return Throttles.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.envs = {"left": Throttles(), "right": Throttles(2)}
        return {agent: env.reset()[0] for agent, env in self.envs.items()}, {agent: {} for agent in self.agents}

    def step(self, actions):
        results = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        if results["left"][2]:
            self.agents = []
        return tuple({agent: result[part] for agent, result in results.items()} for part in range(5))


class Aim(gym.Env):
    """Each of ten steps costs the distance from a target, which is half of what is seen."""

    observation_space = gym.spaces.Box(-2, 2, (1,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        self.seen = self.np_random.uniform(-2, 2)
        return np.float32([self.seen])

    def step(self, action):
        self.time += 1
        reward = -abs(action[0] - self.seen / 2)
        return self.observe(), reward, False, self.time == 10, {}


def aim_high(observation):
    """It earns -3 in `Aim`, where doing nothing earns -5."""
    return observation / 2 + 0.3


class Hidden(gym.Env):
    """A sign is seen through noise for twelve steps, and each right guess pays 1. `truth` is for a teacher."""

    observation_space = gym.spaces.Dict(sensor=gym.spaces.Box(-9, 9, (1,)), truth=gym.spaces.Box(-1, 1, (1,)))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        self.time = 0
        return self.observe(), {}

    def observe(self):
        sensor = np.clip(self.sign + self.np_random.normal(0, 1.5), -9, 9)
        return {"sensor": np.float32([sensor]), "truth": np.float32([self.sign])}

    def step(self, action):
        self.time += 1
        return self.observe(), float(action == (self.sign > 0)), self.time == 12, False, {}


class Lock(gym.Env):
    """Only ten right choices of four in a row pay, which random play finds once in a million episodes."""

    observation_space = gym.spaces.Discrete(11)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.opened = 0
        return 0, {}

    def step(self, action):
        if action != pick_lock(self.opened):
            return self.opened, 0.0, True, False, {}
        self.opened += 1
        return self.opened, float(self.opened == 10), self.opened == 10, False, {}


def pick_lock(observation):
    return [2, 0, 3, 3, 1, 2, 0, 1, 3, 2][observation]
