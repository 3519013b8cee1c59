"""Replay for a user's algorithm, hindsight, and stacked frames."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import reinforge as rf
from examples.replayed_actor_critic import ReplayedActorCritic
from reinforge.data.replay import ReplayBuffer, Sequences
from reinforge.data.replay.hindsight import ACHIEVED, DESIRED, Her, Hindsight, goal_rows
from reinforge.presets.envs import FlipBits
from reinforge.storage.migrations import upgraded
from tests.support import learner_of, replayed, same_weights, stop_halfway, table_of, watch_tables
from tests.toys import Anything, Patience


@pytest.mark.slow
def test_the_example_learns_from_replay_and_resumes_exactly():
    experiment = rf.Experiment(env=Patience, algorithm=ReplayedActorCritic(), steps=5120, engine="captured")
    whole = rf.train(experiment)
    assert whole.evaluate().mean_return == 5
    assert whole.metrics[-1]["importance_weight"] < 1
    assert same_weights(whole.policy(), rf.resume(stop_halfway(experiment)).policy())


@pytest.mark.parametrize(("actions", "log_prob"), [(Discrete(5), -math.log(5)), (Box(0, 9, (2,)), -math.log(4))])
def test_the_warm_up_records_the_probability_of_its_own_random_action(actions, log_prob):
    with rf.Trainer(replayed(lambda: Anything(None, actions), "sac")) as trainer:
        tables = watch_tables(trainer)
        for _ in range(3):
            trainer.iterate()
    first, _, last = (table["log_prob"][table.trainable] for table in tables)
    assert first == pytest.approx(log_prob) and last != pytest.approx(log_prob)


def walk(terminated=False):
    """One episode that passes 0, 1, 2, 3 and 4 on the way to the goal 9. Each step costs 1."""
    columns = {ACHIEVED: np.arange(5.0)[:, None], DESIRED: np.full((5, 1), 9.0), "previous": [-1, 0, 1, 2, 3]}
    return table_of([0] * 5, reward=np.array([0, -1, -1, -1, -1.0]), terminated=[False] * 4 + [terminated], **columns)


def reached(achieved, desired, info):
    return (achieved == desired)[:, 0]


def cost(achieved, desired, info):
    return reached(achieved, desired, info) - 1.0


@pytest.mark.parametrize(
    ("look_back", "rows"), [(False, [3, 3, 4, 4]), (True, [1, 2, 3, 4])], ids=["future", "episode"]
)
def test_goals_come_from_the_steps_that_the_strategy_allows(look_back, rows):
    table, fractions = walk(), np.array([0, 0.3, 0.6, 1])
    assert goal_rows(table["next"], table["previous"], np.full(4, 2), fractions, look_back).tolist() == rows


def relabelled(table, starts, terminated=reached, strategy="final", n_step=3, hindsight=None):
    hindsight = hindsight or Hindsight(Her(strategy=strategy, ratio=1), cost, terminated, np.random.default_rng(0))
    sequences = Sequences([DESIRED], [], lambda table, rows, given: given, 0.5, n_step, hindsight=hindsight)
    columns = sequences(table, np.array(starts))
    return columns[DESIRED][..., 0].tolist(), columns["reward"][0].tolist(), columns["discount"][0].tolist()


def test_rewards_and_termination_follow_the_new_goal_over_n_steps():
    goals, rewards, discounts = relabelled(walk(), [0, 1, 3])
    assert (goals, rewards, discounts) == ([[4] * 3] * 2, [-1.75, -1.5, 0], [0.125, 0, 0])


def test_a_goal_function_that_takes_no_batch_is_called_for_each_goal():
    def is_near(achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.5)

    assert relabelled(walk(), [0, 1, 3], is_near)[2] == [0.125, 0, 0]


def test_the_reward_scale_allows_for_successes_before_any_is_real():
    class Sparse(Reach):
        def compute_reward(self, achieved, desired, info):
            return reached(np.atleast_2d(achieved), np.atleast_2d(desired), info).astype(float).squeeze()

    with rf.Trainer(replayed(Sparse, {"name": "crossq", "her": True, "gamma": 1, "rollout_length": 5})) as trainer:
        trainer.iterate()
    assert trainer.policies["default"].connectors.reward_unit == pytest.approx(np.std([0] * 5 + [1, 2, 3, 4, 5]))


def test_a_return_stops_where_the_new_goal_is_first_reached():
    table = walk()
    table[ACHIEVED][2] = 4
    assert relabelled(table, [0])[1:] == ([-1], [0])


def test_a_crash_still_ends_the_episode_and_keeps_its_penalty_but_the_old_goal_does_not():
    crash, success = walk(terminated=True), walk(terminated=True)
    crash["reward"][4], success["reward"][4], success[DESIRED][:] = -6, 0, 4
    never = lambda achieved, desired, info: np.zeros(len(achieved), bool)  # noqa: E731
    assert relabelled(crash, [3], never)[1:] == ([-5], [0])
    goals, rewards, discounts = relabelled(success, [3] * 30, strategy="episode")
    assert {*zip(goals[0], rewards, discounts, strict=True)} == {(1, -1, 0.5), (2, -1, 0.5), (3, -1, 0.5), (4, 0, 0)}


@pytest.mark.parametrize(("ends", "discount"), [(True, 0), (False, 0.5)])
def test_real_steps_show_whether_reaching_a_goal_ends_an_episode(ends, discount):
    hindsight, seen = Hindsight(Her(strategy="final", ratio=1), cost, None, np.random.default_rng(0)), walk(ends)
    seen[DESIRED][:], seen["reward"][4] = 4, 0
    hindsight.observe(walk(terminated=True))
    hindsight.observe(seen)
    assert relabelled(walk(), [3], hindsight=hindsight)[1:] == ([0], [discount])


@pytest.mark.slow
def test_only_hindsight_solves_flipping_bits():
    with_her, without = (rf.train(rf.preset("dqn-her-bits", steps=3000, algorithm={"her": it})) for it in (True, False))
    assert with_her.evaluate(50).info["is_success"] > 0.8 > 0.2 > without.evaluate(50).info["is_success"]


class Reach(gym.Env):
    observation_space = gym.spaces.Dict(dict.fromkeys(["achieved_goal", "desired_goal"], Box(-99, 99, (1,))))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.normal(size=1).astype(np.float32), 0
        return {"achieved_goal": self.place, "desired_goal": np.float32([50])}, {}

    def step(self, action):
        self.place, self.time = self.place + action, self.time + 1
        seen = {"achieved_goal": self.place, "desired_goal": np.float32([50])}
        return seen, self.compute_reward(*seen.values(), {}), False, self.time == 5, {}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired)[..., 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "network"),
    [({"name": "tqc", "n_step": 2}, {}), ({"name": "td3", "prioritized": True}, {"memory": "gru", "window": 3})],
)
def test_hindsight_resumes_exactly_with_workers_and_normalises_both_goals_alike(algorithm, network):
    alone, helped = (replayed(Reach, algorithm | {"her": True}, network, workers=it, steps=96) for it in (0, 1))
    policy = rf.train(alone).policy()
    assert same_weights(policy, rf.resume(stop_halfway(helped)).policy())
    achieved, desired = policy.connectors.connectors[0].statistics.values()
    assert achieved.mean.item() == pytest.approx(desired.mean.item()) == pytest.approx(25, abs=1)


def test_what_hindsight_cannot_relabel_is_refused():
    with pytest.raises(rf.SettingsError, match="her: needs a Dict observation with achieved_goal"):
        rf.Trainer(replayed(algorithm={"name": "dqn", "her": True}))
    with pytest.raises(rf.SettingsError, match="a connector must not remember them"):
        rf.Trainer(replayed(FlipBits, {"name": "dqn", "her": True}, connectors=["frame_stack"]))
    with pytest.raises(rf.SettingsError, match="should give one number for each of"):
        rf.train(replayed(FlipBits, {"name": "dqn", "her": {"reward": lambda *given: np.ones(99)}}))


def stacked_rollout(random, stream, length, padding):
    frames = random.integers(255, size=(length, 64), dtype=np.uint8)
    padded = np.concatenate([[padding(frames[0])] * 3, frames])
    stacks = np.stack([padded[step : step + 4] for step in range(length)])
    last = np.arange(length) == length - 1
    return table_of(
        [stream] * length, observation=stacks, reward=np.zeros(length), terminated=last, last=last, step=range(length)
    )


@pytest.mark.parametrize("padding", [lambda it: it, np.zeros_like], ids=["repeated", "zeros"])
def test_stacked_frames_come_back_unchanged_and_take_memory_once(padding):
    random, wanted = np.random.default_rng(0), np.zeros((50, 4, 64), np.uint8)
    buffers = [ReplayBuffer({"observation": wanted[:1]}, [], 50) for _ in range(3)]
    for stream in range(40):
        rollout = stacked_rollout(random, stream, int(random.integers(2, 20)), padding)
        if stream == 30:
            rollout["observation"][1, 0] += 1
        wanted[buffers[0].append(rollout)] = rollout["observation"]
        state = buffers[0].state_dict()
        assert np.array_equal(
            buffers[0].gather(["observation"], np.arange(len(buffers[0])))["observation"], wanted[: len(buffers[0])]
        )
    assert len(state["stacks"]["observation"]["frames"]) < 70 and "observation" not in state["columns"]
    buffers[1].load_state_dict(state)
    older = {name: it for name, it in state.items() if name != "stacks"}
    older["columns"] = state["columns"] | {"observation": wanted}
    stored = {"training": {"layout": {"learners": 0}}, "replay": {"default": {"ring": older}}}
    buffers[2].load_state_dict(upgraded(1, "replay", stored.__getitem__)["learners"][0]["default"]["buffer"])
    rollout = stacked_rollout(random, 40, 9, padding)
    for buffer in buffers:
        wanted[buffer.append(rollout)] = rollout["observation"]
        assert np.array_equal(buffer.gather(["observation"], np.arange(50))["observation"], wanted)


@pytest.mark.slow
def test_the_default_replay_for_atari_takes_under_7_5_gib():
    with rf.Trainer(rf.Experiment(env="ALE/Pong-v5", algorithm="dqn")) as trainer:
        for _ in range(3):
            trainer.iterate()
        buffer = learner_of(trainer).replay.samples.table
    store = buffer._stacks["observation"]
    arrays = [*buffer.columns.values(), store._frames, store._index, store._users]
    assert (buffer.capacity, len(store.state_dict(97)["frames"]) <= 97) == (1_000_000, True)
    assert sum(it.nbytes for it in arrays) < 7.5 * 2**30


@pytest.mark.slow
def test_a_run_with_stacked_frames_resumes_exactly_and_learns_as_without_sharing(monkeypatch):
    experiment = replayed(lambda: Anything(Box(-1, 1, (20,)), Discrete(2)), connectors=["frame_stack"], steps=256)
    with rf.Trainer.resume(stop_halfway(experiment), env=experiment.env) as trainer:
        trainer.train()
        assert list(learner_of(trainer).replay.samples.table._stacks) == ["observation"]
    monkeypatch.setattr("reinforge.data.replay.buffer.may_be_stacked", lambda row: False)
    assert same_weights(trainer.policies["default"], rf.train(experiment).policy())
