"""What a kind of player is, and what it gets in order to make a `Player`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from reinforge.algorithms import Algorithm
from reinforge.capture import Engine
from reinforge.collect import Player
from reinforge.learner.demands import Lessons
from reinforge.spaces import AgentSpec


class Learning(NamedTuple):
    """What the player of a policy that learns must know in order to explore and to record its rollouts."""

    algorithm: Algorithm
    num_envs: int
    """The number of envs in all runners together."""
    info_columns: tuple[str, ...]
    """The columns from the env's infos that the learner needs."""
    teacher: tuple[Player, Lessons] | None = None


@dataclass(frozen=True)
class Seat:
    """The place in an env that a player is to take."""

    label: str
    """What messages call the player, such as `the teacher`."""
    agent: AgentSpec
    """The spaces of the agents that it acts for."""
    seed: int
    """The seed of its own random numbers."""
    engine: Engine
    explore: bool = False
    """Whether a policy that does not learn samples its actions, and does not take the best."""
    learning: Learning | None = None
    simulations: int = 0
    """How many simulations a policy that does not learn searches with before each action."""


class PlayerKind(NamedTuple):
    """One kind of thing that can act. `kinds.py` has the table of them."""

    recognises: Callable[[Any], bool]
    build: Callable[[Any, Seat], Player]
