import itertools

import pytest
import torch

from tests.language_toys import byte_model, tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="session")
def speller(tmp_path_factory):
    return byte_model(tmp_path_factory.mktemp("speller"))


@pytest.fixture
def script(monkeypatch):
    """Makes every model write these texts, one in each turn and then again, with its own log-probabilities."""
    from reinforge.language import generation, writer

    def follow(*texts):
        turns = itertools.cycle(texts)
        real = generation.generate

        def generate(model, contexts, sampling, has_ended, *others):
            tokens = iter(has_ended.__self__.chat._tokenizer.encode(next(turns) + "</s>"))

            def choose(logits, *_):
                chosen = torch.full((len(logits),), next(tokens))
                return chosen, logits.log_softmax(1)[:, chosen[0]], chosen

            monkeypatch.setattr(generation, "choose", choose)
            return real(model, contexts, sampling, has_ended, *others)

        monkeypatch.setattr(writer, "generate", generate)

    return follow
