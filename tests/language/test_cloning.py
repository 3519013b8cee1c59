"""Cloning conversations, and going on from the result."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import reinforge as rf
from examples import sums
from reinforge.language.chat import ChatFormat
from reinforge.language.conversations import Conversations, tokens_of
from reinforge.language.messages import assistant, user
from reinforge.language.pretrained import load_model
from tests.language_toys import (
    END,
    MODEL,
    QUESTION,
    USER,
    A,
    B,
    C,
    Password,
    count_a,
    stand_ins_for_the_hub,
    talking,
    tiny_tokenizer,
)
from tests.simulated_gpu import simulated_gpu
from tests.support import same_weights

pytestmark = [pytest.mark.xdist_group("language"), pytest.mark.slow]

PASSWORDS = [{"messages": [user(letter), assistant("c"), user("?"), assistant(letter)]} for letter in "ab"]


def written(rows, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def by_place(completions):
    """A clone always writes the same, so only this gives it something to learn."""
    return [place % 2 + text.count("a") for place, text in enumerate(completions)]


def cloning(model, dataset, algorithm=None, language_model=None, **settings):
    algorithm = {"name": "bc", "learning_rate": 1e-2, "minibatch_size": 2} | (algorithm or {})
    network = {"language_model": {"name": model, "max_new_tokens": 3} | (language_model or {})}
    return rf.Experiment(algorithm=algorithm, network=network, dataset=dataset, **{"steps": 60} | settings)


def test_only_the_assistants_tokens_are_learned():
    messages = [
        user("a"),
        assistant("b") | {"weight": 0},
        user("?"),
        assistant("c"),
        user("b"),
        assistant("a"),
        user("c"),
    ]
    tokens, valid = tokens_of(messages, ChatFormat(tiny_tokenizer(chat=True), None, []))
    prompt = [USER, A, END, MODEL, B, END, USER, QUESTION, END, MODEL]
    assert tokens.tolist() == [*prompt, C, END, USER, B, END, MODEL, A, END]
    assert valid.nonzero()[0].tolist() == [10, 11, 16, 17]
    tokens, valid = tokens_of(messages[2:], ChatFormat(tiny_tokenizer(chat=False), None, []))
    assert (tokens.tolist(), valid.tolist()) == ([QUESTION, C, END, B, A, END], [0, 1, 1, 0, 1, 1])


def test_an_answer_that_was_cut_is_learned_without_an_end():
    messages = [user("a"), assistant("b") | {"is_cut": True}, user("?"), assistant("") | {"is_cut": True}]
    tokens, valid = tokens_of(messages, ChatFormat(tiny_tokenizer(chat=True), None, []))
    assert (tokens[:6].tolist(), valid.nonzero()[0].tolist()) == ([USER, A, END, MODEL, B, END], [4])


def test_the_loss_is_the_mean_over_the_assistants_tokens_as_transformers_has_it(llama):
    import transformers

    rows = [{"prompt": "a", "completion": "bc"}, {"prompt": [user("??")], "completion": [assistant("a")]}]
    own = {"microbatch_size": 1, "rollout_length": 1}
    run = rf.train(cloning(llama, written(rows), own, {"temperature": 2}, steps=1))
    tokens = torch.tensor([[USER, A, END, MODEL, B, C, END], [USER, QUESTION, QUESTION, END, MODEL, A, END]])
    labels = torch.tensor([[-100] * 4 + [B, C, END], [-100] * 5 + [A, END]])
    wanted = transformers.AutoModelForCausalLM.from_pretrained(llama)(tokens, labels=labels).loss
    assert run.metrics[0]["loss"] == pytest.approx(wanted.item(), abs=1e-5)
    assert run.metrics[0]["passes"] == 1


@pytest.mark.parametrize(("algorithm", "rank"), [("grpo", 8), ("ppo", None)])
def test_a_clone_plays_the_task_and_is_the_start_and_the_reference_of_the_next_run(llama, algorithm, rank):
    clone = rf.train(cloning(llama, written(PASSWORDS), None, {"lora_rank": rank}, env=Password, steps=150))
    assert clone.evaluate(4).mean_return == 1
    own = {"name": algorithm, "learning_rate": 1e-2}
    experiment = rf.Experiment(env=rf.Prompts(["a", "?"], by_place), algorithm=own, init_from=clone.path, steps=96)
    with rf.Trainer(experiment) as trainer:
        assert same_weights(trainer.policies["default"], clone.policy())
        trainer.train(until=32)
    resumed = rf.resume(trainer.run_dir)
    first, *_, last = (row["kl_from_start"] for row in resumed.metrics)
    assert abs(first) < 1e-5 < abs(last)
    assert same_weights(resumed.policy(), rf.train(experiment).policy())
    assert resumed.experiment.network.language_model.max_new_tokens == 3
    cooler = rf.train(experiment, network={"language_model": {"top_p": 0.9}}, steps=1).experiment.network.language_model
    assert (cooler.name, cooler.top_p, cooler.max_new_tokens) == (llama, 0.9, 3)
    with pytest.raises(rf.SettingsError, match=f"lora_rank is {rank} in that policy, but 3 here"):
        rf.train(talking(llama, init_from=clone.path, language_model={"lora_rank": 3}))


def test_an_adapter_of_peft_is_trained_on_without_merging(llama):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(llama)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))
    adapted.save_pretrained("adapter")
    tokens = torch.tensor([[A, B]])
    with rf.Trainer(talking(llama, language_model={"adapter": "adapter"})) as trainer:
        assert torch.equal(trainer.policies["default"].model(tokens).logits, adapted(tokens).logits)
        trainer.train()
    run = rf.Run(trainer.run_dir)
    assert abs(run.metrics[0]["kl_from_start"]) < 1e-5 < abs(run.metrics[-1]["kl_from_start"])
    assert all("lora_" in name or name == "base_checksum" for name in run.policy().snapshot())
    rf.export(run.path, "out")
    with pytest.raises(rf.SettingsError, match="no folder with an adapter_model"):
        rf.train(talking(llama, language_model={"adapter": "out"}))


def test_cloning_resumes_with_the_same_bits_unless_its_data_has_changed(llama):
    rows = [{"prompt": "a" * length, "completion": "b" * length} for length in range(1, 12)]
    experiment = cloning(llama, written(rows), steps=30)
    with rf.Trainer(experiment) as trainer:
        trainer.train(until=10)
    resumed = rf.resume(trainer.run_dir)
    assert same_weights(resumed.policy(), rf.train(experiment).policy())
    assert resumed.metrics[-1]["validation_loss"] < 1
    written(rows[1:])
    with pytest.raises(rf.CheckpointError, match="conversations in `dataset` has changed"):
        rf.resume(trainer.run_dir, steps=40)


def test_the_best_of_recorded_conversations_can_be_cloned(llama):
    prompts = ["?" * length for length in range(1, 21)]
    run = rf.train(talking(llama, rf.Prompts(prompts, count_a), steps=8))
    (path,) = run.record("played.jsonl", 60, explore=True)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert sorted(row["messages"][0]["content"] for row in rows) == sorted(prompts * 3)
    assert [row["return"] for row in rows] == [row["messages"][1]["content"].count("a") for row in rows]
    assert 0 < sum("is_cut" in row["messages"][1] for row in rows) < 60
    best = cloning(llama, {"path": path, "min_return": 1})
    assert len(Conversations.read(best.dataset, 0).recorded) == sum(row["return"] >= 1 for row in rows) < 60
    assert "a" in rf.train(best).policy().actor().act("??")
    for out, message in [(path, "exists"), ("folder", r"should end in \.jsonl")]:
        with pytest.raises(rf.SettingsError, match=message):
            run.record(out)


def test_a_table_or_a_hugging_face_dataset_holds_conversations_and_equal_prompts_are_held_out_together(llama):
    import datasets

    Path("data.csv").write_text("question,answer\n" + "".join(f"{'a' * (row // 3 + 1)},b\n" for row in range(30)))
    table = {"path": "data.csv", "observation": "question", "action": "answer", "validation": 0.2}
    with rf.Trainer(cloning(llama, table)) as trainer:
        _, training, held_out = Conversations.read(trainer.experiment.dataset, 0).load(trainer.policies)
    assert (len(training), len(held_out), len(np.unique(held_out // 3))) == (24, 6, 2)
    report = rf.check(cloning(llama, datasets.Dataset.from_list(PASSWORDS)))
    assert report.description[0] == "2 conversations, of which 0 are held out, with 8 tokens to learn"


@pytest.mark.parametrize(
    ("rows", "dataset", "message"),
    [
        ([{"messages": [user("a"), {"role": "bot", "content": "b"}]}], {}, "conversation 1 has the unknown role 'bot'"),
        ([*PASSWORDS, {"messages": [user("a")]}], {}, "conversation 3 should have a prompt, and then a message"),
        ([{"prompt": "a", "answer": "b"}], {}, "lacks `completion`.*dataset.action"),
        ([{"question": "a"}] * 2, {}, "needs the column `messages` or `prompt`.*dataset.observation"),
        (PASSWORDS, {"min_return": 1}, "has no number as its `return`"),
        (PASSWORDS, {"one_step": True}, "one_step: does not apply to conversations"),
    ],
)
def test_bad_conversations_are_named_before_the_model_is_loaded(rows, dataset, message):
    with pytest.raises(rf.ReinforgeError, match=message):
        rf.train(cloning("no/model", {"path": written(rows)} | dataset))


def test_what_cloning_cannot_do_is_refused(llama):
    with pytest.raises(rf.DatasetError, match="conversation 1 has 12 tokens, but the model's max_context is 10"):
        rf.train(cloning(llama, written(PASSWORDS), None, {"max_context": 10}))
    with pytest.raises(rf.SettingsError, match="evaluation: needs `env`"):
        cloning(llama, "data.jsonl", evaluation={})
    with pytest.raises(rf.SettingsError, match=r"are for a network.language_model"):
        rf.train(algorithm="bc", dataset="data.jsonl")


def test_the_example_of_sums_goes_through_both_stages():
    stand_ins_for_the_hub()
    run = sums.improve(sums.clone(".", steps=1), ".", steps=32)
    assert (run.metrics[-1]["steps"], sums.accuracy(run, 2)) == (32, 0)


def test_a_model_that_is_loaded_beside_a_simulated_gpu_has_its_rotary_frequencies(llama):
    with simulated_gpu():
        model = load_model("AutoModelForCausalLM", llama, "network.language_model", trust_code=False)
    assert model.model.rotary_emb.inv_freq[::2].tolist() == pytest.approx([1, 0.1, 0.01, 0.001])


def test_cloning_and_what_follows_it_run_on_a_simulated_gpu(llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    with simulated_gpu():
        clone = rf.train(cloning(llama, written(PASSWORDS), None, {"lora_rank": 2}, steps=2, device="cuda"))
        sampling = {"language_model": {"top_p": 0.9, "stop": "?"}}
        run = rf.train(Password, "ppo", init_from=clone.path, network=sampling, num_envs=4, steps=8, device="cuda")
        assert rf.resume(run.path, steps=16).metrics[-1]["kl_from_start"] > 0
