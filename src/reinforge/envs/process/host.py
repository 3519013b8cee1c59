"""Answers the requests for one worker's envs. This module does not import PyTorch."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from reinforge.envs.adapter import Adapter, StepResult
from reinforge.envs.gym.single import SingleEnvs
from reinforge.envs.info import EnvInfo
from reinforge.envs.unroll import Segment, Wiring
from reinforge.spaces.leaves import Array, Arrays

if TYPE_CHECKING:
    from reinforge.capture.portable import PortableTape


class Started(NamedTuple):
    """A worker's answer to a request to open its envs."""

    info: EnvInfo
    first: StepResult


class UnrollAnswer(NamedTuple):
    """A worker's answer to a request to unroll."""

    segment: Segment
    result: StepResult
    changed: list[Array]
    """The state that the tape has changed, which is the same in every worker."""


class Host:
    """Holds one adapter at a time. A request names a method of this class or else of the adapter."""

    def __init__(self) -> None:
        self._env: Adapter | None = None

    def answer(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Calls the method that a request names, and returns its result."""
        function = getattr(self, method, None) or getattr(self._env, method)
        return function(*arguments)

    def open(self, opener: Callable[[], Adapter]) -> Started:
        self._env = opener()
        return Started(self._env.info, self._env.start())

    def unroll(self, portable: "PortableTape", wiring: Wiring, state: Arrays, steps: int, own: slice) -> UnrollAnswer:
        """Takes many steps with a copy of the policy's tape, of which this worker's envs use the rows `own`."""
        # The kernels take a while to load, and a worker that only steps envs never needs them.
        from reinforge.capture.portable import LoadedTape

        assert isinstance(self._env, SingleEnvs)
        tape = LoadedTape(portable)
        return UnrollAnswer(*self._env.unroll(tape, wiring, state, steps, own), tape.changed)

    def close(self) -> None:
        closing = self._env
        self._env = None
        if closing:
            closing.close()


class LocalWorker:
    """Has the methods of `Worker`, but steps its envs in this process, which would otherwise only wait.

    It does its work in `answer`, so that the others have been asked by then.
    """

    is_busy = False
    is_alive = True

    def __init__(self) -> None:
        self._host = Host()

    def open(self, opener: Callable[[], Adapter], seed: int) -> None:
        # The seed is for a process's global generators, and the trainer has seeded its own.
        self.ask("open", opener)

    def ask(self, method: str, *arguments: Any) -> None:
        self._request = method, arguments

    def answer(self, seconds: float) -> Any:
        return self._host.answer(*self._request)

    def close(self, gently: bool = True) -> None:
        self._host.close()
