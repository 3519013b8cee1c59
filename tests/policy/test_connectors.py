import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import reinforge as rf
from tests.support import policy_for, quick, runner_for
from tests.toys import Counter


class Scripted(Counter):
    """Its masks force the actions 2, 0, 1, which pay 5, 6, 7."""

    def __init__(self):
        super().__init__(action_space=spaces.Discrete(3))

    def action_masks(self):
        return np.arange(3) == [2, 0, 1, 0][self.time]

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 4.0 + self.time, *rest


PREVIOUS = ["previous_action", "previous_reward"]
ACTIONS = [[0, 0, 0, 0], [0, 0, 1, 1], [1, 0, 0, 1]]


def acted_rows(runner, rollout, steps, name):
    tables = [runner.collect(rollout).tables["default"] for _ in range(steps // rollout)]
    return np.concatenate([table[name][table.trainable] for table in tables]).tolist()


@pytest.mark.parametrize("rollout", [1, 2, 6])
def test_the_policy_sees_its_previous_action_and_reward_across_rollout_boundaries(rollout):
    assert acted_rows(runner_for(Scripted, connectors=PREVIOUS), rollout, 6, "previous_action") == ACTIONS * 2
    assert acted_rows(runner_for(Scripted, connectors=PREVIOUS), rollout, 6, "previous_reward") == [[0], [5], [6]] * 2


def test_the_deployed_actor_sees_the_same_and_insists_on_the_reward():
    policy = rf.load(rf.train(quick(Scripted, {"normalize_observations": False}, connectors=PREVIOUS, steps=32)).path)
    actor, env, seen = policy.actor(), Scripted(), []
    policy.body.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    reward = None
    for _ in range(2):
        observation, _ = env.reset()
        actor.reset()
        for _ in range(3):
            observation, reward, *_ = env.step(actor.act(observation, reward, {"action_mask": env.action_masks()}))
    assert [it["previous_action"][0].tolist() for it in seen] == ACTIONS * 2
    assert [it["previous_reward"].item() for it in seen] == [0, 5, 6] * 2
    with pytest.raises(rf.InputError, match="Pass reward="):
        actor.act(observation, info={"action_mask": [1, 1, 1]})


@pytest.mark.parametrize("engine", ["eager", "captured"])
def test_frames_stack_within_an_episode_up_to_its_final_row(engine):
    def from_one():
        return gym.wrappers.TransformObservation(Counter(), lambda it: it + 1, None)

    runner = runner_for(from_one, connectors=[{"name": "frame_stack", "frames": 3}], engine=engine)
    first, second = (runner.collect(2).tables["default"]["observation"][..., 0].tolist() for _ in range(2))
    assert first == [[1, 1, 1], [1, 1, 2], [1, 2, 3]]
    assert second == [[1, 2, 3], [1, 1, 1], [2, 3, 4], [1, 1, 2]]


def test_keys_choose_the_inputs():
    box = spaces.Box(-9, 9, (1,))
    connectors = [{"name": "clip", "low": -1, "high": 2, "keys": ["arm"]}]
    observations = spaces.Dict(arm=spaces.Tuple([box, box]), armour=box)
    policy = policy_for(observations, connectors=connectors, algorithm={"normalize_observations": False})
    stored = {name: torch.full((1, 1, 1), 5.0) for name in policy.input_names}
    assert [value.item() for value in policy.connectors(stored).values()] == [2, 2, 5]


def test_reward_connectors_apply_in_order():
    policy = policy_for(connectors=[{"name": "scale_reward", "factor": 0.5}, {"name": "clip_reward", "limit": 2}])
    assert policy.connectors.shape_reward(np.array([1.0, -10])).tolist() == [0.5, -2]


class MarksTraining(rf.Connector):
    def initial_state(self):
        return {"steps": torch.zeros(1)}

    def forward(self, inputs, state):
        return {"observation": state["steps"] + 100 * self.training}, {"steps": state["steps"] + 1}


def test_a_users_connector_has_modes_and_resets_with_the_episode():
    runner = runner_for(Counter, connectors=[MarksTraining], engine="captured")
    assert acted_rows(runner, 2, 4, "observation") == [[100], [101], [102], [100]]
    policy, seen = runner.router.players["default"].policy, []
    policy.body.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]["observation"].item()))
    actor = policy.actor()
    actor.act([7]), actor.act([7])
    assert seen == pytest.approx([0, 1])


class Undeclared(rf.Connector):
    def forward(self, inputs, state):
        return {"observation": inputs["observation"][:, :2]}, state


@pytest.mark.parametrize(
    ("connectors", "message"),
    [
        (["normalise"], "no connector named 'normalise'.*'normalize'"),
        ([{"name": "frame_stack", "frame": 2}], r"connector\.frame: .*'frames'"),
        ([{"name": "clip", "keys": ["nothing"]}], "finds no input 'nothing'"),
        (["normalize", "frame_stack"], "put it after frame_stack"),
        ([Undeclared], r"gives \(2,\) .* declares \(3,\)"),
    ],
)
def test_connectors_that_cannot_work_are_refused(connectors, message):
    with pytest.raises(rf.SettingsError, match=message):
        policy_for(connectors=connectors)


@pytest.mark.parametrize("integers", [True, False])
def test_normalize_can_leave_integers_alone(integers):
    policy = policy_for(spaces.Box(0, 9, (2,), np.int64), connectors=[{"name": "normalize", "integers": integers}])
    assert policy.connectors.connectors[0].names == ["observation"] * integers
