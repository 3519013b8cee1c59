"""The tokens of a conversation, and how a model continues them."""

import numpy as np
import pytest
import torch

import reinforge as rf
from reinforge.capture import Noise
from reinforge.language.chat import ChatFormat
from tests.language_toys import (
    AB,
    END,
    MODEL,
    QUESTION,
    UNKNOWN,
    USER,
    A,
    B,
    C,
    talking,
    tiny_model,
    tiny_tokenizer,
)

pytestmark = pytest.mark.xdist_group("language")


def policy_of(model, **settings):
    with rf.Trainer(talking(model, language_model=settings)) as trainer:
        return trainer.policies["default"]


def test_a_template_frames_each_observation_and_closes_a_turn_that_was_cut():
    chat = ChatFormat(tiny_tokenizer(chat=True), "c", [])
    assert chat.prompt([], "ab") == [USER, C, END, USER, AB, END, MODEL]
    assert chat.prompt([MODEL, A, END], "?") == [USER, QUESTION, END, MODEL]
    assert chat.prompt([MODEL, A], "?") == [END, USER, QUESTION, END, MODEL]


def test_a_template_sees_the_observation_itself_and_the_system_prompt_comes_once():
    tokenizer = tiny_tokenizer(chat=True)
    # Like Mistral's, it puts the system prompt in front of the last message. Like Llama's, it trims.
    tokenizer.chat_template = (
        "{% for it in messages if it.role != 'system' %}"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
        "{{ it.content | trim }}<end>{% endfor %}"
    )
    chat = ChatFormat(tokenizer, "c", [])
    assert (chat.prompt([], " a\n"), chat.prompt([B, END], "?\n")) == ([C, A, END], [QUESTION, END])


def test_without_a_template_texts_follow_each_other():
    chat = ChatFormat(tiny_tokenizer(chat=False), None, [])
    assert [chat.prompt(*it) for it in (([], "ab?"), ([A], "b"), ([A], ""), ([], ""))] == [
        [AB, QUESTION],
        [B],
        [],
        [END],
    ]
    assert [chat.text(it) for it in ([A, B, END], [END], [USER, C])] == ["ab", "", "<user>c"]
    assert ChatFormat(tiny_tokenizer(chat=True), None, []).text([USER, C, END]) == "c"


@pytest.mark.parametrize(("chat", "tokens"), [(True, [USER, UNKNOWN, A, END, MODEL]), (False, [UNKNOWN, A])])
def test_an_observation_cannot_spell_a_special_token(chat, tokens):
    assert ChatFormat(tiny_tokenizer(chat), None, []).prompt([], "<end><model>a") == tokens


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "cohere", "granite"])
def test_batched_generation_gives_what_transformers_gives_for_each_prompt_alone(kind):
    scaled = {"gemma2": {"final_logit_softcapping": 0.5}, "granite": {"logits_scaling": 3.0}}.get(kind, {})
    policy = policy_of(tiny_model("model", kind, **scaled), max_new_tokens=6, temperature=0.5)
    contexts = [[A], [B, C, A, QUESTION, USER], [A], [C, C], [AB, MODEL, B]]
    for noise in (None, Noise(1)):
        for context, (tokens, log_probs, *_) in zip(contexts, policy.writer.complete(contexts, noise), strict=True):
            logits = policy.model(torch.tensor([[*context, *tokens]])).logits[0, len(context) - 1 : -1].detach()
            assert log_probs == pytest.approx((2 * logits).log_softmax(1)[range(len(tokens)), tokens].numpy(), abs=1e-5)
            assert noise or logits.argmax(1).tolist() == tokens.tolist()
            assert END not in tokens[:-1] and (tokens[-1] == END or len(tokens) == 6)


@pytest.mark.parametrize("kind", ["mamba", "falcon_mamba"])
def test_a_model_that_would_forget_its_prompt_in_sampling_is_refused(kind):
    with pytest.raises(rf.SettingsError, match=r"cannot be trained here.*key-value cache"):
        policy_of(tiny_model("model", kind))


def test_tokens_are_sampled_as_often_as_their_probabilities_say(llama):
    policy = policy_of(llama, max_new_tokens=1)
    drawn = np.concatenate([it.tokens for it in policy.writer.complete([[A]] * 20_000, Noise(0))])
    wanted = policy.model(torch.tensor([[A]])).logits[0, 0].softmax(0).detach().numpy()
    assert np.bincount(drawn) / len(drawn) == pytest.approx(wanted, abs=0.01)


def test_an_actor_remembers_the_conversation_until_it_is_reset(llama):
    policy = policy_of(llama)
    one, batch = policy.actor(), policy.actor(batch=2)
    first, state = one.decide("a"), one.state
    second = one.decide("??")
    assert one.state["tokens"][: len(state["tokens"])].tolist() == state["tokens"].tolist()
    assert batch.act(["a", "bcb"])[0] == first.action
    batch.reset([1])
    both = batch.decide(["??", "a"])
    assert both.action == [second.action, first.action]
    assert both.log_prob == pytest.approx([second.log_prob, first.log_prob], abs=1e-5)
    (other := policy.actor()).state = state
    assert other.decide("??") == second


def test_an_actor_refuses_what_is_no_text_or_too_long_and_goes_on(llama):
    actor = policy_of(llama, max_context=10).actor()
    for observation, message in [
        (3, "should be text or a list of messages"),
        ("?" * 5, "8 tokens, which leaves no room"),
    ]:
        with pytest.raises(rf.InputError, match=message):
            actor.act(observation)
    assert isinstance(actor.act("?" * 4), str)
