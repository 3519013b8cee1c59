"""Opens the envs that a run trains on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from reinforge.core.seeding import derive_seed
from reinforge.envs import Adapter, EnvSource
from reinforge.envs.external.adapter import ExternalEnvs
from reinforge.envs.external.settings import External
from reinforge.envs.process.restarts import Restarts
from reinforge.envs.process.workers import WorkerEnvs
from reinforge.training.experiment import Experiment


@dataclass(frozen=True)
class EnvConfig:
    """How to make the training envs of a run."""

    source: EnvSource
    seed: int
    workers: int
    timeout: float
    is_external: bool
    local: bool = False
    """Whether this process does the first worker's job itself."""

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        source = experiment.source(training=True)
        return cls(source, experiment.seed, experiment.fixed_workers, experiment.env_timeout, experiment.is_external)

    def shared_by(self, processes: int) -> Self:
        """Returns a copy that spreads the envs over this many processes, of which this one is the first."""
        return replace(self, workers=processes, local=True)

    def open(self, indices: range, restarts: Restarts, attributes: Mapping[str, Any], attempt: int = 0) -> Adapter:
        """Makes the envs with these indices. A replacement passes its `attempt`, so that it plays other episodes."""
        if attempt:
            seed = derive_seed(self.seed, "env", attempt)
        else:
            seed = derive_seed(self.seed, "env")
        source = replace(self.source, attributes=attributes)
        if self.is_external:
            return ExternalEnvs(External(**source.arguments), len(indices))
        if not self.workers:
            return source.open(len(indices), seed, indices.start)
        return WorkerEnvs(source, indices, seed, self.workers, self.timeout, restarts, local=self.local)
