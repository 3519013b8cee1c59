import pytest

import reinforge as rf
from tests.games import Signs
from tests.support import quick, replayed, stop_halfway


def moves(caplog, path, steps):
    caplog.clear()
    rf.Trainer.resume(path, steps=steps).close()
    return [it.message.partition(",")[0] for it in caplog.records if "its schedule" in it.message]


def test_a_rate_that_rises_again_is_logged(caplog):
    run = rf.train(quick(algorithm={"learning_rate": {"start": 1e-3}, "entropy_coef": 0.01}, steps=64))
    assert moves(caplog, run.path, None) == []
    assert moves(caplog, run.path, 128) == ["algorithm.learning_rate rises from 0 to 0.0005"]
    assert "now spans 128 steps instead of 64." in caplog.text


@pytest.mark.parametrize(
    ("algorithm", "more"),
    [
        ({}, ["algorithm.exploration.epsilon rises from 0.05 to 0.525"]),
        (
            {"prioritized": True, "exploration": {"name": "soft_q", "temperature": {"start": 2}}},
            [
                "algorithm.exploration.temperature rises from 1 to 1.8",
                "algorithm.importance_exponent falls from 0.7 to 0.46",
            ],
        ),
    ],
)
def test_every_schedule_in_use_is_logged(algorithm, more, caplog):
    folder = stop_halfway(replayed(algorithm={"name": "dqn", "warmup_steps": 24} | algorithm, steps=32))
    assert moves(caplog, folder, 160) == ["algorithm.learning_rate rises from 0.0005 to 0.0009", *more]


def test_each_policy_has_its_own_line(caplog):
    policies = {"a": {"agents": "scout_0"}, "b": {"agents": "scout_*", "algorithm": {"name": "a2c"}}}
    run = rf.train(quick(Signs, policies=policies, steps=32, engine="eager"))
    assert moves(caplog, run.path, 64) == [
        "a/algorithm.learning_rate rises from 0 to 0.00075",
        "b/algorithm.learning_rate rises from 0 to 0.0015",
    ]
