import numpy as np
import pytest

import reinforge as rf
from reinforge.data.replay.teams import team_table
from tests.games import Comings, Signs, TwoStep
from tests.support import learner_of, replayed, same_weights, stop_halfway, table_of


def test_a_teams_rows_join_by_game_and_tick():
    # Agent 3 dies at tick 1, and agent 5 is cut short at tick 2.
    rows = {"agent": [3, 5, 5, 3, 5], "tick": [0, 0, 1, 1, 2], "game": [7] * 5, "reward": [0, 0, 2, 1, 4]}
    flags = {"last": np.bool_([0, 0, 0, 1, 1]), "terminated": np.bool_([0, 0, 0, 1, 0])}
    team = team_table(table_of([0, 1, 1, 0, 1], seen=[1, 2, 3, 4, 5], **rows, **flags), np.array([3, 5]), ["seen"], [])
    assert team["seen"].tolist() == [[1, 2], [4, 3], [0, 5]]
    assert team["reward"].tolist() == [0, 3, 4]
    assert team["acts"].tolist() == [[1, 1], [0, 1], [0, 0]]
    assert team["alive"].tolist() == [[1, 1], [0, 1], [0, 1]]
    assert (team["next"].tolist(), team["last"].tolist(), team["terminated"].any()) == ([1, 2, -1], [0, 0, 1], False)


def test_a_death_at_the_end_of_a_rollout_keeps_its_reward():
    experiment = replayed(Comings, {"name": "vdn", "rollout_length": 4}, policies={"*": {}}, num_envs=1)
    with rf.Trainer(experiment) as trainer:
        trainer.train(until=8)
        buffer = learner_of(trainer).replay.samples.table
    assert buffer["reward"][:9].tolist() == [0, 1, 1, 2, 2, 1, 1, 1, 1]
    assert buffer["next"][:9].tolist() == [1, 2, 3, 4, 5, 6, 7, 8, -1]


@pytest.mark.parametrize(("name", "earned"), [("qmix", 8), ("vdn", 7)])
@pytest.mark.slow
def test_only_qmix_solves_the_two_step_game(name, earned):
    algorithm = {"name": name, "exploration": "random", "steps_per_update": 4, "learning_rate": {"start": 3e-3}}
    run = rf.train(TwoStep, algorithm, network={"hidden": [32]}, steps=8000, engine="captured")
    assert run.evaluate(2).mean_return == earned


MEMORY = {"hidden": [32], "memory": "gru", "memory_size": 32, "window": 3}


@pytest.mark.parametrize("name", ["qmix", "vdn"])
@pytest.mark.slow
def test_teams_learn_with_masks_and_memory(name):
    algorithm = {"name": name, "burn_in": 1, "steps_per_update": 4, "minibatch_size": 96, "learning_rate": 3e-3}
    assert rf.train(Signs, algorithm, network=MEMORY, steps=8000, engine="captured").evaluate(20).mean_return == 3


@pytest.mark.slow
def test_qmix_resumes_exactly():
    experiment = replayed("mpe/simple_spread-v4", {"name": "qmix", "prioritized": True, "n_step": 2}, MEMORY)
    assert same_weights(rf.train(experiment).policy(), rf.resume(stop_halfway(experiment)).policy())


@pytest.mark.slow
def test_masks_memory_dict_observations_and_a_central_critic_train_together():
    run = rf.train(
        Signs, {"central_critic": True, "learning_rate": 2e-3}, network=MEMORY, steps=12_000, engine="captured"
    )
    assert run.evaluate(20).mean_return == 3
    assert run.metrics[-1]["info/named"] > 0.9

    # Deployed, each agent has an actor, which gets only that agent's observation.
    env, policy = Signs(), rf.load(run.path)
    assert "state/present" in policy.spec.critic_spaces
    actors, seen = {agent: policy.actor() for agent in env.possible_agents}, env.reset(seed=5)[0]
    while env.agents:
        seen, rewards, *_ = env.step({agent: actors[agent].act(seen[agent]) for agent in env.agents})
    assert rewards["scout_0"] == 1
