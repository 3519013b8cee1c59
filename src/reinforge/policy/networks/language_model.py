"""The `network.language_model` setting."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from reinforge.core.settings import Count, Positive, Settings


def _path_as_text(given: Any) -> Any:
    return str(given) if isinstance(given, Path) else given


class LanguageModel(Settings):
    """A pretrained causal language model, and how it writes."""

    name: Annotated[str, BeforeValidator(_path_as_text)]
    """A Hugging Face id, or a folder with the model's safetensors and its tokenizer."""
    revision: str | None = None
    """A branch, tag or commit on the hub. The run stores the commit that it loaded."""
    lora_rank: Count | None = None
    """The rank of a LoRA adapter on every linear layer but the output. Default: the whole model is trained."""
    max_new_tokens: Count = 64
    """The most tokens in one action."""
    max_context: Count | None = None
    """The most tokens in one episode. Default: the model's own limit, but at most 4,096."""
    temperature: Positive = 1.0
    """The logits are divided by this, both for sampling and in the loss."""
    system_prompt: str | None = None
    """Text that starts every conversation."""
    trust_code: bool = False
    """Whether code that comes with the model may run."""


def _by_name(given: Any) -> Any:
    return {"name": given} if isinstance(given, str | Path) else given


AnyLanguageModel = Annotated[LanguageModel | None, BeforeValidator(_by_name)]
