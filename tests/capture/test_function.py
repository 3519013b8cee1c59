"""What a step promises: eager results, shared state, and a fallback that names its cause."""

import copy
import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from reinforge.capture import CapturedFunction
from reinforge.core.errors import CaptureError


def batches(count, shape=(6, 4)):
    return list(np.random.default_rng(0).normal(size=(count, *shape)).astype(np.float32))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize("engine", ["eager", "captured"])
def test_inputs_are_left_alone_and_outputs_are_fresh(engine):
    weight = torch.ones(2)
    step = CapturedFunction(lambda x, scale: [x.mul_(scale), x.T, weight, scale], name="test", engine=engine)
    x = np.arange(12.0).reshape(3, 4)[::-1, ::2]
    x.flags.writeable = False
    results = [step(x, np.array(scale)) for scale in range(5)]
    for scale, (scaled, transposed, shared, echoed) in enumerate(results):
        np.testing.assert_array_equal(scaled, x * scale)
        np.testing.assert_array_equal(transposed, x.T * scale)
        assert isinstance(echoed, np.ndarray) and echoed == scale
        shared[:] = 7
    assert weight.tolist() == [1, 1]
    assert step.engine == engine


def test_each_shape_and_dtype_has_its_own_tape():
    step = CapturedFunction(lambda x: [x.sum(0) + len(x)], name="test", engine="captured")
    for _ in range(5):
        for x in (np.ones((2, 3), np.float32), np.ones((0, 3), np.float32), np.ones((2, 3), np.int8), np.ones(4)):
            np.testing.assert_array_equal(step(x)[0], x.sum(0) + len(x))


def test_the_function_runs_only_when_traced_or_checked():
    runs, totals = [], torch.zeros(3)

    def count():
        runs.append(int(totals_view[0]) + 1)
        totals[:2] += 1
        return []

    totals_view = totals.numpy()
    step = CapturedFunction(count, name="test")
    assert step.engine == "captured"
    assert [step() for _ in range(40)] == [()] * 40
    assert totals.tolist() == [40, 40, 0]
    assert runs == [1, 2, 4, 8, 16, 32]


@pytest.mark.parametrize(("is_built_in", "runs"), [(True, 3), (False, 6)])
def test_built_in_parts_are_checked_less_often(is_built_in, runs):
    part, calls = torch.nn.Tanh() if is_built_in else lambda x: x.tanh(), []
    step = CapturedFunction(lambda x: calls.append(1) or [part(x)], name="test", reads=lambda: [part], vigilant=True)
    for _ in range(40):
        step(np.ones(2, np.float32))
    assert len(calls) == runs


def test_the_gap_between_checks_is_capped(monkeypatch):
    monkeypatch.setattr("reinforge.capture.spot_checks._GAP_PER_CHECK", 0)
    scale = [1]
    step = CapturedFunction(lambda x: [x * scale[0]], name="test")
    for _ in range(20):
        step(np.ones(1))
    scale[0] = 2
    assert step(np.ones(1))[0] == 2


def test_weights_loaded_in_place_or_moved_in_memory_are_seen():
    layer, (x,) = nn.Linear(4, 2), batches(1)
    step = CapturedFunction(lambda x: [layer(x)], name="test", engine="captured")
    for _ in range(9):
        step(x)
    for change in (lambda: None, layer.share_memory):
        change()
        layer.load_state_dict(nn.Linear(4, 2).state_dict())
        np.testing.assert_allclose(step(x)[0], layer(torch.from_numpy(x)).detach(), atol=1e-6)


UNCAPTURABLE = {
    "reads a tensor's value": lambda x: x * 2 if x.sum() > 0 else x,
    "depends on the data": lambda x: x[x > 0].sum(),
    r"\.numpy\(\)": lambda x: torch.from_numpy(np.tanh(x.numpy())),
    r"\.tolist\(\)": lambda x: torch.tensor(x.tolist()),
    "not a plain dense": lambda x: x.to_sparse().to_dense(),
}


@pytest.mark.parametrize("cause", UNCAPTURABLE)
def test_auto_falls_back_with_one_warning(cause, caplog):
    calls = torch.zeros(())
    step = CapturedFunction(lambda x: [UNCAPTURABLE[cause](x), calls.add_(1)], name="the encoder")
    for count, x in enumerate(batches(6), 1):
        result, counted = step(x)
        np.testing.assert_array_equal(result, UNCAPTURABLE[cause](torch.from_numpy(x)))
        assert counted == count
    (message,) = warnings_in(caplog)
    assert step.engine == "eager"
    assert "the encoder" in message and cause.replace("\\", "") in message


@pytest.mark.parametrize("cause", UNCAPTURABLE)
def test_captured_raises_and_undoes_the_trace(cause):
    calls, random_state = torch.zeros(()), torch.get_rng_state()
    step = CapturedFunction(
        lambda x: [calls.add_(torch.rand(())), UNCAPTURABLE[cause](x)], name="the encoder", engine="captured"
    )
    with pytest.raises(CaptureError, match=f"the encoder.*{cause}"):
        step(*batches(1))
    assert calls == 0 and torch.equal(torch.get_rng_state(), random_state)


TABLES = torch.zeros(4), torch.ones(4)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, setting: x * (1 + setting * 1e-6),
        lambda x, setting: x + torch.tensor([float(setting)]),
        lambda x, setting: x + torch.from_numpy(np.full(1, setting)),
        lambda x, setting: x.relu() if setting else x.tanh(),
        lambda x, setting: x[setting],
        lambda x, setting: x + TABLES[setting],
    ],
)
def test_a_python_value_that_changes_is_caught_at_the_next_check(use, caplog):
    setting = 0
    step = CapturedFunction(lambda x: [use(x, setting)], name="test")
    *early, eighth = batches(8)
    for x in early:
        step(x)
    assert step.engine == "captured"
    setting = 1
    np.testing.assert_array_equal(step(eighth)[0], use(torch.from_numpy(eighth), 1))
    assert step.engine == "eager" and len(warnings_in(caplog)) == 1


def test_state_that_is_rebound_is_never_wrong():
    state = {"total": torch.zeros(())}

    def accumulate(x):
        state["total"] = state["total"] + x
        return [state["total"]]

    step = CapturedFunction(accumulate, name="test")
    assert [step(np.array(1.0))[0] for _ in range(4)] == [1, 2, 3, 4]


def test_a_detour_that_leaves_no_trace_is_caught_by_its_numbers(caplog):
    buffer = torch.zeros(3)
    view = buffer.numpy()

    def doubled(x):
        buffer.copy_(x)
        view[:] *= 2
        return [buffer + 1]

    step = CapturedFunction(doubled, name="test")
    results = [step(np.ones(3, np.float32))[0] for _ in range(4)]
    assert step.engine == "eager" and results[-1].tolist() == [3, 3, 3]
    assert "output 0 differs" in warnings_in(caplog)[0]


def test_near_ties_and_cancellation_raise_no_alarm():
    def fragile(x):
        twins = torch.stack([x.tanh(), 2 * (2 * x).sigmoid() - 1], -1)
        large = 1e6 * x
        return [twins.argmax(-1), (large - large.mean()).sum(), (twins[..., 0] - twins[..., 1]).sign()]

    step = CapturedFunction(fragile, name="test", engine="captured")
    for x in batches(70, (200,)):
        step(x)


def test_constants_may_be_read_in_python():
    step = CapturedFunction(
        lambda x: [x[: int(torch.tensor([1, 2]).sum())].clamp(max=np.nan)], name="test", engine="captured"
    )
    assert [step(x)[0].shape for x in batches(4)] == [(3, 4)] * 4


def test_an_exception_passes_through(caplog):
    def broken(x):
        raise KeyError("mine")

    step = CapturedFunction(broken, name="test")
    with pytest.raises(KeyError, match="mine"):
        step(np.ones(1))
    assert step.engine == "captured" and not warnings_in(caplog)
    assert torch.distributions.Distribution._validate_args


def test_batch_norm_counts_as_in_eager():
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    second = copy.deepcopy(first)
    for model, engine in ((first, "captured"), (second, "eager")):
        step = CapturedFunction(lambda x, model=model: [model(x)], name="test", engine=engine)
        for x in batches(11):
            step(x)
    assert first[1].num_batches_tracked == 11
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_random_operations_draw_what_eager_draws():
    def outcome(engine):
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(1)

        def draw(x):
            torch.rand(3)
            dirichlet = torch.distributions.Dirichlet(x.abs() + 1).sample()
            return [nn.functional.dropout(x, 0.5), torch.randn(2), dirichlet, torch.rand(2, generator=own)]

        step = CapturedFunction(draw, name="test", engine=engine)
        return [step(x) for x in batches(9)], torch.get_rng_state(), own.get_state()

    torch.testing.assert_close(outcome("captured"), outcome("eager"))


def test_inference_mode_is_captured():
    layer = nn.Linear(4, 2)
    step = CapturedFunction(
        torch.inference_mode()(lambda x: [layer(x.T.reshape(6, 4)).softmax(-1)]), name="test", engine="captured"
    )
    for x in batches(5):
        expected = layer(torch.from_numpy(x).T.reshape(6, 4)).softmax(-1).detach()
        np.testing.assert_allclose(step(x)[0], expected, atol=1e-6)


def test_a_copy_does_not_share_the_tape():
    class Counter:
        def __init__(self):
            self.total, self.step = torch.zeros(()), CapturedFunction(self.count, name="test")

        def count(self):
            return [self.total.add_(1)]

    first = Counter()
    first.step(), first.step()
    second = copy.deepcopy(first)
    assert (second.step()[0], first.total) == (3, 2)


@pytest.mark.slow
def test_start_up_avoids_slow_imports():
    program = """
import sys, torch, numpy
from reinforge.capture import Adam, CapturedFunction, Noise
from reinforge.capture.kernels import library
layer, noise = torch.nn.Linear(2, 1), Noise(0)
adam = Adam(layer.parameters(), max_grad_norm=1)
learn = lambda rate: [adam.backward(layer(noise.normal([2])).sum()) or adam.step(rate)]
step = CapturedFunction(learn, name="", engine="captured")
assert library._library.cache_info().currsize == 0
step(numpy.array(0.1)), step(numpy.array(0.1))
assert not {"sympy", "torch._dynamo"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_repeated_function_takes_every_step_and_reports_a_bad_index():
    table, index = torch.zeros(100), torch.zeros(1, dtype=torch.int64)

    def mark():
        table.index_put_((index,), table[index] + 1)
        index.add_(1)
        return []

    function = CapturedFunction(mark, name="test", engine="captured")
    function.repeat(90)
    assert table.tolist() == [1] * 90 + [0] * 10
    with pytest.raises(IndexError, match="out of"):
        function.repeat(20)
