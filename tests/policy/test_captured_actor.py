import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import reinforge as rf
from reinforge.capture import Noise, function
from reinforge.policy.acting import Acting
from reinforge.policy.exploration import Greedy, Sample
from tests.support import policy_for, quick

OBSERVATIONS = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)


def continuous(**network):
    policy = policy_for(spaces.Box(-9, 9, (3,)), spaces.Box(-9, 9, (1,)), hidden=[8], **network)
    with torch.no_grad():
        policy.head.output.weight.normal_(std=0.1)
    return policy


def acted(actor, observations=OBSERVATIONS):
    return np.array([actor.act(observation, reward=1.0) for observation in observations])


def decided(actor, observations=OBSERVATIONS):
    return np.array([actor.decide(observation, reward=1.0).action for observation in observations])


def eager(policy, explore=False):
    """The actions of the plain acting function, with the seed 1."""
    acting = Acting(policy, Sample() if explore else Greedy(), Noise(1))
    inputs = acting.blank_inputs(1)
    actions = []
    for observation in OBSERVATIONS:
        outputs = acting(inputs | {"observation": torch.from_numpy(observation[None])})
        inputs = {name: outputs[f"next/{name}"] for name in acting.initial_state} | {"reward": torch.ones(1)}
        actions.append(outputs["env/action"][0].numpy())
    return np.array(actions)


@pytest.fixture
def recordings(monkeypatch):
    """Gets an entry whenever a function runs in PyTorch in order to be recorded or checked."""
    made = []
    record = function.record

    def counted(*arguments):
        made.append(1)
        return record(*arguments)

    monkeypatch.setattr(function, "record", counted)
    return made


class Scaled(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = nn.Linear(3, 4)
        self.scales = [1.0]

    def forward(self, observation):
        return self.layer(observation) * self.scales[0]


class Branching(Scaled):
    def forward(self, observation):
        return self.layer(observation) if observation.sum() > 0 else -self.layer(observation)


@pytest.mark.parametrize("explore", [False, True])
@pytest.mark.parametrize(
    "network", [{}, {"memory": "lstm"}, {"connectors": ["previous_action", "previous_reward", "normalize"]}]
)
def test_it_acts_as_eager_pytorch_does_and_only_its_first_call_records(network, explore, recordings):
    policy = continuous(**network)
    actions = acted(policy.actor(explore, seed=1))
    np.testing.assert_allclose(actions, eager(policy, explore), atol=1e-5)
    np.testing.assert_array_equal(actions, acted(policy.actor(explore, seed=1)))
    assert len(recordings) == 1


def test_act_and_decide_draw_from_one_stream():
    policy = continuous()
    actor = policy.actor(explore=True, seed=1)
    mixed = [*acted(actor, OBSERVATIONS[:5]), *decided(actor, OBSERVATIONS[5:9]), *acted(actor, OBSERVATIONS[9:])]
    np.testing.assert_array_equal(mixed, acted(policy.actor(explore=True, seed=1)))


def in_place(policy):
    policy.head.output.bias.data += 1


def from_vector(policy):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(policy.parameters()) + 0.1, policy.parameters())


def equal_parameter_that_then_changes(policy):
    policy.head.output.bias = nn.Parameter(policy.head.output.bias.detach().clone())
    policy.actor().act(OBSERVATIONS[0])
    in_place(policy)


def shared_memory(policy):
    policy.share_memory()
    in_place(policy)


def statistics(policy):
    policy.connectors.connectors[0].moments[0].mean = torch.ones(3, dtype=torch.float64)


def layer(policy):
    policy.body.hidden[1] = nn.Sigmoid()


def setting(policy):
    policy.body.hidden[1].negative_slope = 0.5


def hook(policy):
    policy.body.hidden.register_forward_hook(lambda module, inputs, output: 2 * output)


@pytest.mark.parametrize(
    "change",
    [in_place, from_vector, equal_parameter_that_then_changes, shared_memory, statistics, layer, setting, hook],
)
def test_a_change_to_the_policy_counts_at_the_next_call(change):
    policy = continuous(connectors=["normalize"])
    policy.body.hidden[1] = nn.LeakyReLU()
    actor = policy.actor()
    before = acted(actor)
    decided(actor)
    change(policy)
    after = acted(actor)
    assert np.abs(after - before).max() > 0.01
    np.testing.assert_allclose(after, eager(policy), atol=1e-5)
    np.testing.assert_array_equal(after, decided(actor))


def test_a_new_actor_sees_even_a_method_that_was_replaced():
    policy = continuous()
    assert acted(policy.actor()).any()
    policy.body.hidden[1].forward = torch.zeros_like
    assert not acted(policy.actor()).any()


def test_a_value_that_a_users_module_reads_counts_at_the_next_call():
    policy = continuous(encoder=Scaled)
    actor = policy.actor()
    before = acted(actor)
    (own,) = [module for module in policy.body.modules() if isinstance(module, Scaled)]
    own.scales[0] = 3.0
    after = acted(actor)
    assert np.abs(after - before).max() > 0.01
    np.testing.assert_allclose(after, eager(policy), atol=1e-5)


def test_a_module_that_cannot_be_captured_runs_eagerly_after_one_warning(caplog):
    policy = continuous(encoder=Branching)
    for _ in range(2):
        np.testing.assert_allclose(acted(policy.actor()), eager(policy), atol=1e-6)
    assert caplog.text.count("the actor runs in eager PyTorch") == 1


def test_a_policy_that_changes_at_every_call_is_not_recorded_for_ever(recordings, caplog):
    policy = continuous()
    actor = policy.actor()
    for bias in np.linspace(0, 0.5, 30):
        policy.head.output.bias.data = torch.tensor([bias], dtype=torch.float32)
        assert actor.act(np.zeros(3)) == pytest.approx(9 * bias, abs=1e-5)
    assert len(recordings) == 10
    assert caplog.text.count("keeps changing") == 1


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda actor: pickle.loads(pickle.dumps(actor))])
def test_a_copy_goes_on_with_the_memory_the_noise_and_weights_of_its_own(copied):
    policy = continuous(memory="lstm")
    actor = policy.actor(explore=True, seed=1)
    acted(actor)
    other = copied(actor)
    wanted = acted(actor)
    in_place(policy)
    np.testing.assert_allclose(acted(other), wanted, atol=1e-6)


def test_actors_in_threads_do_not_disturb_each_other(recordings):
    policy = continuous(memory="lstm")

    def play(seed):
        return acted(policy.actor(explore=True, seed=seed), np.tile(OBSERVATIONS + seed, (10, 1)))

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(play, range(4)))
    np.testing.assert_array_equal(together, list(map(play, range(4))))
    assert len(recordings) == 1


def test_a_servers_batches_are_padded_to_a_few_sizes(recordings):
    policy = continuous(memory="lstm")
    stepper = policy.stepper(False, policy.new_noise(), values=False)
    wanted = [policy.actor().act(observation) for observation in OBSERVATIONS[:8]]
    recordings.clear()
    for count in range(1, 9):
        observed = [stepper.read(stepper.initial_state(), seen, None, None) for seen in OBSERVATIONS[:count]]
        np.testing.assert_allclose([stepped.action for stepped in stepper.step(observed)], wanted[:count], atol=1e-5)
    assert len(recordings) == 4


def test_an_actor_follows_a_policy_that_keeps_training():
    with rf.Trainer(quick("Pendulum-v1")) as trainer:
        policy = trainer.policies["default"]
        actor = policy.actor()
        before = acted(actor)
        trainer.iterate()
        assert not np.allclose(acted(actor), before, atol=1e-4)
        np.testing.assert_allclose(acted(actor), eager(policy), atol=1e-5)


def test_recording_leaves_alone_the_numbers_that_another_thread_draws(monkeypatch):
    drawn = []
    step = Acting.step

    def with_a_draw_elsewhere(self, inputs):
        with ThreadPoolExecutor() as pool:
            drawn.append(pool.submit(lambda: int(torch.randint(2**62, ()))).result())
        return step(self, inputs)

    actor = continuous().actor()
    monkeypatch.setattr(Acting, "step", with_a_draw_elsewhere)
    acted(actor)
    assert len(drawn) == 1
    assert int(torch.randint(2**62, ())) != drawn[0]


def test_a_new_bias_a_global_hook_and_another_view_count():
    policy = continuous()
    layer = policy.head.output
    layer.bias = None
    actor = policy.actor()
    before = acted(actor)
    layer.bias = nn.Parameter(torch.full((layer.out_features,), 0.1))
    biased = acted(actor)
    assert (biased > before + 0.1).all()
    with nn.modules.module.register_module_forward_hook(lambda module, _, out: out * 0 if module is layer else None):
        assert not acted(actor).any()
    np.testing.assert_array_equal(acted(actor), biased)
    layer.weight.data = layer.weight.data[:, :1].expand_as(layer.weight)
    np.testing.assert_allclose(acted(policy.actor()), eager(policy), atol=1e-5)


def test_a_first_call_under_autocast_acts_in_float32():
    policy = continuous()
    with torch.autocast("cpu"):
        first = acted(policy.actor())
    np.testing.assert_allclose(first, eager(policy), atol=1e-5)
