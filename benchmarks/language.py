"""Trains distilgpt2 to continue reviews positively, with GRPO, PPO or TRL's GRPO, and judges the result.

Every model is written to a folder and judged by Transformers alone, on prompts that it was not trained on.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

import torch
import transformers

import reinforge as rf
from reinforge.presets.reviews import CLASSIFIER, reviews

PEER = Path(__file__).with_name("language_peer.py")
SAMPLES_OF_EACH_PROMPT = 5


def ours(name, seed, folder):
    with rf.Trainer(rf.preset(f"{name}-reviews", seed=seed, run_dir=folder / "run", log_level="error")) as trainer:
        began = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - began
    rf.export(trainer.run_dir, folder / "model")
    return seconds


def trl(python, seed, folder):
    settings = rf.preset("grpo-reviews", seed=seed).model_dump(mode="json")
    job = settings | {"prompts": reviews().prompts, "classifier": CLASSIFIER, "out": str(folder)}
    subprocess.run([python, PEER], input=json.dumps(job), text=True, check=True, stdout=sys.stderr)
    return float((folder / "seconds").read_text())


@torch.no_grad()
def judge(folder, start, tokens):
    """Returns the figures and some samples. Text that only repeats itself has few distinct pairs of words."""
    model, base = (transformers.AutoModelForCausalLM.from_pretrained(it) for it in (folder, start))
    tokenizer, env = transformers.AutoTokenizer.from_pretrained(start), reviews(held_out=True)
    prompts, completions, divergences, end = [], [], [], tokenizer.eos_token_id
    torch.manual_seed(0)
    # Prompts of one length go together, and then need no padding.
    for _, alike in groupby(env.prompts, lambda it: len(tokenizer.encode(it))):
        batch = list(alike) * SAMPLES_OF_EACH_PROMPT
        inputs = tokenizer(batch, return_tensors="pt")
        whole = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=tokens, pad_token_id=end)
        written = whole[:, inputs["input_ids"].shape[1] :]
        own, other = (
            it(whole, attention_mask=torch.ones_like(whole)).logits[:, -written.shape[1] - 1 : -1].log_softmax(-1)
            for it in (model, base)
        )
        is_written = (written == end).cumsum(1) - (written == end).long() == 0
        divergences += ((own.exp() * (own - other)).sum(-1) * is_written).sum(1).tolist()
        prompts += batch
        completions += tokenizer.batch_decode(written, skip_special_tokens=True)
    pairs = [pair for it in completions for pair in zip(it.split(), it.split()[1:], strict=False)]
    texts = list(map(str.__add__, prompts, completions))
    scores = transformers.pipeline("text-classification", CLASSIFIER, top_k=None)(texts)
    figures = {
        "reward": sum(score["score"] for own in scores for score in own if score["label"] == "POSITIVE") / len(texts),
        "KL divergence": sum(divergences) / len(prompts),
        "distinct word pairs": len(set(pairs)) / len(pairs),
        "words": sum(len(it.split()) for it in completions) / len(prompts),
    }
    return figures, texts[:: len(prompts) // 5]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=["untrained", "grpo", "ppo", "trl"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peer", default=".venv-peers/bin/python", help="a Python that has TRL")
    options, model = parser.parse_args(), rf.preset("grpo-reviews").network.language_model
    with tempfile.TemporaryDirectory() as name:
        folder, trained, seconds = Path(name), Path(name, "model"), 0
        if options.trainer == "untrained":
            trained = model.name
        elif options.trainer == "trl":
            seconds = trl(options.peer, options.seed, folder)
        else:
            seconds = ours(options.trainer, options.seed, folder)
        figures, samples = judge(trained, model.name, model.max_new_tokens)
    print(", ".join(f"{name} {it:.3f}" for name, it in figures.items()) + f", {seconds:.0f} s of training")
    print(*map(repr, samples), sep="\n")


if __name__ == "__main__":
    main()
