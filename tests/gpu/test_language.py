"""A tiny language model, which is built on the spot, learns on a GPU."""

import numpy as np
import pytest
import torch

import reinforge as rf
from reinforge.language import generation
from tests.language_toys import count_a, talking, tiny_model
from tests.support import stop_halfway


@pytest.mark.parametrize(
    ("algorithm", "rank", "precision"), [("grpo", None, "bfloat16"), ("grpo", 4, "bfloat16"), ("ppo", None, "float32")]
)
def test_it_learns_and_resumes_and_answers_on_either_device(algorithm, rank, precision, device):
    if not generation._has_bfloat16(torch.device(device)):
        precision = "float32"
    own = {"name": algorithm, "kl_coef": 1e-3, "learning_rate": 5e-3, "microbatch_size": 32}
    env = rf.Prompts(["?", "b?"], count_a)
    settings = {"num_envs": 32, "steps": 1280, "device": device, "precision": precision}
    run = rf.resume(stop_halfway(talking(tiny_model("model"), env, own, {"lora_rank": rank}, **settings)), env=env)
    assert np.mean([row["episode_return"] for row in run.metrics[-3:]]) > 2.5
    assert rf.Run(run.path, env).evaluate(device=device).mean_return == 3
    assert run.policy().actor().act("?") == run.policy().to(device).actor().act("?")
