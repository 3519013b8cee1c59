"""The policy that is a pretrained language model, trained whole or through a LoRA adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import google_crc32c
import torch
from torch import Tensor, nn

from reinforge.capture import Noise
from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.core.extras import need
from reinforge.core.settings import listed
from reinforge.language.adapters import with_adapter
from reinforge.language.chat import ChatFormat
from reinforge.language.model import CausalModel, other_weights
from reinforge.language.pretrained import load_model, load_tokenizer
from reinforge.language.stepper import LanguageStepper
from reinforge.language.trial import can_continue
from reinforge.language.writer import Writer
from reinforge.policy.attributes import Snapshot
from reinforge.policy.connectors import Pipeline
from reinforge.policy.networks.language_model import SETTING, LanguageModel
from reinforge.policy.networks.spec import PolicySpec
from reinforge.policy.policy import Policy
from reinforge.policy.stepper import Stepper

_LONGEST_DEFAULT_CONTEXT = 4096
_CHECKSUM = "base_checksum"


def _fuse_gelu(model: nn.Module) -> None:
    """GPT-2 and its kin spell out in eight operations what PyTorch has as one."""
    for owner in list(model.modules()):
        for name, layer in owner.named_children():
            if type(layer).__name__ == "NewGELUActivation":
                setattr(owner, name, nn.GELU("tanh"))


def _base_model(settings: LanguageModel) -> Any:
    model = load_model("AutoModelForCausalLM", settings.name, SETTING, settings.trust_code, settings.revision)
    _fuse_gelu(model)
    if hasattr(model, "peft_config"):
        raise SettingsError(
            f"{SETTING}: {settings.name} holds an adapter. Give it as `adapter`, and its model as `name`."
        )
    return model


def _completed(settings: LanguageModel, config: Any) -> LanguageModel:
    """Returns the settings with the defaults that depend on the model, and with what finds the same model again."""
    limit = getattr(config, "max_position_embeddings", None)
    context = settings.max_context or min(limit or _LONGEST_DEFAULT_CONTEXT, _LONGEST_DEFAULT_CONTEXT)
    if context > (limit or context):
        raise SettingsError(f"{SETTING}.max_context: is {context:,}, but the model takes only {limit:,} tokens")
    if settings.max_new_tokens >= context:
        raise SettingsError(f"{SETTING}.max_new_tokens: leaves no room for a prompt in {context:,} tokens")
    if settings.adapter:
        settings = settings.changed(adapter=Path(settings.adapter).resolve())
    folder = Path(settings.name)
    if folder.is_dir():
        return settings.changed(max_context=context, name=folder.resolve())
    # The hub's cache keeps a model's files in a folder that is named after their commit.
    hub = need("huggingface_hub", "language", SETTING)
    file = hub.hf_hub_download(settings.name, "config.json", revision=settings.revision, local_files_only=True)
    return settings.changed(max_context=context, revision=Path(file).parent.name)


def _checksum(model: nn.Module) -> int:
    """Reads only the start of each tensor, which is enough to tell two trained models apart."""
    starts = [weights.detach().flatten()[:1024].numpy(force=True).tobytes() for weights in model.parameters()]
    return int(google_crc32c.value(b"".join(starts)))


def _causal(base: Any) -> CausalModel:
    model = CausalModel(base)
    model.layers.continues = can_continue(model)
    return model


class LanguagePolicy(Policy):
    """A pretrained language model as a policy. It always stays in evaluation mode, since dropout would make the loss
    see other probabilities than sampling did.
    """

    is_capturable = False

    def __init__(self, spec: PolicySpec, trust_code: bool = True) -> None:
        super().__init__(spec, trust_code)
        given = spec.network.language_model
        assert given is not None
        if given.trust_code and not trust_code:
            raise CheckpointError(f"the model {given.name} may come with code. Pass trust_code=True to run it.")
        base = _base_model(given)
        settings = _completed(given, base.config.get_text_config())
        self.settings = settings
        self.spec = spec.changed(network=spec.network.changed(language_model=settings))
        self.tokenizer = load_tokenizer(settings.name, SETTING, settings.trust_code, settings.revision)
        self._base_checksum = self._started_from = _checksum(base)
        self.model = (with_adapter(base, settings) if settings.has_adapter else base).eval()
        """The model of Transformers, or with LoRA that of PEFT."""
        self._learned = {name: weights for name, weights in self.model.named_parameters() if weights.requires_grad}
        ends = listed(base.generation_config.eos_token_id)
        chat = ChatFormat(self.tokenizer, settings.system_prompt, ends, settings.chat_template_args, spec.agent.tools)
        self.writer = Writer(_causal(base), chat, settings, settings.max_context or 0)
        self.connectors = self.critic_connectors = Pipeline((), {}, 0, trust_code)

    def train(self, mode: bool = True) -> "LanguagePolicy":
        self.training = mode
        return self

    @property
    def actor_parts(self) -> dict[str, nn.Module]:
        return {"model": self.model}

    @property
    def device(self) -> torch.device:
        return self.writer.model.device

    @property
    def input_names(self) -> list[str]:
        return []

    @property
    def action_names(self) -> list[str]:
        return ["completion"]

    @cached_property
    def _frozen_copy(self) -> CausalModel:
        if self._started_from != self._base_checksum:
            raise CheckpointError(f"{self.settings.name} now has other weights, so the KL penalty has no reference.")
        return _causal(_base_model(self.settings).to(self.device))

    def weights_unless_pretrained(self) -> Tensor | None:
        """Returns all learned weights as one vector, or None if the model is still the one that `name` stands for."""
        if self.settings.has_adapter:
            is_new = not self.settings.adapter
            is_pretrained = is_new and not any(own.any() for key, own in self._learned.items() if "lora_B" in key)
        else:
            is_pretrained = _checksum(self.model) == self._base_checksum
        return None if is_pretrained else torch.cat([own.detach().flatten() for own in self.saved_parameters])

    @contextmanager
    def starting_model(self, start: Tensor | None) -> Iterator[CausalModel]:
        """Lends the model as it was when `weights_unless_pretrained` gave `start`."""
        if start is not None:
            learned = self.saved_parameters
            parts = start.split([weights.numel() for weights in learned])  # type: ignore[no-untyped-call]
            with other_weights({own: part.view_as(own) for own, part in zip(learned, parts, strict=True)}):
                yield self.writer.model
        elif self.settings.has_adapter:
            with self.model.disable_adapter():
                yield self.writer.model
        else:
            yield self._frozen_copy

    @property
    def saved_parameters(self) -> list[Tensor]:
        return list(self._learned.values())

    def snapshot(self) -> Snapshot:
        return {name: weights.detach() for name, weights in self._learned.items()} | {_CHECKSUM: self._started_from}

    @torch.no_grad()
    def load_snapshot(self, snapshot: Snapshot) -> None:
        name = self.settings.name
        self._started_from = snapshot[_CHECKSUM]
        if self.settings.has_adapter and self._started_from != self._base_checksum:
            raise CheckpointError(f"{name} now has other weights than those that the adapter was trained on.")
        stored = {key: weights.shape for key, weights in snapshot.items() if key != _CHECKSUM}
        if stored != {key: weights.shape for key, weights in self._learned.items()}:
            raise CheckpointError(f"the stored weights do not fit the layers of {name}.")
        for key, weights in self._learned.items():
            weights.copy_(snapshot[key])

    def describe(self, name: str) -> list[str]:
        model = self.settings
        trained = sum(weights.numel() for weights in self.saved_parameters)
        if self.tokenizer.chat_template:
            template = "yes"
        else:
            template = "none, so each text follows the one before"
        return [
            f"Language model {model.name}, with {self.parameter_count:,} parameters, of which {trained:,} are trained",
            f"  chat template: {template}",
            f"  tools: {', '.join(tool['function']['name'] for tool in self.spec.agent.tools) or 'none'}",
            f"  tokens: at most {model.max_new_tokens:,} in a turn, and {model.max_context:,} in an episode",
        ]

    def stepper(self, explore: bool, noise: Noise, batch: int | None = None, values: bool = True) -> Stepper:
        return LanguageStepper(self.writer, explore, noise, batch)
