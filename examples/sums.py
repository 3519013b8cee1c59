"""Teaches a small language model to do sums with a calculator: first by cloning, and then by GRPO.

The demonstrations show only two of the five ways to ask. The rewards must teach the others.
"""

import json
import random
import re
from pathlib import Path

import reinforge as rf

MODEL = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora_rank": 16, "max_new_tokens": 72}
QUESTIONS = [
    "What is {0} + {1}?",
    "What is {0} + {1} + {2}?",
    "Add {0} and {1}.",
    "Find the sum of {0}, {1} and {2}.",
    "A shop sold {0} pens in May and {1} in June. How many in all?",
]


def calculator(expression: str):
    """Adds numbers.

    Args:
        expression: Such as 1+2.
    """
    return sum(int(number) for number in expression.split("+"))


def sums(count, seed, questions=QUESTIONS):
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        question = generator.choice(questions)
        numbers = [generator.randrange(100, 100_000) for _ in range(question.count("{"))]
        prompt = [{"role": "user", "content": question.format(*numbers)}]
        rows.append({"prompt": prompt, "numbers": numbers, "answer": str(sum(numbers))})
    return rows


def correct(completions, answer):
    """The last number of the model's final message must be the sum."""
    numbers = [re.findall(r"\d+", messages[-1]["content"].replace(",", "")) for messages in completions]
    return [float(found[-1:] == [right]) for found, right in zip(numbers, answer, strict=True)]


def task(count=2000, seed=0):
    return rf.Prompts(sums(count, seed), correct, tools=[calculator], max_tool_turns=1)


def write_demonstrations(path):
    with open(path, "w", encoding="utf-8") as file:
        for row in sums(150, seed=1, questions=QUESTIONS[:2]):
            call = {"name": "calculator", "arguments": {"expression": "+".join(map(str, row["numbers"]))}}
            completion = [
                {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
                {"role": "tool", "name": "calculator", "content": row["answer"]},
                {"role": "assistant", "content": f"It is {row['answer']}."},
            ]
            print(json.dumps({"prompt": row["prompt"], "completion": completion}), file=file)


def clone(folder, seed=0, steps=16):
    path = Path(folder, "demonstrations.jsonl")
    write_demonstrations(path)
    algorithm = {"name": "bc", "minibatch_size": 8, "learning_rate": {"start": 1e-3, "end": 0}}
    settings = {"network": {"language_model": MODEL}, "dataset": path, "run_dir": Path(folder, "clone")}
    return rf.train(task, algorithm, steps=steps, seed=seed, **settings)


def improve(start, folder, seed=0, steps=256):
    algorithm = {"name": "grpo", "group_size": 4, "learning_rate": {"start": 3e-4, "end": 0}, "kl_coef": 0}
    return rf.train(task, algorithm, init_from=start.path, steps=steps, seed=seed, run_dir=Path(folder, "grpo"))


def accuracy(run, count=200):
    return run.evaluate(env=task(count, seed=2)).mean_return


if __name__ == "__main__":
    Path("sums").mkdir()
    cloned = clone("sums")
    print(f"After cloning: {accuracy(cloned):.0%} of held-out sums")
    print(f"After GRPO: {accuracy(improve(cloned, 'sums')):.0%}")
