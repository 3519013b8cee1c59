import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import reinforge as rf
from reinforge.envs import EnvSource
from tests.support import quick, runner_for, same_weights, transitions, weights
from tests.toys import Counter

EPISODE = [(0, 1, 1, False), (1, 1, 2, False), (2, 1, 3, True)]


def wrapped(mode, lengths=(3,), **settings):
    """A wrapper hides the single envs, so the vector env itself is stepped."""
    makers = [lambda length=length: Counter(length, **settings) for length in lengths]
    return lambda: VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode))


def collect_steps(runner, steps, length):
    found, episodes = [], []
    while len(found) < steps:
        rollout = runner.collect(length)
        found += transitions(rollout.tables["default"]) if rollout.tables else []
        episodes += rollout.episodes
        assert len(found) >= rollout.steps
    return found, episodes


@pytest.mark.parametrize("length", [1, 2, 3, 4])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_every_autoreset_mode_gives_the_same_transitions(mode, length):
    found, episodes = collect_steps(runner_for(wrapped(mode) if mode else Counter), 12, length)
    assert found[:12] == EPISODE * 4
    assert [(episode.length, episode.returns) for episode in episodes] == [(3, {"agent": 3})] * 4


@pytest.mark.parametrize("mode", AutoresetMode)
def test_envs_that_end_at_different_times_count_only_real_steps(mode):
    rollout = runner_for(wrapped(mode, (2, 3, 5), truncate=True)).collect(12)
    found = transitions(rollout.tables["default"])
    assert len(found) == rollout.steps == (27 if mode is AutoresetMode.NEXT_STEP else 36)
    assert all(following == now + 1 and not terminated for now, _, following, terminated in found)
    assert {(episode.world, episode.length) for episode in rollout.episodes} == {(0, 2), (1, 3), (2, 5)}


def test_the_mode_is_the_instances_own_though_metadata_is_shared():
    first = wrapped(AutoresetMode.SAME_STEP)()
    wrapped(AutoresetMode.NEXT_STEP)()
    assert transitions(runner_for(lambda: first).collect(6).tables["default"]) == EPISODE * 2


def test_a_vector_env_in_other_processes():
    runner = runner_for(lambda: AsyncVectorEnv([Counter], context="spawn"))
    try:
        assert transitions(runner.collect(7).tables["default"]) == EPISODE * 2
    finally:
        runner.env.close()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("vector", [False, True])
def test_an_env_that_overwrites_its_array_cannot_change_stored_rows(nested, vector):
    def make():
        return Counter(reuse=True, nested=nested)

    env = (lambda: SyncVectorEnv([make], autoreset_mode=AutoresetMode.SAME_STEP)) if vector else make
    table = runner_for(env).collect(6).tables["default"]
    assert transitions(table, "observation/outer/0" if nested else "observation") == EPISODE * 2


def test_an_env_that_doubles_its_action_in_place_cannot_change_the_stored_one():
    env = Counter(reuse=True, action_space=spaces.Box(-1, 1, (1,)))
    runner = runner_for(lambda: env)
    head = runner.router.players["default"].policy.head
    head.output.weight.data.zero_(), head.output.bias.data.fill_(0.25), head.distributions[0].log_std.data.fill_(-50)
    table = runner.collect(2).tables["default"]
    assert table["action"][table.trainable].tolist() == [[0.25], [0.25]]
    assert runner.env.state_dict()["actions"][0].ravel().tolist() == [0.25, 0.25]


def test_step_and_discounted_return_run_on_across_rollouts():
    runner = runner_for(Counter, gamma=0.5, length=4)
    tables = [runner.collect(2).tables["default"] for _ in range(2)]
    assert [table["step"].tolist() for table in tables] == [[0, 1, 2], [2, 3, 4, 0]]
    assert tables[1]["return"].tolist() == [1.5, 1.75, 1.875, 0]
    assert tables[1]["stream"].tolist() == [0, 0, 0, 1]


def test_each_env_has_its_own_random_stream():
    def firsts(seed, num_envs=6):
        return [
            tuple(row)
            for row in EnvSource("CartPole-v1", {}).open(num_envs, seed).start().ready[0].columns["observation"]
        ]

    assert len(set(firsts(0))) == 6
    assert firsts(0) == firsts(0)
    assert firsts(0, 3) == firsts(0)[:3]
    assert not set(firsts(0)) & set(firsts(1))


def misshapen(space, change):
    return lambda: gym.wrappers.TransformObservation(Counter(), change, space)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (misshapen(spaces.Box(0, 9, (4,)), lambda it: it), r"env 0, step 0: observation has shape \(1,\).*\(4,\)"),
        (misshapen(spaces.Box(0, 9, (2,)), lambda it: [0, 0] if it < 2 else it[0]), r"step 2: .*shape \(\)"),
        (misshapen(spaces.Box(0, 9, (2, 3)), lambda it: np.zeros((3, 2))), r"shape \(3, 2\).*\(2, 3\)"),
        (misshapen(spaces.Box(0, 9, (2,)), lambda it: np.array([1, "2"], object)), "should hold numbers"),
        (misshapen(spaces.Box(0, 9, (1,)), lambda it: None), "should hold numbers"),
        (misshapen(spaces.Box(0, 9, (1,), np.uint8), lambda it: it / 2), "step 1: .*0.5.*uint8"),
        (misshapen(spaces.Discrete(2), lambda it: int(it[0])), r"step 2: observation is 2.*Discrete\(2\)"),
        (misshapen(spaces.Dict(a=spaces.Discrete(2)), lambda it: {"b": 0}), r"keys \['b'\].*'a'"),
    ],
)
def test_an_observation_that_breaks_its_space_is_an_error(env, message):
    with pytest.raises(rf.EnvError, match=message):
        runner_for(env).collect(3)


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"), [("nan reward", "reward is nan"), ("nan observation", r"observation\[0\] is nan")]
)
def test_nan_names_env_and_step_and_changes_no_weight(fault, message, vector):
    makers = [lambda: Counter(100), lambda: Counter(100, faults={20: fault})]
    env = (lambda: VectorWrapper(SyncVectorEnv(makers))) if vector else (lambda: makers.pop(0)())
    with rf.Trainer(quick(env)) as trainer:
        trainer.iterate()
        before = weights(trainer.policies["default"])
        with pytest.raises(rf.EnvError, match=f"env 1, step 20: {message}. The last good checkpoint is .*32"):
            trainer.iterate()
        assert same_weights(before, trainer.policies["default"])
    assert same_weights(before, rf.load(trainer.run_dir))


SHARED = Counter()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPol-v1"}, "no env named 'CartPol-v1'.*'CartPole-v1'"),
        ({"env": "nowhere:Env"}, "cannot import nowhere:Env"),
        ({"env": "tests.toys:Nothing"}, "cannot import tests.toys:Nothing"),
        ({"env": "CartPole-v1", "env_args": {"gravty": 3}}, "gravty"),
        ({"env": dict}, "gave a dict"),
        ({"env": lambda: SHARED}, "the same env each time"),
        ({"env": wrapped(AutoresetMode.NEXT_STEP), "num_envs": 4}, "num_envs: is 4, but the vector env brings 1"),
    ],
)
def test_an_env_that_cannot_be_made_leaves_no_run_behind(settings, message, tmp_path):
    with pytest.raises(rf.SettingsError, match=message):
        rf.train(**settings)
    assert not list(tmp_path.iterdir())
