"""Times the steps of this process's envs, so that a hung env can be told from a long rollout."""

from collections.abc import Sequence
from time import monotonic

from reinforge.envs.adapter import Adapter, StepResult
from reinforge.spaces.leaves import Array


class Stepping:
    """The clock of this process's env steps. Its one instance is `STEPPING`."""

    def __init__(self) -> None:
        self.since: float | None = None
        """When the present step began, if there is one. A health check reads it from another thread."""
        self.heartbeat = memoryview(bytearray(8)).cast("d")
        """When the latest step began. A worker keeps this number in memory that its parent reads."""
        self.seconds = 0.0
        """The time that all steps have taken."""
        self.is_interrupted = False
        """Whether Ctrl-C or SIGTERM has come, so that an adapter should not wait for anyone."""

    def begin(self) -> None:
        self.since = self.heartbeat[0] = monotonic()

    def end(self) -> None:
        self.seconds += monotonic() - self.heartbeat[0]
        self.since = None

    def step(self, env: Adapter, actions: Sequence[Sequence[Array]]) -> StepResult:
        """Steps the adapter, and notes when the step began and how long it took."""
        self.begin()
        result = env.step(actions)
        self.end()
        return result


STEPPING = Stepping()
