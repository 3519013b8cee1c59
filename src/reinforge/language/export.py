"""Exports a language model as a folder that Transformers loads, with any adapter merged into its weights."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from reinforge.core.errors import ReinforgeError, SettingsError
from reinforge.core.files import move, writing
from reinforge.language.messages import user
from reinforge.language.policy import LanguagePolicy
from reinforge.language.pretrained import load_model, load_tokenizer, no_progress_bars
from reinforge.language.template_text import joining_texts, with_defaults

logger = logging.getLogger("reinforge")

_TOLERANCE = 1e-2


def _template_of(policy: LanguagePolicy) -> str | None:
    """Returns a chat template that needs only the messages to give the actor's prompt."""
    settings = policy.settings
    tokenizer = policy.tokenizer
    tools = policy.spec.agent.tools
    if tools:
        source = policy.writer.chat.tooling.source
    elif not (settings.system_prompt or settings.chat_template_args):
        return None
    elif tokenizer.chat_template:
        source = tokenizer.get_chat_template()
    else:
        adds_start = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        source = joining_texts(tokenizer.bos_token if adds_start else "")
    return with_defaults(source, settings.system_prompt, tools, settings.chat_template_args)


def _check_prompt(folder: Path, policy: LanguagePolicy, expected: list[int]) -> None:
    tokenizer = load_tokenizer(str(folder), "export", policy.settings.trust_code)
    if tokenizer.chat_template:
        found = tokenizer.apply_chat_template([user("Hello")], add_generation_prompt=True, return_dict=False)
    else:
        found = tokenizer.encode("Hello")
    if list(found) != expected:
        raise ReinforgeError(
            "the exported tokenizer would give the model another prompt than the actor does, so nothing was written. "
            "If the system_prompt or a tool's docstring spells out one of the template's markers, fork the run "
            "with one that does not."
        )


@torch.no_grad()
def export_language_model(policy: LanguagePolicy, folder: Path) -> None:
    """Writes the folder only if the model in it gives the policy's log-probabilities. The policy is used up."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SettingsError(f"{folder} is not an empty folder. Choose another for the language model.")
    settings = policy.settings
    chat = policy.writer.chat
    prompt = chat.prompt([], "Hello")
    tokens = torch.tensor([prompt])
    policy.tokenizer.chat_template = _template_of(policy) or policy.tokenizer.chat_template
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    expected = policy.model(**inputs).logits.log_softmax(-1)
    if settings.has_adapter:
        model = policy.model.merge_and_unload()
    else:
        model = policy.model
    # With these in place of the base model's own settings, `generate` writes what the actor does.
    ends = {"eos_token_id": sorted(chat.end_tokens) or None, "pad_token_id": min(chat.end_tokens, default=None)}
    limits = {"max_new_tokens": settings.max_new_tokens, "stop_strings": list(settings.stop) or None}
    model.generation_config = type(model.generation_config)(**limits, **ends)
    with (
        writing(folder),
        no_progress_bars(),
        TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.absolute().parent) as temporary,
    ):
        partial = Path(temporary, "model")
        model.save_pretrained(partial)
        policy.tokenizer.save_pretrained(partial)
        _check_prompt(partial, policy, prompt)
        found = load_model("AutoModelForCausalLM", str(partial), "export", settings.trust_code)(**inputs).logits
        difference = float((found.log_softmax(-1) - expected).abs().max())
        if not difference <= _TOLERANCE:
            raise ReinforgeError(f"the exported log-probabilities are {difference:.3g} off, so nothing was written.")
        move(partial, folder.absolute())
    logger.info(f"Wrote {folder}. Its log-probabilities are within {difference:.1g} of the policy's.")
