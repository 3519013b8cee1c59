"""AlphaZero learns on a GPU, and its policy searches there."""

import pytest

import reinforge as rf
from reinforge.presets.dots_and_boxes import DotsAndBoxes
from tests.search import toys


@pytest.mark.parametrize("engine", ["eager", "captured"])
def test_it_learns_the_best_action(engine, device):
    name, (_, best, values) = next(iter(toys.TREES.items()))
    algorithm = rf.AlphaZero(simulations=16, gamma=1, rollout_length=5, minibatch_size=64, steps_per_update=4)
    settings = {"num_envs": 32, "steps": 2400, "network": {"hidden": [16]}, "device": device, "engine": engine}
    run = rf.train(lambda: toys.after_a_round(name), algorithm, **settings)
    env = run.make_env()
    env.reset()
    for _ in values:
        env.step(0)
    assert run.policy().to(device).actor().act(env.observe("player_0")) == best


def test_a_board_network_trains_as_graphs_and_guides_a_search(device):
    algorithm = rf.AlphaZero(simulations=4, rollout_length=16, minibatch_size=16)
    settings = {"env_args": {"size": 2, "players": 2}, "num_envs": 4, "steps": 192}
    network = {"encoder": {"name": "board", "channels": 4, "blocks": 1}}
    run = rf.train(DotsAndBoxes, algorithm, network=network, device=device, engine="captured", **settings)
    assert run.metrics[-1]["engine"] == "captured"
    assert run.evaluate(2, simulations=4, device=device).mean_length == 12
