"""The arithmetic of GRPO and PPO on tokens."""

import math

import numpy as np
import pytest
import torch

import reinforge as rf
from reinforge.data.table import Table, link
from reinforge.language import model
from reinforge.language.grpo import group_advantages
from reinforge.language.objective import kl_estimate
from reinforge.language.ppo import token_advantages
from reinforge.language.sequences import as_sequences, whole_episodes
from reinforge.learner import Progress
from reinforge.spaces.ragged import ragged
from tests.language_toys import END, TOKENS, A, B, C, talking
from tests.support import learner_of

pytestmark = pytest.mark.xdist_group("language")

UNIFORM = -math.log(len(TOKENS))


def rollout(*turns):
    """Each turn has an episode, a prompt, a completion with its log-probabilities, and the reward that led to it."""
    stream, prompt, completion, log_probs, reward = zip(*turns, strict=True)
    last = np.array([not it for it in completion])
    columns = {"stream": np.array(stream), "next": link(np.array(stream)), "last": last, "terminated": last.copy()}
    columns |= {"reward": np.array(reward, np.float32), "return": np.zeros(len(last)), "group": np.zeros(len(last))}
    columns["unscored"] = np.zeros(len(last), np.bool_)
    cells = {
        "prompt": (prompt, np.int64),
        "completion": (completion, np.int64),
        "token_log_probs": (log_probs, np.float32),
    }
    return Table(columns | {name: ragged(np.array(it, kind) for it in own) for name, (own, kind) in cells.items()})


def learned_from(table, experiment, prepare=lambda objective: None):
    """The metrics of one update of a model that gives every token the same probability."""
    with rf.Trainer(experiment) as trainer:
        learner = learner_of(trainer)
        with torch.no_grad():
            learner.policy.model.get_output_embeddings().weight.zero_()
            prepare(learner.objective)
        return learner.learn(table, Progress(0, 1, 0.0))


def test_an_advantage_is_the_return_less_its_groups_mean():
    returns, groups = np.array([1, 0.1, 0, 0.1, 5, 0.1]), np.array([7, 3, 7, 3, 7, 3])
    assert group_advantages(returns, groups, False).tolist() == [-1, 0, -2, 0, 3, 0]
    assert group_advantages(returns, groups, True) == pytest.approx([-0.46289, 0, -0.92578, 0, 1.38867, 0], abs=1e-5)


def test_the_estimate_of_the_divergence():
    found = kl_estimate(torch.tensor([0.5, 0.2, 0.3]).log(), torch.tensor([0.25, 0.4, 0.3]).log(), torch.zeros(3))
    assert found.tolist() == pytest.approx([0.193147, 0.306853, 0], abs=1e-6)


def test_its_expected_gradient_is_that_of_the_divergence_from_the_starting_model():
    logits, start = torch.tensor([0.8, 0.2]).log().requires_grad_(), torch.tensor([0.5, 0.5]).log()
    log_prob = logits.log_softmax(0)
    (log_prob.detach().exp() * kl_estimate(log_prob, start, log_prob - log_prob.detach())).sum().backward()
    # This is 0.8 * 0.2 * ln 4. The divergence in the other direction would give 0.3.
    assert logits.grad.tolist() == pytest.approx([0.221807, -0.221807], abs=1e-6)


def test_only_the_step_between_turns_is_discounted():
    values, lengths, rewards = np.array([1.0, 2, 3]), np.array([2, 1]), np.array([1.0, 4])
    # The TD errors are 2 - 1, 1 + 0.5 * 3 - 2 and 4 + 0.5 * 10 - 3.
    assert token_advantages(values, lengths, rewards, 10, 0.5, 0).tolist() == [1, 0.5, 6]
    assert token_advantages(values, lengths, rewards, 10, 0.5, 0.5).tolist() == [2, 2, 6]


def test_turns_are_joined_and_an_episode_that_was_lost_or_never_played_is_left_out():
    table = rollout(
        (5, [A, A], [B], [-1], 0),
        (6, [A], [C], [-9], 0),
        (5, [C], [A, END], [-2, -3], 0),
        (6, [A], [C], [-9], 0),
        (5, [B], [], [], 1),
        (7, [A], [], [], 0),
    )
    (episode,) = whole_episodes(table)
    assert {name: it[0].tolist() for name, it in as_sequences(table, [episode]).items()} == {
        "tokens": [A, A, B, C, A, END, B],
        "is_token": [True] * 7,
        "valid": [False, False, True, False, True, True, False],
        "log_prob": [0, 0, -1, 0, -2, -3, 0],
    }


def two_episodes():
    """The first has one token, whose ratio is 1.5, and earns 2. The second has the ratios 0.5, 1 and 1.1."""
    old = [UNIFORM - math.log(ratio) for ratio in (1.5, 0.5, 1, 1.1)]
    return rollout(
        (0, [A], [END], old[:1], 0),
        (1, [A], [B, END], old[1:3], 0),
        (0, [], [], [], 2),
        (1, [C, C], [A], old[3:], 0),
        (1, [], [], [], 0),
    )


@pytest.mark.parametrize("microbatch_size", [1, 2])
def test_grpo_averages_over_all_tokens_of_the_minibatch(llama, microbatch_size):
    algorithm = {"name": "grpo", "microbatch_size": microbatch_size, "kl_coef": 0}
    metrics = learned_from(two_episodes(), talking(llama, algorithm=algorithm))
    # The advantages are 1 and -1. A mean of the episodes' means would give -0.11667.
    assert metrics["loss"] == pytest.approx((-1.2 + 0.8 + 1 + 1.1) / 4)
    assert (metrics["clip_fraction"], metrics["completion_tokens"]) == pytest.approx((0.5, 4 / 3))
    sampled_entropy = math.log(9) + math.log(1.5 * 0.5 * 1.1) / 4
    assert (metrics["entropy"], metrics["completions_cut"]) == pytest.approx((sampled_entropy, 1 / 3))


def test_the_penalty_is_added_for_each_written_token(llama):
    def doubled(objective):
        objective._reference = lambda batch: {
            "result": np.full(batch["valid"].shape, UNIFORM + math.log(2), np.float32)
        }

    metrics = learned_from(two_episodes(), talking(llama, algorithm={"name": "grpo", "kl_coef": 0.5}), doubled)
    assert metrics["loss"] == pytest.approx(0.425 + 0.5 * 0.306853 * (1.5 + 0.5 + 1 + 1.1) / 4)


@pytest.mark.parametrize(("terminated", "targets"), [(True, [2, 0, 0, 0]), (False, [3.5, 0.75, 0.75, 1.5])])
def test_ppo_bootstraps_only_after_a_truncation(llama, terminated, targets):
    table = two_episodes()
    table["terminated"] &= terminated
    algorithm = {"name": "ppo", "epochs": 1, "kl_coef": 0, "gamma": 0.5, "normalize_advantages": False}
    metrics = learned_from(table, talking(llama, algorithm=algorithm), lambda it: it.value.bias.fill_(3))
    assert metrics["value_loss"] == pytest.approx(np.square(np.subtract(targets, 3)).mean())
    assert metrics["policy_loss"] == pytest.approx(
        (1.5 + 2.4 + 3 + 3.3) / 4 if terminated else (-0.6 + 1.8 + 2.25 + 1.65) / 4
    )
    assert metrics["loss"] == pytest.approx(metrics["policy_loss"] + 0.1 * metrics["value_loss"])


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_microbatches_and_chunks_of_logits_leave_the_update_as_it_is(gpt2, algorithm, monkeypatch):
    def weights(**settings):
        own = {"name": algorithm, "optimizer": "sgd", "learning_rate": 0.1} | settings
        with rf.Trainer(talking(gpt2, algorithm=own)) as trainer:
            before = torch.cat([it.flatten() for it in trainer.policies["default"].parameters()])
            trainer.iterate()
            return torch.cat([it.flatten() for it in trainer.policies["default"].parameters()]) - before

    whole = weights()
    monkeypatch.setattr(model, "MOST_LOGITS", 2 * len(TOKENS))
    assert whole.abs().max() > 1e-3
    torch.testing.assert_close(weights(microbatch_size=3), whole, atol=1e-6, rtol=1e-4)


def test_groups_with_equal_returns_are_not_read_and_leave_the_gradient_as_it_is(llama):
    def update(kl_coef):
        with rf.Trainer(talking(llama, algorithm={"name": "grpo", "kl_coef": kl_coef}, num_envs=32)) as trainer:
            return trainer.iterate()

    # At the start, the penalty has no gradient.
    skipping, whole = update(0), update(1e-9)
    assert 0 < skipping["equal_groups"] < 1
    for name in ("grad_norm", "policy_loss", "entropy"):
        assert skipping[name] == pytest.approx(whole[name], rel=1e-4)
