"""The `network.language_model` setting."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue

from reinforge.core.settings import Count, Positive, Settings, listed

SETTING = "network.language_model"
"""The path of these settings, for messages."""


def _path_as_text(given: Any) -> Any:
    return str(given) if isinstance(given, Path) else given


class LanguageModel(Settings):
    """A pretrained causal language model, and how it writes."""

    name: Annotated[str, BeforeValidator(_path_as_text)] = ""
    """A Hugging Face id, or a folder with the model's safetensors and its tokenizer. `init_from` can give it."""
    revision: str | None = None
    """A branch, tag or commit on the hub. The run stores the commit that it loaded."""
    lora_rank: Count | None = None
    """The rank of a LoRA adapter on every linear layer but the output. Default: the whole model is trained."""
    adapter: Annotated[str | None, BeforeValidator(_path_as_text)] = None
    """A folder with a LoRA adapter of PEFT for that model. It is trained on as it is, in place of a new one."""
    max_new_tokens: Count = 64
    """The most tokens in one turn."""
    max_context: Count | None = None
    """The most tokens in one episode. Default: the model's own limit, but at most 4,096."""
    temperature: Positive = 1.0
    """The logits are divided by this, both for sampling and in the loss."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Only the likeliest tokens whose probabilities add up to this are sampled. The loss sees the same choice."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(listed)] = ()
    """Strings that end a turn. The action includes the one that did."""
    chat_template_args: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], JsonValue] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    system_prompt: str | None = None
    """Text that starts every conversation."""
    trust_code: bool = False
    """Whether code that comes with the model may run."""

    @property
    def has_adapter(self) -> bool:
        return bool(self.lora_rank or self.adapter)


def _by_name(given: Any) -> Any:
    return {"name": given} if isinstance(given, str | Path) else given


AnyLanguageModel = Annotated[LanguageModel | None, BeforeValidator(_by_name)]
