import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import reinforge as rf
from tests.games import Comings, Rates, Signs, Turns
from tests.support import command, quick, same_weights, stop_halfway
from tests.toys import Counter, Recall, Spot

SMALL_AND_GREY = ["GrayscaleObservation", {"name": "ResizeObservation", "shape": [20, 16]}]


class Plus(gym.ObservationWrapper):
    def __init__(self, env, amount=1):
        super().__init__(env)
        self.amount = amount

    def observation(self, observation):
        return observation + self.amount


def doubled(env):
    return gym.wrappers.TransformObservation(env, lambda it: 2 * it, env.observation_space)


def test_wrappers_apply_in_order_in_every_spelling():
    run = rf.train(quick(Counter, wrappers=[{"name": Plus, "amount": 3}, doubled, f"{__name__}:Plus"], steps=32))
    assert run.make_env().reset()[0].tolist() == [7]


@pytest.mark.slow
def test_frames_are_resized_and_greyed_wherever_the_env_is_made(caplog):
    experiment = quick(
        "tests.toys:Spot", env_args={"shape": (40, 40, 3)}, wrappers=SMALL_AND_GREY, steps=64, evaluation={"every": 64}
    )
    run = rf.resume(stop_halfway(experiment.model_copy(update={"workers": 1})))
    assert same_weights(run.policy(), rf.train(experiment).policy())
    assert run.make_env().reset()[0].shape == run.policy().spec.agent.observation_space.shape == (20, 16)
    assert rf.train(dataset=run.record("data", 2), algorithm="bc", steps=1).policy().actor().act(np.zeros((20, 16))) < 2
    assert "Box(0, 255, (20, 16), uint8)" in command("check", run.path / "config.yaml", "--steps", "3").stdout
    rf.export(run.path, "policy.onnx", trust_code=True)
    assert "Over an episode of tests.toys:Spot" in caplog.text


def test_a_key_is_dropped_from_the_command_line():
    def with_text():
        space = spaces.Dict(Recall.observation_space.spaces | {"mission": spaces.Space()})
        return gym.wrappers.TransformObservation(Recall(), lambda it: it | {"mission": "go"}, space)

    with pytest.raises(rf.SettingsError, match="FilterObservation"):
        rf.train(with_text)
    word = "wrappers=[{name: FilterObservation, filter_keys: [sign]}]"
    run = rf.Run(command("train", "tests.toys:Recall", word, "--steps", "1", "num_envs=1").stdout.strip())
    assert list(run.policy().spec.actor_spaces) == ["observation/sign"]


@pytest.mark.parametrize(("env", "agent"), [(Comings, "unit_a"), (Turns, "x"), (Rates, "fast")])
def test_an_observation_wrapper_serves_each_agent(env, agent):
    run = rf.train(quick(env, wrappers={"name": Plus, "amount": 3}, steps=32))
    first = (made := run.make_env()).reset(seed=0)
    assert (first[0][agent] if first else made.last()[0]).tolist() == [3]


def test_spaces_and_actions_are_converted_for_each_agent():
    filtered = {"name": "FilterObservation", "filter_keys": ["sign", "action_mask"]}
    assert list(rf.train(quick(Signs, wrappers=filtered, steps=32)).policy().spec.actor_spaces) == ["observation/sign"]
    rescaled = {"name": "RescaleAction", "min_action": -4.0, "max_action": 4.0}
    run = rf.train(quick("mpe/simple-v3", env_args={"continuous_actions": True}, wrappers=rescaled, steps=32))
    assert run.policy().spec.agent.action_space == spaces.Box(-4, 4, (5,))


def test_arguments_from_yaml_get_the_type_that_the_wrapper_declares():
    rescaled = {"name": "RescaleAction", "min_action": [0], "max_action": [1]}
    limited = {"name": "TimeLimit", "max_episode_steps": 1e1}
    env = rf.Experiment(env="Pendulum-v1", wrappers=[rescaled, limited]).source().make()
    assert (env.action_space, env.spec.max_episode_steps) == (spaces.Box(0, 1, (1,)), 10)


def test_a_vector_env_gets_the_vector_wrapper_of_that_name():
    wrappers = {"name": "ClipReward", "max_reward": 0.5}
    run = rf.train(quick(lambda: SyncVectorEnv([Counter] * 2), wrappers=wrappers, steps=32))
    assert run.metrics[-1]["episode_return"] == 1.5


@pytest.mark.parametrize(
    ("env", "wrapper", "message"),
    [
        (Counter, "TimeLimt", "wrappers.0: .*Did you mean 'TimeLimit'"),
        (Counter, "minigrid.wrappers.ImgObsWrapper", "Did you mean 'minigrid.wrappers:ImgObsWrapper'"),
        (Counter, "TimeLimit", "TimeLimit raised TypeError.*max_episode_steps"),
        (Counter, {"name": "TransformReward", "func": abs}, "wrappers.0.func: .*a function of your own"),
        (Turns, "BaseParallelWrapper", "wraps a parallel env, but this one is turn-based"),
        (Counter, lambda env: None, "should return an env"),
        (Signs, {"name": "FrameStackObservation", "stack_size": 2}, "cannot serve several agents.*frame_stack"),
        (lambda: SyncVectorEnv([Spot] * 2), Plus, "wraps a single env, but this is a vector env"),
    ],
)
def test_a_wrapper_that_does_not_fit_is_refused(env, wrapper, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.train(env, wrappers=[wrapper])
