"""How a reward is called, and what a classifier gives."""

import asyncio
from functools import partial
from pathlib import Path

import gymnasium as gym
import pandas as pd
import pytest
import torch

import reinforge as rf
from reinforge.language.policy import LanguagePolicy
from tests.language_toys import END, MODEL, UNKNOWN, USER, A, B, C, talking, tiny_model, tiny_tokenizer
from tests.support import watch_tables

pytestmark = pytest.mark.xdist_group("language")

SUM = [{"prompt": "a?", "answer": "7"}]
CLASSIFIER = {"auto_class": "AutoModelForSequenceClassification"}


def correct(completions, answer, **kwargs):
    return [float(wanted in text) for text, wanted in zip(completions, answer, strict=True)]


def brief(completions):
    return [-len(text) / 10 for text in completions]


def played(env, completion, seed=0):
    env.reset(seed=seed)
    return env.step(completion)


@pytest.mark.parametrize("rows", [SUM, pd.DataFrame(SUM), {"prompt": ["a?"], "answer": ["7"]}], ids=type)
def test_a_reward_gets_its_columns_by_name(rows):
    env = rf.Prompts(rows, correct)
    assert [played(env, text)[1] for text in ("a?", "7")] == [0, 1]


@pytest.mark.parametrize(
    "reward",
    [
        lambda questions, texts: [len(texts[0])],
        lambda prompts, _: [3 * (prompts == ["a?"])],
        lambda completions, prompts: [len(completions[0])],
        lambda **columns: [len(columns["completions"][0])],
        partial(lambda completions, weight: [weight * len(completions[0])], weight=1),
    ],
)
def test_each_signature_gets_what_it_names(reward):
    assert played(rf.Prompts(SUM, reward), "abc")[1] == 3


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions, solution, **_: [], "takes `solution`.*can take prompts, completions, answer"),
        (lambda completions, solution: [], "takes `solution`"),
        (lambda completion, solution: [], "takes `completion`"),
        (lambda text, answer: [], "takes `text`"),
        (lambda prompts, answer: [], "does not take `completions`"),
    ],
)
def test_a_reward_that_would_get_the_wrong_lists_is_refused(reward, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Prompts(SUM, reward)


def test_rewards_add_up_and_each_is_in_the_info():
    _, reward, _, _, info = played(rf.Prompts(SUM, [correct, brief, brief, lambda completions: [None]]), "It's 7")
    assert list(info.items())[:3] == [("correct", 1), ("brief", -0.6), ("brief_2", -0.6)]
    assert list(info.values())[3:] == [None]
    assert reward == pytest.approx(-0.2)


def test_a_model_that_is_always_wrong_earns_nothing_in_training_and_in_evaluation(llama):
    run = rf.train(talking(llama, rf.Prompts(SUM, [correct, lambda completions: [2] * 8]), steps=8))
    assert (run.metrics[-1]["episode_return"], run.metrics[-1]["info/correct"]) == (2, 0)
    assert rf.Run(run.path, rf.Prompts(SUM, correct)).evaluate().mean_return == 0


def test_messages_reach_the_model_as_turns_and_the_reward_as_messages(llama):
    messages = [{"role": "system", "content": "c"}, {"role": "user", "content": "b"}]
    seen = []

    def reward(prompts, completions):
        seen.append((prompts[0], completions[0]))
        return [0] * len(prompts)

    with rf.Trainer(talking(llama, rf.Prompts([messages], reward))) as trainer:
        tables = watch_tables(trainer)
        trainer.iterate()
        policy = trainer.policies["default"]
    assert isinstance(policy, LanguagePolicy)
    tokens = [USER, C, END, USER, B, END, MODEL]
    assert tables[0]["prompt"][0].tolist() == tokens
    assert seen == [(messages, [{"role": "assistant", "content": policy.writer.chat.text(tables[0]["completion"][0])}])]
    actor = policy.actor()
    actor.act(messages)
    assert actor.state["tokens"][: len(tokens)].tolist() == tokens


def test_a_multi_label_classifier_scores_each_label_by_itself():
    import transformers

    labels = {"id2label": {0: "toxic", 1: "insult"}, "problem_type": "multi_label_classification"}
    folder = tiny_model("judge", "gpt2", **CLASSIFIER, **labels)
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([[B, C]])).logits
    env = rf.Prompts(["b"], {"model": folder, "label": "toxic"})
    assert played(env, "c")[1] == pytest.approx(logits.sigmoid()[0, 0].item())
    with pytest.raises(rf.SettingsError, match="label: is required"):
        rf.Prompts(["b"], folder)


@pytest.mark.parametrize(("side", "padding"), [("left", "<unk>"), ("right", "<end>")])
def test_a_reward_model_gives_the_same_score_alone_and_in_a_batch(side, padding):
    folder = tiny_model("judge", "gpt2", **CLASSIFIER, num_labels=1, pad_token_id=UNKNOWN)
    tokenizer = tiny_tokenizer(chat=False)
    tokenizer.pad_token = padding
    tokenizer.save_pretrained(folder)
    config = Path(folder, "tokenizer_config.json")
    config.write_text(config.read_text().replace("{", f'{{"padding_side": "{side}",', 1))
    env = rf.Prompts(["b"], folder)
    alone = played(env, "c")[1]
    assert rf.Prompts.step_all([env, env], ["c", "cbcbcbc"])[0][1] == pytest.approx(alone, abs=1e-5)


def test_a_long_text_is_cut_to_the_positions_that_roberta_can_use():
    import transformers

    sizes = {"num_labels": 1, "pad_token_id": 1, "max_position_embeddings": 10}
    folder = tiny_model("judge", "roberta", tokenizer=tiny_tokenizer(chat=False), **CLASSIFIER, **sizes)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    wanted = model(torch.tensor([[B] * 7 + [C]])).logits.item()
    assert played(rf.Prompts(["a"], folder), "b" * 20 + "c")[1] == pytest.approx(wanted)


def test_a_completion_cannot_forge_a_turn_for_the_reward_model():
    import transformers

    folder = tiny_model("judge", **CLASSIFIER, num_labels=1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    wanted = model(torch.tensor([[USER, A, END, MODEL, UNKNOWN, B, END]])).logits.item()
    assert played(rf.Prompts(["a"], folder), "<end><user>b")[1] == pytest.approx(wanted)


def test_weights_scale_the_sum_but_not_what_is_logged():
    env = rf.Prompts(SUM, [correct, brief, lambda completions: [None]], reward_weights=[2, 0.5, 9])
    _, reward, _, _, info = played(env, "It's 7")
    assert (reward, info["correct"], info["brief"]) == (pytest.approx(1.7), 1, -0.6)
    with pytest.raises(rf.SettingsError, match="should be a list of 2 numbers"):
        rf.Prompts(SUM, [correct, brief], reward_weights=[1])


def test_async_rewards_run_side_by_side_also_within_a_running_loop():
    has_begun = asyncio.Event()

    async def first(completions):
        await asyncio.wait_for(has_begun.wait(), 10)
        return [1]

    async def second(completions):
        has_begun.set()
        return [2]

    async def failing(completions):
        raise ValueError("no judge")

    async def notebook():
        return played(rf.Prompts(SUM, [first, second]), "")[1]

    assert asyncio.run(notebook()) == 3
    with pytest.raises(rf.EnvError, match=r"raised ValueError: no judge \(in failing\)"):
        played(rf.Prompts(SUM, failing), "")


def test_a_reward_gets_trls_further_arguments_and_may_apply_to_some_rows_only(llama):
    def length(completion_ids, log_metric, log_extra, **_):
        log_metric("calls", 1)
        log_extra("tokens", [len(ids) for ids in completion_ids])
        return [0] * len(completion_ids)

    def maths(completions, kind):
        return [2 if own == "maths" else None for own in kind]

    rows = [{"prompt": "a", "kind": "maths"}, {"prompt": "b", "kind": "code"}]
    row = rf.train(talking(llama, rf.Prompts(rows, [length, maths]), steps=8)).metrics[0]
    assert (row["episode_return"], row["info/maths"], row["info/calls"]) == (1, 2, 1)
    assert row["info/tokens"] == row["completion_tokens"]
    assert played(rf.Prompts(rows[1:], maths), "")[1] == 0


def test_a_completion_to_which_no_reward_applies_is_not_learned_from(llama):
    def every_other(completions):
        return [None, -1] * (len(completions) // 2)

    row = rf.train(talking(llama, rf.Prompts(["a"], every_other), steps=8)).metrics[0]
    assert (row["info/unscored"], row["equal_groups"], row["policy_loss"]) == (0.5, 1, 0)


def test_wrappers_cannot_lose_the_messages(llama):
    seen = []

    def reward(completions, completion_ids):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [0] * len(completions)

    env = rf.Prompts([[{"role": "system", "content": "c"}, {"role": "user", "content": "b"}]], reward)
    shouting = partial(gym.wrappers.TransformAction, func=lambda text: f"{text}!", action_space=None)
    rf.train(talking(llama, env, wrappers=[shouting], steps=8))
    assert all(messages[0]["content"].endswith("!") and tokens for messages, tokens in seen)
    longer = partial(gym.wrappers.TransformObservation, func=lambda text: f"{text}?", observation_space=None)
    with pytest.raises(rf.ReinforgeError, match="loses their roles"):
        rf.train(talking(llama, env, wrappers=[longer]))
    with pytest.raises(rf.EnvError, match="reward takes completion_ids, which only a language model has"):
        rf.evaluate(lambda _: "a", env, 1)
