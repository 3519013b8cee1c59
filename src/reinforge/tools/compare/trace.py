"""Follows one agent through one episode, for the plots that show players side by side."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from reinforge.collect.episode_log import EpisodeLog
from reinforge.collect.player import AgentBatch
from reinforge.envs.adapter import NewAgent
from reinforge.spaces.leaves import Array, Arrays, Leaf, is_text
from reinforge.tools.compare.entrants import Entrant
from reinforge.tools.compare.task import Task

MOST_STEPS = 1000
_MOST_OBSERVATIONS = 8
_MOST_ACTIONS = 4
_LARGEST_MATRIX = 32
EARNED = "return so far"


@dataclass(frozen=True)
class Trace:
    """What one agent saw, did and earned."""

    agent: str
    signals: dict[str, Array]
    """The values [steps] of each number that is drawn."""
    discrete: set[str]
    left_out: int
    """How many numbers of an observation and an action are not among the signals."""


class _FirstAgent(EpisodeLog):
    """Keeps only the start of one trajectory and of each array, so that images and large batches take no memory."""

    def __init__(self, is_opponent: Callable[[str], bool]) -> None:
        super().__init__()
        self._is_opponent = is_opponent
        self._stream: int | None = None
        self.agent: NewAgent | None = None
        self.columns: dict[str | int, list[Array]] = defaultdict(list)
        """The rows of each column by its name, and of each leaf of the action by its number."""

    def note(self, agents: AgentBatch, columns: Arrays, actions: list[Array] | None) -> None:
        for row, stream in enumerate(agents.identity[:, 0].tolist()):
            new = self._in_slot[agents.slot[row]]
            if self.agent is None and not self._is_opponent(new.agent):
                self.agent = new
                self._stream = stream
            if stream == self._stream and len(self.columns["reward"]) <= MOST_STEPS:
                named: list[tuple[str | int, Array]] = [*columns.items(), *enumerate(actions or ())]
                for key, column in named:
                    self.columns[key].append(np.ravel(column[row : row + 1])[:_MOST_OBSERVATIONS].copy())


def _size(leaf: Leaf) -> int:
    return math.prod(length or 1 for length in leaf.shape)


def _signals(leaves: Sequence[Leaf], rows: Sequence[list[Array]], most: int) -> list[tuple[str, Leaf, Array]]:
    """Returns the first few numbers of a space, taken from its leaves in turn so that a wide one hides no other."""
    found = []
    for leaf, own in zip(leaves, rows, strict=True):
        size = _size(leaf)
        is_image = len(leaf.shape) > 1 and size > _LARGEST_MATRIX
        if leaf.whole or is_text(leaf.space) or is_image or not own:
            continue
        for index, values in enumerate(np.array(own[:MOST_STEPS], float).T):
            found.append((index, f"{leaf.name}[{index}]" if size > 1 else leaf.name, leaf, values))
    kept = sorted(range(len(found)), key=lambda at: found[at][0])[:most]
    return [found[at][1:] for at in sorted(kept)]


def trace_of(task: Task, entrant: Entrant) -> Trace:
    """Plays the task's first episode, which nobody has picked for how it went."""
    config = task.config(entrant)
    log = _FirstAgent(task.is_opponent)
    with config.play(task.lineup.policies, config.seed, 1, log) as runner:
        list(runner.play(1))
        groups = runner.env.info.groups
    if log.agent is None:
        return Trace("", {}, set(), 0)
    actions = groups[log.agent.group].action_leaves
    observations = groups[log.agent.group].observation_leaves
    drawn = _signals(actions, [log.columns[number] for number in range(len(actions))], _MOST_ACTIONS)
    drawn += _signals(observations, [log.columns[leaf.name] for leaf in observations], _MOST_OBSERVATIONS)
    signals = {EARNED: np.cumsum(log.columns["reward"])} | {name: values for name, _, values in drawn}
    discrete = {name for name, leaf, _ in drawn if not isinstance(leaf.space, spaces.Box)}
    numbers = sum(map(_size, (*actions, *observations)))
    return Trace(log.agent.agent, signals, discrete, numbers - len(drawn))
