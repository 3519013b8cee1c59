"""Small envs whose exact values are known, and some in which search would cheat."""

import random
import threading

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle
from pettingzoo import AECEnv


class Tree(AECEnv):
    """A game that a dict gives, from its first node on.

    Each node has its mover and, for each action, the rewards and what follows. That is a node's name, or None for the
    end. An action may instead have a list of such pairs, which are equally likely.
    """

    metadata = {"name": "tree"}

    def __init__(self, nodes, seats=2):
        self.nodes = nodes
        self.possible_agents = [f"player_{seat}" for seat in range(seats)]
        self.generator = np.random.default_rng(0)
        self._seen = spaces.Dict(observation=spaces.Discrete(len(nodes)), action_mask=spaces.MultiBinary(3))
        self._actions = spaces.Discrete(3)

    def observation_space(self, agent):
        return self._seen

    def action_space(self, agent):
        return self._actions

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self._enter(next(iter(self.nodes)))

    def _enter(self, node):
        self.node = node
        self.agent_selection = self.possible_agents[self.nodes[node][0]]

    def observe(self, agent):
        mask = np.arange(3) < len(self.nodes[self.node][1])
        return {"observation": list(self.nodes).index(self.node), "action_mask": mask.astype(np.int8)}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        outcome = self.nodes[self.node][1][action]
        if isinstance(outcome, list):
            outcome = outcome[self.generator.integers(len(outcome))]
        self.rewards = dict(zip(self.agents, outcome[0], strict=True))
        self._cumulative_rewards[mover] = 0
        self._accumulate_rewards()
        if outcome[1] is None:
            self.terminations = dict.fromkeys(self.agents, True)
        else:
            self._enter(outcome[1])


NOTHING = 0, 0
# Each has the seats, the root's best action and its exact values.
TREES = {
    # The larger prize is there only if the opponent errs.
    "a trap": (
        {
            "root": (0, [(NOTHING, "greedy"), (NOTHING, "safe")]),
            "greedy": (1, [((9, -9), None), ((-1, 1), None)]),
            "safe": (1, [((2, -2), None), ((1, -1), None)]),
        },
        1,
        (1, -1),
    ),
    # If the sign flipped at every move, the extra turn would look like the opponent's.
    "an extra turn": (
        {
            "root": (0, [((1, -1), None), (NOTHING, "again")]),
            "again": (0, [((-3, 3), None), ((3, -3), None)]),
        },
        1,
        (3, -3),
    ),
    "rewards on the way": (
        {
            "root": (0, [((2, 0), None), ((1, 0), "theirs")]),
            "theirs": (1, [((0, 1), None), ((0, 2), "ours")]),
            "ours": (0, [((3, 0), None)]),
        },
        1,
        (4, 2),
    ),
    # The second player serves itself, which here suits the first and not the third.
    "three players": (
        {
            "root": (0, [((1, 1, 1), None), ((0, 0, 0), "second")]),
            "second": (1, [((0, 1, 5), None), ((2, 2, 0), None)]),
        },
        1,
        (2, 2, 0),
    ),
    "partners": (
        {
            "root": (0, [((0, 0, 0, 0), "partner"), ((0, 0, 0, 0), "opponent")]),
            "partner": (2, [((-1, 1, -1, 1), None), ((1, -1, 1, -1), None)]),
            "opponent": (1, [((-1, 1, -1, 1), None), ((2, -2, 2, -2), None)]),
        },
        0,
        (1, -1, 1, -1),
    ),
    # A search that kept its first roll would gamble half of the time.
    "a bad gamble": (
        {"root": (0, [[((2, -2), None), ((-6, 6), None)], ((1, -1), None)])},
        1,
        (1, -1),
    ),
    # The right reply depends on the roll.
    "a choice after chance": (
        {
            "root": (0, [[(NOTHING, "heads"), (NOTHING, "tails")], ((1, -1), None)]),
            "heads": (0, [((2, -2), None), ((-2, 2), None)]),
            "tails": (0, [((-2, 2), None), ((2, -2), None)]),
        },
        0,
        (2, -2),
    ),
}


def tree(name):
    nodes, _, values = TREES[name]
    return Tree(nodes, len(values))


def after_a_round(name):
    """Each seat first makes a move without a choice, since training refuses an agent that never acts."""
    nodes, _, values = TREES[name]
    names = [*(f"lead-in {seat}" for seat in range(len(values))), "root"]
    lead_in = {names[seat]: (seat, [([0] * len(values), names[seat + 1])]) for seat in range(len(values))}
    return Tree(lead_in | nodes, len(values))


class Coin(gym.Env, EzPickle):
    """Pays 1 for calling a fair coin, which `source` tosses. It pickles as Gymnasium's own envs do."""

    observation_space = spaces.Discrete(1)

    def __init__(self, source="np_random"):
        EzPickle.__init__(self, source)
        self.source = source
        self.action_space = spaces.Discrete(2)
        self.helper = {"python": random.Random(1), "legacy": np.random.RandomState(1)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def toss(self):
        tosses = {
            "np_random": lambda: self.np_random.integers(2),
            "numpy": lambda: np.random.randint(2),
            "random": lambda: random.randrange(2),
            "python": lambda: self.helper["python"].randrange(2),
            "legacy": lambda: self.helper["legacy"].randint(2),
            "space": self.action_space.sample,
            "entropy": lambda: np.random.default_rng().integers(2),
        }
        return tosses[self.source]()

    def step(self, action):
        return 0, float(action == self.toss()), True, False, {}


class ClonedCoin(Coin):
    def clone(self):
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), helper={})
        return twin


class EarlyCoin(Coin):
    """Tosses at the reset, so that a copy holds the answer."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.toss()
        return 0, {}

    def step(self, action):
        return 0, float(action == self.side), True, False, {}


class Prices(gym.Env):
    """A random walk that is drawn at the reset. No two of its observations are ever alike."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prices = self.np_random.normal(size=(50, 1)).cumsum(0).astype(np.float32)
        self.day = 0
        return self.prices[0], {}

    def step(self, action):
        self.day += 1
        gain = action * float(self.prices[self.day, 0] - self.prices[self.day - 1, 0])
        return self.prices[self.day], gain, False, self.day == 49, {}


class Counter(gym.Env, EzPickle):
    """Pays for 1 at an odd count and for 0 at an even one, five times."""

    observation_space = spaces.Discrete(6)
    action_space = spaces.Discrete(2)

    def __init__(self):
        EzPickle.__init__(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = [0]
        return 0, {}

    def step(self, action):
        reward = float(action == self.count[0] % 2)
        self.count[0] = min(self.count[0] + 1, 5)
        return self.count[0], reward, self.count[0] == 5, False, {}


class ShallowCounter(Counter):
    def clone(self):
        twin = ShallowCounter()
        vars(twin).update(vars(self))
        return twin


class Connected(Counter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Dealt(gym.Env):
    """Shows four random numbers, and pays for calling a coin that was tossed with them. It reseeds at every reset."""

    observation_space = spaces.Box(0, 1, (4,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, way):
        self.way = way

    def reset(self, *, seed=None, options=None):
        if self.way == "global":
            np.random.seed(seed)
        generators = {"global": np.random, "new": np.random.default_rng(seed), "legacy": np.random.RandomState(seed)}
        *self.shown, self.coin = generators[self.way].random(5)
        return np.array(self.shown), {}

    def step(self, action):
        return np.array(self.shown), float(action == (self.coin > 0.5)), True, False, {}


class Tangled(gym.Env):
    """Pays for filling its board's second row. It reaches its own state in the roundabout ways that real envs do."""

    observation_space = spaces.MultiBinary([2, 2])
    action_space = spaces.Discrete(4)

    def __init__(self):
        self.board = np.zeros((2, 2), np.int8)
        self.row = self.board[1]
        self.free = np.ones(4, np.int8)
        self.moves = []
        self.note = self.moves.append
        self.has_won = lambda: self.row.all()

    def reset(self, *, seed=None, options=None):
        self.board[:] = 0
        self.free[:] = 1
        self.moves.clear()
        return self.board, {"action_mask": self.free}

    def step(self, action):
        self.board.flat[action] = 1
        self.free[action] = 0
        self.note(action)
        return self.board, float(self.has_won()), len(self.moves) == 2, False, {"action_mask": self.free}


class Stacks(gym.Env):
    """Two pieces drop into three columns. Beside the board, it shows their heights."""

    observation_space = spaces.Dict(board=spaces.MultiBinary([2, 3]), heights=spaces.MultiDiscrete([3] * 3))
    action_space = spaces.Discrete(3)

    def _seen(self):
        return {"board": np.int8([self.heights > 0, self.heights > 1]), "heights": self.heights.copy()}

    def reset(self, *, seed=None, options=None):
        self.heights = np.zeros(3, np.int64)
        return self._seen(), {}

    def step(self, action):
        self.heights[action] += 1
        return self._seen(), 0, bool(self.heights.sum() == 2), False, {}


class Seatless(Tree):
    """Both players see the same, but the first wants the action 0 and the second the action 1."""

    def __init__(self):
        super().__init__(
            {"root": (0, [((1, -1), "theirs"), (NOTHING, "theirs")]), "theirs": (1, [((1, -1), None), (NOTHING, None)])}
        )

    def observe(self, agent):
        return super().observe(agent) | {"observation": 0}


class OneAccount(Tree):
    """Keeps only `_cumulative_rewards`."""

    def __init__(self):
        super().__init__(TREES["a trap"][0])

    def step(self, action):
        super().step(action)
        self.rewards = dict.fromkeys(self.agents, 0)
