"""Opens envs for playing whole episodes, in this process or in workers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from reinforge.envs.adapter import Adapter
from reinforge.envs.errors import NeedsThisProcess
from reinforge.envs.process.restarts import Restarts
from reinforge.envs.source import EnvSource

if TYPE_CHECKING:
    from reinforge.envs.process.worker import Worker

# The episodes' seeds count up from a number below this, and so keep to 31 bits.
_SEEDS = 2**30
# Each episode gets its own env in a batch that shares a generator. A fixed size gives it the same random numbers.
_SMALLEST_BATCH = 128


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
        """Opens an adapter for playing numbered episodes. Of n envs, env i plays the episodes i, i + n and so on.

        An episode depends only on the seed and on its number, and not on the number of envs.
        """
        seed %= _SEEDS
        if self.source.draws_for_whole_batch:
            return self.source.with_options(stride=1).open(max(episodes, _SMALLEST_BATCH), seed)
        num_envs = min(self.most_envs, episodes)
        if self.workers:
            # It imports PyTorch, and workers import this module.
            from reinforge.envs.process.workers import WorkerEnvs

            source = self.source.with_options(stride=num_envs)
            workers = min(self.workers, num_envs)
            restarts = Restarts(self.max_restarts)
            with suppress(NeedsThisProcess):
                return WorkerEnvs(source, range(num_envs), seed, workers, self.timeout, restarts, self._idle)
            # Training kept its envs in separate processes. That is not possible here, so only one env runs at a time.
            num_envs = 1
        return self.source.with_options(stride=num_envs).open(num_envs, seed)

    @contextmanager
    def serving(self, is_code: bool, searches: bool) -> Iterator[None]:
        """Suits the envs that are opened inside `with` to players that are the user's own code, or that search.

        Code gets the infos. It plays in one env at a time, since a function may keep state where no copy reaches.
        """
        source = self.source
        most_envs = self.most_envs
        columns = source.options.info_columns
        if searches:
            columns = replace(columns, for_search=True)
        if is_code:
            columns = replace(columns, for_players=True)
            self.most_envs = 1
        self.source = source.with_options(info_columns=columns)
        try:
            yield
        finally:
            self.source = source
            if is_code:
                self.most_envs = most_envs

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
