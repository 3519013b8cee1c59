import json
import os
from pathlib import Path

import imageio_ffmpeg
import minari
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import reinforge as rf
from reinforge.tools.video import play
from reinforge.training.settings import EvaluationSettings
from tests.envs.test_gymnasium import wrapped
from tests.envs.test_untidy import Batch
from tests.games import Rates, Turns
from tests.support import command, descendants, on_cue, quick, stop_halfway
from tests.toys import Counter, Cue, Port, SharedCue


@pytest.mark.slow
def test_envs_that_share_a_simulator_are_kept_apart_during_and_after_training():
    before = descendants()
    run = rf.train(on_cue(SharedCue, num_envs=2, workers=2, evaluation={"every": 3000}))
    assert run.metrics[-1]["evaluation_return"] == run.evaluate().mean_return == 10
    assert descendants() == before


@pytest.mark.slow
def test_playing_and_recording_use_workers_if_training_did(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    run = rf.train(quick(Port, env_args={"folder": tmp_path}, num_envs=1, workers=1, steps=16))
    (episode,) = play(run.lineup(None), EvaluationSettings(episodes=1), Path("film.mp4"), 99)
    assert episode.info["process"] != os.getpid()
    assert imageio_ffmpeg.count_frames_and_secs("film.mp4")[0] == 11
    trainer = os.getpid()
    monkeypatch.setattr(Port, "step", lambda self, action: os.getpid() != trainer and Cue.step(self, action))
    assert run.record("data", 2) == [Path("data")]


@pytest.mark.slow
def test_a_run_with_workers_can_be_evaluated_on_a_vector_env():
    run = rf.train(quick(Counter, workers=1, steps=32))
    assert run.evaluate(2, env=lambda: SyncVectorEnv([lambda: Counter(4)] * 2)).lengths == [4, 4]


@pytest.mark.parametrize(
    "settings",
    [
        {"env": Counter, "env_args": {"length": -1}},
        {"env": Counter, "env_args": {"length": -1}, "workers": 1},
        {"env": Batch, "env_args": {"length": 10**9}},
        {"env": Turns, "env_args": {"script": [("x", {"x": 1}), ("o", {})] * 400}},
    ],
    ids=["single", "workers", "vector", "turns"],
)
@pytest.mark.slow
def test_a_task_that_never_ends_is_cut_in_evaluation(settings):
    run = rf.train(quick(**settings, steps=64, evaluation={"max_steps": 100, "episodes": 3, "every": 64}))
    assert (run.metrics[-1]["evaluation_length"], run.metrics[-1]["episode_length"]) == (100, None)
    assert run.evaluate(3).lengths == [100] * 3
    assert json.loads(command("evaluate", run.path, "--max-steps", "7", "--json").stdout)["mean_length"] == 7


@pytest.mark.slow
def test_five_thousand_steps_of_a_task_that_never_ends():
    run = rf.train(Counter, env_args={"length": -1}, steps=5000, evaluation={"max_steps": 100})
    assert run.metrics[-1]["evaluation_return"] == 100
    assert rf.train(dataset=run.record("data", 2), algorithm="bc", steps=1).metrics[-1]["updates"] == 1


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.slow
def test_a_time_limit_on_a_vector_env_leaves_shorter_episodes_whole(mode):
    run = rf.train(quick(wrapped(mode, (2, 4, 9)), num_envs=3, steps=48))
    assert sorted(run.evaluate(6, max_steps=4).returns) == [2, 2, 4, 4, 4, 4]
    assert len(minari.MinariDataset(run.record("data", 6, max_steps=4)[0] / "data")) == 6


def test_agents_that_are_not_due_at_the_time_limit_keep_their_rewards():
    assert rf.train(quick(Rates, steps=32)).evaluate(1, max_steps=7).by_agent == {"fast": 7, "slow": 7}


@pytest.mark.slow
def test_another_env_gets_the_wrappers_and_the_arguments_that_it_takes():
    settings = {"env_args": {"length": 4}, "wrappers": {"name": "ClipReward", "max_reward": 0.5}, "steps": 64}
    longer = quick(Counter, evaluation={"env": lambda length: Counter(2 * length)}, **settings)
    row = rf.resume(stop_halfway(longer)).metrics[-1]
    assert (row["episode_return"], row["evaluation_return"]) == (2, 4)
    assert rf.train(quick(Counter, evaluation={"env": Cue}, **settings)).metrics[-1]["evaluation_length"] == 10
    with pytest.raises(rf.SettingsError, match="cannot act here"):
        rf.Trainer(quick(Counter, evaluation={"env": "CartPole-v1"}))


class Graded(Cue):
    """Tells how many cues were missed, and whether that was at most one."""

    def reset(self, *, seed=None, options=None):
        self.earned = 0
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, over, cut, _ = super().step(action)
        self.earned += reward
        return observation, reward, over, cut, {"is_success": self.earned > 8, "missed": 10 - self.earned}


@pytest.mark.slow
def test_the_target_follows_a_number_in_the_final_info():
    target = {"name": "target_return", "value": 1}
    run = rf.train(on_cue(Graded, evaluation={"metric": "is_success"}, callbacks=[target], steps=30_000))
    assert run.metrics[-1]["steps"] < 30_000
    assert run.metrics[-1]["evaluation_info/is_success"] == 1
    evaluation = run.evaluate(checkpoint="best")
    assert (evaluation.score, evaluation.info["is_success"]) == (1, 1)
    assert "is_success 1" in command("evaluate", run.path).stdout


@pytest.mark.parametrize(("metric", "choose"), [("info/missed", max), ("-missed", min)])
@pytest.mark.slow
def test_the_best_checkpoint_follows_it_in_either_direction(metric, choose):
    run = rf.train(on_cue(Graded, evaluation={"metric": metric, "every": 32, "explore": True}, num_envs=1, steps=160))
    missed = [row["evaluation_info/missed"] for row in run.metrics]
    assert min(missed) < max(missed)
    assert run.evaluate(checkpoint="best", explore=True).info["missed"] == choose(missed)


def test_a_misspelt_metric_is_refused_before_training():
    with pytest.raises(rf.SettingsError, match=r"evaluation.metric: .*Did you mean 'is_success'"):
        rf.Trainer(quick(Graded, evaluation={"metric": "is_sucess"}))


def test_a_run_is_evaluated_on_an_env_that_lacks_its_metric():
    run = rf.train(quick(Cue, evaluation={"env": Graded, "metric": "is_success", "every": 32}, steps=32))
    assert "Mean return" in command("evaluate", run.path, "--episodes", "1", "--env", "tests.toys:Cue").stdout
    with pytest.raises(rf.SettingsError, match="has no number 'is_success'"):
        _ = run.evaluate(1, env=Cue).score
