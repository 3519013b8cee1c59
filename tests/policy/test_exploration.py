import numpy as np
import pytest
import torch
from gymnasium import spaces

import reinforge as rf
from reinforge.collect import PolicyPlayer, PolicyRouter, RolloutSettings, Runner
from reinforge.envs import EnvSource
from tests.support import policy_for, replayed, same_weights, stop_halfway
from tests.toys import Anything, Counter

BOX = spaces.Box(-1, 1, (1,))


def actions_of(exploration, actions=None, outputs=(0.0, 1.0, 0.0), num_envs=10, steps=1000, share=0.0):
    """[envs, steps], from a policy with fixed outputs."""
    algorithm = {"name": "td3" if actions else "dqn", "exploration": exploration, "warmup_steps": 0}
    policy = policy_for(BOX, actions, algorithm=algorithm, hidden=[4])
    with torch.no_grad():
        policy.head.output.weight.zero_()
        policy.head.output.bias.copy_(torch.tensor([0.0] if actions else outputs))
    chosen = rf.Experiment(env="unused", algorithm=algorithm).algorithm.build_exploration(policy)
    player = PolicyPlayer(policy, chosen, 0, "captured", RolloutSettings(0.99, num_envs))
    player.begin(0, share, 0)
    env = EnvSource(lambda: Counter(10**6, action_space=actions or spaces.Discrete(3)), {}).open(num_envs, 0)
    table = Runner(env, PolicyRouter({"default": player}, lambda agent: "default")).collect(steps).tables["default"]
    return table["action"][table.trainable].reshape(steps, num_envs).T


def shares(actions):
    return np.bincount(actions.ravel(), minlength=3) / actions.size


@pytest.mark.parametrize(
    ("exploration", "expected"),
    [
        ("greedy", [0, 1, 0]),
        ("random", [1 / 3] * 3),
        ({"name": "epsilon_greedy", "epsilon": 0.3}, [0.1, 0.8, 0.1]),
        ({"name": "soft_q", "temperature": 1 / np.log(2)}, [0.25, 0.5, 0.25]),
    ],
)
def test_how_often_each_action_is_taken(exploration, expected):
    assert shares(actions_of(exploration)) == pytest.approx(expected, abs=0.015)


def test_epsilon_follows_its_schedule():
    exploration = {"name": "epsilon_greedy", "epsilon": {"start": 0.9, "end": 0.3}}
    assert shares(actions_of(exploration, share=0.5)) == pytest.approx([0.2, 0.6, 0.2], abs=0.015)


def test_epsilon_and_noise_spread_over_envs():
    taken = actions_of({"name": "epsilon_greedy", "epsilon": 0.6, "spread": 2}, num_envs=3, steps=4000)
    assert (taken != 1).mean(1) * 1.5 == pytest.approx([0.6, 0.36, 0.216], abs=0.03)
    noisy = actions_of({"name": "gaussian", "scale": 0.2, "spread": 1}, BOX, num_envs=2)
    assert noisy.std(1) == pytest.approx([0.2, 0.04], rel=0.1)


@pytest.mark.parametrize(
    ("exploration", "deviation", "correlation"),
    [
        ({"name": "gaussian"}, 0.1, 0),
        ({"name": "ornstein_uhlenbeck"}, 0.19, 0.85),
        ({"name": "ornstein_uhlenbeck", "theta": 0.5}, 0.115, 0.5),
    ],
)
def test_the_size_and_persistence_of_noise(exploration, deviation, correlation):
    taken = actions_of(exploration | {"scale": 0.1}, BOX)
    assert taken.std() == pytest.approx(deviation, rel=0.08)
    assert np.corrcoef(taken[:, 1:].ravel(), taken[:, :-1].ravel())[0, 1] == pytest.approx(correlation, abs=0.03)


EVERY_DISCRETE = ["sample", "random", {"name": "epsilon_greedy", "epsilon": 1}, "soft_q", "parameter_noise"]


@pytest.mark.parametrize("exploration", EVERY_DISCRETE, ids=str)
@pytest.mark.slow
def test_no_illegal_action_in_ten_thousand_draws(exploration):
    # The env asserts that each action is legal.
    algorithm = {"name": "dqn", "exploration": exploration, "rollout_length": 250, "steps_per_update": 1000}
    run = rf.train(replayed(lambda: Anything(mask="action_mask"), algorithm | {"replay_capacity": 1000}, steps=10_000))
    assert run.metrics[-1]["steps"] == 10_000


@pytest.mark.slow
def test_parameter_noise_grows_until_it_changes_actions():
    exploration = {"name": "parameter_noise", "scale": 1e-3, "every": 16, "distance": 0.1}
    algorithm = {"name": "td3", "exploration": exploration, "learning_rate": 0, "steps_per_update": 1000}
    scales = [row["noise_scale"] for row in rf.train(replayed("Pendulum-v1", algorithm, steps=3200)).metrics]
    assert scales[0] < 2e-3 and 0.01 < min(scales[-20:]) < max(scales[-20:]) < 0.2


class Cycle(rf.Exploration):
    """Takes the actions in turn."""

    def __init__(self, stride=1):
        super().__init__()
        self.stride = self.schedule("stride", stride)

    def initial_state(self):
        return {"turn": torch.zeros(1)}

    def forward(self, distribution, situation):
        situation.state["turn"] = situation.state["turn"] + self.stride
        return {"action": situation.state["turn"].long() % 3}


def test_a_users_own_exploration_has_a_state_for_each_agent():
    assert actions_of({"name": Cycle, "stride": 2}, num_envs=2, steps=4).tolist() == [[2, 1, 0, 2]] * 2


@pytest.mark.parametrize("exploration", ["ornstein_uhlenbeck", {"name": "parameter_noise", "every": 40}], ids=str)
@pytest.mark.slow
def test_exploration_is_saved_and_is_off_in_evaluation(exploration):
    experiment = replayed("Pendulum-v1", {"name": "td3", "exploration": exploration})
    whole = rf.train(experiment)
    assert same_weights(whole.policy(), rf.resume(stop_halfway(experiment)).policy())
    assert len({whole.policy().actor().act(np.ones(3, np.float32)).item() for _ in range(3)}) == 1


def test_noisy_layers_explore_only_in_training():
    policy = policy_for(BOX, algorithm="rainbow", hidden=[4])
    assert len({policy.actor().act(np.ones(1, np.float32)) for _ in range(20)}) == 1
    player = PolicyPlayer(
        policy, rf.Rainbow(warmup_steps=0).build_exploration(policy), 0, "captured", RolloutSettings(0.99, 8)
    )
    env = EnvSource(lambda: Counter(1, action_space=spaces.Discrete(3)), {}).open(8, 0)
    table = Runner(env, PolicyRouter({"default": player}, lambda agent: "default")).collect(200).tables["default"]
    assert len(set(table["action"][table.trainable, 0])) > 1
