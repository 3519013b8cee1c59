"""What a stage computes on: its threads, its device and its precision."""

import os
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator

from reinforge.core.errors import SettingsError
from reinforge.core.machine import usable_cores
from reinforge.core.settings import Settings
from reinforge.policy import Network, Policy, PolicySpec
from reinforge.spaces import AgentSpec


def respect_cpu_limit() -> None:
    """Keeps PyTorch's threads within a container's CPU limit, since PyTorch counts all the cores of the host."""
    if usable_cores() < min(torch.get_num_threads(), os.cpu_count() or 1):
        torch.set_num_threads(usable_cores())


def _unless_mps(setting: object) -> object:
    if str(setting).startswith("mps"):
        raise ValueError("Apple's GPUs have no float64, in which Reinforge keeps statistics and returns. Use cpu")
    return setting


Device = Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(_unless_mps)]


class _Checked(Settings):
    device: Device


def is_large(network: Network, agent: AgentSpec) -> bool:
    """Returns whether a GPU runs this network faster than the CPU does."""
    return network.language_model is not None or network.sees_images(agent)


def pick_device(setting: str, spec: PolicySpec, env_device: str = "cpu") -> torch.device:
    """Returns the device that the setting names. `auto` takes a GPU only where that pays."""
    if setting == "cuda" and not torch.cuda.is_available():
        raise SettingsError("device: is cuda, but PyTorch finds no GPU")
    if setting == "auto" and env_device.startswith("cuda"):
        setting = env_device
    elif setting == "auto":
        if is_large(spec.network, spec.agent) and torch.cuda.is_available():
            setting = "cuda"
        else:
            setting = "cpu"
    return torch.device(setting)


def move(policies: Iterable[Policy], setting: Any) -> None:
    """Moves loaded policies to the device that the setting names, which is checked here."""
    for policy in policies:
        policy.to(pick_device(_Checked(device=setting).device, policy.spec))


def wants_bfloat16(setting: str, device: torch.device) -> bool:
    """Returns whether the setting `precision` asks for bfloat16. Raises if the device cannot compute in it."""
    if setting == "float32":
        return False
    if device.type == "cuda":
        is_supported = torch.cuda.is_bf16_supported(False)
    else:
        is_supported = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    if not is_supported:
        raise SettingsError(f"precision: this {device.type.upper()} has no bfloat16 arithmetic")
    return True
