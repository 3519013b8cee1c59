"""Takes many steps in single-agent envs with a captured policy. Workers run this too, so it does not import PyTorch."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from reinforge.envs.adapter import Adapter, StepResult
from reinforge.envs.episodes import Episode
from reinforge.envs.stepping import STEPPING
from reinforge.spaces.leaves import Array, Arrays, concatenate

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


class Segment(NamedTuple):
    """Several steps of a batch of single-agent envs, as both fast paths give them."""

    rows: Arrays
    """The recorded columns, as [steps, envs, ...]."""
    ended: Array
    """The place, step * envs + env, of each row whose action ended an episode, in rising order."""
    finals: Arrays
    """The final row of each of those episodes, with the agent's state."""
    episodes: list[Episode]
    """Those episodes."""
    state: Arrays
    """Each agent's state after the last step."""

    @property
    def num_envs(self) -> int:
        return len(self.rows["reward"][0])


class Unrolled(NamedTuple):
    """What a fast path has done."""

    steps: int
    """The number of steps that each env took."""
    segment: Segment | None
    """The steps of the envs that were not lost, or None if all were."""
    result: StepResult
    """The rows that now wait for an action, and what became of lost envs."""


class UnrollingAdapter(Adapter):
    """An adapter that can take many steps by itself, if it is lent the policy's tape."""

    def steps_to_unroll(self, tape: "Tape", most: int) -> int:
        """Returns how many steps to take with this tape, or 0 if a single ordinary step is better."""
        return most

    @abstractmethod
    def unroll(self, tape: "Tape", wiring: Wiring, state: Arrays, steps: int) -> tuple[Segment | None, StepResult]:
        """Returns the steps of the envs that were not lost, and the rows that then wait for an action."""


def unroll(
    env: Adapter, ready: Arrays, tape: Replayable, wiring: Wiring, state: Arrays, steps: int, own: slice
) -> tuple[Segment, StepResult]:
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
    num_envs = len(ready["reward"])
    places: list[Array] = []
    finals: list[Arrays] = []
    episodes: list[Episode] = []
    state = dict(state)
    replay = tape.replay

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
            places.append(step * num_envs + ended)
            finals.append(columns | {name: state[name][ended] for name in wiring.initial})
            episodes += result.episodes
            for name, initial in wiring.initial.items():
                state[name][ended] = initial
    state = {name: state[name] for name in wiring.initial}
    return Segment(rows, _joined_places(places), _joined_rows(finals), episodes, state), StepResult(result.ready)


def _joined_places(places: list[Array]) -> Array:
    return np.concatenate(places) if places else np.zeros(0, np.int64)


def _joined_rows(blocks: list[Arrays]) -> Arrays:
    return concatenate(blocks) if blocks else {}


def join(parts: Sequence[Segment]) -> Segment:
    """Joins the same steps of several batches of envs into one batch."""
    num_envs = sum(part.num_envs for part in parts)
    places = []
    first = 0
    for part in parts:
        steps, envs = np.divmod(part.ended, part.num_envs)
        places.append(steps * num_envs + first + envs)
        first += part.num_envs
    ended = _joined_places(places)
    order = ended.argsort()
    finals = _joined_rows([part.finals for part in parts if part.finals])
    episodes = [episode for part in parts for episode in part.episodes]
    return Segment(
        {name: np.concatenate([part.rows[name] for part in parts], axis=1) for name in parts[0].rows},
        ended[order],
        {name: column[order] for name, column in finals.items()},
        [episodes[place] for place in order],
        concatenate([part.state for part in parts]),
    )
