"""DreamerV3: its arithmetic, its replay, what it learns, and what it combines with."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import reinforge as rf
from reinforge.algorithms.dreamer import ReturnScale, divergence, lambda_returns, percentiles_of
from reinforge.algorithms.world_model.two_hot import BINS, TwoHot
from reinforge.learner.optimizers import LaProp
from reinforge.policy.networks.continuous import BoundedGaussian
from reinforge.policy.networks.world_dynamics import RecurrentModel, probabilities_of
from reinforge.policy.networks.world_layers import Widths
from tests.support import learner_of, same_weights, stop_halfway
from tests.toys import Anything, Counter, Recall, Spot, Target

SMALL = {"minibatch_size": 16, "sequence_length": 4, "imagined_starts": 2, "horizon": 2, "warmup_steps": 16}
QUICK = {"minibatch_size": 96, "sequence_length": 6, "imagined_starts": 4, "horizon": 3, "warmup_steps": 128}
QUICK |= {"learning_rate": 3e-3, "actor_rate": 0.1, "optimizer": {"name": "laprop", "warmup": 20}}


def dreaming(env, algorithm=None, **settings):
    algorithm = {"name": "dreamer", "steps_per_update": 8} | SMALL | (algorithm or {})
    return rf.Experiment(env=env, algorithm=algorithm, **{"num_envs": 2, "steps": 64} | settings)


def test_two_hot_puts_a_target_on_its_two_bins_and_reads_it_back():
    head = TwoHot(Widths.of("1m"), 1)
    assert head.mean(head(torch.randn(3, 640))).tolist() == [0, 0, 0]
    # The first bins are at 0, 0.17056 and 0.37021.
    targets = torch.tensor([0, 0.1, -0.2, 1234.5, -1e12])
    log_probs = torch.zeros(len(targets), BINS, requires_grad=True)
    (gradient,) = torch.autograd.grad(head.loss(log_probs, targets).sum(), log_probs)
    weights = -gradient
    assert weights[0, 0] == 1
    assert weights[1, :2].tolist() == pytest.approx([0.4137, 0.5863], abs=1e-4)
    assert weights[2, 128:130].tolist() == pytest.approx([0.8525, 0.1475], abs=1e-4)
    assert head.mean(weights.log()).tolist() == pytest.approx([0, 0.1, -0.2, 1234.5, -485165194], rel=1e-5)


def test_latents_are_mixed_with_one_percent_and_their_divergences_add_up():
    sure = probabilities_of(torch.tensor([99.0, 0.0]).repeat(32))
    even = probabilities_of(torch.zeros(64))
    assert sure[0].tolist() == pytest.approx([0.995, 0.005])
    assert divergence(sure, even).item() == pytest.approx(32 * 0.661668)


def test_lambda_returns():
    reward, discount, value = torch.tensor([[9, 1, 2], [9, 0.9, 0.5], [9, 10, 20]])
    # The second is 2 + 0.5 * 20, and the first 1 + 0.9 * (0.25 * 10 + 0.75 * 12).
    assert lambda_returns(reward, discount, value, torch.full((3,), 0.75)).tolist() == pytest.approx([11.35, 12])


def test_returns_are_scaled_by_a_slow_range_of_percentiles_but_never_up():
    scale = ReturnScale()
    scale.follow(percentiles_of(torch.arange(101.0)).numpy())
    assert scale().item() == 1
    scale.follow(percentiles_of(10 * torch.arange(101.0).flip(0)).numpy())
    assert scale().item() == pytest.approx(0.99 * 0.9 + 9)


def test_the_actors_gaussian():
    gaussian = BoundedGaussian(spaces.Box(-1, 1, (1,)))
    parameters = torch.tensor([[math.atanh(0.5), -2]])
    assert gaussian.mode(parameters).item() == pytest.approx(0.5)
    assert gaussian.log_prob(parameters, torch.tensor([[1.6]])).item() == pytest.approx(-2.3211, abs=1e-4)
    assert gaussian.entropy(parameters).item() == pytest.approx(0.8211, abs=1e-4)


def test_the_optimiser_clips_each_tensor_then_scales_and_then_adds_momentum():
    weights = torch.nn.Parameter(torch.tensor([10.0]))
    optimizer = LaProp([weights], None, eps=1e-20, warmup=2)
    norms = []
    for slope in (100, -1):
        optimizer.backward(slope * weights.sum())
        norms.append(optimizer.step(torch.tensor(0.1)).item())
    # The gradients are 3 and -1, and scaled 1 and -0.44730. Their means are 1 and 0.23826, at rates of 0.05 and 0.1.
    assert norms == [100, 1]
    assert weights.item() == pytest.approx(10 - 0.05 - 0.023826, abs=1e-5)


def test_the_recurrent_step_is_the_published_one_with_a_dense_matrix_for_each_block():
    torch.manual_seed(0)
    model = RecurrentModel(Widths.of("1m"), 5, 2)
    state, action = torch.randn(3, 640), torch.randn(3, 2)
    blocks = state[:, :512].chunk(8, 1)
    shared = torch.cat(
        [model.of_recurrent(state[:, :512]), model.of_latents(state[:, 512:]), model.of_action(action)], 1
    )
    maps = [torch.cat([own, part.T]) for own, part in zip(model.own, model.shared.weight.chunk(8), strict=True)]
    mixed = model.mixed(
        torch.cat([torch.cat([own, shared], 1) @ each for own, each in zip(blocks, maps, strict=True)], 1)
    )
    wanted = []
    for before, own, gates in zip(blocks, mixed.chunk(8, 1), model.gates, strict=True):
        reset, candidate, update = (own @ gates).chunk(3, 1)
        gate = (update - 1).sigmoid()
        wanted.append(gate * (reset.sigmoid() * candidate).tanh() + (1 - gate) * before)
    following = model.imagine(state, action)
    assert torch.allclose(following[:, :512], torch.cat(wanted, 1), atol=1e-5)
    assert following[:, 512:].reshape(3, 32, 4).sum(2).unique().tolist() == pytest.approx([1])


def test_the_smallest_size_has_the_published_number_of_weights():
    env = {"observations": spaces.Box(-1, 1, (24,)), "actions": spaces.Box(-1, 1, (6,))}
    with rf.Trainer(dreaming(partial(Anything, **env))) as trainer:
        (minimizer,) = learner_of(trainer).minimizers
    assert sum(weights.numel() for weights in minimizer._optimizer.optimised) == 640_867


@torch.no_grad()
def constant(layers, *biases):
    layers[-1].weight.zero_()
    layers[-1].bias.copy_(torch.tensor(biases).repeat(len(layers[-1].bias) // len(biases)))


@torch.no_grad()
def predicting(head, bin_number):
    """Makes a two-hot head sure of one positive bin, but for a share of e**-30 for each other."""
    head.logits[-1].bias[bin_number] = 30
    # The outer bins are so large that they would still count.
    head.logits[-1].bias[20:128] = head.logits[-1].bias[147:] = -100


def test_each_loss_with_heads_that_predict_constants():
    env = {
        "observations": spaces.Dict(bit=spaces.MultiBinary(1), kind=spaces.Discrete(3), place=spaces.Box(-9, 9, (1,)))
    }
    own = {"gamma": 0.8, "return_lambda": 0.5, "entropy_coef": 0.1, "sequence_length": 3, "imagined_starts": 3}
    with rf.Trainer(dreaming(partial(Anything, mask="action_mask", **env), own)) as trainer:
        objective = learner_of(trainer).objective
    constant(objective.decoder.vectors, 0.0)
    constant(objective.model.posterior, 99.0, 0.0, 0.0, 0.0)
    constant(objective.model.prior, 0.0)
    constant(objective.continues, math.log(3))
    constant(objective.legal, 2.0, 2.0, -2.0)
    constant(objective.policy.head.output, 0.0)
    predicting(objective.reward, 1)
    objective.entropy_coef.fill_(0.1)
    minibatch = {
        "observation/bit": torch.ones(3, 1, 1, dtype=torch.int8),
        "observation/kind": torch.zeros(3, 1, dtype=torch.int64),
        "observation/place": torch.full((3, 1, 1), 1 - math.e**2),
        "previous_action": torch.zeros(3, 1, 4),
        "memory": torch.zeros(3, 1, 640),
        "mask": torch.ones(3, 1, 3, dtype=torch.bool),
        "reward": torch.zeros(3, 1),
        "terminated": torch.tensor([[False], [True], [False]]),
        "restarts": torch.tensor([[True], [False], [True]]),
    }
    total, results = objective.loss(minibatch)
    # Each imagined step pays 0.17056 and goes on with 0.75, so the returns are 0.23452 and 0.17056.
    # The critic is uniform over 255 bins. Three actions are legal in the first step, and two in the second.
    wanted = {
        "observation_loss": math.log(2) + math.log(3) + 4,
        "reward_loss": 30,
        "continue_loss": math.log(4) - 0.8 * 2 / 3 * math.log(3),
        "dynamics_loss": 32 * 1.333887,
        "representation_loss": 32 * 1.333887,
        "mask_loss": 2 / 3 * (3 * math.log(1 + math.e**-2) + 2),
        "policy_loss": (0.75 * 0.13452 * math.log(3) + 0.75**2 * 0.07056 * math.log(2)) / 2,
        "value_loss": (0.75 + 0.75**2) * math.log(255),
        "replay_value_loss": math.log(255),
    }
    assert {name: results[name].item() for name in wanted} == pytest.approx(wanted, rel=1e-4)
    discounted = 0.9 * wanted["representation_loss"] + 0.7 * wanted["replay_value_loss"]
    assert total.item() == pytest.approx(sum(wanted.values()) - discounted, rel=1e-4)
    constant(objective.model.posterior, 0.0)
    assert objective.loss(minibatch)[1]["dynamics_loss"] == 1


@pytest.mark.parametrize(("terminated", "wanted"), [(True, 3), (False, 3 + 0.8 * 0.170560)])
def test_the_critic_bootstraps_after_a_truncation_and_never_across_episodes(terminated, wanted):
    with rf.Trainer(dreaming(Counter, {"gamma": 0.8, "horizon": 1})) as trainer:
        objective = learner_of(trainer).objective
    constant(objective.continues, 0.0)
    predicting(objective.reward, 1)
    targets = []
    objective._critic_loss = lambda log_probs, returns, slow: targets.append(returns) or returns
    real = {
        "reward": torch.tensor([[0.0], [3.0], [100.0]]),
        "terminated": torch.tensor([[False], [terminated], [False]]),
        "restarts": torch.tensor([[True], [False], [True]]),
    }
    losses, _ = objective.behaviour_losses(torch.zeros(3, 1, 640), real)
    assert losses["replay_value_loss"].item() == pytest.approx(wanted / 2, rel=1e-4)


@pytest.mark.slow
def test_replay_joins_episodes_takes_fresh_rows_first_and_refreshes_their_states():
    with rf.Trainer(dreaming(Counter, {"warmup_steps": 0, "steps_per_update": 16, "minibatch_size": 64})) as trainer:
        learner = learner_of(trainer)
        buffer = learner.replay.table
        streams = learner.replay.sequences
        stored = []
        refresh = type(streams).refresh
        object.__setattr__(streams, "refresh", lambda *given: stored.append(given[1:]) or refresh(streams, *given))
        trainer.iterate()
    ((rows, states),) = stored
    following = buffer["next"][rows]
    has_ended = np.isin(buffer["stream"], buffer["stream"][buffer["terminated"] | (buffer["next"] < 0)][:2])
    assert set(rows.ravel()) >= set(np.flatnonzero(has_ended[: len(buffer)]))
    assert (np.where(following[:-1] >= 0, following[:-1] == rows[1:], buffer["previous"][rows[1:]] < 0)).all()
    # A row may be in several sequences, of which one is stored.
    for row in np.flatnonzero(buffer["previous"][: len(buffer)] >= 0):
        assert any(np.array_equal(buffer["memory"][row], state) for state in states[following == row])
    assert not buffer["memory"][: len(buffer)][buffer["previous"][: len(buffer)] < 0].any()
    columns = streams(buffer, np.zeros(1, np.int64))
    assert (columns["reward"] == ~columns["restarts"]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "arguments", "steps", "least"),
    [(Recall, {"delay": 1}, 3200, 1), (Spot, {"shape": (17, 16, 1), "value": 255}, 1200, 1), (Target, {}, 2400, -0.8)],
    ids=["memory and masks", "a picture", "continuous"],
)
def test_it_learns(env, arguments, steps, least):
    own = QUICK | {"steps_per_update": 4}
    if env is Spot:
        own |= {"minibatch_size": 24}
    experiment = dreaming(env, own, env_args=arguments, num_envs=8, steps=steps, engine="captured")
    run = rf.train(experiment)
    assert run.evaluate(30).mean_return >= least
    page = rf.report(run).html
    assert "What the model imagines" in page
    assert ("<image" in page) == (env is Spot)


@pytest.mark.slow
def test_the_actor_takes_its_share_of_a_step_and_the_slow_critic_follows():
    def moved(share):
        own = {"actor_rate": share, "steps_per_update": 16, "optimizer": "sgd", "learning_rate": 1}
        with rf.Trainer(dreaming(Counter, own, engine="eager")) as trainer:
            objective = learner_of(trainer).objective
            actor = objective.policy.head.output[-1].bias
            trainer.iterate()
            slow, live = (own.logits[-1].bias.detach() for own in (objective.slow_critic, objective.critic))
            assert slow == pytest.approx(0.02 * live)
            return actor.detach()

    whole = moved(1)
    assert whole.any() and moved(0.25) == pytest.approx(0.25 * whole)


def mixed():
    vectors = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(0, 1, (2,))])
    observations = spaces.Dict(image=spaces.Box(0, 255, (3, 16, 16), np.uint8), more=vectors)
    return Anything(observations, spaces.Dict(push=spaces.Box(2, 5, (2,)), tool=spaces.Discrete(3)), "action_mask")


@pytest.mark.slow
def test_it_resumes_with_the_same_bits_also_with_workers_and_is_exported_with_its_state():
    import onnxruntime

    experiment = dreaming(mixed, engine="captured")
    whole = rf.train(experiment)
    resumed = rf.resume(stop_halfway(experiment.changed(workers=2)))
    assert same_weights(whole.policy(), rf.resume(stop_halfway(experiment)).policy())
    assert same_weights(resumed.policy(), rf.train(experiment.changed(workers=2)).policy())
    rf.export(whole.path, "policy.onnx")
    # An export is written only if it acts as the policy does over several steps.
    assert any("memory" in own.name for own in onnxruntime.InferenceSession("policy.onnx").get_inputs())
    rf.export(whole.path, "policy.c")
    assert Path("policy.h").exists()
    for algorithm in ("ppo", "dreamer"):
        with pytest.raises(rf.SettingsError, match="Fork Dreamer's run"):
            rf.train(mixed, algorithm, init_from=whole.path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network": {"hidden": [8]}}, "network.hidden: does not apply to Dreamer"),
        ({"network": {"memory": "lstm"}}, "network.memory: does not apply to Dreamer"),
        ({"algorithm": {"curiosity": "rnd"}}, "curiosity: does not apply"),
        ({"connectors": ["normalize"]}, "needs no normalize"),
        ({"algorithm": {"horizon": 10**9}}, "algorithm.horizon"),
        ({"algorithm": {"minibatch_size": 10**9}}, "algorithm.minibatch_size"),
        ({"algorithm": {"imagined_starts": 5}}, "imagined_starts: should be at most 4"),
        ({"env": partial(Anything, actions=spaces.Box(-np.inf, np.inf, (1,)))}, "discrete or have bounds"),
        ({"env": partial(Anything, spaces.Sequence(spaces.Discrete(2)))}, "takes no sets"),
    ],
)
def test_what_does_not_fit_is_refused(changes, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Trainer(dreaming(**{"env": Anything} | changes))
