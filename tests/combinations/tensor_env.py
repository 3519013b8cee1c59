"""The task of envs.py on tensors. It has its own module so that workers of the other envs need not import PyTorch."""

import numpy as np
import torch

import reinforge as rf
from tests.combinations.envs import LENGTH, PLACES, spaces_and_sights


def each_leaf(function, *trees):
    if isinstance(trees[0], dict):
        return {key: each_leaf(function, *(it[key] for it in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(each_leaf(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


class OnTensors(rf.TensorEnv):
    max_steps = LENGTH

    def __init__(self, observation, action, fixed=False, wears=False):
        self.observation_space, self.action_space, self.sights = spaces_and_sights(observation, action)
        self.fixed = fixed
        if observation not in ("sequence", "graph", "text"):
            self.sights = each_leaf(lambda *values: torch.tensor(np.array(values)), *self.sights)
            if action == "masked":
                self.sights["action_mask"] = self.sights["action_mask"].bool()

    def following(self, place, noise):
        return place + 1 if self.fixed else (PLACES * noise.uniform(place.shape)).long()

    def initial_state(self, count, noise):
        return {"place": self.following(torch.full((count,), -1), noise)}

    def transition(self, state, action, noise):
        parts = action.values() if isinstance(action, dict) else [action]
        numbers = torch.cat([it.reshape(len(it), -1).float() for it in parts], 1)
        reward = (numbers * torch.arange(1, numbers.shape[1] + 1)).sum(1) * (1 + state["place"] / 7)
        place = self.following(state["place"], noise)
        return {"place": place}, reward, place == PLACES - 1

    def observe(self, state):
        return each_leaf(lambda it: it[state["place"]], self.sights)
