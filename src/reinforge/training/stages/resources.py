"""What a stage runs on: its envs, its device and its precision."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from reinforge.core.errors import SettingsError
from reinforge.core.seeding import derive_seed
from reinforge.envs import Adapter
from reinforge.envs.process.restarts import Restarts
from reinforge.policy import PolicySpec
from reinforge.training.experiment import Experiment


def open_env(
    experiment: Experiment, env_indices: range, restarts: Restarts, attributes: Mapping[str, Any], attempt: int = 0
) -> Adapter:
    """These of the run's envs. A later `attempt` at the same ones has other seeds."""
    seed = derive_seed(experiment.seed, "env", *([attempt] if attempt else []))
    source = replace(experiment.source(training=True), attributes=attributes)
    if not experiment.workers:
        return source.open(len(env_indices), seed, env_indices.start)
    if sys.platform != "linux":
        raise SettingsError("workers: needs Linux. With workers=0, the envs are stepped in this process.")
    # This module cannot even be imported elsewhere.
    from reinforge.envs.process.workers import WorkerEnvs

    return WorkerEnvs(source, env_indices, seed, experiment.workers, experiment.env_timeout, restarts)


def pick_device(setting: str, spec: PolicySpec) -> torch.device:
    if setting == "cuda" and not torch.cuda.is_available():
        raise SettingsError("device: is cuda, but PyTorch finds no GPU")
    if setting == "auto":
        setting = "cuda" if spec.network.sees_images(spec.agent) and torch.cuda.is_available() else "cpu"
    return torch.device(setting)


def wants_bfloat16(setting: str, device: torch.device) -> bool:
    if setting == "float32":
        return False
    native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    if not (torch.cuda.is_bf16_supported(False) if device.type == "cuda" else native):
        raise SettingsError(f"precision: this {device.type.upper()} has no bfloat16 arithmetic")
    return True
