"""Hindsight with a reward that reads `info`, or that something outside `compute_reward` changes."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import reinforge as rf
from tests.support import learner_of, replayed, same_weights, stop_halfway


class Pick(gym.Env):
    """One step to the place 0 or 1. Missing the goal costs the `toll`, which only the info tells."""

    observation_space = gym.spaces.Dict(dict.fromkeys(["achieved_goal", "desired_goal"], Box(-1, 1, (1,))))
    action_space = Discrete(2)

    def __init__(self, tolls=(1, 1), factor=1, ends=True):
        self.tolls = tolls
        self.factor = factor
        self.ends = ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.integers(2, size=1).astype(np.float32)
        return {"achieved_goal": np.float32([-1]), "desired_goal": self.goal}, {}

    def step(self, action):
        place = np.float32([action])
        info = {"toll": np.float32(self.tolls[action])}
        reward = self.factor * self.compute_reward(place, self.goal, info)
        return {"achieved_goal": place, "desired_goal": self.goal}, reward, self.ends, not self.ends, info

    def compute_reward(self, achieved, desired, info):
        return -float(info["toll"]) * (achieved[0] != desired[0])

    def compute_terminated(self, achieved, desired, info):
        return self.ends


def learning(env, **settings):
    algorithm = {"name": "dqn", "her": {"ratio": 0.5}, "steps_per_update": 1, "learning_rate": 2e-2}
    return replayed(env, algorithm | {"exploration": "random"}, **{"steps": 640} | settings)


def q_values(run):
    actor = run.policy().actor()
    goals = [{"achieved_goal": [-1], "desired_goal": [goal]} for goal in (0, 1)]
    return np.ravel([actor.decide(goal).q_values["action"] for goal in goals])


@pytest.mark.slow
def test_a_reward_that_reads_the_info_is_learned():
    assert q_values(rf.train(learning(Pick, env_args={"tolls": (2, 3)}))) == pytest.approx([0, -3, -2, 0], abs=0.3)


class Walk(Pick):
    """It goes on for three steps, and its toll is the step's number."""

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.time += 1
        self.tolls = self.time, self.time
        observation, reward, _, _, info = super().step(action)
        return observation, reward, False, self.time == 3, info


@pytest.mark.parametrize("is_own", [False, True], ids=["the experiment's algorithm", "a policy's own"])
def test_each_relabelled_step_gets_its_own_info(is_own):
    experiment = learning(Walk, env_args={"ends": False})
    if is_own:
        entry = {"agents": "*", "algorithm": experiment.algorithm}
        experiment = experiment.changed(algorithm="ppo", policies={"default": entry})
    with rf.Trainer(experiment) as trainer:
        trainer.iterate()
        samples = learner_of(trainer).replay.samples
    table = samples.table
    first = np.flatnonzero((table["previous"][: len(table)] < 0) & table.trainable)
    for toll, rows in enumerate([first, table["next"][first]], 1):
        columns = samples.sequences(table, rows.repeat(20))
        missed = columns["observation/achieved_goal"][1] != columns["observation/desired_goal"][1]
        assert columns["reward"][0].tolist() == (-toll * missed[:, 0]).tolist()


@pytest.mark.slow
def test_infos_come_from_workers_and_outlast_a_resume():
    alone, helped = (learning(Walk, env_args={"ends": False}, workers=count, steps=96) for count in (0, 1))
    assert same_weights(rf.train(alone).policy(), rf.resume(stop_halfway(helped)).policy())


@pytest.mark.slow
def test_a_wrapper_that_scales_rewards_scales_those_of_new_goals_too():
    run = rf.train(learning(lambda: gym.wrappers.TransformReward(Pick(), lambda reward: 10 * reward)))
    assert q_values(run) == pytest.approx([0, -10, -10, 0], abs=1)


def test_a_reward_that_is_not_the_one_of_compute_reward_is_refused():
    with pytest.raises(rf.SettingsError, match=r"paid -[123]0 where its compute_reward gives -[123],.*her.reward"):
        rf.train(learning(Walk, env_args={"factor": 10, "ends": False}))


def test_a_reward_that_differs_in_episodes_of_one_step_is_refused_too():
    with pytest.raises(rf.SettingsError, match="paid -10 where its compute_reward gives -1,"):
        rf.train(learning(Pick, env_args={"factor": 10}))
