"""The passes that merge instructions must notice whatever else uses the same memory."""

import numpy as np
import pytest
import torch

from reinforge.capture import tape
from reinforge.capture.kernels.matmul import PANEL_WIDTH
from reinforge.capture.tape import Tape
from reinforge.capture.tracer import record
from reinforge.capture.transfers import Transfers
from reinforge.core.errors import IndexOutOfRange

SIDE = 2 * PANEL_WIDTH
INPUTS = np.random.default_rng(0).normal(0, SIDE**-0.5, (2, SIDE, SIDE)).astype(np.float32)
aten = torch.ops.aten


def tape_of(function, **options):
    return Tape(record(function, [torch.tensor(x) for x in INPUTS])[0], **options)


def kernels(made):
    return [entry.kernel for group in made._layouts[-1].groups for entry, _ in group]


def both_used(x, w):
    product = x @ w
    return [product.relu(), product * 2]


def saved_changes(x, w):
    product = x @ w
    x.mul_(-1)
    return [aten.threshold_backward(product, x, 0)]


def target_in_use(x, w):
    target = x * 2
    product = x @ w
    total = target.sum(0)
    aten.relu.out(product, out=target)
    return [target, total]


def recurrence(x, w):
    w = w.clone()
    for step in range(20):
        x = (x[:5] @ w.T).relu() + x[:5]
        if step == 9:
            w.mul_(0.5)
    return [x]


def shifted(x, w):
    doubled = x * 2
    doubled[1:] += w[1:]
    later = doubled[:-1] + doubled[1:]
    doubled[:-1].mul_(later)
    return [doubled + doubled.T, later.exp()]


def overwritten(x, w):
    before = x + 1
    x.mul_(w).add_(before)
    return [x.sin() - before, (x[:, :3] * w[:, :3]).sum(1).exp() + x[:, :3].amax(1), (x > w) & (x < 1)]


CASES = {
    "activated": (lambda x, w: [(x @ w).relu(), aten.tanh_backward(w @ x, x)], ["matmul_relu", "matmul_tanh_backward"]),
    "deep": (lambda x, w: [(x.repeat(1, 20) @ w.repeat(20, 1)).relu()], ["matmul_relu"]),
    "both used": (both_used, ["matmul"]),
    "part used": (lambda x, w: [(x @ w)[1:].relu()], ["matmul"]),
    "other layout": (lambda x, w: [aten.threshold_backward(x @ w, x.T, 0)], ["matmul"]),
    "other threshold": (lambda x, w: [aten.threshold_backward(x @ w, x, 0.1)], ["matmul"]),
    "saved changes": (saved_changes, ["matmul"]),
    "target in use": (target_in_use, ["matmul"]),
    "recurrence": (recurrence, ["matmul_relu"] * 20),
    "shifted": (shifted, []),
    "overwritten": (overwritten, []),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_merged_and_fused_instructions_give_the_bits_of_plain_ones(name, threads, always_threaded, monkeypatch):
    function, products = CASES[name]
    torch.set_num_threads(threads)
    made = tape_of(function)
    assert [entry.kernel.removesuffix("_float32") for entry in made.entries if entry.family == "matmul"] == products
    merged = made.run(INPUTS)
    made.fuse()
    fused = made.run(INPUTS)
    for passed_over in ("merge_activations", "pack_once"):
        monkeypatch.setattr(tape, passed_over, lambda entries, *_: entries)
    plain = tape_of(function).run(INPUTS)
    torch.testing.assert_close([merged, fused], [plain, plain], rtol=0, atol=0)
    eager = [result.numpy() for result in function(*map(torch.tensor, INPUTS))]
    torch.testing.assert_close(list(plain), eager, rtol=1e-4, atol=1e-4)


def test_a_matrix_is_packed_once_for_as_long_as_it_does_not_change():
    packed = [entry.reads[2].buffer for entry in tape_of(recurrence).entries if entry.family == "matmul"]
    assert packed == [packed[0]] * 10 + [packed[-1]] * 10 and packed[0] != packed[-1]


def test_a_chain_with_a_short_sum_becomes_one_loop_once_the_tape_is_hot(monkeypatch):
    def chain(x, w):
        return [(x[:, :4].sum(1) * 2 + w[:, 0]).tanh()]

    for name in ("_WORTH_PLANNING", "_WORTH_FUSING", "_WORTH_COMPILING"):
        monkeypatch.setattr(tape, name, 1e-4)
    made, real_time = tape_of(chain), tape_of(chain, real_time=True)
    made.run(INPUTS)
    assert kernels(made) == ["sum_float32", "mul_float32", "add_float32", "tanh_float32", "copy_float32_float32"]
    for either in (made, real_time):
        either.repeat(10_000)
        either.run(INPUTS)
    assert (kernels(made), len(kernels(real_time))) == (["fused"], 5)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("last", [torch.exp, torch.lgamma])
def test_a_scan_feeds_each_entry_and_stops_at_a_bad_index(last, threads, always_threaded):
    torch.set_num_threads(threads)
    total = torch.zeros(())
    table = torch.arange(1.0, 5)
    recording, _ = record(lambda index: [total.add_(table[index].sum()) * 1, last(table)], [torch.tensor([0, 0])])
    recording.before.restore()
    made = Tape(recording)
    assert made.scan([np.array([[0, 1, 3], [1, 2, 3]]).T])[0].tolist() == [3, 8, 16]
    with pytest.raises(IndexOutOfRange):
        made.scan([np.array([[0, 0], [0, 4], [1, 1]])])
    assert total == 18
    with pytest.raises(IndexError, match="no entries"):
        made.repeat(2, Transfers(1, [(made.inputs[0], np.zeros((1, 2), np.int64))], []))
