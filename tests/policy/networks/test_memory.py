import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import reinforge as rf
from reinforge.policy.networks.memory import GRU, LSTM, Attention
from tests.support import learner_of, policy_for, quick, runner_for, watch_tables
from tests.toys import Anything, Counter

MEMORIES = ["lstm", "gru", {"name": "attention", "span": 3, "heads": 2}]


class Sum(rf.Memory):
    def initial_state(self):
        return torch.zeros(1)

    def forward(self, features, state):
        return state + features, state + features


class One(nn.Module):
    def forward(self, observation):
        return torch.ones_like(observation)


@pytest.mark.parametrize("rollout", [5, 2, 1])
def test_state_starts_afresh_with_each_episode_and_survives_rollout_boundaries(rollout):
    runner = runner_for(Counter, network={"encoder": One, "memory": Sum, "window": 2}, engine="captured")
    policy, stepwise, windowed = runner.router.players["default"].policy, [], []
    while len(stepwise) < 5:
        table = runner.collect(rollout).tables["default"]
        stepwise += table["memory"][table["next"][table.trainable], 0].tolist()
        index, valid = table.partition(table.trainable, 2)
        sequences = {"observation": torch.tensor(table["observation"][index.T])}
        features = policy.features(sequences, {"memory": torch.tensor(table["memory"][index[:, 0]])})[0]
        windowed += features[..., 0].T[valid].tolist()
        assert (table["critic_memory"] == table["memory"]).all()
    assert stepwise[:5] == windowed[:5] == [1, 2, 3, 1, 2]


def test_the_critic_bootstraps_with_the_memory_of_the_final_row():
    network = {"encoder": One, "memory": Sum, "window": 2}
    with rf.Trainer(quick(Counter, env_args={"truncate": True}, network=network)) as trainer:
        learner_of(trainer).objective.value.weight.data.fill_(1)
        tables = watch_tables(trainer)
        trainer.iterate()
    assert (tables[0]["value"] == tables[0]["step"] + 1).all()
    assert set(tables[0]["value"][tables[0]["last"]]) == {4}


@pytest.mark.parametrize("memory", [LSTM(3, 4, 2), GRU(3, 4, 2), Attention(3, 4, 2, span=3, heads=2)], ids=type)
def test_a_window_equals_its_steps(memory):
    torch.manual_seed(0)
    for parameter in memory.parameters():
        nn.init.normal_(parameter, std=0.5)
    features, start = torch.randn(9, 2, 3), torch.stack([memory.initial_state()] * 2)
    torch.testing.assert_close(memory.unroll(features, start), rf.Memory.unroll(memory, features, start))


@pytest.mark.parametrize(("ours", "theirs"), [(LSTM(3, 4, 1), nn.LSTM(3, 4)), (GRU(3, 4, 1), nn.GRU(3, 4))], ids=type)
def test_cells_equal_pytorchs(ours, theirs):
    layer = ours.layers[0]
    theirs.weight_ih_l0, theirs.weight_hh_l0, theirs.bias_ih_l0 = (
        layer.input.weight,
        layer.recurrent.weight,
        layer.input.bias,
    )
    nn.init.zeros_(theirs.bias_hh_l0)
    features = torch.randn(5, 2, 3)
    torch.testing.assert_close(ours.unroll(features, torch.stack([ours.initial_state()] * 2))[0], theirs(features)[0])


def test_attention_sees_its_span_and_no_further():
    memory, features = Attention(3, 4, 1, span=3, heads=2), torch.randn(8, 1, 3)
    changed = features.clone()
    changed[2] += 1
    first, second = (memory.unroll(it, memory.initial_state()[None])[0] for it in (features, changed))
    assert (first != second).any(-1).flatten().tolist() == [False] * 2 + [True] * 4 + [False] * 2


@pytest.mark.parametrize("memory", MEMORIES, ids=str)
def test_an_actor_forgets_on_reset_and_its_state_can_be_moved(memory):
    policy = policy_for(actions=spaces.Box(-1, 1, (1,)), memory=memory, connectors=["previous_action", "frame_stack"])
    actor, other = policy.actor(), policy.actor()
    first, second = (actor.act([1, 0, 0]) for _ in range(2))
    assert first != second
    other.state = actor.state
    assert other.act([0, 1, 0]) == actor.act([0, 1, 0])
    actor.reset()
    assert actor.act([1, 0, 0]) == first
    with pytest.raises(rf.InputError, match="shapes"):
        actor.state = policy_for().actor().state


@pytest.mark.parametrize(
    ("keys", "settings"), [(("policy", "critic"), {}), (("seen", "secret"), {"critic_keys": ["secret"]})]
)
@pytest.mark.parametrize("memory", [None, "gru"])
@pytest.mark.slow
def test_critic_only_inputs_reach_the_critic_alone(keys, settings, memory):
    observations = spaces.Dict(dict.fromkeys(keys, spaces.Box(-1, 1, (1,))))
    experiment = quick(lambda: Anything(observations, spaces.Box(-1, 1, (1,))), network=settings | {"memory": memory})
    policy = rf.load(rf.train(experiment, steps=32).path)
    assert policy.actor().act({keys[0]: [0.5]}) == policy.actor().act({keys[0]: [0.5], keys[1]: [np.nan]})
    inputs = {f"observation/{key}": torch.zeros(1, 2, 1) for key in keys}
    inputs[f"observation/{keys[1]}"][0, 1] = 1
    assert not torch.equal(*policy.critic_features(inputs, {})[0][0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critic_keys": ["secrte"]}, "no key 'secrte'.*'secret'"),
        ({"critic_keys": ["seen", "secret"]}, "nothing for the actor"),
        ({"critic_keys": ["secret"], "algorithm": {"shared_critic": True}}, "shared critic cannot see"),
        ({"memory": "lsmt"}, "no memory named 'lsmt'.*'lstm'"),
        ({"memory": {"name": "attention", "spam": 3}}, r"memory\.spam: .*'span'"),
        ({"memory": {"name": "attention", "span": 0}}, r"memory\.span: should be greater"),
        ({"memory": "attention", "memory_size": 30}, "multiple of the attention heads"),
        ({"memory": Sum, "memory_layers": 2}, "memory_layers: is not passed on"),
        ({"memory": nn.Identity}, r"subclass of reinforge\.Memory"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(rf.SettingsError, match=message):
        policy_for(spaces.Dict(seen=spaces.Discrete(2), secret=spaces.Discrete(2)), **settings)
