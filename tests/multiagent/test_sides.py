"""Who plays with whom."""

import numpy as np
import pytest
from pettingzoo import ParallelEnv

import reinforge as rf
from tests.games import Spaces, number
from tests.support import command, quick


class Partners(Spaces, ParallelEnv):
    """The first and the third player win or lose together, by chance. With `tips`, each also earns a little alone."""

    def __init__(self, names=("player_0", "player_1", "player_2", "player_3"), alone=False, tips=0):
        self.possible_agents, self.alone, self.tips = list(names), alone, tips

    def reset(self, seed=None, options=None):
        self.generator, self.agents = np.random.default_rng(seed), list(self.possible_agents)
        return dict.fromkeys(self.agents, number(0)), {}

    def step(self, actions):
        if self.alone:
            payoffs = self.generator.permutation([3, -1, -1, -1])
        else:
            payoffs = self.generator.choice([-1, 1]) * np.array([1, -1, 1, -1]) + self.tips * self.generator.random(4)
        rewards = dict(zip(self.agents, payoffs, strict=True))
        self.agents = []
        return dict.fromkeys(actions, number(0)), rewards, dict.fromkeys(actions, True), {}, {}


def against_random(env_args, self_play):
    run = rf.train(quick(Partners, env_args=env_args, self_play=self_play, steps=32))
    return run, run.evaluate(20).versus["random"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [("player_0", "player_1", "player_2", "player_3"), ("north", "east", "south", "west")]
)
@pytest.mark.parametrize("self_play", [True, None])
def test_partners_follow_from_the_payoffs(names, self_play):
    run, records = against_random({"names": names}, self_play)
    assert list(records) == ["+".join(names[::2]), "+".join(names[1::2])]
    assert all(record.draws == 0 and record.wins > 0 for record in records.values())
    assert not self_play or run.experiment.self_play.sides == (names[::2], names[1::2])


@pytest.mark.slow
def test_the_losers_of_a_game_for_four_are_no_partners():
    assert len(against_random({"alone": True}, True)[1]) == 4


@pytest.mark.slow
def test_sides_can_be_named():
    sides = [["player_0", "player_2"], ["player_1", "player_3"]]
    assert len(against_random({"tips": 0.1}, {"sides": sides})[1]) == 2


def test_the_arena_finds_partners():
    run = rf.train(quick(Partners, steps=32))
    played = command("arena", f"{__name__}:Partners", run.path, "random", "--games", "10").stdout
    assert played.count(" 0 drawn") == 2


@pytest.mark.parametrize(
    ("sides", "message"),
    [([["player_0"], ["player_1"]], "player_2 should be on one side"), ([["player_0", "playr_1"]], "no agent 'playr")],
)
def test_sides_must_name_each_agent_once(sides, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Trainer(quick(Partners, self_play={"sides": sides}))


def test_a_fork_that_takes_up_self_play_finds_the_partners():
    parent = rf.train(quick(Partners, steps=32, engine="eager"))
    with rf.Trainer.fork(parent.path, steps=64, self_play=True) as trainer:
        assert trainer.experiment.self_play.sides == (("player_0", "player_2"), ("player_1", "player_3"))
