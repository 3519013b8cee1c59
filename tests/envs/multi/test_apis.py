import gc
import sys
from itertools import pairwise

import numpy as np
import pytest
from gymnasium import spaces

import reinforge as rf
from reinforge.algorithms.common.costs import step_costs
from reinforge.envs import EnvSource
from tests.games import Comings, Rates, Signs, Strangers, Turns, TwoStep, number
from tests.support import assert_recorded_log_probs_hold, quick, same_weights, stop_halfway, transitions, watch_tables


def tables_of(env, length, iterations, **settings):
    with rf.Trainer(quick(env, {"rollout_length": length, "learning_rate": 0}, num_envs=1, **settings)) as trainer:
        # With biases, even an observation of 0 leaves a trace in the memory.
        for policy in trainer.policies.values():
            policy.body.hidden[0].bias.data.fill_(1)
        tables = watch_tables(trainer)
        metrics = [trainer.iterate() for _ in range(iterations)]
    return tables, metrics[-1]


def test_agents_join_and_die():
    tables, metrics = tables_of(Comings, 4, 4, policies={"unit_*": {}})
    # In the first episode, the last row of the agent that dies waits for a late reward. None comes.
    assert (3, 1, 4, True) in transitions(tables[1])
    tables = tables[2:]
    agents = np.concatenate([table["agent"][table.trainable] for table in tables])
    assert np.bincount(agents, minlength=3).tolist() == [4, 6, 0]
    assert transitions(tables[0])[3] == (3, 1, 4, True)
    assert transitions(tables[1])[-1] == (7, 1, 8, False)
    assert (metrics["episode_return"], metrics["episode_length"], metrics["unit/episode_return"]) == (10, 8, 5)


def test_a_reused_name_starts_with_fresh_memory():
    (table,), _ = tables_of(Comings, 8, 1, env_args={"again": True}, policies={"*": {}}, network={"memory": "gru"})
    own = (table["agent"] == 0) & table.trainable
    assert table["observation"][own, 0].tolist() == [0, 1, 2, 3, 6, 7]
    assert table["memory"][own].any((1, 2)).tolist() == [False, True, True, True, False, True]


def test_the_loser_gets_its_last_reward():
    (x, o), _ = tables_of(Turns, 3, 1)
    assert transitions(x) == [(0, 0, 2, False), (2, 1, 3, True)]
    assert transitions(o) == [(1, -1, 3, True)]


def test_rewards_between_an_agents_turns_add_up():
    script = [("x", {"x": 2}), ("o", {"x": 3}), ("x", {})]
    (x, _), metrics = tables_of(Turns, 3, 1, env_args={"script": script})
    assert transitions(x)[0] == (0, 5, 2, False)
    assert metrics["steps"] == 3


@pytest.mark.slow
def test_an_agent_that_acts_every_fifth_step_keeps_its_memory_through_short_rollouts():
    tables, _ = tables_of(Rates, 3, 8, network={"memory": "gru"})
    slow = [table for table in tables if table["observation"].shape[1] == 2]
    rows = [(table, row) for table in slow for row in np.flatnonzero(table.trainable)]
    assert [table["observation"][row, 0] for table, row in rows] == [0, 5, 10, 15, 20]
    assert [table["reward"][table["next"][row]] for table, row in rows] == [5, 5, 5, 5, 2]
    assert [table["terminated"][table["next"][row]] for table, row in rows] == [False] * 4 + [True]
    for (before, row), (after, same) in pairwise(rows):
        assert after["memory"][same].any()
        assert np.array_equal(before["memory"][before["next"][row]], after["memory"][same])


@pytest.mark.slow
def test_fresh_names_leave_memory_flat():
    with rf.Trainer(quick(Strangers, {"rollout_length": 125}, num_envs=40, steps=10**6)) as trainer:

        def blocks_after(iterations):
            for _ in range(iterations):
                episodes = len(trainer._loop.stages.collector.runner.collect(125).episodes)
            assert episodes == 5000
            gc.collect()
            return sys.getallocatedblocks()

        warm = blocks_after(2)
        assert blocks_after(20) - warm < 2000


@pytest.mark.parametrize("engine", ["eager", "captured"])
@pytest.mark.parametrize("memory", [None, "lstm"])
@pytest.mark.parametrize("env", ["classic/tictactoe-v3", Signs])
def test_recorded_log_probs_hold(env, memory, engine):
    network = {"memory": memory, "window": 3} if memory else {}
    assert_recorded_log_probs_hold(quick(env, {"central_critic": True}, network=network, engine=engine))


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "mpe/simple_spread-v4", "algorithm": {"central_critic": True}, "network": {"memory": "gru"}},
        {"env": "mpe/simple_speaker_listener-v4", "policies": {"speaker": {}, "listener": "random"}},
        {"env": "classic/connect_four-v3", "self_play": {"pool_size": 2, "snapshot_every": 32, "mirror": 0.2}},
        {"env": Rates, "algorithm": {"rollout_length": 3}, "steps": 108, "network": {"memory": "gru"}},
    ],
    ids=["central", "random", "self-play", "rates"],
)
@pytest.mark.slow
def test_resume_is_exact(settings, caplog):
    whole, resumed = rf.train(quick(**settings)), rf.resume(stop_halfway(quick(**settings)))
    assert "anew" not in caplog.text
    for name in ("agent", "speaker", "player", "fast", "slow"):
        if f"{name}/episode_return" in whole.metrics[-1]:
            assert same_weights(whole.policy(name), resumed.policy(name))
    assert [row["episode_return"] for row in whole.metrics] == [row["episode_return"] for row in resumed.metrics]


def test_episodes_that_do_not_repeat_start_anew(caplog):
    class Unseeded(Signs):
        def observe(self):
            return {agent: seen | {"clock": number(np.random.rand())} for agent, seen in super().observe().items()}

    run = rf.resume(stop_halfway(quick(Unseeded)), env=Unseeded)
    assert "2 of 2 episodes in progress start anew" in caplog.text
    assert {row["episode_length"] for row in run.metrics} == {3}


def test_the_state_is_the_envs_own_or_else_all_observations():
    own = EnvSource(TwoStep, {}).with_options(with_state=True).open(1, 0)
    assert own.groups[0].state_space == spaces.Discrete(3)
    assert own.step([[np.array([1, 0])]]).ready[0].columns["state"].tolist() == [2, 2]
    joint = EnvSource(Comings, {}).with_options(with_state=True).open(1, 0)
    columns = joint.step([[np.array([0])]]).ready[0].columns
    assert columns["state/present"].tolist() == [[1, 0, 0]]
    assert (columns["state/unit_a:observation"], columns["state/unit_b:observation"]) == (1, 0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"action_mask": np.zeros(4, np.int8)}, "the action mask allows nothing"),
        ({"clock": number(np.nan)}, r"observation/clock\[0\] is nan"),
        ({"clock": np.zeros(2)}, "observation/clock has shape"),
    ],
)
def test_a_space_violation_names_env_and_agent(fault, message):
    class Broken(Signs):
        def observe(self):
            seen = super().observe()
            return seen | ({"scout_1": seen["scout_1"] | fault} if self.time == 2 else {})

    with pytest.raises(rf.EnvError, match=f"env 0, agent scout_1, step 2: {message}"):
        rf.train(quick(Broken))


def test_a_time_limit_loses_no_reward_of_an_agent_that_waits_for_its_turn():
    script = [(agent, {agent: 1}) for agent in "xo" * 5]
    played = rf.evaluate("random", Turns, 1, env_args={"script": script}, max_steps=4)
    assert played.by_agent == {"x": 2, "o": 2}


class PaidTurns(Turns):
    def step(self, action):
        self.infos[self.agent_selection] = {"cost": 1}
        super().step(action)


def test_a_time_limit_loses_no_cost_of_an_agent_that_waits_for_its_turn():
    script = [(agent, {}) for agent in "xo" * 5]
    assert rf.evaluate("random", PaidTurns, 1, env_args={"script": script}, max_steps=4).info == {"cost": 2}


class Billed(Turns):
    """`bill` makes the infos of the agents, given the old ones and the mover."""

    def __init__(self, bill, order):
        super().__init__([(agent, {}) for agent in order])
        self.bill, self.possible_agents = bill, sorted(set(order))

    def step(self, action):
        if action is not None:
            self.infos = self.bill(self.infos, self.agent_selection)
        super().step(action)


def cleared(infos, mover):
    return {agent: {"cost": 1} if agent == mover else {} for agent in infos}


def with_a_shared_entry(infos, mover):
    return cleared(infos, mover) | {"common": {"x_has_moved": mover == "x"}}


def zeroed_in_place(infos, mover):
    for agent, info in infos.items():
        info["cost"] = int(agent == mover)
    return infos


def charged_to_x(infos, mover):
    return {agent: {"cost": 1} if (agent, mover) == ("x", "o") else {} for agent in infos}


def settled_by_o(infos, mover):
    """As in a parallel env that takes turns, each agent's info still stands after its next move."""
    return {agent: {"cost": 1 - info.get("cost", 0)} for agent, info in infos.items()} if mover == "o" else infos


def owed_since_its_move(infos, mover):
    return {agent: {"cost": 1 + (agent != mover) * info.get("cost", 0)} for agent, info in infos.items()}


@pytest.mark.parametrize(
    ("bill", "order", "max_steps", "mean"),
    [
        (cleared, "xoxoxo", None, 3),
        (cleared, "xoxoxo", 4, 2),
        (cleared, "xxoxxo", None, 3),
        (with_a_shared_entry, "xoxoxo", None, 3),
        (zeroed_in_place, "xozxoz", None, 2),
        (charged_to_x, "xozxoz", None, 2 / 3),
        (settled_by_o, "xoxoxo", None, 2),
        (owed_since_its_move, "xoxoxo", None, 6),
    ],
)
def test_each_cost_counts_once_however_a_turn_based_env_keeps_its_infos(bill, order, max_steps, mean):
    played = rf.evaluate("random", lambda: Billed(bill, order), 2, max_steps=max_steps)
    assert played.totals["cost"].tolist() == [mean, mean]


def test_a_cleared_cost_is_charged_to_the_move_that_had_it():
    settings = {"constraints": {"cost": 1}, "evaluation": {"episodes": 1, "every": 100}, "engine": "eager"}
    tables, _ = tables_of(lambda: Billed(cleared, "xoxo"), 4, 1, **settings)
    assert [step_costs(table).ravel().tolist() for table in tables] == [[1, 1], [1, 1]]


class Tolls(Comings):
    price = 1

    def step(self, actions):
        return *super().step(actions)[:4], {agent: {"cost": self.price, "price": self.price} for agent in actions}


def test_a_resumed_episode_keeps_the_costs_that_it_had():
    settings = {"constraints": {"cost": 1}, "evaluation": {"episodes": 1, "every": 100}, "policies": {"unit_*": {}}}
    with rf.Trainer(quick(Tolls, {"rollout_length": 5}, num_envs=1, engine="eager", **settings)) as trainer:
        trainer.iterate()
        trainer.set_env(price=5)
    with rf.Trainer.resume(trainer.run_dir) as trainer:
        tables = watch_tables(trainer)
        metrics = trainer.iterate()
    # A has paid 1 four times, and its last row still waits. B has paid 1 three times, and pays 5 three times more.
    assert (metrics["info/cost"], metrics["info/price"]) == ((4 + 18) / 2, (1 + 5) / 2)
    assert set(step_costs(tables[0]).ravel()) == {1, 5}


class Numbered(Strangers):
    """Its episodes take three steps."""

    def reset(self, seed=None, options=None):
        self.time = 0
        return super().reset()

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        if self.time == 3:
            return super().step(actions)
        return dict.fromkeys(actions, number(0)), {}, {}, {}, {}


def test_an_episode_whose_replay_has_other_agents_starts_anew():
    run = rf.resume(stop_halfway(quick(Numbered, steps=64, engine="eager")))
    assert [row["episode_return"] for row in run.metrics] == [2, 2]
