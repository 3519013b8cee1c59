import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import reinforge as rf
from reinforge.data.table import Table
from reinforge.learner.mirror import Mirror, with_mirrored_rows
from tests.games import Signs
from tests.support import learner_of, policy_for, quick, same_weights, stop_halfway
from tests.toys import Anything


class OneSided(gym.Env):
    """One step, which shows a number from 2 to 4. The best action lies on that number's side of its range."""

    observation_space = spaces.Box(-4, 4, (1,))

    def __init__(self, is_discrete):
        self.action_space = spaces.Discrete(3, start=14) if is_discrete else spaces.Box(13, 17, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(2, 4, 1).astype(np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -abs(float(np.sum(action)) - 16), True, False, {}


def around_15(observations, actions):
    return -observations, 30 - actions


def cart(observations, actions):
    return -observations, 1 - actions


def mirrored(function, policy, **columns):
    table = Table({name.replace("__", "/"): np.array(column) for name, column in columns.items()})
    return Mirror(function, policy).of_rows(table, np.arange(len(next(iter(columns.values())))))


def test_an_action_is_mirrored_in_the_envs_units_before_it_is_clipped():
    policy = policy_for(spaces.Box(-4, 4, (1,)), spaces.Box(13, 17, (1,)))
    found = mirrored(around_15, policy, observation=np.float32([[1], [-3]]), action=np.float32([[0.25], [-1.5]]))
    assert found["observation"].tolist() == [[-1], [3]]
    assert found["action"].tolist() == [[-0.25], [1.5]]


def test_a_mask_follows_the_choices_across_elements():
    def swap(observations, actions):
        return observations, {"legs": actions["legs"][:, ::-1], "turn": -actions["turn"]}

    actions = spaces.Dict(legs=spaces.MultiDiscrete([2, 2]), turn=spaces.Discrete(3, start=-1))
    found = mirrored(
        swap,
        policy_for(spaces.Box(-1, 1, (1,)), actions, "observation"),
        observation__observation=np.float32([[0]]),
        action__legs=[[0, 1]],
        action__turn=[[0]],
        mask=np.bool_([[1, 0, 1, 1, 1, 1, 0]]),
    )
    assert (found["action/legs"].tolist(), found["action/turn"].tolist()) == ([[1, 0]], [[2]])
    assert found["mask"].astype(int).tolist() == [[1, 1, 1, 0, 0, 1, 1]]


def test_images_follow_their_rows_and_share_their_advantages():
    minibatch = {"action": [[1, 2]], "mirrored/action": [[-1, -2]], "advantage": [[5, 6]], "valid": [[True, False]]}
    doubled = with_mirrored_rows({name: torch.tensor(column) for name, column in minibatch.items()})
    assert {name: column.tolist() for name, column in doubled.items()} == {
        "action": [[1, 2, -1, -2]],
        "advantage": [[5, 6, 5, 6]],
        "valid": [[True, False, True, False]],
        "original": [[True, False, False, False]],
    }


def test_the_loss_counts_both_rows_but_divergence_and_entropy_only_the_original():
    algorithm = {"mirror": cart, "normalize_observations": False}
    with rf.Trainer(quick(algorithm=algorithm, network={"hidden": []})) as trainer:
        objective = learner_of(trainer).objective
    with torch.no_grad():
        # The probabilities are (1/2, 1/2) for the row, and (1/4, 3/4) for its image.
        objective.policy.head.output.weight.copy_(torch.tensor([[0, 0, 0, 0], [np.log(3), 0, 0, 0]]))
    minibatch = {
        "observation": [[[0.0, 0, 0, 0]]],
        "mirrored/observation": [[[1.0, 0, 0, 0]]],
        "action": [[[0]]],
        "mirrored/action": [[[1]]],
        "log_prob": [[float(np.log(0.5))]],
        "advantage": [[-2.0]],
        "value": [[0.0]],
        "target": [[0.0]],
        "valid": [[True]],
    }
    _, found = objective.loss({name: torch.tensor(column) for name, column in minibatch.items()})
    numbers = [found[name].item() for name in ("policy_loss", "kl", "clip_fraction", "entropy")]
    assert numbers == pytest.approx([2.5, 0, 0, np.log(2)], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("is_discrete", [True, False])
def test_the_policy_learns_the_side_that_it_never_saw(is_discrete):
    def actions(**more):
        algorithm = {"rollout_length": 16, "learning_rate": 1e-3, **more}
        run = rf.train(OneSided, algorithm, env_args={"is_discrete": is_discrete}, steps=6000, engine="captured")
        return [float(np.sum(run.policy().actor().act(np.float32([shown])))) for shown in (-3, 3)]

    assert actions(mirror=around_15) == pytest.approx([14, 16], abs=0.25)
    assert actions() != pytest.approx([14, 16], abs=0.5)


def test_statistics_cover_both_sides_also_of_what_only_the_critic_sees():
    class Positive(Anything):
        def observe(self):
            return {key: np.abs(value) for key, value in super().observe()[0].items()}, {}

    def flip(observations, actions):
        for values in observations.values():
            values *= -1
        return observations, 2 - actions

    nested = spaces.Dict(policy=spaces.Box(-1, 1, (2,)), critic=spaces.Box(-1, 1, (1,)))
    policy = rf.train(quick(lambda: Positive(nested), {"mirror": flip}, steps=64)).policy()
    for pipeline in (policy.connectors, policy.critic_connectors):
        (statistics,) = pipeline.connectors[0].moments
        assert statistics.mean.abs().max() < 1e-6 < 0.1 < statistics.variance.min()


def test_a_run_resumes_exactly_with_the_function_named_in_its_config():
    experiment = quick(algorithm={"mirror": cart})
    resumed = rf.resume(stop_halfway(experiment))
    assert resumed.experiment.algorithm.mirror.endswith("test_mirror:cart")
    assert same_weights(resumed.policy(), rf.train(experiment).policy())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda seen, act: (np.roll(seen, 1, 1), 1 - act), "mirroring twice should change nothing.* observation"),
        (lambda seen, act: (seen, 0 * act), "mirroring twice should change nothing.* action"),
        (lambda seen, act: (seen[:, :3], act), "observation.*shape"),
        (lambda seen, act: (seen, act[:-1]), "action.*shape"),
        (lambda seen, act: (seen, -act), r"takes action outside Discrete\(2\)"),
        (lambda seen, act: (seen * np.nan, act), "is nan"),
        (lambda seen, act: -seen, r"should return \(observations, actions\)"),
        (lambda seen: -seen, "raised TypeError"),
    ],
)
def test_a_function_that_is_no_mirror_is_refused_at_the_start(function, message):
    with pytest.raises(rf.SettingsError, match=f"algorithm.mirror: .*{message}"):
        rf.Trainer(quick(algorithm={"mirror": function}))


@pytest.mark.parametrize(
    ("env", "algorithm", "settings", "message"),
    [
        ("CartPole-v1", {}, {"network": {"memory": "gru"}}, "network.memory"),
        ("CartPole-v1", {}, {"connectors": ["frame_stack"]}, "remembers earlier steps"),
        (lambda: Anything(spaces.Text(5)), {}, {}, "a fixed size"),
        (Signs, {"central_critic": True}, {}, "central_critic"),
        (Signs, {"joint_ratio": True}, {}, "joint_ratio"),
    ],
)
def test_what_cannot_be_mirrored_is_refused_at_the_start(env, algorithm, settings, message):
    with pytest.raises(rf.SettingsError, match=f"algorithm.mirror: .*{message}"):
        rf.Trainer(quick(env, algorithm | {"mirror": cart}, **settings))


def test_a_mirror_that_a_mask_cannot_follow_is_refused():
    def depends(observations, actions):
        return observations, np.where(observations[:, 0] > 0, 2 - actions, actions)

    def mixes(observations, actions):
        return observations, np.stack([actions[:, 0], actions[:, 0] ^ actions[:, 1]], 1)

    with pytest.raises(rf.SettingsError, match="whatever the observation"):
        rf.train(quick(lambda: Anything(mask="method"), {"mirror": depends}))
    with pytest.raises(rf.SettingsError, match="to one element"):
        rf.Trainer(quick(lambda: Anything(None, spaces.MultiDiscrete([2, 2]), "method"), {"mirror": mixes}))
