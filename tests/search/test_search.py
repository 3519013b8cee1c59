"""Search finds the exact values of small trees, and never knows what the player could not."""

import random

import gymnasium as gym
import numpy as np
import pytest
from pettingzoo.classic.connect_four.connect_four import env as connect_four

import reinforge as rf
from reinforge.envs.multi.apis import TurnGame
from reinforge.envs.positions import Chance
from reinforge.envs.positions.given import position_of
from reinforge.presets.envs import cartpole_without_velocities
from reinforge.search.gumbel import search, softmax
from reinforge.search.judge import others_from_own
from reinforge.search.mcts import MonteCarlo
from reinforge.search.minimax import Minimax
from reinforge.search.sandbox import Sandbox
from reinforge.search.sight import Sight
from reinforge.search.tree import halving
from reinforge.spaces import AgentSpec
from tests.search import toys
from tests.support import quick


class Ignorant:
    """Takes every legal action for as good as another, and every position for worthless."""

    gamma = 1.0

    def __init__(self, sight):
        self.sight = sight
        self.batches = []

    def __call__(self, positions):
        self.batches.append(len(positions))
        mask = self.sight.columns(positions)["mask"]
        return np.where(mask, -np.log(mask.sum(1, keepdims=True)), -1e30), np.zeros((len(mask), positions[0].seats))

    def in_units(self, rewards):
        return rewards


def start_of(env):
    env.reset(seed=0)
    spaces = TurnGame(env).spaces(env.agent_selection)
    return Sandbox(Sight(AgentSpec.discover(*spaces, in_info=False, has_method=False))), position_of(env, None, None)


def test_sequential_halving_shares_out_the_visits():
    assert halving(4, 16).tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert halving(7, 16).tolist() == [0] * 7 + [1] * 3 + [2, 2, 3, 3, 4, 4]
    assert halving(16, 3).tolist() == [0, 0, 0]
    assert halving(1, 3).tolist() == [0, 1, 2]


def test_the_improved_policy_has_its_literal_value():
    sandbox, root = start_of(toys.Tree({"root": (0, [((1,), None), ((3,), None), ((2,), None)])}, 1))
    found = search(sandbox, Ignorant(sandbox.sight), [root], 2, 0, 0)
    # The third action has no visit, and is worth (0 + 2 * 2) / 3. From 0 to 1 the three are 0, 1 and 1/6, times 5.1.
    assert found.scores[0] == pytest.approx(np.log(1 / 3) + np.array([0, 5.1, 0.85]))
    assert softmax(found.scores)[0] == pytest.approx([0.00598, 0.98005, 0.01398], abs=1e-5)
    assert (found.actions.tolist(), found.values.tolist()) == ([1], [[3]])


def test_a_single_agents_value_forgets_a_refuted_move_and_a_games_does_not():
    def value(*others):
        choices = [((-9, *others), None), ((1, *others), None)]
        sandbox, root = start_of(toys.Tree({"root": (0, [((0, *others), "b")]), "b": (0, choices)}, 1 + len(others)))
        return search(sandbox, Ignorant(sandbox.sight), [root], 10, 0, 0).values[0, 0]

    # Of ten simulations, one stops at `b`, one finds -9, and eight find 1.
    assert value(0) == pytest.approx(-0.1)
    assert value() == pytest.approx(0.9, abs=0.01)


def test_a_round_is_discounted_once():
    nodes = {"root": (0, [((1, 0), "b")]), "b": (1, [((0, 0), "c")]), "c": (0, [((8, 4), None)])}
    sandbox, root = start_of(toys.Tree(nodes))
    judge = Ignorant(sandbox.sight)
    judge.gamma = 0.25
    # The first two of the ten simulations stop short of the prize.
    assert search(sandbox, judge, [root], 10, 0, 0).values[0] == pytest.approx([1 + 0.8 * 2, 0.8 * 1])


@pytest.mark.parametrize("name", toys.TREES)
def test_gumbel_search_finds_the_exact_values(name):
    _, best, values = toys.TREES[name]
    sandbox, root = start_of(toys.tree(name))
    judge = Ignorant(sandbox.sight)
    found = search(sandbox, judge, [root] * 2, 6000, 0, 0)
    assert found.actions.tolist() == [best] * 2
    assert found.values == pytest.approx(np.array([values] * 2), abs=0.06)
    assert judge.batches[0] == 2


@pytest.mark.parametrize("name", toys.TREES)
@pytest.mark.parametrize(("kind", "effort"), [(Minimax, 3), (MonteCarlo, 500)])
def test_the_built_in_players_find_the_best_action(name, kind, effort):
    sandbox, root = start_of(toys.tree(name))
    assert sandbox.run(kind(sandbox, effort), [root] * 3, 0) == [toys.TREES[name][1]] * 3


def test_the_others_values_follow_from_the_movers():
    slope, offset = others_from_own(np.array([[1.0, 0, 1], [0, 1, 0], [1, 0, 1]]))
    assert slope[0] == pytest.approx([1, -1, 1])
    assert offset[0] == pytest.approx([0, 1, 0])
    assert others_from_own(np.zeros((4, 2)))[0].tolist() == [[1, -1], [-1, 1]]


@pytest.fixture(scope="module")
def coin_policy(tmp_path_factory):
    return rf.train(quick(toys.Coin, steps=32, run_dir=tmp_path_factory.mktemp("coin"))).policy()


@pytest.mark.parametrize("source", ["np_random", "numpy", "random", "python", "legacy", "space", "cloned"])
def test_search_cannot_guess_a_coin(source, coin_policy):
    def tosses(actor):
        env = toys.ClonedCoin() if source == "cloned" else toys.Coin(source)
        env.reset(seed=0)
        env.action_space.seed(0)
        random.seed(0)
        np.random.seed(0)
        calls = [(action := actor.act(env.reset()[0], env=env), env.step(action)[1]) for _ in range(200)]
        return [action if won else 1 - action for action, won in calls], np.mean([won for _, won in calls])

    searched, share = tosses(coin_policy.actor(simulations=2, seed=0))
    assert 0.38 < share < 0.62
    # The env's own random numbers are left as they were.
    assert searched == tosses(coin_policy.actor())[0]


@pytest.mark.parametrize("player", ["mcts:4", "minimax:1"])
@pytest.mark.parametrize("source", ["np_random", "numpy", "random"])
def test_nor_can_the_built_in_players_in_an_evaluation(player, source):
    assert 0.38 < rf.evaluate(player, toys.Coin, 200, env_args={"source": source}).mean_return < 0.62


@pytest.mark.parametrize("own", [False, True], ids=["global", "RandomState"])
def test_every_move_with_numpys_normal_noise_counts_as_chance(own):
    env = toys.Coin()
    env.toss = lambda: (env.helper["legacy"] if own else np.random).normal() > 0
    root = position_of(env, *env.reset())
    chance = Chance()
    following = chance.call(0, root.after_each, [root] * 4, [0] * 4, chance)
    assert [position.drew for position in following] == [True] * 4


@pytest.mark.parametrize(
    ("env", "arguments", "cause"),
    [
        (toys.EarlyCoin, {}, "that the observation lacks"),
        (toys.EarlyCoin, {"source": "random"}, "that the observation lacks"),
        (toys.Prices, {}, "that the observation lacks"),
        (toys.Dealt, {"way": "new"}, "that the observation lacks"),
        (toys.Dealt, {"way": "global"}, "that the observation lacks"),
        (toys.Dealt, {"way": "legacy"}, "only if `seed` is not None"),
        (toys.OneAccount, {}, "`rewards` never held"),
        (cartpole_without_velocities, {}, "that the observation lacks"),
        ("Blackjack-v1", {}, "that the observation lacks"),
        ("classic/leduc_holdem-v4", {}, "env: "),
        ("open_spiel:kuhn_poker", {}, "would show what is hidden"),
        ("open_spiel:matrix_rps", {}, "move at once"),
        ("mpe/simple_spread-v4", {}, "several act at once"),
        (toys.ShallowCounter, {}, "seem to share state"),
        (toys.Coin, {"source": "entropy"}, "a generator that the env does not keep|observation lacks"),
        (toys.Connected, {}, r"method `clone\(\)`"),
        (lambda: gym.make_vec("CartPole-v1", 2), {}, "vector env"),
        ("Pendulum-v1", {}, "needs a Discrete action"),
    ],
)
def test_an_env_in_which_search_would_be_wrong_is_refused(env, arguments, cause):
    with pytest.raises(rf.SettingsError, match=cause):
        rf.evaluate("mcts:2", env, 1, env_args=arguments)


@pytest.mark.parametrize("env", ["CartPole-v1", "Acrobot-v1", "FrozenLake-v1", "Taxi-v4", "classic/tictactoe-v3"])
@pytest.mark.slow
def test_a_fair_env_is_not_refused(env):
    assert len(rf.evaluate("minimax:1", env, 1, max_steps=5).returns) == 1


def test_a_copy_keeps_the_state_that_pickling_would_lose():
    assert rf.evaluate("minimax:1", toys.Counter, 3).returns == pytest.approx([5, 5, 5])


def test_views_lambdas_and_methods_follow_into_a_copy():
    assert rf.evaluate("minimax:2", toys.Tangled, 10).returns == pytest.approx([1] * 10)


def test_an_env_that_was_never_seeded_can_be_searched(coin_policy):
    env = toys.Coin()
    assert coin_policy.actor(simulations=2).act(env.reset()[0], env=env) in (0, 1)
    assert env._np_random is None


def test_a_clone_may_not_keep_a_generator_out_of_reach():
    class Dice:
        def __init__(self):
            self.generator = np.random.default_rng(0)

    class Leaky(toys.Counter):
        def clone(self):
            twin = Leaky()
            twin.count = list(self.count)
            twin.dice = Dice()
            return twin

    with pytest.raises(rf.SettingsError, match=r"keeps the generator `dice\.generator`"):
        rf.evaluate("mcts:2", Leaky, 1)


@pytest.mark.slow
def test_minimax_wins_at_once_and_blocks_in_pettingzoos_connect_four():
    env = connect_four()
    sandbox, _ = start_of(env)
    choices = []
    for move in (0, 6, 0, 6, 0, 6):
        env.step(move)
        choices += sandbox.run(Minimax(sandbox, 2), [position_of(env, None, None)], 0)
    assert choices[-2:] == [0, 0]
    assert env.observe("player_0")["observation"].sum() == 6


@pytest.mark.parametrize("player", ["mcts:0", "minimax:-1", "mcts:1e3"])
def test_the_effort_is_a_whole_number(player):
    with pytest.raises(rf.SettingsError, match="whole number from 1 up"):
        rf.evaluate(player, toys.Counter, 1)
