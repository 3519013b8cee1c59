"""A reward that a pretrained text classifier gives."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from reinforge.core.errors import SettingsError
from reinforge.core.settings import Settings, suggestion
from reinforge.language.chat_template import ChatTemplate
from reinforge.language.messages import Prompt, as_messages, assistant, plain_text
from reinforge.language.pretrained import load_model, load_tokenizer

_BATCH = 32
_TOKENS_IF_UNKNOWN = 4096
_MULTI_LABEL = "multi_label_classification"


def _id_or_whole_path(given: Any) -> Any:
    if isinstance(given, str | Path) and Path(given).is_dir():
        return str(Path(given).resolve())
    return given


class Classifier(Settings):
    model: Annotated[str, BeforeValidator(_id_or_whole_path)]
    label: str | None = None
    revision: str | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    trust_code: bool = False


def _most_tokens(model: Any) -> int:
    """Returns how many tokens a model can read, which its tokenizer may not know."""
    positions: int = getattr(model.config, "max_position_embeddings", 0)
    if positions <= 0:
        return _TOKENS_IF_UNKNOWN
    embeddings = getattr(model.base_model, "embeddings", None)
    padding: int | None = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    # RoBERTa and its kin number their positions from the one after the padding's id.
    return positions if padding is None else positions - padding - 1


class Scorer:
    """Scores each prompt together with its completion.

    The score is the probability of `label`, by default the last one. A reward model's output is given as it is.
    """

    def __init__(self, settings: Classifier) -> None:
        # Workers import this module too, and should start quickly.
        import torch

        if settings.device == "cuda" and not torch.cuda.is_available():
            raise SettingsError("reward.device: is cuda, but PyTorch finds no GPU")
        source = settings.model, "reward", settings.trust_code, settings.revision
        self._model = load_model("AutoModelForSequenceClassification", *source).to(settings.device)
        self._model.requires_grad_(False)
        self._tokenizer = load_tokenizer(*source)
        self._template = ChatTemplate(self._tokenizer, "reward")
        config = self._model.config
        self._output = _output_for(settings, config)
        # The end of a text that is too long matters most, as it has the completion.
        self._tokenizer.truncation_side = "left"
        self._limit = min(self._tokenizer.model_max_length, _most_tokens(self._model))
        # The model finds the last token by its own id for padding, which may not be the tokenizer's.
        self._padding = getattr(config.get_text_config(), "pad_token_id", None)
        self._batch_size = _BATCH if self._ignores_padding() else 1

    def _ignores_padding(self) -> bool:
        if self._padding is None:
            return False
        short = self._tokens("a", "b")
        alone = self._logits([short])[0]
        return bool(self._logits([short, short * 3])[0].allclose(alone, rtol=1e-3, atol=1e-4))

    def _tokens(self, prompt: Prompt, completion: Prompt) -> list[int]:
        if self._tokenizer.chat_template:
            messages = [*as_messages(prompt), assistant(plain_text(completion))]
            return self._template.tokens(messages, asks=False)[-self._limit :]
        separator = "" if isinstance(prompt, str) else "\n"
        # A model cannot read a text without any token.
        text = plain_text(prompt) + separator + plain_text(completion) or " "
        return list(self._tokenizer.encode(text, truncation=True, max_length=self._limit, split_special_tokens=True))

    def _logits(self, texts: list[list[int]]) -> Any:
        """Pads at the end, where it does not move the positions of the tokens."""
        import torch

        length = max(map(len, texts))
        inputs = {
            "input_ids": [tokens + [self._padding] * (length - len(tokens)) for tokens in texts],
            "attention_mask": [[1] * len(tokens) + [0] * (length - len(tokens)) for tokens in texts],
        }
        tensors = {name: torch.tensor(rows, device=self._model.device) for name, rows in inputs.items()}
        return self._model(**tensors).logits

    def __call__(self, prompts: list[Prompt], completions: list[Prompt]) -> list[float]:
        texts = list(map(self._tokens, prompts, completions))
        kind = self._model.config.problem_type
        scores: list[float] = []
        for start in range(0, len(texts), self._batch_size):
            outputs = self._logits(texts[start : start + self._batch_size])
            if kind == _MULTI_LABEL:
                outputs = outputs.sigmoid()
            elif kind != "regression" and outputs.shape[1] > 1:
                outputs = outputs.softmax(1)
            scores += outputs[:, self._output].tolist()
        return scores


def _output_for(settings: Classifier, config: Any) -> int:
    labels = dict(config.label2id or {}) | {label: number for number, label in config.id2label.items()}
    if settings.label is None:
        if config.num_labels > 1 and config.problem_type in (_MULTI_LABEL, "regression"):
            raise SettingsError(f"reward.label: is required, as {settings.model} scores each of {', '.join(labels)}")
        return -1
    if settings.label not in labels:
        hint = suggestion(settings.label, labels)
        raise SettingsError(f"reward.label: {settings.model} has no label '{settings.label}'. {hint}")
    return int(labels[settings.label])


@lru_cache(4)
def scorer(settings: Classifier) -> Scorer:
    """Returns the scorer for these settings, which all envs of a process share."""
    return Scorer(settings)
