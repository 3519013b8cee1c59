"""Opens envs for playing whole episodes, in this process or in workers."""

import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from reinforge.envs.adapter import Adapter, NeedsThisProcess
from reinforge.envs.process.restarts import Restarts
from reinforge.envs.source import EnvSource

if TYPE_CHECKING:
    from reinforge.envs.process.worker import Worker


@dataclass
class EnvHost:
    """Opens adapters for evaluation.

    It keeps its worker processes until `close`, since envs may be opened many times.
    """

    source: EnvSource
    most_envs: int
    workers: int = 0
    timeout: float = 0
    max_restarts: int = 0
    _idle: "list[Worker]" = field(default_factory=list, init=False)

    def open(self, episodes: int, seed: int) -> Adapter:
        """Opens an adapter with at most one env for each of the episodes to be played."""
        num_envs = min(self.most_envs, episodes)
        if self.workers and sys.platform == "linux":
            from reinforge.envs.process.workers import WorkerEnvs

            workers, restarts = min(self.workers, num_envs), Restarts(self.max_restarts)
            with suppress(NeedsThisProcess):
                return WorkerEnvs(self.source, range(num_envs), seed, workers, self.timeout, restarts, self._idle)
        # Training kept its envs in separate processes. That is not possible here, so only one env runs at a time.
        return self.source.open(1 if self.workers else num_envs, seed)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
