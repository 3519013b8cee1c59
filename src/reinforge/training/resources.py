"""What a stage runs on: its envs, its device and its precision."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from reinforge.core.errors import SettingsError
from reinforge.core.limits import usable_cores
from reinforge.core.seeding import derive_seed
from reinforge.envs import Adapter, EnvSource
from reinforge.envs.external import EXTERNAL
from reinforge.envs.external.adapter import ExternalEnvs
from reinforge.envs.external.settings import External
from reinforge.envs.process.restarts import Restarts
from reinforge.policy import PolicySpec
from reinforge.training.experiment import Experiment


@dataclass(frozen=True)
class EnvConfig:
    """How to make the training envs of a run."""

    source: EnvSource
    seed: int
    workers: int
    timeout: float
    local: bool = False
    """Whether this process does the first worker's job itself."""

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        return cls(experiment.source(training=True), experiment.seed, experiment.fixed_workers, experiment.env_timeout)

    def shared_by(self, processes: int) -> Self:
        """Returns a copy that spreads the envs over this many processes, of which this one is the first."""
        return replace(self, workers=processes, local=True)

    def open(self, indices: range, restarts: Restarts, attributes: Mapping[str, Any], attempt: int = 0) -> Adapter:
        """Makes the envs with these indices. A replacement passes its `attempt`, so that it plays other episodes."""
        seed = derive_seed(self.seed, "env", *([attempt] if attempt else []))
        source = replace(self.source, attributes=attributes)
        if source.env == EXTERNAL:
            return ExternalEnvs(External(**source.arguments), len(indices))
        if not self.workers:
            return source.open(len(indices), seed, indices.start)
        if sys.platform != "linux":
            raise SettingsError("workers: needs Linux. With workers=0, the envs are stepped in this process.")
        # This module cannot even be imported on other systems.
        from reinforge.envs.process.workers import WorkerEnvs

        return WorkerEnvs(source, indices, seed, self.workers, self.timeout, restarts, local=self.local)


def respect_cpu_limit() -> None:
    """Keeps PyTorch's threads within a container's CPU limit, since PyTorch counts all the cores of the host."""
    if usable_cores() < min(torch.get_num_threads(), os.cpu_count() or 1):
        torch.set_num_threads(usable_cores())


def pick_device(setting: str, spec: PolicySpec, env_device: str = "cpu") -> torch.device:
    if setting == "cuda" and not torch.cuda.is_available():
        raise SettingsError("device: is cuda, but PyTorch finds no GPU")
    if setting == "auto" and env_device.startswith("cuda"):
        setting = env_device
    elif setting == "auto":
        is_large = spec.network.language_model or spec.network.sees_images(spec.agent)
        setting = "cuda" if is_large and torch.cuda.is_available() else "cpu"
    return torch.device(setting)


def wants_bfloat16(setting: str, device: torch.device) -> bool:
    if setting == "float32":
        return False
    native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    if not (torch.cuda.is_bf16_supported(False) if device.type == "cuda" else native):
        raise SettingsError(f"precision: this {device.type.upper()} has no bfloat16 arithmetic")
    return True
