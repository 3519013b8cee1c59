"""Whatever can act is evaluated, recorded, filmed and played against as a run is."""

import argparse
import enum
import functools
import json
import threading

import gymnasium as gym
import minari
import numpy as np
import pytest
from PIL import Image

import reinforge as rf
from reinforge.players.controller import Controllers
from reinforge.players.one_by_one import Turn
from reinforge.players.seat import Seat
from reinforge.policy.packing import can_restore, pack, unpack
from reinforge.presets.plant import Site, rule
from reinforge.spaces import AgentSpec
from tests.players.toys import Ladder, Nim, Tally, climb, perfect_nim, take_one
from tests.support import command, quick, same_weights, stop_halfway
from tests.toys import Counter


class Callable:
    """It has no `reset`, and so must be made anew for each episode."""

    def __init__(self):
        self.count = 0

    def __call__(self, observation):
        self.count += 1
        return self.count


class Model:
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        assert deterministic
        assert bool(episode_start[0]) == (state is None)
        state = (state or 0) + 1
        return np.array(state), state


class PlainModel:
    reset = Tally.reset
    predict = Tally.act
    start = 0


class Locked(Tally):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


PLAYERS = {
    "function": lambda observation: int(observation[0]) + 1,
    "info": lambda observation, extra: extra["wanted"],
    "keyword info": lambda observation, *, info: info["wanted"],
    "own default": lambda observation, offset=1: int(observation[0]) + offset,
    "reward": lambda observation, reward: int(reward) + 1,
    "partial": functools.partial(lambda offset, observation: int(observation[0]) + offset, 1),
    "object": Tally(),
    "method": Tally().act,
    "class": Tally,
    "class with arguments": functools.partial(Tally, 0),
    "callable": Callable(),
    "cannot be copied": Locked(),
    "predict": Model(),
    "plain predict": PlainModel(),
    "path": "tests.players.toys:climb",
    "path of a class": "tests.players.toys:Tally",
}


@pytest.mark.parametrize("name", PLAYERS)
def test_each_kind_of_player_climbs_the_ladder_in_every_episode(name):
    result = rf.evaluate(PLAYERS[name], env=Ladder, episodes=3)
    assert result.returns == [10, 10, 10]
    assert result.totals["cost"].tolist() == [4, 4, 4]


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("name", ["info", "object", "predict"])
def test_each_env_of_a_vector_env_has_its_own_info_and_memory(name, mode):
    def make():
        if mode == "sync":
            return gym.vector.SyncVectorEnv([Ladder] * 3)
        return gym.wrappers.vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([Ladder] * 3))

    assert rf.evaluate(PLAYERS[name], env=make, episodes=5).returns == [10] * 5


def test_a_rule_scores_what_a_plain_loop_gives_it():
    seeds = []

    class Noted(Site):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    result = rf.evaluate(rule, env=Noted, episodes=3)
    expected = []
    for seed in list(dict.fromkeys(seeds))[:3]:
        env = Site()
        observation, _ = env.reset(seed=seed)
        expected.append(0)
        for _ in range(72):
            observation, reward, *_ = env.step(np.float32(rule(observation)))
            expected[-1] += reward
    assert result.returns == pytest.approx(expected)


def test_a_run_its_policy_and_its_actor_play_the_same_episodes():
    run = rf.train(quick(network={"memory": "gru"}, connectors=["previous_reward"], steps=64))
    expected = run.evaluate(4).returns
    (checkpoint,) = (run.path / "checkpoints").iterdir()
    for player in (run, str(run.path), checkpoint, run.policy(), run.policy().actor()):
        assert rf.evaluate(player, env="CartPole-v1", episodes=4).returns == expected
    assert rf.evaluate(run, episodes=4).returns == expected


@pytest.mark.slow
def test_a_model_of_stable_baselines_plays_alike_as_object_and_file_and_keeps_its_normalisation():
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    model = PPO("MlpPolicy", "CartPole-v1", seed=0)
    model.save("model.zip")
    returns = rf.evaluate(model, env="CartPole-v1", episodes=3).returns
    assert rf.evaluate("model.zip", env="CartPole-v1", episodes=3).returns == returns

    env = VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")]))
    env.obs_rms.mean[:] = [1, -2, 3, -4]
    scaled = PPO("MlpPolicy", env, seed=0)
    by_hand = rf.evaluate(lambda seen: scaled.predict(env.normalize_obs(seen), deterministic=True)[0], "CartPole-v1")
    assert rf.evaluate(scaled, "CartPole-v1").returns == by_hand.returns


@pytest.mark.parametrize(
    ("player", "message"),
    [
        (lambda seen: 1 // int(seen[0] != 2), r"'<lambda>' raised ZeroDivisionError: .*, at step 3 of an episode"),
        (lambda seen: 1 + 8 * int(seen[0]), r"gave 9 for action, a Discrete\(5\), at step 2 of an episode"),
        (lambda seen: None, "gave a wrong action: .*at step 1 of"),
        (lambda seen: 0.5, "gave a wrong action: .*0.5"),
    ],
)
def test_a_faulty_player_is_named_with_the_step(player, message):
    with pytest.raises(rf.EnvError, match=message):
        rf.evaluate(player, env=Ladder)


@pytest.mark.parametrize("power", [13.0, np.nan])
def test_a_continuous_action_outside_its_bounds_is_refused(power):
    with pytest.raises(rf.EnvError, match=r"gave .* for action, a Box"):
        rf.evaluate(lambda seen: [power], env=Site)


def test_what_cannot_play_is_refused():
    with pytest.raises(rf.SettingsError, match="should be a function, an object with `act` or `predict`"):
        rf.evaluate(3, env=Ladder)
    with pytest.raises(rf.SettingsError, match="env: is required"):
        rf.evaluate(climb)
    with pytest.raises(rf.CheckpointError, match="nowhere is not a run folder"):
        rf.evaluate("nowhere", env=Ladder)
    with pytest.raises(rf.SettingsError, match=r"needs a copy for each agent and env.*Give its class"):
        rf.train(quick(Ladder, teacher=Locked()))


def test_a_controller_is_recorded_and_filmed():
    (folder,) = rf.record(Tally(), "data", env=Ladder, episodes=2)
    episodes = list(minari.MinariDataset(folder / "data"))
    assert [episode.actions.tolist() for episode in episodes] == [[1, 2, 3, 4]] * 2
    words = "play", "tests.players.toys:climb", "--env", "tests.players.toys:Ladder", "--video", "film.gif"
    assert command(*words).stdout == "4 steps, return of agent 10.00\n"
    assert Image.open("film.gif").n_frames == 5


def test_the_command_evaluates_a_function_with_the_envs_arguments():
    words = "evaluate", "tests.players.toys:climb", "--env", "tests.players.toys:Ladder", "--env-args", "{rungs: 3}"
    assert json.loads(command(*words, "--json").stdout)["mean_return"] == 6


def test_scripts_meet_in_the_arena_and_a_repeated_game_counts_once():
    players = "tests.players.toys:perfect_nim", "tests.players.toys:take_one", "random"
    standings = json.loads(command("arena", "tests.players.toys:Nim", *players, "--games", "20", "--json").stdout)
    assert next(iter(standings["ratings"])) == players[0]
    first, _, against_random, *_ = standings["pairings"]
    assert (first["record"]["wins"], first["repetitive"]) == (1, True)
    assert (against_random["record"]["wins"], against_random["repetitive"]) == (20, False)


class Watchful:
    """An opponent whose moves depend on its memory."""

    def reset(self):
        self.moves = []

    def act(self, observation, info):
        assert info["stones"] == observation.argmax()
        self.moves.append(len(self.moves) % 2)
        return self.moves[-1]


@pytest.mark.parametrize("workers", [0, 1])
def test_self_play_against_a_controller_resumes_exactly(workers):
    self_play = {"opponents": {"watchful": Watchful(), "one": take_one}, "opponent_share": 0.7}
    experiment = quick(Nim, {"rollout_length": 7}, self_play=self_play, steps=140, workers=workers)
    assert same_weights(rf.resume(stop_halfway(experiment)).policy(), rf.train(experiment).policy())


def test_an_opponent_gets_its_share_of_the_games():
    calls = []

    def counted(observation):
        calls.append(1)
        return perfect_nim(observation)

    for share in (0, 1):
        rf.train(quick(Nim, self_play={"opponents": counted, "opponent_share": share}, steps=320))
        assert len(calls) == pytest.approx(160 * share, abs=20 * share)


def test_a_function_answers_prompts_and_conversations():
    def matches(completions, answer, **kwargs):
        return [float(str(wanted) in str(given)) for given, wanted in zip(completions, answer, strict=True)]

    def make(prompt):
        return rf.Prompts([{"prompt": prompt, "answer": "OLLEH"}], matches)

    for prompt in ("hello", [{"role": "user", "content": "hello"}]):
        env = functools.partial(make, prompt)
        assert rf.evaluate(lambda text: text[::-1].upper(), env, episodes=2).returns == [1, 1]
    with pytest.raises(rf.EnvError, match="gave 3, but the action should be text"):
        rf.evaluate(lambda text: 3, env)
    with pytest.raises(rf.SettingsError, match="cannot be `random`, as the env's actions are text"):
        rf.evaluate("random", env)


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0

    def act(self, observation):
        self.count += 1
        return self.count


class WithLibraryObject:
    def __init__(self):
        self.memory = argparse.Namespace(count=0)

    def act(self, observation):
        self.memory.count += 1
        return self.memory.count


class WithOpaqueObject:
    def __init__(self):
        self.memory = bytearray()
        self.unchanged = bytearray(b"table")
        self.lock = threading.Lock()

    def act(self, observation):
        self.memory.append(0)
        return len(self.memory)


@pytest.mark.parametrize(("kind", "third"), [(Slotted, 3), (WithLibraryObject, 3), (WithOpaqueObject, 1)])
def test_a_controller_resumes_with_its_memory_or_says_what_it_lost(kind, third):
    agent = AgentSpec(observation_space=Ladder.observation_space, action_space=Ladder.action_space)
    seat = Seat("the teacher", agent, 0, "eager")
    before = Controllers(kind, seat)
    after = Controllers(kind, seat)
    assert [before.choose(Turn(0, step, None, {}, 0)) for step in range(2)] == [1, 2]
    after.load_state_dict(before.state_dict())
    assert after.choose(Turn(0, 2, None, {}, 0)) == third
    assert after.lost_memories() == ([] if third == 3 else ["memory of the teacher"])


class CountingAlong:
    def __init__(self):
        self.memory = bytearray()

    def act(self, observation):
        assert len(self.memory) == observation[0]
        self.memory.append(0)
        return 0


def test_a_controller_that_lost_its_memory_never_goes_on_in_the_middle_of_an_episode(caplog):
    algorithm = {"name": "dagger", "rollout_length": 16}
    settings = {"env_args": {"length": 50}, "num_envs": 1, "engine": "eager"}
    run = rf.train(Counter, algorithm, teacher=CountingAlong, steps=16, **settings)
    assert rf.resume(run.path, steps=32).metrics[-1]["steps"] == 32
    assert "cannot restore memory of the teacher, so the episodes start anew" in caplog.text


class Mode(enum.Enum):
    IDLE = 0
    HEATING = 1


class Switch:
    def __init__(self):
        self.mode = Mode.IDLE

    def act(self, observation):
        was_heating = self.mode is Mode.HEATING
        self.mode = Mode.HEATING
        return int(was_heating)


def test_a_controller_resumes_in_its_mode_and_leaves_the_enum_as_it_is():
    agent = AgentSpec(observation_space=Ladder.observation_space, action_space=Ladder.action_space)
    before, after = (Controllers(Switch, Seat("the teacher", agent, 0, "eager")) for _ in range(2))
    assert before.choose(Turn(0, 0, None, {}, 0)) == 0
    after.load_state_dict(before.state_dict())
    assert (Mode.IDLE.value, after.choose(Turn(0, 1, None, {}, 0))) == (0, 1)


class Lamp(enum.Flag):
    RED = 1
    GREEN = 2


def test_enums_are_restored_at_any_depth():
    held = {"modes": [Mode.HEATING, Mode.IDLE], "counts": {Mode.HEATING: 1}, "lamp": Lamp.RED | Lamp.GREEN}
    packed = json.loads(json.dumps(pack(held, set())))
    assert can_restore(packed, None)
    assert unpack(packed, {"modes": [Mode.IDLE], "counts": {}, "lamp": None}) == held
    assert (Mode.IDLE.name, Mode.IDLE.value) == ("IDLE", 0)


def test_an_enum_that_was_stored_as_an_object_is_restored_as_a_member():
    assert unpack(["object", pack(vars(Mode.HEATING), set())], Mode.IDLE) is Mode.HEATING
    assert (Mode.IDLE.name, Mode.IDLE.value) == ("IDLE", 0)


class Guarded:
    def __init__(self, stride):
        self.lock = threading.Lock()
        self.stride = stride
        self.count = 0

    def act(self, observation):
        self.count += self.stride
        return climb(observation)


class Delegating:
    def __init__(self, stride):
        self.parts = [Guarded(stride)]

    def act(self, observation):
        return self.parts[0].act(observation)


@pytest.mark.parametrize("kind", [Guarded, Delegating])
def test_a_controller_that_cannot_be_copied_or_reset_must_not_change(kind):
    assert rf.evaluate(kind(0), Ladder, episodes=2).returns == [10, 10]
    with pytest.raises(rf.SettingsError, match=r"cannot be copied.*count changes.*Give its class"):
        rf.evaluate(kind(1), Ladder, episodes=2)
