import re
from pathlib import Path

import gymnasium as gym
import pytest

import reinforge as rf
from reinforge.envs import EnvSource
from reinforge.envs.process.restarts import Restarts
from reinforge.envs.process.workers import WorkerEnvs
from tests.games import Rates
from tests.support import (
    descendants,
    quick,
    same_weights,
    stop_halfway,
    survivors_of_sigkill,
    transitions,
    watch_tables,
)
from tests.toys import Counter, Flaky, Spot

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_process_is_left():
    before = descendants()
    yield
    assert [it for it in descendants() if it not in before] == []


def first_observations(seed, workers):
    source = EnvSource("CartPole-v1", {})
    env = WorkerEnvs(source, range(6), seed, workers, 60, Restarts(0)) if workers else source.open(6, seed)
    rows = env.start().ready[0].columns["observation"]
    env.close()
    return list(map(tuple, rows))


def test_each_env_has_the_same_stream_for_any_number_of_workers():
    alone = first_observations(0, 0)
    assert first_observations(0, 1) == first_observations(0, 4) == alone
    assert len({*alone, *first_observations(1, 2)}) == 12


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "Pendulum-v1", "env_args": {"max_episode_steps": 9}, "network": {"memory": "gru"}},
        {"env": Spot, "env_args": {"shape": (40, 40, 3)}, "steps": 96},
        {"env": "classic/tictactoe-v3", "self_play": True, "algorithm": {"central_critic": True}},
        {"env": Rates, "policies": {"slow": "random"}},
    ],
    ids=["memory", "images", "turns", "rates"],
)
def test_workers_change_no_result_and_resume_exactly(settings):
    alone, helped = (
        rf.train(quick(**settings, num_envs=3)),
        rf.resume(stop_halfway(quick(**settings, num_envs=3, workers=2))),
    )
    assert same_weights(alone.policy(), helped.policy())
    assert [row["episode_return"] for row in alone.metrics] == [row["episode_return"] for row in helped.metrics]


def test_a_reused_array_and_an_id_that_only_this_process_knows():
    gym.register("OnlyHere-v0", lambda: Counter(reuse=True, nested=True))
    with rf.Trainer(quick("OnlyHere-v0", workers=2)) as trainer:
        tables = watch_tables(trainer)
        trainer.iterate()
    assert transitions(tables[0], "observation/outer/0")[:3] == [(0, 1, 1, False), (1, 1, 2, False), (2, 1, 3, True)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", r"step 7: RuntimeError: the simulator fell over.*toys.py.*in step"),
        ("exit", "exited with code 3"),
        ("hang", r"passed env_timeout.*toys.py.* in step"),
    ],
)
def test_a_worker_that_fails_is_replaced(fault, cause, caplog):
    env_args = {"fault": fault, "claim": str(Path("claim").absolute())}
    with rf.Trainer(quick(Flaky, env_args=env_args, workers=2, env_timeout=3)) as trainer:
        tables = watch_tables(trainer)
        metrics = trainer.iterate()
    assert (metrics["restarts"], metrics["steps"]) == (1, 31)
    assert re.search(rf"worker (\d) \(envs \1 to \1\) failed and is replaced: .*{cause}", caplog.text, re.DOTALL)
    assert len(transitions(tables[0])) == 31
    assert {after - before for before, _, after, _ in transitions(tables[0])} == {1}


def test_a_replacement_and_a_resumed_run_start_their_episodes_with_the_attributes_that_were_set():
    class Levels(Flaky):
        level = 0

        def reset(self, **arguments):
            Path(f"reset-at-level-{self.level}").touch()
            return super().reset(**arguments)

    def levels_seen():
        found = sorted(Path().glob("reset-at-level-*"))
        for path in found:
            path.unlink()
        return [int(path.name[-1]) for path in found]

    env_args = {"fault": "exit", "claim": "claim"}
    with rf.Trainer(quick(Levels, env_args=env_args, workers=1, env_timeout=1e9)) as trainer:
        trainer.set_env(level=7)
        assert levels_seen() == [0]
        assert trainer.iterate()["restarts"] == 1
        assert levels_seen() == [7]
    with rf.Trainer.resume(trainer.run_dir, env=Levels):
        assert levels_seen() == [7]


def test_a_worker_that_hangs_while_its_episodes_are_restored_is_replaced(caplog):
    claim = Path("claim").absolute()
    claim.mkdir()
    run = rf.train(quick(Flaky, env_args={"fault": "hang", "claim": str(claim)}, workers=1, steps=32))
    claim.rmdir()
    config = run.path / "config.yaml"
    config.write_text(re.sub(r"env_timeout: .*", "env_timeout: 0.2", config.read_text()))
    rf.Trainer.resume(run.path).close()
    assert "worker 0 (envs 0 to 1) failed and is replaced: it passed env_timeout" in caplog.text


def test_a_slow_env_still_gives_a_full_batch():
    with rf.Trainer(quick(Flaky, env_args={"fault": "slow"}, workers=2, env_timeout=20)) as trainer:
        metrics = trainer.iterate()
    assert (metrics["restarts"], metrics["steps"]) == (0, 32)


def test_past_the_limit_the_run_saves_and_stops():
    experiment = quick(
        Flaky, {"rollout_length": 2}, env_args={"fault": "raise"}, workers=1, max_restarts=1, run_dir="run"
    )
    with pytest.raises(rf.EnvError, match=r"(?s)max_restarts \(1\) are used up.*fell over.*last good checkpoint"):
        rf.train(experiment)
    assert rf.Run("run").metrics[-1]["restarts"] == 1
    assert rf.resume("run", steps=32).metrics[-1]["restarts"] == 1


def test_nan_always_stops():
    with pytest.raises(rf.EnvError, match="env 0, step 7: reward is nan"):
        rf.train(quick(Flaky, env_args={"fault": "nan"}, workers=2))


def test_what_workers_cannot_take_is_refused():
    with pytest.raises(rf.SettingsError, match="vector env"):
        rf.train(quick(lambda: gym.make_vec("CartPole-v1", 2), workers=2))
    with pytest.raises(rf.EnvError, match=r"could not start.*ZeroDivisionError"):
        rf.train(quick(lambda: 1 / 0, workers=2))
    with pytest.raises(rf.SettingsError, match="num_envs: should be at least 3"):
        quick(workers=3)


def test_even_a_hanging_worker_dies_with_a_killed_trainer():
    shared = set(Path("/dev/shm").glob("*"))
    words = "tests.toys:Flaky", "env_args.fault=hang", "workers=2", "algorithm.rollout_length=6", "steps=100"
    assert survivors_of_sigkill(*words) == []
    assert not [it for it in set(Path("/dev/shm").glob("*")) - shared if it.name.startswith(("psm_", "reinforge"))]
