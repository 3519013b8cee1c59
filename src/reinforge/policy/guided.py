"""The exploration of a policy that has a teacher."""

import torch

from reinforge.capture.named import Tensors
from reinforge.capture.noise import Noise
from reinforge.policy.exploration import Exploration, Situation
from reinforge.policy.networks.joint import JointDistribution

LABEL = "teacher/"
"""Before the name of an action's leaf, this names the column with the teacher's action, in the policy's units."""
LABELLED = "teacher/asked"
"""The column that is true in the rows for which the teacher was asked."""


class Guided(Exploration):
    """Records the teacher's action beside that of `own`. At the run's start, the teacher also takes some steps itself.

    The teacher's action comes as a part of the agent's state, so acting is the same function once it is asked no more.
    """

    def __init__(self, own: Exploration, example: Tensors, driving_steps: int) -> None:
        """`example` is an action of one row. The teacher's share of the steps falls to 0 over `driving_steps`."""
        super().__init__()
        self.own = own
        self._blank = {LABEL + name: torch.zeros_like(action[0]).cpu() for name, action in example.items()}
        self._driving_steps = driving_steps
        self.register_buffer("_share", torch.tensor(1.0), persistent=False)

    _share: torch.Tensor

    def initial_state(self) -> Tensors:
        return self.own.initial_state() | self._blank | {LABELLED: torch.zeros(1, dtype=torch.bool)}

    def begin(self, steps: int, share: float, noise: Noise) -> dict[str, float]:
        driven = max(1 - steps / self._driving_steps, 0.0)
        self._share.fill_(driven)
        return self.own.begin(steps, share, noise) | {"teacher_share": driven}

    def forward(self, distribution: JointDistribution, situation: Situation) -> Tensors:
        chosen: Tensors = dict(self.own(distribution, situation))
        state = situation.state
        is_asked = state[LABELLED]
        drives = is_asked & (situation.noise.uniform(is_asked.shape) < self._share)
        for column in self._blank:
            name = column.removeprefix(LABEL)
            chosen[name] = torch.where(drives, state[column], chosen[name])
            chosen[column] = state[column].clone()
        if "log_prob" in chosen:
            chosen["log_prob"] = distribution.log_prob(chosen)
        state[LABELLED] = torch.zeros_like(is_asked)
        return chosen | {LABELLED: is_asked[:, 0].clone()}
