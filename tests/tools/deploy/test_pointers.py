"""An exported pointer picks from longer lists than it was trained on, or fails."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import reinforge as rf
from tests.support import quick
from tests.toys import Anything

JOBS = spaces.Sequence(spaces.Box(-9, 9, (1,)), stack=True)


class FourJobs(Anything):
    def reset(self, **arguments):
        return np.float32([[0], [1], [2], [3]]), super().reset(**arguments)[1]

    def step(self, action):
        return np.float32([[0], [1], [2], [3]]), *super().step(action)[1:]


def exported(actions, key="action", mask=None, **settings):
    network = {"pointers": {key: "observation"}, "hidden": [8], "item_layers": 0}
    run = rf.train(quick(partial(FourJobs, JOBS, actions, mask), network=network, steps=32, engine="eager", **settings))
    rf.export(run.path, "policy.onnx")
    return run.policy().actor(), onnxruntime.InferenceSession("policy.onnx")


def feed(jobs):
    return {"observation/items": jobs[None], "observation/exists": np.ones((1, len(jobs)), np.bool_)}


@pytest.mark.slow
def test_the_file_picks_what_the_actor_picks_among_more_items():
    actor, session = exported(spaces.Discrete(4))
    lists = [np.roll(np.float32([[-3], [-2], [-1], [1], [2], [3]]), shift, 0) for shift in range(6)]
    picked = [session.run(["action"], feed(jobs))[0].item() for jobs in lists]
    assert picked == [actor.act(jobs) for jobs in lists] and sorted(picked) == [0, 1, 2, 3, 4, 5]


@pytest.mark.slow
def test_the_mask_grows_with_the_items_and_one_that_is_too_short_is_an_error():
    actions = spaces.Dict([("a", spaces.Discrete(2)), ("job", spaces.Discrete(4)), ("z", spaces.Discrete(3))])
    session = exported(actions, "job", "action_mask")[1]
    jobs = feed(np.ones((6, 1), np.float32))
    mask = np.array([[0, 1, 0, 0, 0, 0, 0, 1, 0, 0, 1]], np.bool_)
    assert [part.item() for part in session.run(None, jobs | {"action_mask": mask})] == [1, 5, 2]
    with pytest.raises(Exception, match="more_items_than_choices"):
        session.run(None, jobs | {"action_mask": np.ones((1, 2 + 4 + 3), np.bool_)})
