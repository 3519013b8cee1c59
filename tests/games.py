"""Small games whose right answers are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

NUMBER = spaces.Box(-1000, 1000, (1,))


def number(value):
    return np.array([value], np.float32)


class Spaces:
    observations, actions = NUMBER, spaces.Discrete(2)
    metadata = {}

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions


class Comings(Spaces, ParallelEnv):
    """Over 8 steps: A acts at 0-3 and dies, B joins at 2, and C appears already done. With `again`, A is back at 6."""

    possible_agents = ["unit_a", "unit_b", "unit_c"]

    def __init__(self, again=False):
        self.again = again

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["unit_a"]
        return {"unit_a": number(0)}, {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        result = {2: ["unit_b"], 5: ["unit_c"], 6: ["unit_a"] * self.again}
        present = self.agents + result.get(self.time, [])
        dead = {it: it == "unit_c" or (it, self.time) == ("unit_a", 4) for it in present}
        late = dict.fromkeys(present, self.time == 8)
        self.agents = [it for it in present if not dead[it] and not late[it]]
        return {it: number(self.time) for it in present}, dict.fromkeys(actions, 1.0), dead, late, {}


class Turns(Spaces, AECEnv):
    """Plays out `script`: for each move, who makes it and what everyone earns."""

    def __init__(self, script=(("x", {}), ("o", {}), ("x", {"x": 1, "o": -1}))):
        self.script, self.possible_agents = script, ["x", "o"]

    def observe(self, agent):
        return number(self.time)

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.agent_selection = 0, list(self.possible_agents), self.script[0][0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = dict.fromkeys(self.agents, 0) | self.script[self.time][1]
        self._accumulate_rewards()
        self.time += 1
        if self.time == len(self.script):
            self.terminations = dict.fromkeys(self.agents, True)
        else:
            self.agent_selection = self.script[self.time][0]


class Rates:
    """In RLlib's convention: `fast` acts in every step and `slow` in every fifth. Both earn 1 a step."""

    possible_agents = ["fast", "slow"]
    observation_spaces = {"fast": NUMBER, "slow": spaces.Box(-1000, 1000, (2,))}
    action_spaces = {"fast": spaces.Discrete(2), "slow": spaces.Box(-1, 1, (1,))}

    def observe(self):
        seen = {"fast": number(self.time), "slow": np.full(2, self.time, np.float32)}
        self.ready = ["fast"] + ["slow"] * (self.time % 5 == 0)
        return {agent: seen[agent] for agent in self.ready}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, actions):
        assert list(actions) == self.ready
        self.time += 1
        return self.observe(), {"fast": 1, "slow": 1}, {"__all__": self.time == 22}, {"__all__": False}, {}


class Strangers(Spaces, ParallelEnv):
    """One-step episodes, each with names that were never seen before."""

    count = 0

    def reset(self, seed=None, options=None):
        self.count += 1
        self.agents = [f"car_{2 * self.count}", f"car_{2 * self.count + 1}"]
        return dict.fromkeys(self.agents, number(0)), {}

    def step(self, actions):
        self.agents = []
        return dict.fromkeys(actions, number(1)), dict.fromkeys(actions, 1), dict.fromkeys(actions, True), {}, {}


class TwoStep(Spaces, ParallelEnv):
    """Rashid et al. 2018, table 1. The first agent picks a sure 7, or a game in which agreeing on 1 pays 8."""

    possible_agents = ["agent_0", "agent_1"]
    observations = spaces.MultiDiscrete([3, 2])
    state_space = spaces.Discrete(3)

    def state(self):
        return self.stage

    def observe(self):
        return {agent: np.array([self.stage, index]) for index, agent in enumerate(self.possible_agents)}

    def reset(self, seed=None, options=None):
        self.stage, self.agents = 0, list(self.possible_agents)
        return self.observe(), {}

    def step(self, actions):
        first, second = actions.values()
        over, reward = self.stage > 0, [0, 7, [[0, 1], [1, 8]][first][second]][self.stage]
        self.stage, self.agents = (self.stage, []) if over else (1 + first, self.agents)
        return self.observe(), dict.fromkeys(actions, reward / 2), dict.fromkeys(actions, over), {}, {}


class Signs(Spaces, ParallelEnv):
    """Each agent is shown a sign of its own, and must name it two steps later. Everyone earns the team's mean.

    One action would pay 5, but is masked. Without memory, the best return, summed over agents, is 1.
    """

    possible_agents = ["scout_0", "scout_1", "scout_2"]
    observations = spaces.Dict(sign=spaces.Discrete(4), clock=spaces.Box(0, 3, (1,)), action_mask=spaces.MultiBinary(4))
    actions = spaces.Discrete(4)

    def observe(self):
        mask = np.array([0, 1, 1, 1], np.int8)
        shown = dict(zip(self.possible_agents, self.signs * (self.time == 0), strict=True))
        return {agent: {"sign": sign, "clock": number(self.time), "action_mask": mask} for agent, sign in shown.items()}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.possible_agents)
        self.signs = np.random.default_rng(seed).integers(1, 4, 3)
        return self.observe(), {}

    def step(self, actions):
        chosen, self.time = np.array(list(actions.values())), self.time + 1
        over = self.time == 3
        reward = 5.0 * (chosen == 0).any() + over * (chosen == self.signs).mean()
        self.agents = [] if over else self.agents
        infos = {agent: {"named": chosen[index] == self.signs[index]} for index, agent in enumerate(actions)}
        return self.observe(), dict.fromkeys(actions, reward), dict.fromkeys(actions, over), {}, infos


class Chase(Spaces, ParallelEnv):
    """One step: each side earns 1 for naming the number that all are shown."""

    possible_agents = ["cat_0", "cat_1", "mouse_0"]
    observations = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.shown, self.agents = int(np.random.default_rng(seed).integers(2)), list(self.possible_agents)
        return dict.fromkeys(self.agents, self.shown), {}

    def step(self, actions):
        self.agents = []
        rewards = {agent: float(action == self.shown) for agent, action in actions.items()}
        return dict.fromkeys(actions, 0), rewards, dict.fromkeys(actions, True), {}, {}


class OldNames(ParallelEnv):
    """Its agents and the keys of its observation have names that format 1 used for something else."""

    metadata, render_mode = {"name": "old_names"}, None
    possible_agents = ["lanes", "tally"]
    keys = ("ring", "roster", "due", "worlds", "casting", "holdings", "recorder")

    def observation_space(self, agent):
        return spaces.Dict({key: spaces.Box(0, 9, (1,)) for key in self.keys})

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self):
        seen = {key: np.float32([(self.time + place) % 9]) for place, key in enumerate(self.keys)}
        return dict.fromkeys(self.possible_agents, seen)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        over = self.time == 5
        self.agents = [] if over else self.agents
        rewards = {agent: float(action == self.time % 2) for agent, action in actions.items()}
        infos = {agent: {"tally": 1.0} for agent in actions}
        return self.observe(), rewards, dict.fromkeys(actions, over), dict.fromkeys(actions, False), infos
