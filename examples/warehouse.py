"""A picker that must remember its order: a nested observation, a mask, a hybrid action and memory at once.

reinforge train examples.warehouse:Warehouse network.memory=lstm --steps 6e4
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SHELVES = 3
FORWARD, PICK = range(2)


class Warehouse(gym.Env):
    """The order is shown only at the door. Picking at its shelf pays up to 1, by how well the grip fits the parcel.

    Without memory, a picker finds the right shelf one time in three.
    """

    observation_space = spaces.Dict(
        order=spaces.Discrete(SHELVES + 1),
        robot=spaces.Dict(place=spaces.Discrete(SHELVES + 1), parcel_width=spaces.Box(0.2, 0.8, (1,))),
        action_mask=spaces.MultiBinary(2),
    )
    action_space = spaces.Dict(command=spaces.Discrete(2), grip=spaces.Box(0, 1, (1,)))

    def observe(self):
        return {
            "order": self.order if self.place == 0 else 0,
            "robot": {"place": self.place, "parcel_width": self.width},
            "action_mask": np.array([self.place < SHELVES, self.place > 0], np.int8),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.order = 0, int(self.np_random.integers(1, SHELVES + 1))
        self.width = self.np_random.uniform(0.2, 0.8, 1).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        if not self.observe()["action_mask"][action["command"]]:
            raise ValueError("the robot was sent into a wall, or told to pick at the door")
        if action["command"] == FORWARD:
            self.place += 1
            return self.observe(), 0.0, False, False, {}
        fit = 1 - abs(action["grip"] - self.width).item()
        return self.observe(), fit * (self.place == self.order), True, False, {"right_shelf": self.place == self.order}
