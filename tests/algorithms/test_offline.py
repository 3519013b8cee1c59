import numpy as np
import pytest
import torch
from gymnasium import spaces

import reinforge as rf
from reinforge.algorithms.iql import expectile_loss
from tests.support import learner_of, quick, replayed, same_weights, stop_halfway
from tests.toys import Anything, Maze, Patience, Recall, Target

SMALL = {"hidden": [32, 32]}


def random_walks(env, episodes, **settings):
    rf.train(quick(env, {"learning_rate": 0}, steps=32, **settings)).record("walks", episodes, explore=True)
    return "walks"


def test_the_expectile_loss_weighs_gains_above_losses():
    assert expectile_loss(torch.tensor([2.0, -2.0]), 0.75).tolist() == [3, 1]


@pytest.mark.parametrize("algorithm", [{"name": "iql", "expectile": 0.9}, {"name": "cql"}], ids=str)
@pytest.mark.slow
def test_the_shortest_path_is_found_from_random_walks(algorithm):
    algorithm |= {"gamma": 0.9, "tau": 0.05, "minibatch_size": 128, "learning_rate": {"start": 3e-3}}
    dataset = random_walks(Maze, 100)
    assert rf.train(Maze, algorithm, dataset=dataset, network=SMALL, steps=2500, engine="captured").evaluate(
        1
    ).lengths == [8]


@pytest.mark.parametrize("name", ["marwil", "iql", "cql"])
@pytest.mark.slow
def test_continuous_actions_beat_the_random_data(name):
    algorithm, dataset = {"name": name, "minibatch_size": 64, "learning_rate": 3e-3}, random_walks(Target, 600)
    assert rf.train(Target, algorithm, dataset=dataset, network=SMALL, steps=1500).evaluate(50).mean_return > -0.7
    assert rf.train(Target, "bc", dataset=dataset, network=SMALL, steps=500).evaluate(50).mean_return < -1


@pytest.mark.parametrize("name", ["marwil", "iql", "cql"])
@pytest.mark.slow
def test_memory_and_masks_pick_out_the_good_episodes(name):
    network = {"hidden": [32], "memory": "gru", "memory_size": 16, "window": 4}
    algorithm = {"name": name, "minibatch_size": 64, "burn_in": 3, "learning_rate": 3e-3}
    run = rf.train(Recall, algorithm, dataset=random_walks(Recall, 300), network=network, steps=1500, engine="captured")
    assert run.evaluate(30).mean_return == 1


def test_cql_keeps_to_what_the_data_shows():
    # The data never leaves the first cell by action 1, so nothing says what that is worth.
    with open("log.csv", "w") as file:
        file.write("episode,obs,action,reward,terminated\n" + "".join(f"{it},0,0,-1,1\n" for it in range(20)))
    algorithm = {"name": "cql", "minibatch_size": 16}
    assert rf.train(Patience, algorithm, dataset="log.csv", network=SMALL, steps=500).policy().actor().act(0) == 0


def test_held_out_episodes_show_overfitting():
    dataset = {"path": random_walks(lambda: Anything(spaces.Box(-1, 1, (8,))), 10), "validation": 0.3}
    with rf.Trainer({"dataset": dataset, "algorithm": {"name": "bc", "learning_rate": 0.01}, "steps": 500}) as trainer:
        trainer.train()
        table, training, validation = learner_of(trainer).dataset
    assert (len(set(table["stream"][training])), len(set(table["stream"][validation]))) == (7, 3)
    last = rf.Run(trainer.run_dir).metrics[-1]
    assert last["loss"] < 0.1 and last["validation_loss"] > 2
    assert (last["steps"], last["updates"]) == (500, 500)


def test_validation_needs_no_larger_minibatch_than_training():
    dataset = {"path": random_walks(Maze, 20), "validation": 0.5}
    algorithm, sizes = {"name": "bc", "minibatch_size": 4, "rollout_length": 2}, []
    with rf.Trainer({"dataset": dataset, "algorithm": algorithm, "engine": "eager"}) as trainer:
        trainer.policies["default"].body.register_forward_hook(lambda _, __, out: sizes.append(out[0].shape[1]))
        trainer.iterate()
        held_out = learner_of(trainer).dataset[2]
    assert len(held_out) > 4 and sizes == [4] * (2 + -(-len(held_out) // 4))


def test_stateful_connectors_see_a_dataset_as_they_would_a_rollout():
    connectors = ["previous_action", {"name": "frame_stack", "frames": 2}, "previous_reward"]
    with rf.Trainer({"dataset": random_walks(Patience, 20), "algorithm": "bc", "connectors": connectors}) as trainer:
        table = learner_of(trainer).dataset.table
    third = np.flatnonzero((table["observation"] == [1, 2]).all(1) & table.trainable)
    assert len(third) and (table["previous_action"][third] == [0, 1, 1]).all()
    assert set(table["previous_reward"][table["terminated"], 0]) == {1, 5}
    assert not table["previous_action"][table["previous"] < 0].any()


@pytest.mark.parametrize("name", ["bc", "marwil", "iql", "cql"])
@pytest.mark.slow
def test_resume_is_exact(name):
    algorithm = {"name": name, "rollout_length": 5, "minibatch_size": 8}
    experiment = rf.Experiment(dataset=random_walks("Pendulum-v1", 2), algorithm=algorithm, network=SMALL, steps=20)
    assert same_weights(rf.train(experiment).policy(), rf.resume(stop_halfway(experiment)).policy())


class Unpaid(Target):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0.0, *rest


@pytest.mark.slow
def test_gail_imitates_without_the_envs_reward():
    seen = np.linspace(-1, 1, 200)
    with open("expert.csv", "w") as file:
        file.write("obs,action,terminated\n" + "".join(f"{it},{15 + 3 * it},1\n" for it in seen))
    dataset = {"path": "expert.csv", "episode": None, "reward": None}
    run = rf.train(Unpaid, {"name": "gail", "rollout_length": 64}, dataset=dataset, steps=30_000, engine="captured")
    assert run.evaluate(50, env=Target).mean_return > -0.4


@pytest.mark.slow
def test_a_cloned_policy_starts_ppo_unchanged_and_waits_for_its_critic():
    network = {"hidden": [16], "activation": "relu", "memory": "gru", "memory_size": 8}
    dataset = random_walks("Pendulum-v1", 3)
    clone = rf.train("Pendulum-v1", "bc", dataset=dataset, network=network, connectors=["previous_action"], steps=50)
    with rf.Trainer(quick("Pendulum-v1", init_from={"path": clone.path, "critic_warmup": 64}, steps=128)) as trainer:
        trainer.save()
        scores = [rf.Run(trainer.run_dir).evaluate(2).returns]
        critic = trainer.policies["default"].critic.hidden[0].weight.clone()
        for until in (64, 96):
            trainer.train(until)
            scores.append(rf.Run(trainer.run_dir).evaluate(2).returns)
            assert not torch.equal(trainer.policies["default"].critic.hidden[0].weight, critic)
    assert clone.evaluate(2).returns == scores[0] == scores[1] != scores[2]
    clone.path.rename("elsewhere")
    assert rf.resume(trainer.run_dir).metrics[-1]["steps"] == 128


@pytest.mark.parametrize(("first", "second"), [("sac", "ppo"), ("sac", "tqc"), ("td3", "ddpg")])
def test_other_algorithms_start_each_other(first, second):
    source = rf.train(replayed("Pendulum-v1", first))
    with rf.Trainer({"env": "Pendulum-v1", "algorithm": second, "init_from": source.path}) as trainer:
        seen = np.float32([1, 0, 3])
        assert trainer.policies["default"].actor().act(seen) == source.policy().actor().act(seen)
        assert not getattr(trainer.experiment.algorithm, "random_warmup", False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": {"hidden": [8]}}, r"network.hidden is \(64, 64\) in that policy, but \(8,\) here"),
        ({"network": {"memory": "lstm"}}, "network.memory is None in that policy, but lstm here"),
        ({"algorithm": "dqn"}, "the distribution of action is categorical in that policy, but q_values here"),
        ({"algorithm": {"normalize_observations": False}, "connectors": ["clip"]}, "connectors is .'normalize'"),
        ({"env": "Acrobot-v1"}, "init_from: .* the observation space is"),
        ({"init_from": "nowhere"}, "init_from: nowhere is not a run folder"),
        ({"algorithm": "bc"}, "dataset: BC needs one"),
        ({"dataset": "log.csv"}, "dataset: PPO reads none"),
        ({"algorithm": "bc", "dataset": "x", "workers": 2}, "workers: does not apply"),
        ({"algorithm": "iql", "dataset": {"path": "log.csv", "reward": None}}, "IQL needs rewards"),
        ({"algorithm": "bc", "dataset": {"path": "x", "end": "done"}}, "dataset.end: applies only to a table"),
    ],
)
def test_a_mismatch_names_its_part(settings, message):
    rf.train(quick(steps=32, run_dir="source"))
    with pytest.raises(rf.SettingsError, match=message):
        rf.train(**{"env": "CartPole-v1", "init_from": "source"} | settings)
