"""Takes many steps in single-agent envs with a captured policy. Workers run this too, so it does not import PyTorch."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from reinforge.envs.adapter import Adapter, Episode, Rows, StepResult, concatenate
from reinforge.envs.stepping import STEPPING
from reinforge.spaces.leaves import Array, Arrays

if TYPE_CHECKING:
    from reinforge.capture.tape import Tape


class Replayable(Protocol):
    """A tape that acts for a batch of envs. Its inputs and outputs are arrays [envs, ...] in its own memory."""

    inputs: list[Array]
    outputs: list[Array]

    @property
    def replay(self) -> Callable[[], None]: ...


class Wiring(NamedTuple):
    """Says what the inputs and outputs of a tape mean."""

    inputs: list[str]
    outputs: list[str]
    actions: list[str]
    """The outputs that go to the env, one for each leaf of the action space."""
    recorded: list[str]
    """The columns that the rollout stores."""
    initial: Arrays
    """An agent's state at the start of an episode. The output `next/NAME` becomes the next step's input `NAME`."""


class Unroll(NamedTuple):
    """Several steps of a batch of envs."""

    rows: Arrays
    """The recorded columns, as [steps, envs, ...]."""
    finals: dict[int, Rows]
    """The final rows of the episodes that ended, by step. Their `slot` is the env's place in the batch."""
    episodes: list[Episode]
    """The episodes that ended, in order of step and then env."""
    state: Arrays
    """Each agent's state after the last step."""

    @property
    def num_envs(self) -> int:
        return len(self.rows["reward"][0])


class UnrollingAdapter(Adapter):
    """An adapter that can take many steps by itself, if it is lent the policy's tape."""

    unrolls = True
    """Whether each env has one agent, which acts at every step."""

    def steps_to_unroll(self, tape: "Tape", most: int) -> int:
        """Returns how many steps to take with this tape, or 0 if a single ordinary step is better."""
        return most

    @abstractmethod
    def unroll(self, tape: "Tape", wiring: Wiring, state: Arrays, steps: int) -> tuple[Unroll | None, StepResult]:
        """Returns the steps of the envs that were not lost, and the rows that then wait for an action."""


def unroll(
    env: Adapter, ready: Arrays, tape: Replayable, wiring: Wiring, state: Arrays, steps: int, own: slice
) -> tuple[Unroll, StepResult]:
    """Returns the steps, and the rows that then wait for an action.

    `ready` has the rows that wait now. The envs use the rows `own` of the tape, and `state` has its other inputs.
    """
    inputs = [(name, array[own]) for name, array in zip(wiring.inputs, tape.inputs, strict=True)]
    outputs = {name: array[own] for name, array in zip(wiring.outputs, tape.outputs, strict=True)}
    following = [(name, outputs[f"next/{name}"]) for name in wiring.initial]
    known = ready | state | outputs
    rows = {
        name: np.empty((steps, *known[name].shape), known[name].dtype) for name in (*wiring.recorded, *wiring.actions)
    }
    seen = [(name, column) for name, column in rows.items() if name not in outputs]
    chosen = [(column, outputs[name]) for name, column in rows.items() if name in outputs]
    actions = zip(*(rows.pop(name) for name in wiring.actions), strict=True)
    finals: dict[int, Rows] = {}
    episodes: list[Episode] = []
    state, replay = dict(state), tape.replay

    for step, action in enumerate(actions):
        given = ready | state
        for name, target in inputs:
            target[...] = given[name]
        replay()
        for name, column in seen:
            column[step] = given[name]
        for column, source in chosen:
            column[step] = source
        for name, source in following:
            state[name] = source.copy()
        result = STEPPING.step(env, [action])
        ready = result.ready[0].columns  # type: ignore[union-attr]
        for _, (ended, columns) in result.finished:
            finals[step] = Rows(ended, columns | {name: state[name][ended] for name in wiring.initial})
            episodes += result.episodes
            for name, initial in wiring.initial.items():
                state[name][ended] = initial
    return Unroll(rows, finals, episodes, {name: state[name] for name in wiring.initial}), StepResult(result.ready)


def join(parts: Sequence[Unroll]) -> Unroll:
    """Joins the same steps of several batches of envs into one batch."""
    pieces: defaultdict[int, list[Rows]] = defaultdict(list)
    episodes: defaultdict[int, list[Episode]] = defaultdict(list)
    first = 0
    for part in parts:
        own = iter(part.episodes)
        for step, rows in part.finals.items():
            pieces[step].append(rows._replace(slot=rows.slot + first))
            episodes[step] += [next(own) for _ in rows.slot]
        first += part.num_envs
    finals = {
        step: Rows(np.concatenate([it.slot for it in same]), concatenate([it.columns for it in same]))
        if len(same) > 1
        else same[0]
        for step, same in sorted(pieces.items())
    }
    return Unroll(
        {name: np.concatenate([part.rows[name] for part in parts], axis=1) for name in parts[0].rows},
        finals,
        [episode for step in finals for episode in episodes[step]],
        concatenate([part.state for part in parts]),
    )
