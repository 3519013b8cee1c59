import json
from collections import Counter

import pytest

import reinforge as rf
from reinforge.multiagent.matches import Record
from reinforge.multiagent.pool import Pool, Result, SelfPlay
from reinforge.multiagent.sides import Payoff
from tests.games import Signs, Strangers
from tests.support import command, in_new_process, policy_for, quick, same_weights, stop_halfway

GAME = "classic/tictactoe-v3"


def pool_of(steps, **settings):
    pool = Pool(SelfPlay(**settings))
    for step in steps:
        pool.add(step, {"player": policy_for(hidden=[])})
    return pool


def test_a_snapshot_stays_as_it_was_taken():
    pool, policy = Pool(SelfPlay()), policy_for()
    policy.head.output.weight.data.fill_(1)
    pool.add(0, {"player": policy})
    policy.head.output.weight.data.fill_(2)
    assert (pool.weights[0]["player"]["head.output.weight"] == 1).all()


def test_a_full_pool_stays_spread_over_the_run():
    assert list(pool_of(range(9), pool_size=5).snapshots) == [0, 2, 4, 6, 8]
    assert list(pool_of(range(9), pool_size=1).snapshots) == [8]


def test_how_opponents_are_sampled():
    assert pool_of([0, 1], sampling="latest").chances() == {1: 1}
    assert pool_of([0, 1], sampling="uniform").chances() == {0: 0.5, 1: 0.5}
    pool = pool_of([0, 1])
    metrics = pool.record([Result(0, Payoff(1, 2, -1))] * 1000)
    assert pool.chances() == pytest.approx({0: 0.02 / 0.29, 1: 0.27 / 0.29})
    assert metrics["self_play/rating"] > pool.snapshots[0].rating.mu + 10


@pytest.mark.slow
def test_a_game_has_one_opponent_from_start_to_end_and_seats_rotate():
    self_play = {"pool_size": 1, "snapshot_every": 2, "mirror": 0}
    with rf.Trainer(quick(GAME, {"rollout_length": 1}, self_play=self_play, num_envs=4, steps=800)) as trainer:
        faced, seats = {}, Counter()
        for name, player in trainer._loop.stages.collector.runner.router.players.items():

            def act(members, columns, name=name, player=player, original=player.act):
                for _, _, agent, game in members.identity.tolist():
                    if name == "player":
                        seats[agent] += 1
                    else:
                        faced.setdefault(game, set()).add(player.policy.head.output.weight.sum().item())
                return original(members, columns)

            player.act = act
        trainer.train()
    assert {len(weights) for weights in faced.values()} == {1}
    assert len(set.union(*faced.values())) > 20
    assert 0.4 < seats[0] / seats.total() < 0.65


@pytest.mark.slow
def test_the_pool_survives_resume():
    experiment = quick(GAME, self_play={"snapshot_every": 64})
    whole, resumed = rf.train(experiment), rf.Run(stop_halfway(experiment))
    assert in_new_process("resume", resumed.path).returncode == 0
    assert same_weights(whole.policy(), resumed.policy())
    assert resumed.metrics[-1]["self_play/snapshots"] == 5
    assert resumed.metrics[-1]["self_play/rating"] == whole.metrics[-1]["self_play/rating"]


def test_a_records_score_and_interval():
    record = Record(wins=70, draws=20, losses=10)
    assert (record.score, record.interval) == (0.8, pytest.approx((0.7112, 0.8666), abs=1e-4))


@pytest.mark.slow
def test_self_play_learns_and_the_arena_shows_it():
    evaluation = {"every": 15_000, "episodes": 20}
    run = rf.train(GAME, {"learning_rate": 2e-3}, self_play={"pool_size": 3}, steps=30_000, evaluation=evaluation)
    assert run.metrics[-1]["engine"] == "captured"
    assert run.metrics[-1]["evaluation_vs_random"] > 0.75
    assert "As player_2 against snapshot 0: " in command("evaluate", run.path).stdout

    untrained = rf.train(quick(GAME, {"learning_rate": 0}, steps=32))
    assert list(untrained.evaluate().versus) == ["random"]
    standings = json.loads(command("arena", GAME, untrained.path, run.path, "random", "--json").stdout)
    assert next(iter(standings["ratings"])) == str(run.path)
    records = [pairing["record"] for pairing in standings["pairings"]]
    games = [record["wins"] + record["draws"] + record["losses"] for record in records]
    assert games == [1, 1, 100, 100, 100, 100]
    for record, count in zip(records, games, strict=True):
        assert record["mean_return"] == pytest.approx((record["wins"] - record["losses"]) / count)
    assert [it["repetitive"] for it in standings["pairings"]] == [True, True, False, False, False, False]

    done = command("arena", "classic/connect_four-v3", run.path, "random")
    assert (done.returncode, "cannot act here" in done.stderr) == (2, True)


@pytest.mark.slow
def test_teams_with_their_own_policies_and_replay_play_themselves():
    algorithm = {"name": "dqn", "warmup_steps": 50, "minibatch_size": 8}
    run = rf.train("mpe/simple_tag-v4", algorithm, self_play={"pool_size": 2}, network={"hidden": [8]}, steps=300)
    assert list(run.evaluate(1).versus["random"]) == ["adversary", "agent"]


@pytest.mark.parametrize(("env", "competitive"), [("classic/rps-v2", True), (Strangers, False), (Signs, False)])
def test_random_play_tells_whether_a_game_is_competitive(env, competitive):
    assert bool(rf.train(quick(env, steps=32)).evaluate(2).versus) == competitive
