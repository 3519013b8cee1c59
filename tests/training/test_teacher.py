"""A policy starts from a teacher or from demonstrations, and goes beyond them."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import reinforge as rf
from reinforge.algorithms.common.imitation import imitation_loss
from reinforge.learner.demands import Lessons
from reinforge.policy.networks.continuous import Gaussian
from reinforge.policy.networks.distributions import Categorical
from reinforge.policy.networks.joint import ActionDistribution
from tests.players.toys import Aim, Crew, Hidden, Ladder, Lock, Tally, Throttles, aim_high, climb, pick_lock
from tests.support import learner_of, quick, replayed, same_weights, stop_halfway, watch_tables

SMALL = {"hidden": [32, 32]}


def test_the_pull_fades_after_the_imitation():
    lessons = Lessons(imitating=100, fading=200, driving=50)
    assert [lessons.pull(steps) for steps in (0, 100, 200, 300, 400)] == [1, 1, 0.25, 0, 0]


def test_the_distance_from_the_teacher():
    marks = {"valid": torch.tensor([[True, True, True]]), "teacher/asked": torch.tensor([[True, True, False]])}
    gaussian = ActionDistribution({"action": (Gaussian(gym.spaces.Box(-1, 1, (1,))), torch.zeros(1, 3, 1))})
    labels = {"teacher/action": torch.tensor([[[0.02], [0.525], [1.0]]])}
    # The errors count 0.02^2 / 0.1 and 0.525 - 0.025, in deviations of exp(-1.5).
    assert imitation_loss(gaussian, marks | labels).item() == pytest.approx(0.252 / 0.22313, rel=1e-4)
    assert imitation_loss(gaussian, marks | labels, squared=True).item() == pytest.approx(0.069006 / 0.049787, rel=1e-4)
    marginal = Categorical(gym.spaces.Discrete(2))
    choice = ActionDistribution({"action": (marginal, marginal.prepare(torch.zeros(1, 3, 2), None))})
    labels = {"teacher/action": torch.zeros(1, 3, 1, dtype=torch.int64)}
    assert imitation_loss(choice, marks | labels).item() == pytest.approx(0.7 * np.log(2))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("teacher", [Tally(), lambda observation, info: info["wanted"]])
def test_the_teacher_labels_each_state_and_takes_only_the_first_steps(teacher, workers):
    experiment = quick(Ladder, teacher=teacher, imitation={"steps": 64, "fade": 32}, workers=workers)
    with rf.Trainer(experiment) as trainer:
        tables = watch_tables(trainer)
        shares = [trainer.iterate()["teacher_share"] for _ in range(5)]
    assert shares == [1, 0, 0, 0, 0]
    assert [table["teacher/asked"][table.trainable].mean() for table in tables] == [1, 1, 1, 0, 0]
    for table in tables[:3]:
        assert (table["teacher/action"] == table["observation"] + 1)[table.trainable].all()
    assert (tables[0]["action"] == tables[0]["teacher/action"]).all()
    assert not (tables[1]["action"] == tables[1]["teacher/action"]).all()


def test_dagger_opens_a_lock_that_no_exploration_would():
    run = rf.train(Lock, "dagger", teacher=pick_lock, steps=2000)
    assert rf.evaluate(rf.load(run.path).actor(), Lock).mean_return == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [
        ({"name": "ppo", "gamma": 0.5, "rollout_length": 16}, 20_000),
        ({"name": "sac", "gamma": 0.5, "minibatch_size": 64, "warmup_steps": 100}, 4000),
    ],
)
def test_the_policy_starts_as_good_as_its_teacher_and_only_gets_better(algorithm, steps):
    run = rf.train(Aim, algorithm, network=SMALL, teacher=aim_high, baseline=aim_high, steps=steps)
    gains = [row["evaluation_gain/baseline"] for row in run.metrics if "evaluation_steps" in row]
    assert min(gains) > -0.15
    assert gains[-1] > 2


@pytest.mark.slow
def test_a_privileged_teacher_trains_a_student_that_remembers_its_noisy_sensor():
    def knows(observation):
        return int(observation["truth"][0] > 0)

    network = {"critic_keys": ["truth"], "memory": "gru", "memory_size": 16, "hidden": [16]}
    run = rf.train(Hidden, "dagger", teacher=knows, network=network, steps=8000)
    # The latest reading alone earns 8.97, and the mean of all so far 11.0.
    assert 10.5 < run.evaluate(300).mean_return < 11.5
    assert run.policy().actor().act({"sensor": [3.0]}) == 1


def test_a_run_teaches_from_the_critic_only_key_that_it_was_trained_on():
    def truth_only():
        env = Hidden()
        return gym.wrappers.TransformObservation(env, lambda seen: seen["truth"], env.observation_space["truth"])

    teacher = rf.train(truth_only, "dagger", teacher=lambda seen: int(seen[0] > 0), steps=512)
    with rf.Trainer(quick(Hidden, teacher=teacher, network={"critic_keys": ["truth"]})) as trainer:
        tables = watch_tables(trainer)
        trainer.iterate()
    (table,) = tables
    assert (table["teacher/action"] == (table["observation/truth"] > 0))[table.trainable].all()
    with pytest.raises(rf.SettingsError, match="the teacher: the policy 'default' cannot act here"):
        rf.Trainer(quick(Hidden, teacher=teacher))


class Drifts:
    def reset(self):
        self.level = np.zeros(2)

    def act(self, observation):
        self.level += 0.07
        return self.level


@pytest.mark.parametrize(
    "experiment",
    [
        quick(Throttles, teacher=Drifts, imitation={"steps": 200}, network={"memory": "gru"}, engine="captured"),
        quick(Crew, teacher=Drifts(), imitation={"steps": 64, "fade": 200}, policies={"*": {}}),
        quick(Throttles, {"name": "dagger"}, teacher=Drifts, engine="captured"),
        replayed(Throttles, "sac", teacher=Drifts, imitation={"steps": 64}, engine="captured"),
        replayed(Ladder, "sac", teacher=Tally, constraints={"cost": 5}, evaluation={"episodes": 2}),
    ],
    ids=["ppo", "agents", "dagger", "sac", "sac with a limit"],
)
def test_a_run_with_a_stateful_teacher_resumes_exactly(experiment):
    resumed = rf.resume(stop_halfway(experiment))
    assert same_weights(resumed.policy(checkpoint="latest"), rf.train(experiment).policy(checkpoint="latest"))


def test_auto_chooses_with_a_teacher_and_from_another_run():
    run = rf.train(Ladder, "auto", teacher=climb, steps=600, num_envs=2, imitation={"steps": 600})
    assert run.evaluate(1).mean_return == 10
    assert rf.train(Ladder, "auto", init_from=run.path, steps=32, num_envs=2).evaluate(1).mean_return == 10


class Masked(Ladder):
    def action_masks(self):
        return np.array([True, True, True, False, True])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "dagger"}, "teacher: DAgger needs one"),
        ({"algorithm": "dqn", "teacher": climb}, "teacher: DQN cannot follow one"),
        ({"imitation": {"steps": 5}}, "imitation: needs `teacher`"),
        ({"algorithm": "dagger", "teacher": climb, "imitation": {"fade": 5}}, "imitation.fade: does not apply"),
        ({"teacher": 3}, "teacher: should be a function"),
        ({"teacher": lambda seen: 9}, "the teacher gave 9 for action.*at step 1 of"),
        ({"teacher": climb, "env": Masked}, "the teacher gave 3, which the action mask forbids, at step 3 of"),
    ],
)
def test_what_cannot_be_taught_is_refused(settings, message):
    with pytest.raises(rf.ReinforgeError, match=message):
        rf.train(**{"env": Ladder, "steps": 64} | settings)


def test_demonstrations_show_dqn_a_reward_that_it_never_finds_alone():
    (shown,) = rf.record(pick_lock, "shown", Lock, episodes=2)
    algorithm = {"name": "dqn", "warmup_steps": 100, "steps_per_update": 1, "minibatch_size": 32, "gamma": 0.9}
    algorithm |= {"tau": 1, "target_update_every": 50}
    assert rf.train(Lock, algorithm, network=SMALL, steps=2000, dataset=shown).evaluate(1).mean_return == 1
    assert rf.train(Lock, algorithm, network=SMALL, steps=2000).evaluate(1).mean_return == 0


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm": {"name": "td3", "prioritized": True, "n_step": 2}},
        {"network": {"memory": "gru", "window": 2}},
        {"teacher": Drifts, "constraints": {"heat": 1}, "evaluation": {"episodes": 2}},
    ],
)
def test_half_of_each_minibatch_comes_from_a_data_frame(settings):
    frame = pd.DataFrame({"episode": 0, "obs": np.arange(8) / 10, "action_0": 0.1, "action_1": 0.9, "reward": 7.0})
    frame["terminated"] = frame.index == 7
    experiment = replayed(Throttles, **{"algorithm": "sac"} | settings, dataset={"path": frame, "action": "action*"})
    with rf.Trainer(experiment) as trainer:
        trainer.train()
        (minibatch,) = learner_of(trainer).objective.source.sample(16, 1)
    own, shown = np.split(minibatch["reward"][0], 2)
    assert own.max() < 4
    assert shown.min() >= 7
    resumed = rf.resume(stop_halfway(experiment))
    assert same_weights(resumed.policy(checkpoint="latest"), trainer.policies["default"])


def test_sac_leaves_its_teacher_no_faster_than_its_critics_learn():
    def fade(**algorithm):
        with rf.Trainer(rf.Experiment(env=Aim, algorithm=algorithm, teacher=aim_high, steps=9000)) as trainer:
            return trainer.experiment.imitation.fade

    assert (fade(name="ppo"), fade(name="sac"), fade(name="sac", gamma=0.5)) == (3000, 30_000, 3000)
