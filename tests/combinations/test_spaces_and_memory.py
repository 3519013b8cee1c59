"""Features in combination: each cell trains, keeps the probability ratio at 1, and deploys."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import reinforge as rf
from examples.warehouse import Warehouse
from tests.support import ENVIRONMENT, assert_recorded_log_probs_hold, quick, same_weights
from tests.toys import Anything, Recall

pytestmark = pytest.mark.slow

OBSERVATIONS = {
    "box": spaces.Box(-5, 50, (2, 3), np.float64),
    "discrete": spaces.Discrete(3, start=5),
    "image": spaces.Box(0, 255, (16, 16, 3), np.uint8),
    "nested": spaces.Dict(
        policy=spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.Dict(a=spaces.Box(0, 9, (), np.int32))]),
        critic=spaces.MultiDiscrete([[2, 3], [4, 5]]),
    ),
}
ACTIONS = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [-2, 0]]),
    "box": spaces.Box(np.array([-1, 0, -np.inf], np.float32), np.array([1, np.inf, np.inf], np.float32)),
    "nested": spaces.Dict(
        move=spaces.Box(-3, 3, (2, 2), np.int64),
        other=spaces.Tuple([spaces.MultiBinary(2), rf.Simplex((2, 3)), spaces.Discrete(2)]),
    ),
}
PLACES = itertools.cycle(["observation", "action_mask", "method", "action_masks", "observation"])
CELLS = [
    (observation, action, next(PLACES) if masked else None, memory, engine)
    for observation, action, masked, memory, engine in itertools.product(
        OBSERVATIONS, ACTIONS, [False, True], [None, "lstm", "gru", "attention"], ["eager", "captured"]
    )
    if not (masked and action == "box")
]


def experiment_for(observation, action, mask, memory, **settings):
    network = {"hidden": [8]} | ({"memory": memory, "memory_size": 8, "window": 3} if memory else {})
    return quick(
        lambda: Anything(OBSERVATIONS[observation], ACTIONS[action], mask),
        {"epochs": 1, "rollout_length": 8, "learning_rate": 0.01, "entropy_coef": 0.01},
        network=network,
        **settings,
    )


def play(actor, env, steps):
    (observation, info), reward = env.reset(seed=1), None
    for _ in range(steps):
        if env.place == "method":
            info = {"action_mask": env.action_masks()}
        observation, reward, _, _, info = env.step(actor.act(observation, reward, info))
    return repr(env.received)


@pytest.mark.parametrize(("observation", "action", "mask", "memory", "engine"), CELLS)
def test_every_combination(observation, action, mask, memory, engine):
    experiment = experiment_for(observation, action, mask, memory, engine=engine)
    trainer = assert_recorded_log_probs_hold(experiment)
    trained, loaded = trainer.policies["default"].actor(), rf.load(trainer.run_dir).actor()
    assert play(trained, experiment.env(), 3) == play(loaded, experiment.env(), 3)


@pytest.mark.parametrize("memory", ["lstm", "attention"])
def test_connectors_join_in_and_the_run_resumes_exactly(memory):
    connectors = ["previous_action", {"name": "frame_stack", "frames": 2}, "previous_reward"]
    experiment = experiment_for("nested", "nested", "action_mask", memory, connectors=connectors, steps=96)
    resumed = rf.resume(assert_recorded_log_probs_hold(experiment).run_dir, env=experiment.env)
    assert same_weights(rf.train(experiment).policy(), resumed.policy())


@pytest.mark.parametrize(
    "network", [{"memory": "lstm"}, {"memory": "gru", "memory_layers": 2}, {"memory": "attention"}], ids=str
)
def test_one_setting_solves_a_masked_memory_task_with_a_dict_observation(network):
    run = rf.train(Recall, network=network | {"memory_size": 32}, steps=12_000, engine="captured")
    assert run.evaluate(50).mean_return == 1


def test_that_task_needs_memory_or_stacked_frames():
    assert rf.train(Recall, steps=12_000).evaluate(100).mean_return < 0.5
    assert rf.train(Recall, connectors=["frame_stack"], steps=12_000).evaluate(50).mean_return == 1


DEPLOY = """
import sys
import reinforge as rf
from examples.warehouse import Warehouse

env, actor, earned = Warehouse(), rf.load(sys.argv[1]).actor(), 0
for seed in range(50):
    (observation, _), over = env.reset(seed=seed), False
    actor.reset()
    while not over:
        observation, reward, over, _, _ = env.step(actor.act(observation))
        earned += reward
print(earned / 50)
"""


def test_the_warehouse_is_solved_with_memory_and_scores_the_same_in_a_new_process(capsys, monkeypatch):
    assert rf.train(Warehouse, steps=40_000).evaluate(100).mean_return < 0.5
    run = rf.train(Warehouse, network={"memory": "lstm", "window": 4}, steps=40_000, engine="captured")
    assert run.evaluate(100).mean_return > 0.9

    monkeypatch.setattr(sys, "argv", ["deploy", str(run.path)])
    exec(DEPLOY)
    there = subprocess.check_output([sys.executable, "-c", DEPLOY, run.path], env=os.environ | ENVIRONMENT, text=True)
    assert float(there) == float(capsys.readouterr().out) > 0.9
