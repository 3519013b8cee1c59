"""AlphaZero's targets against literal values, what it learns, and what it combines with."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import reinforge as rf
from reinforge.algorithms.alphazero import lambda_returns
from reinforge.policy.networks.board import Board, board_in
from reinforge.policy.networks.symmetries import symmetries_of
from reinforge.presets.dots_and_boxes import DotsAndBoxes
from reinforge.spaces.leaves import leaves
from reinforge.spaces.search_columns import PAID
from reinforge.tools.tournament import round_robin
from tests.search import toys
from tests.support import same_weights, stop_halfway, watch_tables

NOUGHTS = "open_spiel:tic_tac_toe"
SMALL_BOARD = {"encoder": {"name": "board", "channels": 4, "blocks": 1}}


def small(env, algorithm=None, **settings):
    own = {"name": "alphazero", "simulations": 4, "rollout_length": 5, "minibatch_size": 16, "steps_per_update": 5}
    defaults = {"num_envs": 4, "steps": 80, "checkpoint_every": 10**6}
    return rf.Experiment(env=env, algorithm=own | (algorithm or {}), **defaults | settings)


def test_targets_mix_the_rewards_with_later_searches():
    # Rows 0 to 3 are a game that terminates. In rows 4 to 7, the second move is random and the rollout then ends.
    successor = np.array([1, 2, 3, -1, 5, 6, 7, -1])
    paid = np.array([[0, 0], [1, 0], [0, 2], [4, -4], [0, 0], [1, 1], [9, 9], [9, 9]], np.float32)
    searched = np.array([[9, 9], [2, 4], [8, 0], [0, 0], [9, 9], [6, 2], [3, 5], [0, 0]], np.float32)
    target = searched.copy()
    lambda_returns(successor, paid, np.arange(8) == 3, np.arange(8) == 5, searched, 0.5, 0.75, target)
    assert target[:3].tolist() == [[2.1875, 0.6875], [2.5, 0.5], [4, -4]]
    assert target[4:7].tolist() == [[4, 2], [6, 2], [3, 5]]


def layout_of(*shape):
    return board_in(leaves(spaces.MultiBinary(shape), "observation"))


@pytest.mark.parametrize(
    ("shape", "sides"), [((6, 7, 2), (6, 7)), ((3, 6, 7), (6, 7)), ((9, 9, 17), (9, 9)), ((20, 8, 8), (8, 8))]
)
def test_a_boards_planes_may_come_first_or_last(shape, sides):
    assert layout_of(*shape).sides == sides


def test_the_order_of_a_boards_axes_can_be_named():
    found = leaves(spaces.MultiBinary((2, 3, 4)), "observation")
    assert [board_in(found, planes_last=own).sides for own in (True, False)] == [(2, 3), (3, 4)]


def test_the_value_settings_reach_the_targets_and_the_loss():
    def first_update(**settings):
        with rf.Trainer(small(NOUGHTS, {"rollout_length": 10, "random_moves": 0} | settings)) as trainer:
            tables = watch_tables(trainer)
            return trainer.iterate(), tables[0]

    metrics, table = first_update(value_lambda=1, value_coef=0.25, gamma=1)
    assert metrics["loss"] == pytest.approx(metrics["policy_loss"] + 0.25 * metrics["value_loss"])
    first_games = table.trainable & (table["stream"] < 4)
    assert set(table["search/target"][first_games].ravel()) <= {-1, 0, 1}
    assert len(set(first_update(value_lambda=0, gamma=1)[1]["search/target"][first_games].ravel())) > 3


def test_symmetries_move_the_cells_and_the_actions_alike():
    flipped = symmetries_of(["flip_columns"], "", layout_of(2, 3), 3)
    assert flipped.cells.tolist() == [[0, 1, 2, 3, 4, 5], [2, 1, 0, 5, 4, 3]]
    assert flipped.actions.tolist() == [[0, 1, 2], [2, 1, 0]]
    square = symmetries_of(["rotate_90", "transpose"], "", layout_of(3, 3, 2), 10)
    assert len({tuple(cells) for cells in square.cells}) == 8
    assert (square.cells[:, ::2] // 2).tolist() == square.actions[:, :9].tolist()
    assert square.actions[:, 9].tolist() == [9] * 8


def test_a_game_is_one_trajectory_with_what_each_move_paid():
    with rf.Trainer(small(lambda: toys.tree("rewards on the way"), {"random_moves": 1}, num_envs=16)) as trainer:
        tables = watch_tables(trainer)
        trainer.iterate()
    (table,) = tables
    rows = np.flatnonzero(table.trainable)
    moves = zip(table["observation/observation"][rows], table["action"][rows, 0], table["next"][rows], strict=True)
    assert {(node, action, *table[PAID][following]) for node, action, following in moves} == {
        (0, 0, 2, 0),
        (0, 1, 1, 0),
        (1, 0, 0, 1),
        (1, 1, 0, 2),
        (2, 0, 3, 0),
    }


@pytest.mark.parametrize("name", toys.TREES)
@pytest.mark.slow
def test_the_network_learns_the_best_action_and_its_value(name):
    _, best, values = toys.TREES[name]
    algorithm = {"simulations": 16, "gamma": 1, "minibatch_size": 64, "replay_capacity": 1500, "steps_per_update": 4}
    experiment = small(lambda: toys.after_a_round(name), algorithm, num_envs=32, steps=4800, network={"hidden": [16]})
    run = rf.train(experiment)
    env = run.make_env()
    env.reset()
    for _ in values:
        env.step(0)
    decision = run.policy().actor().decide(env.observe("player_0"))
    assert (decision.action, decision.value) == (best, pytest.approx(values[0], abs=0.35))


def can_lose(env, actor, seat, moves=()):
    """Tries every line of the opponent's."""
    observations, _ = env.reset()
    for move in moves:
        observations, *_ = env.step(dict.fromkeys(observations, move))
    if not observations:
        return env.spiel_state.returns()[seat] < 0
    (observation,) = observations.values()
    options = env.spiel_state.legal_actions()
    if env.spiel_state.current_player() == seat:
        options = [actor.act(observation, env=env)]
    return any(can_lose(env, actor, seat, (*moves, move)) for move in options)


@pytest.mark.slow
def test_its_tic_tac_toe_never_loses_to_minimax():
    algorithm = {"name": "alphazero", "symmetries": ["rotate_90", "transpose"], "random_moves": 0.3}
    algorithm |= {"learning_rate": {"start": 6e-3, "end": 0}, "steps_per_update": 8}
    network = {"encoder": {"name": "board", "channels": 16, "blocks": 1}}
    run = rf.train(NOUGHTS, algorithm, network=network, steps=40_000)
    standings = round_robin(run.experiment.source(), [str(run.path), "minimax:9"], 50, False, 0)
    assert [(pairing.record.draws, pairing.record.games) for pairing in standings.pairings] == [(50, 50)] * 2
    searching = run.policy().actor(simulations=64)
    assert not any(can_lose(run.make_env(), searching, seat) for seat in (0, 1))


def test_a_board_network_still_learns_when_all_its_last_channels_are_negative():
    torch.manual_seed(0)
    board = Board(spaces.Box(0, 1, (2, 3, 3)), channels=8, blocks=1)
    board.last.bias.data.fill_(-10)
    head = torch.nn.Linear(9 * 8 + 128, 1)
    optimizer = torch.optim.Adam([*board.parameters(), *head.parameters()], 3e-3)
    positions = torch.randint(2, (64, 2, 3, 3)).float()
    has_centre = positions[:, 0, 1, 1]
    for _ in range(150):
        loss = (head(board(positions))[:, 0] - has_centre).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    # A network that sees nothing has the variance of 0.25.
    assert loss < 0.05


class Colours(DotsAndBoxes):
    def __init__(self):
        super().__init__(size=2)
        self.possible_agents = ["red", "green", "blue"]


EXPERIMENTS = {
    "symmetries": lambda: small(NOUGHTS, {"symmetries": "rotate_90"}, network=SMALL_BOARD),
    "chance": lambda: small("open_spiel:pig", env_args={"winscore": 8}),
    "three names": lambda: small(Colours, network=SMALL_BOARD),
    "pettingzoo on workers": lambda: small("classic/tictactoe-v3", workers=2, network=SMALL_BOARD),
    "gymnasium on workers": lambda: small(toys.Counter, workers=1),
    "tensors": lambda: small("reinforge.presets.tensor_envs:CartPole"),
    "pointers": lambda: small(
        "reinforge.presets.envs:Tour", env_args={"cities": 5}, network={"pointers": {"action": "observation"}}
    ),
}


@pytest.mark.parametrize("kind", EXPERIMENTS)
@pytest.mark.slow
def test_it_trains_captured_and_resumes_exactly(kind):
    experiment = EXPERIMENTS[kind]().changed(engine="captured")
    whole = rf.train(experiment)
    resumed = rf.resume(stop_halfway(experiment))
    assert same_weights(whole.policy(), resumed.policy())
    assert len(resumed.evaluate(1, simulations=2, max_steps=4).returns) == 1


@pytest.mark.slow
def test_workers_change_no_result():
    alone, apart = (rf.train(small(toys.Counter, workers=workers)).policy() for workers in (0, 1))
    assert same_weights(alone, apart)


@pytest.mark.slow
def test_a_board_gets_the_residual_network_and_a_start_keeps_its_values():
    run = rf.train(small(NOUGHTS, steps=20))
    assert run.experiment.network.encoder.write() == {"name": "board", "shape": [3, 3, 3], "planes_last": False}
    assert run.policy().spec.connectors == ()
    with rf.Trainer(small(NOUGHTS, init_from=run.path)) as trainer:
        assert same_weights(trainer._loop.stages.policies["player"], run.policy())


@pytest.mark.slow
def test_a_game_for_points_is_judged_by_matches():
    run = rf.train(small(Colours, steps=20, network=SMALL_BOARD))
    assert list(run.evaluate(2).versus["random"]) == ["red", "green", "blue"]


@pytest.mark.parametrize(
    ("env", "algorithm", "settings", "cause"),
    [
        ("Pendulum-v1", {}, {}, "one Discrete action"),
        (NOUGHTS, {}, {"self_play": True}, "always plays against itself"),
        (NOUGHTS, {}, {"policies": {"player_1": "random"}}, "plays all seats itself"),
        (NOUGHTS, {}, {"network": {"memory": "gru"}}, "do not apply"),
        (NOUGHTS, {"symmetries": "transpose"}, {"network": {"hidden": [8]}}, "needs network.encoder=board"),
        ("open_spiel:connect_four", {"symmetries": "transpose"}, {}, "needs a square board"),
        ("open_spiel:connect_four", {"symmetries": "flip_rows"}, {}, "there are 7 actions"),
        ("open_spiel:hex", {"symmetries": "flip_rows"}, {"env_args": {"board_size": 3}}, "not give its mirror image"),
        (toys.Stacks, {"symmetries": "flip_columns"}, {"network": SMALL_BOARD}, "`observation/heights` differs"),
        (toys.EarlyCoin, {}, {}, "that the observation lacks"),
        (NOUGHTS, {}, {"network": {"encoder": {"name": "board", "blocks": 10**9}}}, "blocks"),
        (toys.Seatless, {}, {}, "number into its observation"),
        ("open_spiel:kuhn_poker", {}, {}, "would show what is hidden"),
    ],
)
def test_what_it_cannot_do_is_refused_before_a_folder_is_made(env, algorithm, settings, cause):
    with pytest.raises(rf.SettingsError, match=cause):
        rf.train(small(env, algorithm, run_dir="run", **settings))
    assert not Path("run").exists()
