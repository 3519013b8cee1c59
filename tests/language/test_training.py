"""Runs with a language model."""

import json
import os
import random
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient

import reinforge as rf
from examples import guessing
from reinforge.http.messages import Limits
from reinforge.language.pretrained import load_model
from reinforge.tools.deploy.server import create_app
from tests.language_toys import (
    AB,
    END,
    TEXT,
    A,
    B,
    Chatter,
    Password,
    count_a,
    stand_ins_for_the_hub,
    talking,
    tiny_model,
)
from tests.simulated_gpu import backward_on_another_thread
from tests.support import ENVIRONMENT, command, same_weights, watch_tables

pytestmark = [pytest.mark.xdist_group("language"), pytest.mark.slow]


@pytest.mark.parametrize("algorithm", [{"name": "grpo", "group_size": 8}, {"name": "ppo"}], ids=["grpo", "ppo"])
def test_it_learns_a_task_of_two_turns(llama, algorithm):
    def answers(policy):
        actor = policy.actor(batch=2)
        return actor.act(["a", "b"]) + actor.act(["?", "?"])

    own, right = {"learning_rate": 2e-3, "kl_coef": 0.05, "minibatch_size": 64, "microbatch_size": 64}, list("ccab")
    experiment = talking(llama, Password, algorithm | own, {"max_new_tokens": 1}, num_envs=64, steps=20_000)
    with rf.Trainer(experiment) as trainer:
        assert trainer.iterate()["episode_return"] < 0.25
        while trainer.steps < experiment.steps and answers(trainer.policies["default"]) != right:
            trainer.iterate()
    assert answers(rf.load(trainer.run_dir)) == right


@pytest.mark.parametrize(
    ("kind", "algorithm", "rank"),
    [("llama", "grpo", None), ("gpt2", "grpo", 4), ("gpt2", "ppo", None), ("llama", "ppo", 4)],
)
def test_the_ratio_is_1_at_each_first_update_across_turns_and_padding(request, kind, algorithm, rank):
    own, model = (
        {"name": algorithm, "epochs": 1, "minibatch_size": 64, "clip_range": 1e-4},
        {"lora_rank": rank, "temperature": 1.5},
    )
    with rf.Trainer(talking(request.getfixturevalue(kind), Chatter, own, model, num_envs=64, steps=10**4)) as trainer:
        tables = watch_tables(trainer)
        first, second = trainer.iterate(), trainer.iterate()
    assert first["clip_fraction"] == second["clip_fraction"] == 0
    assert abs(first["kl_from_start"]) < 1e-5 < abs(second["kl_from_start"])
    completions = [it.tolist() for table in tables for it in table["completion"]]
    # There are empty completions, and some that a tokenizer would write otherwise.
    assert (
        [END] in completions
        and any((A, B) in pairwise(it) for it in completions)
        and any(AB in it for it in completions)
    )
    assert len({np.sum(tables[0]["stream"] == it) for it in tables[0]["stream"]}) == 3


@pytest.mark.parametrize(("algorithm", "rank"), [("grpo", None), ("grpo", 4), ("ppo", 4)])
def test_it_learns_unless_the_penalty_keeps_it_near_its_start(llama, algorithm, rank):
    def last(kl_coef):
        own = {"name": algorithm, "kl_coef": kl_coef, "learning_rate": 5e-3, "microbatch_size": 32}
        experiment = talking(llama, rf.Prompts(["?"], count_a), own, {"lora_rank": rank}, num_envs=32, steps=800)
        rows = rf.train(experiment).metrics[-3:]
        return [np.mean([row[name] for row in rows]) for name in ("kl_from_start", "episode_return")]

    held, free = last(10), last(1e-3)
    assert held[0] < 0.2 < 1.5 < free[0] and held[1] < 1.5 < 2.5 < free[1]


def test_a_group_starts_from_one_seed_and_each_round_from_another(llama):
    with rf.Trainer(talking(llama, algorithm={"name": "grpo", "rollout_length": 2})) as trainer:
        tables = watch_tables(trainer)
        assert trainer.iterate()["episodes"] == 16
    starts = tables[0].select(np.flatnonzero(tables[0]["step"] == 0))
    groups = [np.flatnonzero(starts["group"] == it) for it in dict.fromkeys(starts["group"])]
    assert [starts["world"][it].tolist() for it in groups] == [[0, 1], [2, 3], [4, 5], [6, 7]] * 2
    lengths = [{len(prompt) for prompt in starts["prompt"][it]} for it in groups]
    assert {len(it) for it in lengths} == {1} and len(set.union(*lengths)) > 1


def test_an_env_that_ignores_its_seed_is_refused_where_it_would_be_compared_in_groups(llama):
    class Unseeded(Chatter):
        def __init__(self, env_index):
            super().__init__()
            self.index = env_index

        def reset(self, **_):
            self.turn = 0
            return "?" * self.index, {}

    with pytest.raises(rf.EnvError, match=r"same seed gave different observations.*self.np_random, or use PPO"):
        rf.train(talking(llama, Unseeded, steps=1))
    assert rf.train(talking(llama, Unseeded, "ppo", steps=1)).metrics[-1]["episodes"] == 8


def test_a_group_shares_a_task_that_is_drawn_from_the_global_generators(llama):
    class Global(Chatter):
        def reset(self, **_):
            self.turn = 0
            return "?" * random.randrange(20) + "b" * np.random.randint(20), {}

    with rf.Trainer(talking(llama, Global)) as trainer:
        tables = watch_tables(trainer)
        trainer.iterate()
    prompts = [tuple(prompt) for prompt in tables[0]["prompt"][tables[0]["step"] == 0]]
    assert prompts[::2] == prompts[1::2]
    assert len(set(prompts)) == 4


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_answers_that_are_all_cut_off_name_the_limit(caplog, algorithm):
    model = tiny_model("model", "gpt2", eos_token_id=None)
    config = Path(model, "tokenizer_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": None}))
    rf.train(talking(model, rf.Prompts(["a"], lambda completions: [0] * len(completions)), algorithm, steps=80))
    assert "cut off at network.language_model.max_new_tokens, which is 3" in caplog.text


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_the_first_ratio_is_1_in_bfloat16_with_logits_far_from_0(algorithm, monkeypatch):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("model", "gpt2", tie_word_embeddings=False))
    with torch.no_grad():
        model.transformer.ln_f.bias[0] = 100
        model.lm_head.weight[:, 0] = -1
    model.save_pretrained("model")
    monkeypatch.setattr("reinforge.training.stages.updater.wants_bfloat16", lambda *_: True)
    own = {"name": algorithm, "epochs": 1, "minibatch_size": 64, "clip_range": 0.01}
    with backward_on_another_thread():
        first = rf.train(talking("model", Chatter, own, num_envs=64, steps=1)).metrics[0]
    assert first["clip_fraction"] == 0
    assert abs(first["kl_from_start"]) < 1e-3


def test_equal_rewards_teach_nothing_and_are_reported(llama, caplog):
    with rf.Trainer(talking(llama, rf.Prompts(["a"], lambda _, texts: [0.1] * len(texts)), steps=80)) as trainer:
        metrics = [trainer.iterate() for _ in range(10)]
    assert {(it["equal_groups"], it["policy_loss"]) for it in metrics} == {(1, 0)}
    assert "nothing to learn" in caplog.text


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_full_context_truncates_the_episode_and_is_counted(llama, algorithm):
    arguments = {"turns": 1000, "can_end": False}
    experiment = talking(llama, Chatter, algorithm, {"max_context": 24}, env_args=arguments, evaluation={"every": 1})
    with rf.Trainer(experiment) as trainer:
        tables = watch_tables(trainer)
        metrics = trainer.iterate()
    table = tables[0]
    assert metrics["info/context_full"] == metrics["evaluation_info/context_full"] == 1
    assert (table["last"].sum(), table["terminated"].sum(), table.trainable.sum()) == (8, 0, metrics["steps"])
    assert table["reward"].sum() == pytest.approx(8 * metrics["episode_return"]) != 0
    tokens = [
        len(prompt) + len(completion) for prompt, completion in zip(table["prompt"], table["completion"], strict=True)
    ]
    assert set(np.bincount(table["stream"], tokens)) <= {22, 23, 24}


def test_a_prompt_that_is_too_long_is_skipped_unless_all_are(llama):
    env = rf.Prompts(["a", "?" * 30], lambda _, texts: [-1] * len(texts))
    run = rf.train(talking(llama, env, language_model={"max_context": 20}))
    assert run.metrics[-1]["episode_return"] == -1
    with pytest.raises(rf.EnvError, match=r"in 1 of the evaluation's 2 episodes.*max_context"):
        run.evaluate()
    assert 0.2 < run.metrics[-1]["info/context_full"] < 0.8
    with pytest.raises(rf.EnvError, match="left no room for an answer"):
        rf.train(talking(llama, rf.Prompts(["?" * 30], count_a), language_model={"max_context": 20}))


@pytest.mark.parametrize(("algorithm", "rank"), [("grpo", None), ("ppo", 4)])
def test_a_resumed_run_ends_with_the_same_bits(gpt2, algorithm, rank):
    experiment = talking(gpt2, Chatter, algorithm, {"lora_rank": rank}, evaluation={"episodes": 3})
    whole = rf.train(experiment)
    with rf.Trainer(experiment) as trainer:
        trainer.train(until=20)
    resumed = rf.resume(trainer.run_dir)
    assert same_weights(whole.policy(), resumed.policy())
    assert whole.metrics[-1]["conversations"] == resumed.metrics[-1]["conversations"]


def test_workers_give_the_same_bits_with_a_reward_that_cannot_be_imported(llama):
    env = rf.Prompts(["a", "b?"], [lambda completions: [len(it) for it in completions], count_a])
    for own in (env, Chatter):
        alone, spread = (rf.train(talking(llama, own, workers=it, steps=30)) for it in (0, 2))
        assert same_weights(alone.policy(), spread.policy())


def test_a_fork_keeps_the_adapter_and_the_starting_model(llama):
    parent = rf.train(talking(llama, algorithm={"name": "ppo", "learning_rate": 1e-2}, language_model={"lora_rank": 2}))
    changes = {"algorithm": {"learning_rate": 0}, "network": {"language_model": {"max_new_tokens": 5}}}
    child = rf.fork(parent.path, steps=150, num_envs=16, **changes)
    assert same_weights(parent.policy(), child.policy())
    assert child.metrics[-1]["kl_from_start"] > 0.05 and child.policy().writer.sampling.max_new_tokens == 5
    with pytest.raises(rf.SettingsError, match="lora_rank: a fork keeps"):
        rf.fork(parent.path, steps=150, network={"language_model": {"lora_rank": 3}})


def test_a_checkpoint_with_lora_holds_only_the_adapter_and_notices_another_base():
    run = rf.train(talking(tiny_model("base"), language_model={"lora_rank": 2}))
    assert all("lora_" in it or it == "base_checksum" for it in run.policy().snapshot())
    assert run.experiment.network.language_model.name == str(Path("base").resolve())
    tiny_model("base", seed=1)
    with pytest.raises(rf.CheckpointError, match="other weights than those that the adapter was trained on"):
        run.policy()


def test_a_run_stays_with_the_commit_that_it_loaded_from_the_hub(monkeypatch):
    def publish(commit):
        tiny_model(f"cache/models--own--tiny/snapshots/{commit}", seed=int(commit[0]))
        Path("cache/models--own--tiny/refs").mkdir(exist_ok=True)
        Path("cache/models--own--tiny/refs/main").write_text(commit)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").resolve()))
    publish("1" * 40)
    run = rf.train(talking("own/tiny", language_model={"lora_rank": 2}, steps=10))
    publish("2" * 40)
    model = rf.resume(run.path, steps=40).policy().spec.network.language_model
    assert (model.name, model.revision) == ("own/tiny", "1" * 40)


@pytest.mark.parametrize("rank", [None, 4])
def test_transformers_loads_the_export_and_writes_the_same(rank):
    import transformers

    Path(llama := tiny_model("base"), "generation_config.json").write_text(
        '{"temperature": 0.7, "repetition_penalty": 9.0}'
    )
    run = rf.train(
        talking(llama, algorithm={"name": "grpo", "learning_rate": 1e-2}, language_model={"lora_rank": rank})
    )
    assert command("export", run.path, "out").returncode == 0
    model, tokenizer = (
        it.from_pretrained("out") for it in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "b?"}], add_generation_prompt=True, return_tensors="pt"
    )
    (actor := run.policy().actor()).act("b?")
    assert model.generate(**inputs)[0].tolist() == actor.state["tokens"].tolist()
    base = transformers.AutoModelForCausalLM.from_pretrained(llama)
    assert not torch.allclose(model(**inputs).logits, base(**inputs).logits, atol=0.01)
    with pytest.raises(rf.SettingsError, match="not an empty folder"):
        rf.export(run.path, "out")
    with pytest.raises(rf.SettingsError, match="exported as a folder"):
        rf.export(run.path, "out.c")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_export_holds_the_system_prompt(request, kind):
    import transformers

    run = rf.train(talking(request.getfixturevalue(kind), language_model={"system_prompt": 'cb"\n\\é?c'}, steps=8))
    rf.export(run.path, "out")
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    for messages in (
        [{"role": "user", "content": "b?"}],
        [{"role": "system", "content": "a"}, {"role": "user", "content": "b?"}],
    ):
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        actor = run.policy().actor()
        actor.act(messages)
        assert model.generate(**inputs)[0].tolist() == actor.state["tokens"].tolist()


def test_the_server_answers_single_texts_and_conversations(llama):
    policy = rf.train(talking(llama)).policy()
    actor = policy.actor()
    with TestClient(create_app(policy, Limits(10**6, 10, 60)), base_url="http://127.0.0.1") as client:
        episode = client.post("/episodes").json()
        answers = [client.post("/act", json=episode | {"observation": it}).json()["action"] for it in ("a", "b?")]
        assert answers == [actor.act("a"), actor.act("b?")]
        assert client.post("/act/batch", json=[{"observation": "a"}] * 2).json() == [{"action": answers[0]}] * 2
        assert [client.post("/act", json={"observation": it}).status_code for it in (1, "?" * 300)] == [422, 422]


def test_the_report_shows_conversations_as_text(llama):
    run = rf.train(talking(llama, rf.Prompts(["<script>alert(1)</script>"], count_a)))
    assert command("report", run.path, "--out", "report.html").returncode == 0
    page = Path("report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;alert(1)&lt;/script&gt;<b>" in page and "<script" not in page


def test_the_presets_and_the_example_start_training():
    stand_ins_for_the_hub()
    runs = [rf.train(rf.preset(f"{name}-reviews", steps=64)) for name in ("grpo", "ppo")] + [guessing.train(steps=64)]
    assert [run.metrics[0]["grad_norm"] > 0 for run in runs] == [True, True, True]
    assert runs[2].metrics[0]["episode_return"] == -3


def test_check_describes_the_model_and_plays_the_env(llama):
    done = command("check", "tests.language_toys:Password", "--steps", 5, f"network.language_model={llama}")
    assert (done.returncode, "chat template: yes" in done.stdout) == (0, True), done.stderr


def test_a_models_own_code_runs_only_when_trusted():
    config = json.loads((path := Path(tiny_model("model"), "config.json")).read_text())
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    path.write_text(json.dumps(config | own))
    Path("model/own.py").write_text("open('ran', 'w').close()")
    with pytest.raises(rf.SettingsError, match="code of its own, which runs only with"):
        rf.train(talking("model"))
    assert not Path("ran").exists()
    run = rf.train(talking(tiny_model("plain"), language_model={"trust_code": True}))
    with pytest.raises(rf.CheckpointError, match="Pass trust_code=True"):
        rf.load(run.path)


def test_an_adapter_and_a_model_without_its_head_or_its_tokenizer_are_refused(llama):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    model.base_model.save_pretrained("headless")
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained("adapter")
    for file in Path(tiny_model("bare", "gpt2")).glob("tokenizer*"):
        file.unlink()
    causes = {"headless": "no weights for lm_head", "adapter": "holds an adapter", "bare": "has no tokenizer"}
    for folder, message in causes.items():
        with pytest.raises(rf.SettingsError, match=message):
            rf.Trainer(talking(folder))


def test_a_whole_model_still_acts_when_its_base_has_changed_but_does_not_resume():
    run = rf.train(talking(tiny_model("base"), steps=10))
    answer = run.policy().actor().decide("a")
    tiny_model("base", seed=1)
    assert run.policy().actor().decide("a") == answer
    with pytest.raises(rf.CheckpointError, match="the KL penalty has no reference"):
        rf.resume(run.path, steps=50)


def test_no_kernels_come_from_the_hub(llama):
    assert not load_model("AutoModelForCausalLM", llama, "model", trust_code=False).use_kernels


def test_pickled_weights_are_not_read():
    Path(tiny_model("model"), "model.safetensors").rename("model/pytorch_model.bin")
    with pytest.raises(rf.SettingsError, match=r"cannot load model from the folder.*safetensors"):
        rf.train(talking("model"))


class Pictured(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), TEXT


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": "dqn"}, "DQN cannot train a language model"),
        ({"algorithm": "appo"}, "APPO cannot train a language model"),
        ({"algorithm": {"name": "ppo", "entropy_coef": 0.1}}, "algorithm.entropy_coef: does not apply"),
        ({"algorithm": {"name": "ppo", "scale_rewards": True}}, "algorithm.scale_rewards: does not apply"),
        ({"algorithm": {"name": "grpo", "curiosity": "rnd"}}, "algorithm.curiosity: does not apply"),
        ({"num_envs": 6, "workers": 2}, "num_envs: should be a multiple of 4"),
        ({"engine": "captured"}, "always runs eagerly"),
        ({"connectors": ["clip_reward"]}, "connectors: does not apply"),
        ({"language_model": {"max_context": 999}}, "takes only 256 tokens"),
        ({"language_model": {"max_new_tokens": 256}}, "leaves no room for a prompt"),
        ({"language_model": {"name": "nobody/nothing"}}, "cannot load nobody/nothing from the Hugging Face hub"),
        ({"env": "CartPole-v1"}, "needs Text actions"),
        ({"env": Pictured}, "observations should be a Text too"),
        ({"env": lambda: gym.vector.AsyncVectorEnv([Password]), "num_envs": None}, "needs a plain Gymnasium env"),
    ],
)
def test_what_does_not_fit_a_language_model_is_refused_at_the_start(llama, changes, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Trainer(talking(llama, **changes))


@pytest.mark.parametrize(
    ("env", "algorithm", "message"),
    [
        (Password, "ppo", "language_model: is required"),
        ("CartPole-v1", "grpo", "GRPO trains language models"),
        ("CartPole-v1", {"name": "ppo", "kl_coef": 1}, "applies only with network.language_model"),
    ],
)
def test_what_needs_a_language_model_says_so(env, algorithm, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.train(env, algorithm)


def test_other_runs_import_nothing_from_the_extra():
    code = "import sys, reinforge as rf; rf.Trainer({'env': 'CartPole-v1'}).close(); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | ENVIRONMENT)
    assert {"torch", "transformers", "peft", "tokenizers", "huggingface_hub"} & set(done.stdout.split()) == {"torch"}
