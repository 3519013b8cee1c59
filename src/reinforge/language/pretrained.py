"""Loads models and tokenizers with Transformers, which is imported only when one is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.core.extras import need


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hides the bar that Transformers draws each time that it reads or writes weights. Downloads keep theirs."""
    logging = need("transformers", "language", "a language model").utils.logging
    before = logging.set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


def _load(auto_class: str, name: str, setting: str, trust_code: bool, **options: Any) -> Any:
    transformers = need("transformers", "language", setting)
    try:
        with no_progress_bars():
            return getattr(transformers, auto_class).from_pretrained(name, trust_remote_code=trust_code, **options)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            cause = f"it comes with code of its own, which runs only with `{setting}.trust_code: true`."
        if Path(name).is_dir():
            origin = "the folder"
        else:
            origin = "the Hugging Face hub, and no folder has that name"
        raise SettingsError(f"{setting}: cannot load {name} from {origin}: {cause}") from None


def load_model(auto_class: str, name: str, setting: str, trust_code: bool, revision: str | None = None) -> Any:
    """Calls one of Transformers' Auto classes on a hub id or a folder. Weights are read only from safetensors."""
    options = {"use_safetensors": True, "dtype": "float32", "output_loading_info": True, "revision": revision}
    # On a GPU, Transformers would otherwise download compiled kernels from the hub and run them.
    model, loading = _load(auto_class, name, setting, trust_code, use_kernels=False, **options)
    missing = sorted(loading["missing_keys"])
    if missing:
        raise SettingsError(f"{setting}: {name} is another kind of model, as it has no weights for {missing[0]}")
    return model


def load_tokenizer(name: str, setting: str, trust_code: bool, revision: str | None = None) -> Any:
    tokenizer = _load("AutoTokenizer", name, setting, trust_code, revision=revision)
    # Without its files, Transformers builds a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise SettingsError(f"{setting}: {name} has no tokenizer. Add it with tokenizer.save_pretrained(folder).")
    return tokenizer
