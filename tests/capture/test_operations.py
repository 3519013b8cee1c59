"""Every lowering rule and kernel against eager PyTorch."""

import inspect
import math
import warnings
from functools import cache

import numpy as np
import pytest
import torch

from reinforge.capture import CapturedFunction
from reinforge.capture.kernels.library import write_module
from reinforge.capture.lowering import RULES, lower
from reinforge.capture.lowering.builder import rule_name
from reinforge.capture.operands import Call
from reinforge.capture.tape import Tape
from reinforge.capture.tracer import record
from tests.capture.cases import CASES

# Each input's shape, and a view that makes it strided inside the function.
LAYOUTS = {
    "map": [
        ([(), (), ()], lambda x: x),
        ([(59,), (59,), ()], lambda x: x),
        ([(5, 27), (27,), (5, 1)], lambda x: x),
        ([(33, 2), (33, 1), (2,)], lambda x: x),
        ([(6, 21), (6, 21), (6, 21)], lambda x: x.T[1::2]),
        ([(2, 1, 3, 1, 11), (3, 1, 2, 11), (2, 3, 3, 2, 2)], lambda x: x[..., 1:]),
    ],
    "cube": [
        ([(3, 7, 43)] * 2, lambda x: x),
        ([(2, 41, 2)] * 2, lambda x: x),
        ([(1, 9, 1)] * 2, lambda x: x),
        ([(18, 4, 11)] * 2, lambda x: x.permute(2, 1, 0)[1::2]),
    ],
}


def sample(generator, shape, dtype, special):
    if dtype == "bool":
        return np.asarray(generator.random(shape) < 0.5)
    if not dtype.startswith("float"):
        return np.asarray(generator.integers(-9, 10, shape)).astype(dtype)
    values = np.asarray(generator.normal(0, 1.5, shape)).astype(dtype)
    if special:
        odd = generator.choice([math.nan, math.inf, -math.inf, 0, 1, -1, 0.5, 2.5, 30, -30], shape)
        values = np.where(generator.random(shape) < 0.15, odd, values).astype(dtype)
    return values


def as_step(case, view, with_gradients):
    def function(*inputs):
        inputs = [x.requires_grad_(with_gradients) for x in inputs]
        results = case.function(*map(view, inputs))
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        for result in [result for result in results if result.requires_grad]:
            weights = torch.linspace(-1, 2, result.numel(), dtype=result.dtype).reshape(result.shape)
            results += torch.autograd.grad(result, inputs, weights, retain_graph=True, materialize_grads=True)
        return results

    return function


def variants(name):
    """Yield a function, the inputs to record it on, and other inputs to compare on."""
    case, generator = CASES[name], np.random.default_rng(0)
    arity = len(inspect.signature(case.function).parameters)
    for position, dtype in enumerate(case.dtypes):
        layouts = LAYOUTS[case.layout]
        for shapes, view in layouts if position == 0 else (layouts[2 if case.layout == "map" else 0], layouts[-1]):
            draws = [[sample(generator, shape, dtype, odd) for shape in shapes[:arity]] for odd in (False, False, True)]
            is_float = dtype.startswith("float")
            yield as_step(case, view, case.gradient and is_float), draws[0], draws[1 : 2 + (case.special and is_float)]


@cache
def captured(name):
    with warnings.catch_warnings(action="ignore"):
        return [
            (function, Tape(record(function, [torch.tensor(x) for x in first])[0]), others)
            for function, first, others in variants(name)
        ]


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", CASES)
def test_tape_matches_eager(name):
    for function, tape, draws in captured(name):
        assert tape.recording.fallback_reason is None
        # An empty input has no kernel to run, so PyTorch is left to say what it gives.
        calls = [entry for entry in tape.entries if isinstance(entry, Call) and all(x.size for x in entry.reads)]
        assert not [call.function for call in calls]
        for arrays in draws:
            expected = CapturedFunction(function, name=name, engine="eager")(*arrays)
            for index, (mine, theirs) in enumerate(zip(tape.run(arrays), expected, strict=True)):
                tolerance = {"float32": 3e-5, "float64": 1e-6}.get(theirs.dtype.name, 0)
                where = f"output {index} for {[(x.shape, x.dtype.name) for x in arrays]}"
                np.testing.assert_allclose(mine, theirs, tolerance, tolerance, err_msg=where, strict=True)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", CASES)
def test_fusing_changes_no_bit(name):
    # Compiling takes a while, so each case has a few of its layouts and dtypes, and different cases have other ones.
    tapes = captured(name)
    for _, unfused, draws in tapes[len(name) % 3 :: max(len(tapes) // 2, 1)]:
        fused = Tape(unfused.recording)
        fused.fuse()
        for arrays in draws:
            unfused.recording.before.restore()
            expected = unfused.run(arrays)
            unfused.recording.before.restore()
            for mine, theirs in zip(fused.run(arrays), expected, strict=True):
                np.testing.assert_array_equal(mine, theirs, strict=True)


@pytest.mark.slow
def test_every_rule_has_a_case():
    tapes = [tape for name in CASES for _, tape, _ in captured(name)]
    untested = RULES.keys() - {rule_name(call.function) for tape in tapes for call in tape.recording.calls}
    assert not untested


@pytest.mark.slow
def test_every_kernel_has_a_case():
    tapes = [tape for name in CASES for _, tape, _ in captured(name)]
    used = {getattr(entry, "kernel", None) for tape in tapes for entry in tape.entries}
    defined = {function.name for function in write_module().functions if not function.is_declaration}
    prefixes = "run_", "repeat_", "tiles_", "pack", "wait_", "signal_", "evict", "move", "check_", "call_"
    helpers = {name for name in defined if name.startswith(prefixes)}
    untested = defined - helpers - used
    assert not untested


def run(function, *arrays):
    (result,) = CapturedFunction(lambda *inputs: [function(*inputs)], name="test", engine="captured")(*arrays)
    return result


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid"])
def test_series_are_accurate_over_the_whole_float32_range(name):
    patterns = np.random.default_rng(0).integers(0, 2**32, 100_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([patterns, np.linspace(-110, 110, 50_001, dtype=np.float32)])
    expected = getattr(torch, name)(torch.from_numpy(x).double()).float().numpy()
    np.testing.assert_allclose(run(getattr(torch, name), x), expected, rtol=4e-7, atol=1e-38)


@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 64, 64), (8, 4, 64), (13, 17, 123), (256, 64, 1), (256, 64, 6), (64, 256, 4), (64, 1, 64), (1501, 530, 43)],
)
def test_matrix_products_of_every_tiling(rows, depth, columns, transposed):
    generator = np.random.default_rng(0)
    left, right = (generator.normal(size=shape).astype(np.float32) for shape in ((rows, depth), (depth, columns)))
    stored = [x.T if flag else x for x, flag in zip((left, right), transposed, strict=True)]
    result = run(lambda *pair: torch.mm(*(x.T if f else x for x, f in zip(pair, transposed, strict=True))), *stored)
    np.testing.assert_allclose(result, left.astype(np.float64) @ right, atol=2e-5 * depth**0.5)


@pytest.mark.parametrize("shape", [(1_000_003,), (200_000, 3)])
def test_long_sums_stay_accurate(shape):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(run(lambda x: x.sum(0), x), x.sum(0, dtype=np.float64), rtol=2e-5)


def test_the_last_of_repeated_indices_wins():
    index, values = np.zeros((3, 20), np.int64), np.arange(60, dtype=np.float32).reshape(3, 20)
    assert run(lambda i, v: torch.zeros(3, 1).scatter(1, i, v), index, values).tolist() == [[19], [39], [59]]
    assert run(lambda i, v: torch.zeros(1).index_put((i.T,), v.T), index, values).tolist() == [59]


@pytest.mark.parametrize("bad", [3, -4, 2**40])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.gather(0, i[:, None]),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x[i],
        lambda x, i: x[torch.zeros_like(i), i],
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: torch.nn.functional.one_hot(i, 3),
    ],
)
def test_an_index_out_of_range_stops_the_tape(function, bad):
    total = torch.zeros(())
    step = CapturedFunction(lambda x, i: [total.add_(function(x, i).sum())], name="lookup", engine="captured")
    x, good = np.ones((3, 3), np.float32), np.array([0, 2])
    for _ in range(2):
        step(x, good)
    before = total.clone()
    with pytest.raises(IndexError, match="lookup: an index is out of range"):
        step(x, np.array([0, bad]))
    assert total == before
    assert step(x, good)[0] == 1.5 * before


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.lgamma() + x.cumprod(0),
        lambda x: x.div(0.3, rounding_mode="trunc") % 2.5,
        lambda x: x.round(decimals=1).norm(p=1, dim=0),
        lambda x: x.repeat(1, 60).sort().values.topk(2).values,
        lambda x: x.clone().index_put_((x > 1,), torch.tensor(2.0)),
        lambda x: torch.ops.aten.tanh_backward(x, x, grad_input=torch.empty(0)),
        lambda x: torch.cummax(x, 0, out=(torch.empty(0), torch.empty(0, dtype=torch.int64)))[0],
        lambda x: torch.ops.aten.var_mean(x, [0], correction=1, out0=torch.empty(0), out1=torch.empty(0))[0],
        lambda x: x.masked_fill(x > 1.5, 1 + 0j),
        lambda x: x == 1j,
        lambda x: torch.fft.rfft(x).abs(),
        lambda x: x[:0].sum(0) + x[:, :0] @ x[:0],
    ],
)
def test_operations_without_a_kernel_run_between_segments(function):
    step = CapturedFunction(lambda x: [function(x + 1) * 2], name="test", engine="captured")
    for x in np.random.default_rng(0).random((4, 3, 3), np.float32):
        np.testing.assert_allclose(step(x)[0], function(torch.from_numpy(x) + 1) * 2, rtol=1e-6)


def test_a_type_error_inside_a_rule_is_not_hidden_by_a_pytorch_call(monkeypatch):
    recording, _ = record(lambda x: [x.tanh()], [torch.ones(3)])
    monkeypatch.setitem(RULES, "tanh", lambda b, x: b.map("tanh", x, misspelled=True))
    with pytest.raises(TypeError, match="misspelled"):
        lower(recording)


def test_a_copy_is_kept_when_its_source_changes():
    window = torch.zeros(3)

    def push(x):
        old = window.clone()
        window[:-1] = window[1:].clone()
        window[-1] = x
        return [old + 0]

    step = CapturedFunction(push, name="test", engine="captured")
    assert [step(np.array(x, np.float32))[0].tolist() for x in range(1, 6)][2:] == [[0, 1, 2], [1, 2, 3], [2, 3, 4]]


def test_half_precision_stays_with_pytorch():
    recording, _ = record(lambda x: [x.half() + 1], [torch.ones(3)])
    assert all(isinstance(entry, Call) for entry in lower(recording).entries)
    assert run(lambda x: x.half() + 1, np.ones(3, np.float32)).tolist() == [2, 2, 2]
