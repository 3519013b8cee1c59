"""LoRA adapters, through PEFT."""

import warnings
from pathlib import Path
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.core.extras import need
from reinforge.policy.networks.language_model import SETTING, LanguageModel


def _new(peft: Any, model: Any, rank: int | None) -> Any:
    assert rank is not None
    try:
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    except ValueError as error:
        raise SettingsError(f"{SETTING}.lora_rank: PEFT cannot adapt this model: {error}") from None


def _saved(peft: Any, model: Any, folder: str, rank: int | None) -> Any:
    # Without this file, PEFT would unpickle another one.
    if not Path(folder, "adapter_model.safetensors").is_file():
        raise SettingsError(f"{SETTING}.adapter: {folder} is no folder with an adapter_model.safetensors")
    try:
        config = peft.PeftConfig.from_pretrained(folder)
        if not isinstance(config, peft.LoraConfig) or config.modules_to_save:
            raise ValueError("it is not LoRA alone")
        if rank not in (None, config.r):
            raise ValueError(f"its rank is {config.r}. Leave out lora_rank")
        with warnings.catch_warnings():
            # PEFT only warns if the weights are those of another model's layers.
            warnings.filterwarnings("error", ".*missing adapter keys")
            return peft.PeftModel.from_pretrained(model, folder, is_trainable=True)
    except (OSError, ValueError, RuntimeError, UserWarning) as error:
        cause = " ".join(str(error).split())[:300]
        raise SettingsError(f"{SETTING}.adapter: cannot put {folder} on the model: {cause}") from None


def with_adapter(model: Any, settings: LanguageModel) -> Any:
    """Returns PEFT's model, which has changed the layers of the given one."""
    peft = need("peft", "language", "a LoRA adapter")
    # PEFT warns that it has adjusted to layers that store their weights transposed, which is what we want.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        if settings.adapter:
            return _saved(peft, model, settings.adapter, settings.lora_rank)
        return _new(peft, model, settings.lora_rank)
