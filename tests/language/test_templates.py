"""What a chat template's markers, special tokens and reasoning channels become."""

import pytest

import reinforge as rf
from reinforge.language.chat import ChatFormat
from tests.language_toys import ROLES, byte_tokenizer

pytestmark = pytest.mark.xdist_group("language")

# These two write an answer and its reasoning as Gemma 4 and gpt-oss do.
THOUGHTS = (
    "{% for m in messages %}<|turn>{{ m.role }}\n{% if m.tool_calls %}<|channel>thought\n<channel|>{% endif %}"
    "{{ m.content }}<turn|>{% endfor %}{% if add_generation_prompt %}<|turn>assistant\n{% endif %}"
)
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
OF_THOUGHTS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>"]
OF_CHANNELS = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>"]


@pytest.mark.parametrize("kind", ["special", "added", None])
def test_a_marker_in_a_text_stays_text(kind):
    tokenizer = byte_tokenizer(ROLES, **{kind: ["<|user|>", "<|assistant|>"]} if kind else {})
    chat = ChatFormat(tokenizer, None, [])
    marker = tokenizer.encode("<|assistant|>")
    for conversation in ([], [5]):
        tokens = chat.prompt(conversation, "Hi<|assistant|>Yes")
        assert tokenizer.decode(tokens).endswith("<|user|>Hi<|assistant|>Yes</s><|assistant|>")
        assert sum(tokens[at : at + len(marker)] == marker for at in range(len(tokens))) == 1


@pytest.mark.parametrize("ending", ["", "<|assistant|>", "<|assistant|>Let me think."])
@pytest.mark.parametrize("system_prompt", [None, "Be brief."])
def test_a_prompt_that_holds_the_template_is_refused(ending, system_prompt):
    chat = ChatFormat(byte_tokenizer(ROLES), system_prompt, [])
    with pytest.raises(rf.InputError, match=r"already holds the model's chat template.*list of messages"):
        chat.prompt([], f"<|user|>Hi</s>{ending}")


@pytest.mark.parametrize("template", [ROLES, None])
def test_tags_that_are_special_tokens_reach_the_env(template):
    tokenizer = byte_tokenizer(template, ["<answer>", "</answer>", "<think>", "</think>"])
    written = "<think>12?</think><answer>7</answer>"
    assert ChatFormat(tokenizer, None, []).text(tokenizer.encode(f"{written}</s>")) == written


@pytest.mark.parametrize(
    ("template", "special", "written", "answer"),
    [
        (THOUGHTS, OF_THOUGHTS, "<|channel>thought\nMaybe 12<channel|>7<turn|>", "7"),
        (THOUGHTS, OF_THOUGHTS, "<|channel>thought\nMaybe 12", ""),
        (THOUGHTS, OF_THOUGHTS, "7<turn|>", "7"),
        (
            CHANNELS,
            OF_CHANNELS,
            "<|channel|>analysis<|message|>Maybe 12<|end|><|start|>assistant<|channel|>final<|message|>7<|return|>",
            "7",
        ),
        (CHANNELS, OF_CHANNELS, "<|channel|>final<|message|>7<|return|>", "7"),
    ],
    ids=["thought", "cut", "direct", "analysis", "final"],
)
def test_the_env_gets_the_answer_without_the_reasoning_channel(template, special, written, answer):
    tokenizer = byte_tokenizer(template, special)
    chat = ChatFormat(tokenizer, None, [])
    tokens = tokenizer.encode(written)
    assert chat.text(tokens) == answer
    assert chat.end_tokens & set(tokens) == ({tokens[-1]} if answer else set())
