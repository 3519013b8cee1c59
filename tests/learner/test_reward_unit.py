"""Rewards far from 1, and runs that are too short for their warm-up."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import reinforge as rf
from reinforge.core.keep import Keep
from reinforge.storage.migrations import upgraded
from tests.support import learner_of, replayed, same_weights, stop_halfway


class Sign(gym.Env):
    """One step, which pays `prize` if the action has the sign of the cue."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, prize, continuous=False):
        self.prize = prize
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.choice(np.float32([-1, 1]), 1)
        return self.cue, {}

    def step(self, action):
        return self.cue, self.prize * ((np.ravel(action)[0] > 0) == (self.cue[0] > 0)), True, False, {}


def experiment_for(name, prize, steps=640):
    algorithm = {"name": name, "steps_per_update": 1, "learning_rate": 5e-3, "warmup_steps": 64}
    return replayed(Sign, algorithm, env_args={"prize": prize, "continuous": name in ("sac", "td3")}, steps=steps)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "prize"), [("sac", 1e6), ("sac", 1e-4), ("dqn", 1e-4), ("dqn", 1e6)])
def test_rewards_of_any_size_are_learned_and_valued_in_the_envs_units(name, prize):
    run = rf.train(experiment_for(name, prize))
    assert run.evaluate(20).mean_return == pytest.approx(prize)
    assert rf.load(run.path).actor().decide([1]).value == pytest.approx(prize, rel=0.25)
    assert 0.3 * prize < run.metrics[-1]["q_value"] < 1.3 * prize


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "pqn"])
@pytest.mark.parametrize("prize", [1e-4, 1e6])
def test_algorithms_without_replay_learn_rewards_of_any_size_too(name, prize):
    algorithm = {"name": name, "rollout_length": 16, "learning_rate": 5e-3}
    run = rf.train(Sign, algorithm, env_args={"prize": prize}, num_envs=8, steps=1024)
    assert run.evaluate(20).mean_return == pytest.approx(prize)


@pytest.mark.slow
def test_a_dataset_with_large_rewards_gets_values_in_its_own_units():
    random = np.random.default_rng(0)
    steps = enumerate(random.integers(2, size=(200, 2)))
    rows = [f"{episode},{cue},{action},{1e6 * (cue == action)},1" for episode, (cue, action) in steps]
    Path("log.csv").write_text("\n".join(["episode,obs_0,action,reward,terminated", *rows]))
    algorithm = {"name": "iql", "learning_rate": 5e-3, "minibatch_size": 32}
    actor = rf.train(algorithm=algorithm, dataset="log.csv", network={"hidden": [16]}, steps=500).policy().actor()
    decision = actor.decide([1])
    assert (decision.action, decision.value) == (1, pytest.approx(1e6, rel=0.1))


@pytest.mark.parametrize("name", ["dqn", "td3"])
def test_rewards_that_differ_by_a_power_of_two_give_the_same_weights_also_after_a_resume(name):
    plain = rf.train(experiment_for(name, 1, steps=160))
    large = rf.resume(stop_halfway(experiment_for(name, 2**20, steps=160)))
    assert same_weights(plain.policy(), large.policy())
    assert ("reward_unit" in plain.metrics[-1], large.metrics[-1]["reward_unit"]) == (False, 2**20)


@pytest.mark.parametrize(
    ("batches", "unit"),
    [
        ([[0.04, -0.001]], 1),
        ([[100, -100]], 1),
        ([[1, 1, 3e38]], 1),
        ([[-1e-4] * 50, [1]], 1),
        ([[1e-4], [4e-4]], 2**-14),
        ([[1e6] * 3, [1] * 9], 1),
        ([[1] * 1000, [1e6] * 2000], 1),
    ],
    ids=["small", "large", "glitch", "rare goal", "slack", "rare penalty", "settled"],
)
def test_the_unit_moves_only_for_rewards_that_are_far_from_it(batches, unit):
    with rf.Trainer(replayed()) as trainer:
        learner = learner_of(trainer)
        for rewards in batches:
            if learner.reward_unit.is_open:
                learner.reward_unit.observe(np.float32(rewards))
    assert learner.policy.reward_unit == unit


def test_a_run_that_was_stored_without_a_unit_keeps_the_envs_own():
    with rf.Trainer(experiment_for("dqn", 1e6)) as trainer:
        learner = learner_of(trainer)
        older = {name: part for name, part in learner.state_dict().items() if name != "reward_unit"}
        training = {
            "layout": {"learners": 0, "runners": 0},
            "updater": {"default": older},
            "collector": {},
            "callbacks": [],
            "tally": {},
        }
        learner.load_state_dict(upgraded(1, "training", lambda _: training)["learners"][0]["default"], Keep())
        trainer.iterate()
    assert learner.policy.reward_unit == 1


def test_a_short_run_shortens_the_default_warm_up_and_refuses_a_chosen_one():
    run = rf.train("CartPole-v1", "dqn", steps=64, network={"hidden": [8]})
    assert (run.experiment.algorithm.warmup_steps, run.metrics[-1]["updates"]) == (32, 8)
    with pytest.raises(rf.SettingsError, match=r"without an update.*lower algorithm.warmup_steps"):
        rf.train("CartPole-v1", rf.DQN(warmup_steps=64), steps=64)


def test_a_short_fork_without_its_replay_still_updates():
    parent = rf.train(replayed(algorithm={"name": "dqn", "warmup_steps": 128}, steps=160))
    child = rf.fork(parent.path, steps=224, reset=["replay"])
    assert (parent.metrics[-1]["updates"], child.metrics[-1]["updates"]) == (4, 8)
