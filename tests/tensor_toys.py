"""Small envs that are written on tensors."""

import torch
from gymnasium import spaces

import reinforge as rf


class Count(rf.TensorEnv):
    """Counts up from 0, and pays the new count. It terminates at `length`."""

    observation_space = spaces.Box(0, 99, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, max_steps=None):
        self.length, self.max_steps = length, max_steps

    def initial_state(self, count, noise):
        return {"count": torch.zeros(count)}

    def transition(self, state, action, noise):
        count = state["count"] + 1
        return {"count": count}, count, count >= self.length

    def observe(self, state):
        return state["count"]


class TensorRecall(rf.TensorEnv):
    """Shows one of three signs, then nothing for one to three steps. Naming the sign at the end pays 1.

    A fourth action would pay 5, but is masked. Without memory, the best mean return is 1/3.
    """

    observation_space = spaces.Dict(
        sign=spaces.Discrete(4, start=-1), is_last=spaces.MultiBinary(1), action_mask=spaces.MultiBinary(4)
    )
    action_space = spaces.Discrete(4, start=-1)
    legal = torch.tensor([False, True, True, True])

    def initial_state(self, count, noise):
        sign, delay = (3 * noise.uniform((2, count))).long().unbind()
        return {"sign": sign, "left": delay + 1, "shown": sign}

    def transition(self, state, action, noise):
        over = state["left"] == 0
        reward = torch.where(action == -1, 5.0, (over & (action == state["sign"])).float())
        return state | {"left": state["left"] - 1, "shown": torch.full_like(action, -1)}, reward, over

    def observe(self, state):
        mask = self.legal.expand(len(state["left"]), 4)
        return {"sign": state["shown"], "is_last": state["left"] == 0, "action_mask": mask}
