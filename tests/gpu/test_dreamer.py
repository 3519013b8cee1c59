"""Dreamer trains on a GPU."""

import math

import reinforge as rf
from tests.algorithms.test_dreamer import QUICK, dreaming
from tests.support import same_weights, stop_halfway
from tests.toys import Spot, Target


def test_it_learns_from_pictures_as_graphs(device):
    own = QUICK | {"steps_per_update": 4, "minibatch_size": 24}
    picture = {"shape": (17, 16, 1), "value": 255}
    run = rf.train(dreaming(Spot, own, env_args=picture, num_envs=8, steps=1200, device=device, engine="captured"))
    assert run.evaluate(30, device=device).mean_return >= 0.9


def test_it_trains_eagerly_and_resumes(device):
    folder = stop_halfway(dreaming(Target, device=device, engine="eager"))
    halfway = rf.load(folder)
    run = rf.resume(folder)
    assert math.isfinite(run.metrics[-1]["loss"])
    assert not same_weights(halfway, run.policy())
