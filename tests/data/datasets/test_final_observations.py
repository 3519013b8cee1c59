"""Episodes that a time limit cuts off, with and without the observation that followed."""

from pathlib import Path

import numpy as np
import pytest

import reinforge as rf
from tests.data.datasets.test_logs import read
from tests.support import transitions

HEADER = "episode,obs,action,reward,next_obs,terminated,truncated\n"
IQL = {"name": "iql", "gamma": 0.9, "learning_rate": 0.01, "tau": 0.2, "minibatch_size": 64, "rollout_length": 50}
SMALL = {"network": {"hidden": [32]}, "engine": "eager"}


@pytest.mark.parametrize("name", ["next_obs", "obs_next"])
def test_the_last_step_before_a_cut_leads_to_its_next_observation(name):
    rows = "a,1,0,10,2,0,0\nb,5,0,50,,1,0\na,2,0,20,3,0,1\nc,7,0,70,,0,1\n"
    table = read(HEADER.replace("next_obs", name) + rows)[1]
    assert sorted(transitions(table)) == [(1, 10, 2, False), (2, 20, 3, False), (5, 50, 5, True)]


def test_a_column_that_the_following_rows_contradict_is_no_next_observation():
    assert transitions(read(HEADER + "a,1,0,10,8,0,0\na,2,0,20,9,0,1\n")[1]) == [(1, 10, 2, False)]


def write_log(later):
    """The action that equals `x` earns 1, in both steps of an episode."""
    draws = np.random.default_rng(0).integers(2, size=(200, 5))
    rows = [
        f"{episode},{t},{own[t]},{own[3 + t]},{int(own[t] == own[3 + t])},{t + 1},{own[t + 1]},{t}"
        for episode, own in enumerate(draws)
        for t in (0, 1)
    ]
    Path("log.csv").write_text("\n".join([f"episode,obs_t,obs_x,action,reward,{later}_t,{later}_x,truncated", *rows]))


def test_iql_learns_the_last_step_and_keeps_its_values_within_what_the_rewards_allow():
    write_log("next_obs")
    actor = rf.train(dataset="log.csv", algorithm=IQL, steps=400, **SMALL).policy().actor()
    assert [actor.act(np.float32([t, x])) for t in (0, 1) for x in (0, 1)] == [0, 1, 0, 1]


def test_values_that_diverge_stop_the_run_and_the_way_out_works():
    # Only the first step of each episode is a transition, and it leads further out than any that is learned from.
    rows = [f"{at},{(1 + at % 5) * (1 + 9 * t)},{at % 2},1,{t}" for at in range(50) for t in (0, 1)]
    Path("log.csv").write_text("\n".join(["episode,obs,action,reward,truncated", *rows]))
    with pytest.raises(rf.TrainingError, match=r"diverged.* at most 10\..*algorithm=marwil.*next_obs_0"):
        rf.train(dataset="log.csv", algorithm=IQL, steps=500, **SMALL)
    assert rf.train(dataset="log.csv", algorithm="marwil", steps=20, **SMALL).metrics[-1]["steps"] == 20
