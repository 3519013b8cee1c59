import pytest
import torch

import reinforge as rf
from reinforge.learner.adaptive_rate import AdaptiveRate
from tests.support import learner_of, quick, same_weights, stop_halfway
from tests.toys import Cue


def rates_after(start, divergences):
    tensor = torch.tensor(start)
    rate = AdaptiveRate(tensor, start, desired_kl=0.01)
    found = []
    for kl in divergences:
        rate.follow(kl)
        found.append(rate.apply())
        assert float(tensor) == pytest.approx(found[-1])
    return found


def adaptive(**settings):
    return quick(algorithm={"desired_kl": 0.01, "learning_rate": 1e-4}, **settings)


def test_the_rate_moves_only_if_the_divergence_is_off_by_a_factor_of_two():
    assert rates_after(9e-4, [0.021, 0.019, 0.006, 0.004, 0]) == pytest.approx([6e-4, 6e-4, 6e-4, 9e-4, 1.35e-3])


def test_the_rate_stays_within_its_limits_or_its_start():
    assert rates_after(8e-3, [0, 0, 1]) == pytest.approx([1e-2, 1e-2, 1e-2 / 1.5])
    assert rates_after(1.2e-5, [1, 1]) == pytest.approx([1e-5, 1e-5])
    assert rates_after(1e-6, [1, 0]) == pytest.approx([1e-6, 1.5e-6])


def test_each_update_uses_and_logs_the_rate_that_the_last_one_chose():
    with rf.Trainer(adaptive(engine="captured")) as trainer:
        logged = [trainer.iterate()["learning_rate"] for _ in range(3)]
        assert float(learner_of(trainer).minimizers[0].rate) == pytest.approx(2.25e-4)
    assert logged == pytest.approx([1e-4, 1.5e-4, 2.25e-4])


@pytest.mark.slow
def test_it_rescues_a_rate_that_is_far_too_low():
    algorithm = {"rollout_length": 16, "learning_rate": 1e-5}
    fixed = rf.train(Cue, algorithm, steps=8000)
    adapted = rf.train(Cue, algorithm | {"desired_kl": 0.01}, steps=8000)
    assert fixed.metrics[-1]["episode_return"] < 6
    assert adapted.metrics[-1]["episode_return"] > 9


def test_a_run_resumes_exactly():
    whole = rf.train(adaptive())
    resumed = rf.resume(stop_halfway(adaptive()))
    assert [row["learning_rate"] for row in resumed.metrics] == [row["learning_rate"] for row in whole.metrics]
    assert same_weights(resumed.policy(), whole.policy())


def test_a_fork_can_turn_it_on_or_off_or_scale_it():
    def first_rate(parent, **algorithm):
        return rf.fork(parent.path, algorithm=algorithm, steps=96).metrics[-1]["learning_rate"]

    adapted = rf.train(adaptive(steps=64))
    assert first_rate(adapted, learning_rate=2e-4) == pytest.approx(4.5e-4)
    assert first_rate(adapted, desired_kl=None) == 1e-4
    assert first_rate(rf.train(quick(steps=64)), desired_kl=0.01, learning_rate=3e-4) == 3e-4


def test_the_rate_waits_while_the_critic_warms_up():
    start = {"path": rf.train(quick(steps=32)).path, "critic_warmup": 96}
    rates = [row["learning_rate"] for row in rf.train(adaptive(init_from=start, steps=160)).metrics]
    assert rates == pytest.approx([1e-4, 1e-4, 1e-4, 1e-4, 1.5e-4])


def test_it_starts_where_the_default_schedule_does_and_refuses_a_given_one():
    assert rf.train(quick(algorithm={"desired_kl": 0.01}, steps=32)).experiment.algorithm.learning_rate == 1.5e-3
    for rate in ({"start": 1e-3}, 0):
        with pytest.raises(rf.SettingsError, match="give a number above 0"):
            rf.Trainer(quick(algorithm={"desired_kl": 0.01, "learning_rate": rate}))
