from unittest import mock

import gymnasium as gym
import pytest

import reinforge as rf
from reinforge.training.callbacks import NoImprovement
from tests.players.toys import Crew
from tests.support import quick, same_weights, stop_halfway
from tests.toys import Counter


class Diary(rf.Callback):
    def __init__(self):
        self.events = []
        for event in ("start", "episode_end", "evaluation", "iteration", "checkpoint", "end"):
            setattr(self, f"on_{event}", lambda trainer, *_, event=event: self.events.append(event))


def test_each_moment_is_told_in_order():
    diary = Diary()
    rf.train(quick(Counter, env_args={"length": 20}, steps=64, evaluation={"every": 64}, callbacks=[diary]))
    assert diary.events == ["start", "iteration", *["episode_end"] * 2, "evaluation", "iteration", "checkpoint", "end"]


def test_an_object_is_passed_again_on_resuming():
    folder = stop_halfway(quick(callbacks=[Diary()]))
    assert rf.Run(folder).evaluate(1).returns
    with pytest.raises(rf.SettingsError, match="Pass it again as callbacks="):
        rf.resume(folder)
    rf.resume(folder, callbacks=[diary := Diary()])
    assert diary.events.count("iteration") == 5


class Curriculum(rf.Callback):
    """Makes episodes longer after each few iterations."""

    def __init__(self, every: int):
        self.every, self.seen = every, 0

    def on_episode_end(self, trainer, episode):
        trainer.log("length", episode.length)

    def on_iteration(self, trainer, metrics):
        self.seen += 1
        if self.seen % self.every == 0:
            trainer.set_env(length=4 * (1 + self.seen // self.every))

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_curriculum_reaches_the_envs_and_survives_resume(workers):
    wrapped = {"env_args": {"length": 4}, "wrappers": [{"name": "TimeLimit", "max_episode_steps": 100}]}
    experiment = quick(Counter, callbacks=[{"name": Curriculum, "every": 3}], workers=workers, **wrapped)
    resumed = rf.resume(stop_halfway(experiment))
    assert [row["length"] for row in resumed.metrics] == [4] * 3 + [8] * 3 + [12] * 3 + [16]
    assert same_weights(resumed.policy(), rf.train(experiment).policy())
    assert resumed.evaluate(1).lengths == [4]


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "mpe/simple_spread-v4", lambda: gym.make_vec("CartPole-v1", 2)], ids=range(3)
)
def test_setting_an_attribute_that_the_env_lacks_is_an_error(env):
    with rf.Trainer(quick(env)) as trainer:
        trainer.set_env(render_mode=None)
        with pytest.raises(rf.SettingsError, match="no attribute 'gravitty'"):
            trainer.set_env(gravitty=1)


@pytest.mark.parametrize(
    ("callback", "evaluation", "steps"),
    [
        ({"name": "target_return", "value": 3}, None, 64),
        ({"name": "target_return", "value": 3}, {"every": 96}, 96),
        ({"name": "target_return", "value": 4}, {"every": 96}, 320),
        ({"name": "no_improvement", "evaluations": 2}, {"every": 64}, 192),
        ({"name": "wall_time", "seconds": 1e-9}, None, 32),
    ],
)
def test_built_in_stops_end_the_run_with_a_checkpoint(callback, evaluation, steps):
    run = rf.train(quick(Counter, callbacks=[callback], evaluation=evaluation))
    assert run.metrics[-1]["steps"] == steps
    assert (run.path / f"checkpoints/{steps}").is_dir()


@pytest.mark.parametrize(("margin", "stops"), [(0.4, 0), (2, 1)])
def test_an_improvement_counts_only_beyond_the_margin(margin, stops):
    callback, trainer = NoImprovement(evaluations=2, margin=margin), mock.Mock()
    for score in (0, 0.5, 1):
        callback.on_evaluation(trainer, mock.Mock(score=score))
    assert trainer.stop.call_count == stops


def test_a_stop_without_what_it_needs_is_refused():
    with pytest.raises(rf.SettingsError, match="needs `evaluation`"):
        rf.train(quick(callbacks=["no_improvement"]))
    with pytest.raises(rf.SettingsError, match="seconds: wall_time requires this setting"):
        rf.train(quick(callbacks=["wall_time"]))


class Informative(Counter):
    def step(self, action):
        *rest, _ = super().step(action)
        return *rest, {"time": self.time, "success": self.time == 3, "word": "fine", "list": [1, 2]}


def vector(mode):
    return lambda: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([Informative] * 2, autoreset_mode=mode))


@pytest.mark.parametrize("env", [Informative, *map(vector, gym.vector.AutoresetMode)], ids=range(4))
def test_numbers_in_the_final_info_are_logged(env):
    row = rf.train(quick(env, steps=32)).metrics[-1]
    assert {name: value for name, value in row.items() if name.startswith("info/")} == {
        "info/time": 3,
        "info/success": 1,
    }


@pytest.mark.slow
def test_weights_and_biases_gets_the_rows_in_one_run():
    folder = stop_halfway(
        quick(
            trackers=[
                {"name": "wandb", "project": "trial", "entity": "lab", "group": "sweep-one", "tags": ["first-try"]}
            ]
        )
    )
    rf.resume(folder)
    files = list(folder.rglob("*.wandb"))
    assert {file.name for file in files} == {f"run-{(folder / 'wandb-id').read_text()}.wandb"}
    stored = b"".join(file.read_bytes() for file in files)
    assert stored.count(b"clip_fraction") >= 10 and all(
        it in stored for it in (b"trial", b"lab", b"sweep-one", b"first-try")
    )


def test_a_value_that_the_env_refuses_in_a_worker_is_an_error():
    class Strict(Counter):
        level = property(lambda self: 0, lambda self, value: 1 / 0)

    with rf.Trainer(quick(Strict, workers=1)) as trainer, pytest.raises(rf.EnvError, match="ZeroDivisionError"):
        trainer.set_env(level=5)


def test_a_teachers_return_does_not_reach_the_target():
    target = {"name": "target_return", "value": 3}
    with pytest.raises(rf.SettingsError, match="target_return needs `evaluation`"):
        rf.train(quick(Counter, callbacks=[target], teacher="random", engine="eager"))


def test_a_fork_whose_episodes_start_anew_needs_twenty_of_its_own_to_reach_the_target():
    parent = rf.train(quick(Counter, callbacks=[{"name": "target_return", "value": 4}], steps=64, engine="eager"))
    assert rf.fork(parent.path, steps=640, env_args={"length": 8}).metrics[-1]["steps"] == 64 + 20 * 8


@pytest.mark.parametrize(("value", "steps"), [(5, 224), (15, 256)])
def test_a_fixed_agents_return_does_not_count_toward_the_target(value, steps):
    # The agent that learns earns about 10, and the fixed one 20.
    settings = {"policies": {"right": {"script": lambda seen: [1, 1]}}, "steps": 256, "engine": "eager"}
    run = rf.train(quick(Crew, {"learning_rate": 0}, callbacks=[{"name": "target_return", "value": value}], **settings))
    assert run.metrics[-1]["steps"] == steps
