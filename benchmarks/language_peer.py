"""Trains with TRL's GRPO, in the peers' environment. language.py sends the settings of Reinforge's preset."""

import json
import sys
import time
from pathlib import Path

import datasets
import peft
import transformers
import trl


def main():
    job = json.load(sys.stdin)
    model, algorithm, out = job["network"]["language_model"], job["algorithm"], Path(job["out"])
    classifier = transformers.pipeline("text-classification", job["classifier"], top_k=None, batch_size=job["num_envs"])

    def positive(prompts, completions, **_):
        scores = classifier(list(map(str.__add__, prompts, completions)))
        return [next(it["score"] for it in own if it["label"] == "POSITIVE") for own in scores]

    config = trl.GRPOConfig(
        out / "run",
        seed=job["seed"],
        max_steps=job["steps"] // job["num_envs"],
        per_device_train_batch_size=job["num_envs"],
        num_generations=algorithm["group_size"],
        max_completion_length=model["max_new_tokens"],
        learning_rate=algorithm["learning_rate"]["start"],
        beta=algorithm["kl_coef"],
        scale_rewards="none",
        loss_type="dapo",
        # These are its fastest settings in float32.
        gradient_checkpointing=False,
        disable_dropout=True,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        logging_steps=2,
    )
    rank = model["lora_rank"]
    trainer = trl.GRPOTrainer(
        model["name"],
        positive,
        config,
        datasets.Dataset.from_dict({"prompt": job["prompts"]}),
        peft_config=peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    began = time.perf_counter()
    trainer.train()
    (out / "seconds").write_text(str(time.perf_counter() - began))
    trainer.model.merge_and_unload().save_pretrained(out / "model")


if __name__ == "__main__":
    main()
