"""Many gradient steps in one native call, and tapes that get faster as they run, change no bit of a run."""

import math

import numpy as np
import pytest
import torch

import reinforge as rf
from reinforge.capture import tape
from reinforge.capture.kernels import machine_code
from reinforge.capture.tape import Tape
from reinforge.learner import Learner
from reinforge.learner.stacks import Minibatches, Stack
from tests.support import learner_of, quick, replayed

KEPT = {}
SMALL = {"hidden": [16]}
EXPERIMENTS = {
    "ppo": lambda: quick(network=SMALL),
    "ppo with memory": lambda: quick(network=SMALL | {"memory": "lstm", "memory_size": 16}),
    "rainbow": lambda: replayed("CartPole-v1", "rainbow"),
    "sac": lambda: replayed("Pendulum-v1", "sac"),
    "td3 with priorities": lambda: replayed("Pendulum-v1", "td3").changed(
        algorithm=replayed("Pendulum-v1", "td3").algorithm.changed(prioritized=True, n_step=3)
    ),
}


def plain_loop(learner, minibatches, *minimizers, priorities=None):
    count = 0
    for minibatch in minibatches:
        first, *_ = [minimizer(minibatch) for minimizer in minimizers]
        if priorities:
            learner.replay.samples.update_priorities(minibatch, first[priorities])
        count += 1
    return count


def trained(experiment):
    """Returns the weights of the policy and the objective, and the losses."""
    with rf.Trainer(experiment) as trainer:
        rows = [trainer.iterate() for _ in range(8)]
        learner = learner_of(trainer)
        assert learner.engine == "captured"
        losses = [[value for name, value in row.items() if name.endswith(("loss", "norm"))] for row in rows]
        assert losses[-1]
        return [*learner.policy.parameters(), *learner.objective.parameters()], losses


@pytest.mark.parametrize("kind", EXPERIMENTS)
def test_it_learns_exactly_as_a_loop_over_the_minibatches_does(kind, monkeypatch):
    native = trained(EXPERIMENTS[kind]())
    monkeypatch.setattr(Learner, "minimize", plain_loop)
    torch.testing.assert_close(native, trained(EXPERIMENTS[kind]()), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo with memory", "sac"])
def test_a_run_is_the_same_unfused_and_fused_from_a_cold_or_a_warm_cache(kind, tmp_path, monkeypatch):
    unfused = trained(EXPERIMENTS[kind]())
    cache = tmp_path / "cache"
    monkeypatch.setenv("REINFORGE_CACHE_DIR", str(cache))
    for name in ("_WORTH_PLANNING", "_WORTH_FUSING", "_WORTH_COMPILING"):
        monkeypatch.setattr(tape, name, 2e-5)
    torch.testing.assert_close(trained(EXPERIMENTS[kind]()), unfused, rtol=0, atol=0)
    compiled = set(cache.glob("fused-*"))
    assert len(compiled) >= 2
    # Code that is loaded must stay so, but is hidden here.
    monkeypatch.setattr(machine_code, "_engines", KEPT.setdefault(kind, {}))
    monkeypatch.setattr(tape, "_WORTH_COMPILING", np.inf)
    torch.testing.assert_close(trained(EXPERIMENTS[kind]()), unfused, rtol=0, atol=0)
    assert {path.name for path in compiled} <= KEPT[kind].keys()


def test_a_short_run_compiles_nothing_and_takes_an_epoch_in_one_call(monkeypatch):
    # Spot checks then get rarer however slow this machine is.
    monkeypatch.setattr("reinforge.capture.spot_checks._GAP_PER_CHECK", math.inf)
    scans = []
    scan = Tape.scan
    monkeypatch.setattr(Tape, "scan", lambda self, stacks: scans.append(len(stacks[0])) or scan(self, stacks))
    monkeypatch.setattr(Tape, "fuse", lambda self: pytest.fail("fused"))
    trained(quick(algorithm={"minibatch_size": 4, "epochs": 8}, network=SMALL))
    # Of the 64 epochs, an iteration's first may begin with a look at the guards, and a few have a spot check.
    assert scans.count(8) >= 48


def test_minibatches_that_were_taken_are_left_out_of_the_stacks():
    minibatches = Minibatches(Stack({"valid": np.arange(start, start + 3)}) for start in (0, 3))
    assert next(minibatches) == {"valid": 0}
    assert [stack.columns["valid"].tolist() for stack in minibatches.stacks()] == [[1], [2], [3, 4, 5]]
    assert list(minibatches) == []


def test_a_loss_that_changes_its_minibatch_does_not_change_the_next_loss():
    with rf.Trainer(quick(network=SMALL)) as trainer:
        learner = learner_of(trainer)
        layer = torch.nn.Linear(1, 1)

        def loss(minibatch):
            return layer.bias.sum(), {"seen": minibatch["x"].add_(1).sum()}

        minimizers = [learner.minimizer(loss, [layer], 0.1, name=name) for name in ("first", "second")]
        stack = Stack({"x": np.full((20, 1), 2, np.float32), "valid": np.ones((20, 1), bool)})
        assert learner.minimize(Minibatches([stack]), *minimizers) == 20
        assert [minimizer.drain()["seen"] for minimizer in minimizers] == [3, 3]
        assert learner.minimize(Minibatches([stack.part(0, 0)]), *minimizers) == 0
        assert learner.minimize([dict(minibatch) for minibatch in stack], *minimizers) == 20
        with pytest.raises(rf.SettingsError, match="no result 'td_error'"):
            learner.minimize(Minibatches([stack]), *minimizers, priorities="td_error")


def test_a_loss_that_cannot_be_captured_leaves_the_others_captured():
    with rf.Trainer(quick(network=SMALL)) as trainer:
        learner = learner_of(trainer)
        layer = torch.nn.Linear(1, 1)
        plain = learner.minimizer(lambda minibatch: (layer.bias.sum(), {}), [layer], 0.1)
        reading = learner.minimizer(lambda minibatch: (layer.bias.sum() * minibatch["x"].item(), {}), [layer], 0.1)
        for _ in range(2):
            learner.minimize(Minibatches([Stack({"x": np.ones((2, 1), np.float32)})]), plain, reading)
        assert plain._step.positional._captures and reading._step.engine == "eager"
