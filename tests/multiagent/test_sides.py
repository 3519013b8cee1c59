"""Who plays with whom."""

import numpy as np
import pytest
from pettingzoo import ParallelEnv

import reinforge as rf
from reinforge.envs import EnvSource
from reinforge.multiagent.sides import Sides
from reinforge.tools.tournament import round_robin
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


def test_rounding_does_not_decide_a_game_between_teams_of_unequal_size():
    agents = ["cat_0", "cat_1", "cat_2", "mouse_0"]
    assert Sides(agents).payoff(dict.fromkeys(agents, -0.1), "cat").outcome == 0.5


class Bids(Partners):
    """One step, whose payoffs `pay` makes of the actions and a generator."""

    def __init__(self, pay, names="ab"):
        super().__init__(names)
        self.pay = pay

    def step(self, actions):
        rewards = dict(zip(self.agents, self.pay(np.array(list(actions.values())), self.generator), strict=True))
        self.agents = []
        return dict.fromkeys(actions, number(0)), rewards, dict.fromkeys(actions, True), {}, {}


def high(observation):
    return 1


def low(observation):
    return 0


HIGH, LOW = f"{__name__}:high", f"{__name__}:low"


@pytest.mark.parametrize("names", [[HIGH, LOW], [LOW, HIGH]])
def test_in_a_game_for_three_the_order_of_the_contestants_does_not_rank_them(names):
    def pay(bids, generator):
        # The seat alone decides, so the two are equal.
        return [2, -1, -1]

    standings = round_robin(EnvSource(Bids, {"pay": pay, "names": "abc"}), names, 2, False, 0)
    assert [mean for mean, _ in standings.ratings.values()] == pytest.approx([25, 25])


def test_ratings_follow_from_all_games_and_weigh_each_seat_alike():
    def pay(bids, generator):
        # The high bid always wins from the first seat, and a quarter of its games from the second.
        return [1, -1] if bids[0] or generator.random() < 0.75 else [-1, 1]

    standings = round_robin(EnvSource(Bids, {"pay": pay}), [HIGH, LOW], 100, False, 0)
    first, second = (pairing.record for pairing in standings.pairings)
    assert (first.games, second.games) == (1, 100)
    share = (first.score + second.score) / 2
    lead = standings.ratings[HIGH][0] - standings.ratings[LOW][0]
    assert lead == pytest.approx(2**0.5 * 25 / 6 * np.log(share / (1 - share)), rel=0.02)


@pytest.mark.parametrize(("later", "is_contest"), [([-1, 1], True), ([1, 1], False)])
def test_returns_that_cancel_only_in_the_first_game_make_no_contest(later, is_contest):
    def make():
        payoffs = iter([[1, -1]])
        return Bids(lambda bids, generator: next(payoffs, later))

    assert bool(rf.evaluate("random", make, 1).versus) == is_contest


class Locks(Partners):
    """An agent that takes the action 1 in all 30 steps opens its lock, and `pay` makes the payoffs of that."""

    def __init__(self, pay=lambda opened: opened - opened[::-1]):
        super().__init__("ab")
        self.pay = pay

    def reset(self, seed=None, options=None):
        self.taken = []
        return super().reset(seed)

    def step(self, actions):
        self.taken.append([actions[agent] for agent in "ab"])
        over = len(self.taken) == 30
        rewards = dict(zip("ab", over * self.pay(np.min(self.taken, 0)), strict=True))
        self.agents = [] if over else self.agents
        return dict.fromkeys(actions, number(0)), rewards, dict.fromkeys(actions, over), {}, {}


@pytest.mark.parametrize(
    ("pay", "score"),
    [
        (lambda opened: opened - opened[::-1], 1),
        (lambda opened: opened.min() * np.array([-1, 1]), 0),
        (lambda opened: opened[1] * (1 - opened[0]) * np.array([-1, 1]), 0.5),
    ],
    ids=["it draws against itself", "it beats only itself", "it wins only from the second seat"],
)
def test_a_game_that_random_play_always_draws_is_a_contest(pay, score):
    evaluation = rf.evaluate(high, lambda: Locks(pay), 2)
    assert evaluation.versus and evaluation.score == score


def test_a_player_that_only_draws_ranks_above_one_that_sometimes_loses():
    def make():
        return Locks(lambda opened: opened[0] * np.array([-1, 1]))

    assert (rf.evaluate(low, make, 2).score, rf.evaluate(high, make, 2).score) == (0, -0.5)


def test_a_baseline_or_a_rival_shows_that_a_drawn_game_is_a_contest():
    run = rf.train(quick(Locks, baseline=high, steps=32, engine="eager", evaluation={"episodes": 2}))
    assert "evaluation_vs_baseline" in run.metrics[-1]
    with pytest.raises(rf.SettingsError, match="is a competitive game"):
        rf.compare({"low": low, "high": high}, Locks, 2)


@pytest.mark.parametrize("algorithm", ["ppo", "mat"])
def test_a_team_that_random_play_never_rewards_is_in_no_contest(algorithm):
    def make():
        return Locks(lambda opened: np.full(2, opened.min()))

    assert rf.evaluate(high, make, 2).score == 2
    assert (
        not rf.train(quick(make, {"name": algorithm}, policies={"*": {}}, steps=32, engine="eager")).evaluate(2).versus
    )
