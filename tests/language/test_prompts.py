"""Tasks of one turn, their files and their rewards."""

import json
from datetime import datetime
from pathlib import Path

import pytest
import torch

import reinforge as rf
from reinforge.envs import EnvSource
from tests.language_toys import END, MODEL, USER, A, B, count_a, talking, tiny_classifier, tiny_model
from tests.support import watch_tables

pytestmark = pytest.mark.xdist_group("language")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Café, please\r\n\r\nSay:  \r\n"),
        ("a.csv", 'id,prompt\r\n1,"Café, please"\r\n\r\n2,Say:  \r\n'),
        ("a.jsonl", '{"prompt": "Café, please", "id": 1}\n\n"Say:  "'),
        ("a.json", '["Café, please", {"prompt": "Say:  "}]'),
    ],
)
def test_prompts_come_from_a_file(name, content):
    Path(name).write_bytes(content.encode("utf-8-sig"))
    assert rf.Prompts(name, count_a).prompts == ["Café, please", "Say:  "]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n", "there are no prompts"),
        ("a.csv", b"id,question\n1,Why?", "no line near the top has a column named prompt"),
        ("a.jsonl", b'"a"\n{"prompt": 3}', "prompt 2 should be text or a list of messages, but is 3"),
        ("a.jsonl", b'"a"\nb', "line 2"),
        ("a.json", b'{"prompts": ["a"]}', "should hold a list"),
    ],
)
def test_a_bad_file_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(rf.SettingsError, match=message):
        rf.Prompts(name, count_a)


def test_the_reward_function_gets_a_whole_round_at_once(llama):
    calls = []

    def reward(prompts, completions):
        calls.append((prompts, completions))
        return torch.tensor([float(len(it)) for it in completions])

    run = rf.train(talking(llama, rf.Prompts(["a", "b", "c"], reward), steps=8))
    ((prompts, completions),) = calls
    assert prompts[::2] == prompts[1::2] and len(completions) == 8
    assert run.metrics[0]["episode_return"] == sum(map(len, completions)) / 8


def test_a_run_finds_its_file_and_its_function_again(llama, monkeypatch):
    Path("prompts.txt").write_text("a\nb")
    path = rf.train(talking(llama, rf.Prompts("prompts.txt", count_a))).path.resolve()
    monkeypatch.chdir(path)
    assert rf.Run(path).experiment.env_args["reward"] == "tests.language_toys:count_a"
    assert rf.Run(path).evaluate(3).lengths == [1, 1, 1]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda *_: 1 / 0, "the reward function raised ZeroDivisionError"),
        (lambda *_: [1, 1, float("nan"), *[1] * 5], "env 2, step 0: reward is nan"),
        (lambda *_: ["good"] * 8, "reward should be one number"),
        (lambda *_: [1], r"should return a list of 8 numbers, not \[1\]"),
        (lambda *_: 1.0, "should return a list of 8 numbers, not 1.0"),
    ],
)
def test_a_faulty_reward_stops_the_run_with_its_cause(llama, reward, message):
    with pytest.raises(rf.EnvError, match=message):
        rf.train(talking(llama, rf.Prompts(["a"], reward)))


def test_a_classifier_scores_the_prompt_with_its_completion(llama):
    import transformers

    folder = tiny_classifier("classifier")
    wanted = transformers.pipeline("text-classification", folder, top_k=None)("a?bb")[0]
    wanted = {it["label"]: it["score"] for it in wanted}
    for reward, label in [(folder, "POSITIVE"), ({"model": folder, "label": "NEGATIVE"}, "NEGATIVE")]:
        (env := rf.Prompts(["a?"], reward)).reset()
        assert env.step("bb")[1] == pytest.approx(wanted[label])
    with pytest.raises(rf.SettingsError, match="Did you mean 'POSITIVE'"):
        rf.Prompts(["a"], {"model": folder, "label": "POSITIV"})
    with pytest.raises(rf.SettingsError, match="has no weights for score"):
        rf.Prompts(["a"], llama)


def test_a_classifier_is_loaded_at_its_revision(monkeypatch):
    commits = "1" * 40, "2" * 40
    for commit in commits:
        kind = {"auto_class": "AutoModelForSequenceClassification", "num_labels": 1}
        tiny_model(f"cache/models--own--judge/snapshots/{commit}", seed=int(commit[0]), **kind)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").resolve()))
    rewards = [{"model": "own/judge", "revision": it} for it in commits] + [
        f"cache/models--own--judge/snapshots/{commit}"
    ]
    first, second, from_folder = (rf.Prompts(["a"], reward).step("b")[1] for reward in rewards)
    assert first != second == from_folder


def test_consecutive_seeds_show_each_prompt_once():
    env = rf.Prompts([str(number) for number in range(50)], count_a)
    for first in (0, 2**31 - 77):
        shown = [int(env.reset(seed=first + episode)[0]) for episode in range(env.episode_count)]
        assert sorted(shown) == list(range(50))
        assert max(shown[:10]) - min(shown[:10]) > 25


@pytest.mark.parametrize("seed", [0, 1])
def test_an_evaluation_asks_each_held_out_prompt_once(llama, seed):
    def is_even(completions, number):
        return [each % 2 == 0 for each in number]

    held_out = rf.Prompts([{"prompt": "a", "number": number} for number in range(50)], is_even)
    run = rf.train(talking(llama, rf.Prompts(["b"], count_a), steps=8, seed=seed, evaluation={"env": held_out}))
    assert run.metrics[-1]["evaluation_return"] == 0.5
    assert sorted(run.evaluate().returns) == [0] * 25 + [1] * 25


def from_file():
    return rf.Prompts("training.txt", count_a)


@pytest.mark.parametrize(("changed", "is_made"), [("training.txt", True), ("training.txt", False), ("test.txt", True)])
def test_a_changed_file_of_prompts_is_refused_on_resuming_but_not_in_a_fork(llama, changed, is_made):
    for name in ("training.txt", "test.txt"):
        Path(name).write_text("a\nb")
    evaluation = {"env": rf.Prompts("test.txt", count_a)}
    run = rf.train(talking(llama, from_file() if is_made else from_file, steps=8, evaluation=evaluation))
    Path(changed).write_text("a\nb\nc")
    with pytest.raises(rf.CheckpointError, match=r"file of prompts in .* has changed.*fork"):
        rf.resume(run.path, steps=16)
    assert rf.fork(run.path, steps=16).metrics[-1]["steps"] == 16


def test_prompts_have_no_video():
    with pytest.raises(rf.SettingsError, match="prompts: it takes no render_mode, so it draws no pictures"):
        EnvSource("prompts", {"prompts": ["a"], "reward": count_a, "render_mode": "rgb_array"}).make()


def test_a_reward_model_reads_the_conversation_through_its_template():
    import transformers

    folder = tiny_model("judge", auto_class="AutoModelForSequenceClassification", num_labels=1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    (env := rf.Prompts(["a"], folder)).reset()
    assert env.step("b")[1] == pytest.approx(model(torch.tensor([[USER, A, END, MODEL, B, END]])).logits.item())
    assert env.as_setting()[1]["reward"] == {"model": str(Path("judge").resolve())}


def test_other_prompts_take_the_place_of_a_runs_own(llama):
    first, second = (rf.Prompts([it], lambda prompts, _: list(map(len, prompts))) for it in ("a", "bb"))
    run = rf.train(talking(llama, first, steps=8, evaluation={"env": second}))
    assert (run.metrics[-1]["episode_return"], run.metrics[-1]["evaluation_return"]) == (1, 2)
    assert run.evaluate(env=second).mean_return == rf.Run(run.path, second).evaluate().mean_return == 2
    assert rf.fork(run.path, steps=16, env=second).metrics[-1]["episode_return"] == 2


def test_neither_a_resume_after_an_error_nor_a_fork_draws_the_first_prompts_again(llama):
    seen = []

    def reward(prompts, _):
        seen.append(tuple(prompts[:8]))
        return [1 / (len(seen) != 3)] * len(prompts)

    with pytest.raises(rf.EnvError):
        rf.train(talking(llama, rf.Prompts(["a" * it for it in range(50)], reward), steps=32, run_dir="run"))
    rf.fork(rf.resume("run").path, steps=48, num_envs=16)
    assert seen[2] == seen[3] and (len(seen), len(set(seen))) == (6, 5)


@pytest.mark.parametrize(("before", "after"), [(8, 4), (4, 8)])
def test_a_fork_to_other_envs_finishes_the_pass_even_after_a_resume(llama, before, after):
    seen = []

    def reward(prompts, _):
        seen.extend(map(len, prompts[::2]))
        return [0] * len(prompts)

    run = rf.train(talking(llama, rf.Prompts(["a" * it for it in range(1, 21)], reward), steps=16, num_envs=before))
    rf.resume(rf.fork(run.path, steps=24, num_envs=after).path, steps=40)
    assert sorted(seen) == list(range(1, 21))


@pytest.mark.parametrize("workers", [0, 2])
def test_training_goes_through_the_rows_in_shuffled_passes(llama, workers):
    env = rf.Prompts(["a" * length for length in range(1, 7)], count_a)
    with rf.Trainer(talking(llama, env, workers=workers)) as trainer:
        tables = watch_tables(trainer)
        for _ in range(3):
            trainer.iterate()
    asked = [len(prompt) - 3 for table in tables for prompt in table["prompt"][table["step"] == 0][::2]]
    assert sorted(asked[:6]) == sorted(asked[6:]) == [1, 2, 3, 4, 5, 6]
    assert asked[:6] != asked[6:]
    assert [len(set(table["group"])) for table in tables] == [4, 4, 4]


def test_a_setting_names_the_prompts_column(llama):
    import datasets

    Path("train.jsonl").write_text('{"question": "a?", "answer": "#### 7"}\n{"question": "b?", "answer": "#### 8"}')
    rows = datasets.Dataset.from_dict({"question": ["a?", "b?"], "answer": ["#### 7", "#### 8"]})

    def number(completions, answer, **_):
        return [int(text[-1]) for text in answer]

    for given in ("train.jsonl", rows):
        env = rf.Prompts(given, number, prompt_column="question")
        assert env.prompts == ["a?", "b?"]
        assert rf.train(talking(llama, env, steps=8)).evaluate().mean_return == 7.5
        with pytest.raises(rf.SettingsError, match=r"needs the column `prompt`, but has question.*prompt_column"):
            rf.Prompts(given, number)
    with pytest.raises(rf.SettingsError, match=r"has the splits train, test. Pass one"):
        rf.Prompts(datasets.DatasetDict(train=rows, test=rows), number)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": 1}, "row 2: needs the column `prompt`"),
        ({"prompt": None}, "prompt 2 should be text or a list of messages, but is None"),
        ({"prompt": [{"role": "human", "content": "a"}]}, "prompt 2 has the unknown role 'human'"),
        ({"prompt": [{"from": "human", "value": "a"}]}, "in place of a message with `role` and `content`"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Prompts([{"prompt": "a"}, row], count_a)


def year(completions, when):
    return [date.year for date in when]


def test_a_large_dataset_is_stored_beside_the_config_with_its_types(llama):
    import datasets

    rows = [
        {"prompt": [{"role": "user", "content": "a"}], "when": datetime(2000 + row % 2, 1, 1)} for row in range(200)
    ]
    run = rf.train(talking(llama, rf.Prompts(datasets.Dataset.from_list(rows), year), steps=8))
    assert (run.path / "config.yaml").stat().st_size < 3000
    assert rf.Run(run.path).evaluate(200).mean_return == 2000.5
    mixed = [{"prompt": "a", "number": [1, 2.5][row % 2]} for row in range(200)]
    assert rf.Prompts(mixed, count_a).as_setting()[1]["prompts"] == mixed


@pytest.mark.parametrize("answer", [(1, 2), [{"cell": (1, 2)}]])
def test_a_large_dataset_keeps_its_tuples(answer):
    def reward(completions, wanted):
        return [own == answer for own in wanted]

    env = rf.Prompts([{"prompt": "a", "wanted": answer}] * 101, reward)
    assert rf.evaluate(lambda prompt: "b", env, 1).returns == [1]


def test_the_pretrained_baseline_scores_what_the_model_did_before_training(llama):
    def letters(completions):
        return [sum(map(ord, text)) / 1000 for text in completions]

    env = rf.Prompts(["a" * length for length in range(1, 7)], letters)
    algorithm = {"name": "grpo", "learning_rate": 0.1}
    with rf.Trainer(talking(llama, env, algorithm, steps=32, baseline="pretrained")) as trainer:
        trainer.save()
        before = rf.Run(trainer.run_dir).evaluate().returns
        trainer.train()
    after = rf.Run(trainer.run_dir).evaluate()
    assert after.baselines["baseline"].returns == before != after.returns
    with pytest.raises(rf.SettingsError, match="baseline: `pretrained` needs a language model"):
        rf.train("CartPole-v1", baseline="pretrained", run_dir="refused")
    assert not Path("refused").exists()


def test_a_prompt_counts_once_against_a_baseline(llama):
    def even_if_short(completions, number):
        return [text == "short" and each % 2 == 0 for text, each in zip(completions, number, strict=True)]

    prompts = rf.Prompts([{"prompt": "a", "number": number} for number in range(6)], even_if_short)
    run = rf.train(talking(llama, prompts, steps=8, baseline=lambda prompt: "short"))
    verdict = json.loads((run.path / "verdict.json").read_text())
    interval = pytest.approx(run.evaluate().gains["baseline"].interval)
    assert verdict["gains"]["baseline"]["interval"] == interval
    assert run.evaluate(12).gains["baseline"].interval == interval
    assert "on 6 prompts" in verdict["sentences"][0]


def test_a_metric_that_no_answer_gives_is_no_score(llama):
    def exact(prompts, _):
        return [0.5] * len(prompts)

    run = rf.train(talking(llama, rf.Prompts(["a", "b"], [exact, count_a]), steps=8, evaluation={"metric": "exact"}))
    evaluation = run.evaluate(env_args={"reward": f"{count_a.__module__}:count_a", "reward_weights": None})
    with pytest.raises(rf.SettingsError, match="2 of 2 episodes end without 'exact'"):
        _ = evaluation.score
