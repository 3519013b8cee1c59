"""Envs that give the right numbers in another wrapping, or are written for another API."""

from decimal import Decimal

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv

import reinforge as rf
from reinforge.envs import EnvSource
from reinforge.spaces.values import numbers_in
from tests.games import Chase, Signs, Turns
from tests.support import on_cue, quick, runner_for, transitions
from tests.toys import Counter, Cue

EPISODE = [(0, 1, 1, False), (1, 1, 2, False), (2, 1, 3, True)]


def changed(base, change):
    """The env, with `change` applied to what each step returns."""

    class Changed(base):
        def step(self, action):
            return change(*super().step(action))

    return Changed


class BareFloat(Cue):
    def show(self, cue):
        return float(cue)


class FrameRow(Cue):
    """As `frame.iloc[row, 1:].values` gives it, from a frame that has a column of dates."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def show(self, cue):
        return np.array(["2024-01-01", cue, 3, True], object)[1:]


NoneAtTheEnd = changed(Cue, lambda seen, reward, over, cut, info: (None if over else seen, reward, over, cut, info))
OddInfo = changed(Cue, lambda *result: (*result[:4], {"held": np.timedelta64(3, "D"), "log": {"slip": 0.5}}))


class TinyCue(Cue):
    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def show(self, cue):
        return np.array([1e-9 * cue, self.np_random.normal()], np.float32)


@pytest.mark.parametrize("env", [BareFloat, FrameRow, NoneAtTheEnd, OddInfo, TinyCue])
@pytest.mark.slow
def test_the_cue_task_is_mastered_however_it_is_written(env):
    run = rf.train(on_cue(env))
    assert run.evaluate().mean_return == 10
    actor, env_index = rf.load(run.path).actor(), env()
    env_index.reset(seed=0)
    assert [actor.act(env_index.show(cue)) for cue in (-1, 1)] == [0, 1]


@pytest.mark.slow
def test_tiny_rewards_are_learned_from():
    env = changed(Cue, lambda seen, reward, *rest: (seen, 1e-9 * reward, *rest))
    assert rf.train(on_cue(env)).evaluate().mean_return == pytest.approx(1e-8)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda it: [it],
        lambda it: np.array([[it]]),
        lambda it: np.array([it], object),
        lambda it: [np.array([it])],
        lambda it: Decimal(int(it)),
        lambda it: torch.tensor([float(it)], requires_grad=True),
        lambda it: torch.tensor(float(it), dtype=torch.bfloat16),
    ],
    ids=["list", "axes", "object", "nested", "decimal", "tensor", "bfloat16"],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_observations_rewards_and_flags_may_come_in_any_wrapping(wrap):
    env = changed(Counter, lambda seen, *rest: (wrap(seen.item()), *map(wrap, rest[:3]), None))
    assert transitions(runner_for(env).collect(6).tables["default"]) == EPISODE * 2


def test_a_list_may_mix_numbers_and_arrays():
    env = gym.wrappers.TransformObservation(Counter(), lambda it: [it, 2.0, torch.ones(1)], spaces.Box(-9, 9, (3,)))
    assert runner_for(lambda: env).collect(1).tables["default"]["observation"].tolist() == [[0, 2, 1], [1, 2, 1]]


@pytest.mark.parametrize(
    "mask", [torch.tensor([True, False]), np.array([True, 0], object), [[1, 0]], [torch.tensor(1), torch.tensor(0)]]
)
def test_a_mask_may_come_in_any_wrapping(mask):
    class Masked(Counter):
        def action_masks(self):
            return mask

    table = runner_for(Masked).collect(20).tables["default"]
    assert set(table["action"][table.trainable].flat) == {0}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda seen, reward, over, cut, info: (None if over else seen, reward, False, over, info), "None after a tr"),
        (lambda seen, reward, *rest: (seen, [1, 2], *rest), "reward should be one number.*Sum several objectives"),
        (lambda seen, reward, *rest: (seen, reward, {"__all__": False}, False, {}), "true or false"),
        (lambda seen, reward, over, cut, info: (seen, reward, over, np.nan, info), "true or false, but one is nan"),
        (lambda seen, *rest: (np.ma.array(seen, mask=True), *rest), r"observation\[0\] is nan"),
    ],
)
def test_what_has_no_single_reading_is_refused(change, message):
    with pytest.raises(rf.EnvError, match=message):
        runner_for(changed(Counter, change)).collect(3)


@pytest.mark.parametrize("terminated", [True, False])
def test_agents_may_end_with_none_only_if_terminated(terminated):
    def change(seen, rewards, over, cut, infos):
        flags = {agent: [True] for agent in seen}, {agent: [False] for agent in seen}
        return dict.fromkeys(seen), {agent: [1] for agent in seen}, *flags[:: 1 if terminated else -1], None

    if terminated:
        assert rf.train(quick(changed(Chase, change), steps=32)).metrics[-1]["episode_return"] == 3
    else:
        with pytest.raises(rf.EnvError, match="agent cat_0, step 1: the observation is None after a truncation"):
            rf.train(quick(changed(Chase, change), steps=32))


def test_a_scripted_agents_action_may_come_in_any_wrapping():
    run = rf.train(quick(Chase, policies={"mouse": {"script": lambda seen: [seen]}}, steps=32))
    assert run.metrics[-1]["mouse/episode_return"] == 1


def test_only_single_finite_numbers_are_taken_from_an_info():
    info = {
        "log": {"slip": 0.5, "deeper": {"array": np.array(2), "tensor": torch.tensor(3.0, requires_grad=True)}},
        "held": np.timedelta64(3, "D"),
        "day": np.datetime64("2024-01-01"),
        "huge": 10**400,
        "nan": float("nan"),
        "missing": np.ma.masked,
        "orders": [7],
        "picture": np.zeros((2, 2)),
        "text": "1.5",
        4: True,
    }
    assert numbers_in(info) == {"log/slip": 0.5, "log/deeper/array": 2, "log/deeper/tensor": 3, "4": 1}
    info["itself"] = info
    assert numbers_in(info)["itself/log/slip"] == 0.5


@pytest.mark.parametrize("workers", [0, 1])
def test_nested_infos_are_logged(workers):
    assert rf.train(quick(OddInfo, steps=32, workers=workers)).metrics[-1]["info/log/slip"] == 0.5


def test_nested_infos_of_several_agents_are_logged():
    env = changed(Signs, lambda *result: (*result[:4], {it: {"log": {"slip": int(it[-1])}} for it in result[0]}))
    assert rf.train(quick(env, steps=32)).metrics[-1]["info/log/slip"] == 1


@pytest.mark.slow
def test_an_info_with_ever_new_names_cannot_fill_the_log(caplog):
    names = iter(range(10**6))
    env = changed(Counter, lambda *result: (*result[:4], {"orders": {next(names): 1 for _ in range(200)}}))
    assert len(rf.train(quick(env, steps=64)).metrics[-1]) < 1050
    assert caplog.text.count("are not logged") == 1


class Unseeded(Counter):
    def reset(self):
        return super().reset()[0]


class UnseededTurns(Turns):
    def reset(self):
        super().reset()


FourValues = changed(Counter, lambda seen, reward, over, cut, info: (seen, reward, over, info))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Unseeded, {}),
        (Unseeded, {"workers": 1}),
        (UnseededTurns, {}),
        (FourValues, {}),
        (FourValues, {"wrappers": {"name": "TimeLimit", "max_episode_steps": 9}}),
        (changed(Chase, lambda *result: result[:4]), {}),
    ],
)
def test_the_old_gym_api_is_named_with_the_way_out(env, settings):
    with pytest.raises(rf.EnvError, match=r"old Gym API.*seed=None.*terminated, truncated.*Change those"):
        rf.train(quick(env, **settings))


class Batch(VectorEnv):
    """Episodes of 5 steps that pay 1 each, in arrays with a spare axis. It resets as `mode` says."""

    num_envs, single_observation_space, single_action_space = 2, spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, mode="SameStep", declared=None, final=None, truncate=False, length=5):
        self.mode, self.final, self.truncate, self.length = mode, final, truncate, length
        self.metadata = {"autoreset_mode": declared} if declared else {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2), {}

    def step(self, actions):
        resetting = self.mode == "NextStep" and self.time == self.length
        self.time = 0 if resetting else self.time + 1
        over, info = np.full((2, 1), self.time >= self.length), {"log": {"slip": 0.5, "own": np.array([1.0, 3.0])}}
        if over.all() and self.mode == "SameStep":
            info |= {self.final: np.full((2, 1), self.time, np.float32)} if self.final else {}
            self.time = 0
        reward = np.full((2, 1), float(not resetting))
        return np.full(2, min(self.time, 9)), reward, over & (not self.truncate), over & self.truncate, info


@pytest.mark.parametrize(
    "arguments",
    [{"final": "final_obs"}, {"final": "final_observation"}, {"declared": "SameStep"}],
    ids=["final_obs", "final_observation", "terminated"],
)
def test_a_vector_env_that_resets_in_the_same_step_loses_no_step(arguments, caplog):
    row = rf.train(quick(Batch, env_args=arguments, steps=64)).metrics[-1]
    assert (row["episode_return"], row["info/log/slip"], row["info/log/own"]) == (5, 0.5, 2)
    assert "autoreset_mode" not in caplog.text


class Underscored(Batch):
    single_observation_space = spaces.Dict(_time=Batch.single_observation_space)

    def reset(self, **arguments):
        return {"_time": super().reset(**arguments)[0]}, {}

    def step(self, actions):
        seen, *outcome, info = super().step(actions)
        if self.final in info:
            info[self.final] = {"_time": info[self.final]}
        return {"_time": seen}, *outcome, info


def test_a_final_observation_keeps_a_key_that_starts_with_an_underscore():
    run = rf.train(quick(Underscored, env_args={"final": "final_obs", "truncate": True}, steps=64))
    assert run.metrics[-1]["episode_return"] == 5


def test_a_vector_env_that_gives_no_sign_of_its_mode_is_refused():
    with pytest.raises(rf.EnvError, match=r"does not declare when it resets.*metadata\['autoreset_mode'\]"):
        rf.train(quick(Batch, steps=64))


def test_a_vector_env_that_declares_the_wrong_mode_is_refused():
    with pytest.raises(rf.EnvError, match="but that step gave a reward"):
        rf.train(quick(Batch, env_args={"declared": "NextStep"}, steps=64))


def test_a_truncation_in_the_same_step_needs_its_final_observation():
    with pytest.raises(rf.EnvError, match="after a truncation its info needs 'final_obs'"):
        rf.train(quick(Batch, env_args={"declared": "SameStep", "truncate": True}))


class Foragers(gym.Env):
    """Each of two agents earns 1 a step for naming its own sign. With `dies`, the second ends after one step."""

    observation_space = spaces.Tuple([spaces.Discrete(2)] * 2)
    action_space = spaces.Tuple([spaces.Discrete(3)] * 2)

    def __init__(self, dies=False, shared=False):
        self.dies, self.shared = dies, shared

    def observe(self):
        self.signs = tuple(self.np_random.integers(2, size=2))
        return self.signs, {"action_mask": ([1, 1, 0], [1, 1, 0])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action) and 2 not in action
        self.time += 1
        rewards, over = [float(it == sign) for it, sign in zip(action, self.signs, strict=True)], self.time == 5
        seen, info = self.observe()
        return seen, sum(rewards) if self.shared else rewards, [over, True] if self.dies else over, False, info


@pytest.mark.parametrize(("dies", "by_agent"), [(False, [5, 5]), (True, [5, 1])])
@pytest.mark.slow
def test_tuple_spaces_with_a_list_of_rewards_are_several_agents(dies, by_agent):
    run = rf.train(on_cue(Foragers, env_args={"dies": dies}, steps=2000))
    assert run.evaluate().by_agent == dict(zip(["agent_0", "agent_1"], by_agent, strict=True))
    assert run.policy().actor().act(1, info={"action_mask": [1, 1, 0]}) == 1


@pytest.mark.slow
def test_such_agents_train_with_a_central_critic_in_workers():
    assert rf.train(quick(Foragers, {"central_critic": True}, steps=64, workers=1)).metrics[-1]["episode_length"] == 5


def test_tuple_spaces_with_one_reward_are_one_agent():
    assert EnvSource(Foragers, {"shared": True}).open(1, 0).agents == {"agent": 0}
