"""Generation: what is sampled, where it stops, and what is read only once."""

import math

import numpy as np
import pytest
import torch

import reinforge as rf
from reinforge.capture import Noise
from reinforge.language import generation
from reinforge.language.chat import ChatFormat
from reinforge.language.reading import Layers
from reinforge.policy.networks.language_model import LanguageModel
from tests.language_toys import (
    END,
    ROLES,
    A,
    B,
    C,
    Chatter,
    byte_model,
    byte_tokenizer,
    count_a,
    talking,
    tiny_model,
)
from tests.support import watch_tables

pytestmark = pytest.mark.xdist_group("language")

FIRST_UPDATE = {"name": "grpo", "minibatch_size": 64, "clip_range": 1e-4}


def policy_of(model, **settings):
    with rf.Trainer(talking(model, language_model=settings)) as trainer:
        return trainer.policies["default"]


def test_top_p_samples_the_nucleus_and_gives_its_probabilities():
    logits = torch.tensor([0.05, 0.5, 0.15, 0.3]).log().expand(20_000, 4)
    tokens, log_probs, sizes = generation.choose(logits, 0.7, Noise(0))
    assert np.bincount(tokens) / len(tokens) == pytest.approx([0, 0.625, 0, 0.375], abs=0.01)
    assert log_probs[tokens == 3] == pytest.approx(math.log(0.375))
    assert set(sizes.tolist()) == {2}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_the_loss_sees_the_nucleus_that_was_sampled_from(llama, name):
    own = FIRST_UPDATE | {"name": name, "epochs": 1}
    with rf.Trainer(talking(llama, Chatter, own, {"top_p": 0.6, "temperature": 0.7}, num_envs=32)) as trainer:
        tables = watch_tables(trainer)
        assert [trainer.iterate()["clip_fraction"] for _ in range(2)] == [0, 0]
    assert 1 < np.concatenate(tables[0]["nucleus"]).mean() < 4


def test_a_stop_string_ends_the_turn_also_within_a_token(llama):
    writer = policy_of(llama, stop=["ca", "?"], max_new_tokens=30).writer
    completions = writer.complete([[A]] * 300, Noise(0))
    replies = [writer.reply(own) for own in completions]
    assert all("ca" not in reply[:-1] and "?" not in reply[:-1] for reply in replies)
    stopped = [reply for reply in replies if reply.tokens[-1] != END and len(reply.tokens) < 30]
    assert {writer.chat.decode(reply.tokens[-1:]) for reply in stopped} == {"a", "ab", "?"}
    assert all(reply.endswith(("ca", "?")) for reply in stopped)


def test_the_template_gets_its_arguments_in_training_and_in_the_export():
    import transformers

    template = "{{ 'quick' if thinking is false else 'slow' }}" + ROLES
    tokenizer = byte_tokenizer(template)
    assert tokenizer.decode(ChatFormat(tokenizer, None, [], {"thinking": False}).prompt([], "a")).startswith("quick")
    run = rf.train(talking(byte_model("model", template), language_model={"chat_template_args": {"thinking": False}}))
    rf.export(run.path, "out")
    exported = transformers.AutoTokenizer.from_pretrained("out")
    assert exported.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False).startswith("quick")


@pytest.fixture
def tokens_read(monkeypatch):
    """Has the shape of each input to the model's layers."""
    shapes = []
    after = Layers.after

    def counted(self, cache, tokens, is_token):
        shapes.append(tuple(tokens.shape))
        return after(self, cache, tokens, is_token)

    monkeypatch.setattr(Layers, "after", counted)
    return shapes


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_what_contexts_share_and_what_an_earlier_turn_has_read_is_not_read_again(request, kind, tokens_read):
    policy = policy_of(request.getfixturevalue(kind), max_new_tokens=1)
    start = [A, B, C] * 10
    contexts = [[*start, A, A], [*start, B], [*start, A, A]]
    tokens_read.clear()
    first = policy.writer.complete(contexts, None, [])
    contexts = [[*old, *own.tokens, *new] for old, own, new in zip(contexts, first, ([C], [A, B, B], [B]), strict=True)]
    second = policy.writer.complete(contexts, None, [own.past for own in first])
    assert tokens_read == [(1, 30), (2, 2), (3, 4)]
    for context, own in zip(contexts, second, strict=True):
        wanted = policy.model(torch.tensor([context])).logits[0, -1].log_softmax(0).max()
        assert own.log_probs[0] == pytest.approx(wanted.item(), abs=1e-5)


def test_rows_that_have_finished_leave_the_batch(llama, tokens_read):
    writer = policy_of(llama, max_new_tokens=20).writer
    tokens_read.clear()
    completions = writer.complete([[A]] * 50, Noise(0))
    assert sum(rows for rows, _ in tokens_read[1:]) == sum(len(own.tokens) - 1 for own in completions)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_shared_prompts_give_the_gradient_of_whole_sequences(request, kind, tokens_read):
    policy = policy_of(request.getfixturevalue(kind))
    model = policy.writer.model
    start = [A, B, C] * 10
    tokens = torch.tensor([[*start, A, B, C, A], [*start, A, C, C, 0], [*start, B, B, A, 0]])
    wanted = torch.zeros(3, 34, dtype=torch.bool)
    wanted[0, [30, 31, 33]] = wanted[1, 30] = wanted[2, [31, 32]] = True
    tokens_read.clear()
    found = []
    for hidden in (model.hidden(tokens, wanted), policy.model.base_model(tokens)[0][wanted]):
        loss = hidden.sin().sum()
        gradients = torch.autograd.grad(loss, list(policy.model.base_model.parameters()))
        found.append(torch.cat([hidden.flatten(), *map(torch.flatten, gradients)]).detach())
    assert tokens_read == [(1, 30), (2, 2), (3, 3)]
    assert found[0] == pytest.approx(found[1], abs=1e-3)


@pytest.mark.slow
def test_a_sliding_window_is_read_anew_in_each_turn():
    model = tiny_model("model", "mistral", sliding_window=4)
    with rf.Trainer(talking(model, Chatter, FIRST_UPDATE, num_envs=32)) as trainer:
        assert not trainer.policies["default"].writer.model.layers.continues
        assert trainer.iterate()["clip_fraction"] == 0


@pytest.mark.slow
def test_looking_at_tokens_in_blocks_as_on_a_gpu_gives_the_same_turns(llama, monkeypatch):
    writer = policy_of(llama, max_new_tokens=11, stop=["?"]).writer
    contexts = [[A], [B, C], [C, C, A], [B], [A, B, A, B], [C]]
    each_token = writer.complete(contexts, None, [])
    monkeypatch.setattr(generation, "_is_gpu", lambda _: True)
    monkeypatch.setattr(generation, "_has_bfloat16", lambda _: False)
    for one, other in zip(each_token, writer.complete(contexts, None, []), strict=True):
        assert one.tokens.tolist() == other.tokens.tolist()
        assert torch.allclose(one.past[0], other.past[0], atol=1e-5)
    experiment = talking(llama, Chatter, FIRST_UPDATE, {"max_new_tokens": 11}, num_envs=32, steps=1)
    assert rf.train(experiment).metrics[0]["clip_fraction"] == 0


@pytest.mark.parametrize(("kind", "waits_at_each_token"), [("llama", False), ("gpt2", False), ("bloom", True)])
def test_writing_on_a_gpu_does_not_wait_at_each_token_unless_the_model_needs_the_plain_mask(
    kind, waits_at_each_token, monkeypatch
):
    model = policy_of(tiny_model("model", kind)).writer.model
    contexts = [[A], [B, C, A]]

    def written(count):
        completions = generation.generate(model, contexts, LanguageModel(max_new_tokens=count), lambda _: False, None)
        return [own.tokens.tolist() for own in completions]

    def waits(count):
        with torch.profiler.profile() as profile:
            written(count)
        return sum(event.name == "aten::item" for event in profile.events())

    on_cpu = written(8)
    monkeypatch.setattr(generation, "_is_gpu", lambda _: True)
    assert written(8) == on_cpu
    assert model.layers.takes_finished_mask is not waits_at_each_token
    assert waits_at_each_token or waits(8) == waits(2)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [None, 4])
def test_sampling_in_bfloat16_as_on_a_gpu_is_near_the_loss_and_leaves_the_weights(llama, monkeypatch, rank):
    monkeypatch.setattr(generation, "_has_bfloat16", lambda _: True)
    with rf.Trainer(talking(llama, Chatter, FIRST_UPDATE, {"lora_rank": rank}, num_envs=32)) as trainer:
        metrics = trainer.iterate()
        assert {own.dtype for own in trainer.policies["default"].parameters()} == {torch.float32}
    assert metrics["clip_fraction"] > 0.5 and metrics["kl"] < 1e-3


def test_an_actors_temperature_lies_between_greedy_and_more_than_sampling(llama):
    policy = policy_of(llama, max_new_tokens=1)
    actors = [policy.actor(batch=300, temperature=own, seed=0) for own in (0, 1, 50)]
    greedy, plain, hot = (actor.decide(["a"] * 300) for actor in actors)
    assert len(set(greedy.action)) == 1
    assert plain.action == policy.actor(explore=True, batch=300, seed=0).act(["a"] * 300)
    assert hot.log_prob == pytest.approx(-math.log(9), abs=0.1)


def test_progress_is_in_tokens_a_second(llama, caplog):
    row = rf.train(talking(llama, rf.Prompts(["a"], count_a), steps=8)).metrics[0]
    assert row["tokens_per_second"] / row["steps_per_second"] == pytest.approx(row["completion_tokens"])
    assert "tokens/s" in caplog.text


def test_the_means_of_a_row_do_not_favour_the_long_episodes_of_the_round_before(llama):
    class Alternating(Chatter):
        def __init__(self, env_index):
            super().__init__(turns=1 + env_index % 2, can_end=False)

    with rf.Trainer(talking(llama, Alternating, "ppo", num_envs=40, steps=120)) as trainer:
        trainer.train()
    assert [row["episode_length"] for row in rf.Run(trainer.run_dir).metrics] == [1.5, 1.5]
