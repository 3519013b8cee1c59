"""Takes many steps in single-agent envs with a captured policy. Workers run this too, so it does not import PyTorch."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from reinforge.envs.adapter import Adapter, NewAgent, Rows, StepResult
from reinforge.envs.episodes import Episode
from reinforge.envs.stepping import STEPPING
from reinforge.spaces.leaves import Array, Arrays, concatenate

if TYPE_CHECKING:
    from reinforge.capture.tape import Tape
    from reinforge.capture.transfers import Move, Transfers


class Replayable(Protocol):
    """A tape that acts for a batch of envs. Its inputs and outputs are arrays [envs, ...] in its own memory."""

    inputs: list[Array]
    outputs: list[Array]

    def repeat(self, times: int, transfers: "Transfers") -> None: ...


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


class Endings(NamedTuple):
    """The episodes that ended in one step, their final rows, and the agents that took their places."""

    rows: Rows
    episodes: list[Episode]
    joined: list[NewAgent]


class InPlaceEnvs(Protocol):
    """Single-agent envs that write their rows into the columns that they are given."""

    finite_columns: Sequence[str] | None
    """If `check` only requires some columns of float32 or float64 to be finite, their names."""

    def advance(self, actions: Sequence[Array], columns: Arrays) -> Endings | None:
        """Steps the envs. It fills `columns` [envs, ...] with the rows that then wait, which it does not check."""

    def check(self, columns: Arrays) -> None:
        """Raises an error that names the env and the step, if these rows do not fit their space."""


def _stack_for(steps: int, like: Array) -> Array:
    return np.empty((steps, *like.shape), like.dtype)


class _Feed:
    """The arrays [steps, envs, ...] of an unroll, and the transfers between them and the tape's rows `own`."""

    def __init__(self, ready: Arrays, tape: Replayable, wiring: Wiring, state: Arrays, steps: int, own: slice) -> None:
        inputs = {name: array[own] for name, array in zip(wiring.inputs, tape.inputs, strict=True)}
        outputs = {name: array[own] for name, array in zip(wiring.outputs, tape.outputs, strict=True)}
        self.state = {name: values.copy() for name, values in state.items()}
        self.from_env = {name: _stack_for(steps + 1, column) for name, column in ready.items()}
        for name, column in ready.items():
            self.from_env[name][0] = column
        self.before: list[Move] = []
        self.after: list[Move] = [(self.state[name], outputs[f"next/{name}"]) for name in wiring.initial]
        self.converted: list[tuple[Array, str]] = []
        """The inputs whose dtype is not that of the env's column, with its name."""
        for name, target in inputs.items():
            source = self.state[name] if name in state else self.from_env[name]
            if source.dtype == target.dtype:
                self.before.append((target, source))
            else:
                self.converted.append((target, name))
        self.rows: Arrays = {}
        for name in (*wiring.recorded, *wiring.actions):
            if name in outputs:
                self.rows[name] = _stack_for(steps, outputs[name])
                self.after.append((self.rows[name], outputs[name]))
            elif name in state:
                self.rows[name] = _stack_for(steps, state[name])
                self.before.append((self.rows[name], self.state[name]))
            else:
                self.rows[name] = self.from_env[name][:steps]


def unroll(
    env: InPlaceEnvs, ready: Arrays, tape: Replayable, wiring: Wiring, state: Arrays, steps: int, own: slice
) -> tuple[Segment, Arrays]:
    """Returns the steps, and the rows that then wait for an action.

    `ready` has the rows that wait now. The envs use the rows `own` of the tape, and `state` has its other inputs. One
    native call in each step checks the observations, acts on them, and records the results.
    """
    # The kernels take a while to load, and a worker that only steps envs never needs them.
    from reinforge.capture.program import NotFinite
    from reinforge.capture.transfers import Transfers

    feed = _Feed(ready, tape, wiring, state, steps, own)
    finite = [feed.from_env[name] for name in env.finite_columns or ()]
    transfers = Transfers(steps, feed.before, feed.after, finite)
    actions = zip(*(feed.rows.pop(name) for name in wiring.actions), strict=True)
    from_env = feed.from_env.items()
    num_envs = len(ready["reward"])
    places: list[Array] = []
    finals: list[Arrays] = []
    episodes: list[Episode] = []
    for step, action in enumerate(actions):
        for target, name in feed.converted:
            target[...] = ready[name]
        try:
            tape.repeat(1, transfers)
        except NotFinite:
            env.check(ready)
            raise
        ready = {name: stack[step + 1] for name, stack in from_env}
        STEPPING.begin()
        endings = env.advance(action, ready)
        STEPPING.end()
        if env.finite_columns is None:
            env.check(ready)
        if endings:
            ended, columns = endings.rows
            places.append(step * num_envs + ended)
            finals.append(columns | {name: feed.state[name][ended] for name in wiring.initial})
            episodes += endings.episodes
            for name, initial in wiring.initial.items():
                feed.state[name][ended] = initial
    env.check(ready)
    state = {name: feed.state[name] for name in wiring.initial}
    return Segment(feed.rows, _joined_places(places), _joined_rows(finals), episodes, state), ready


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
