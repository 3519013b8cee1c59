import pytest
import torch

from reinforge.capture.eviction import evictions
from reinforge.capture.operands import Instruction, Operand

ADDRESSES = {buffer: buffer << 20 for buffer in range(4)}


def copy(target, source, size):
    target, source = (Operand.dense(buffer, torch.float32, (size, 1)) for buffer in (target, source))
    return Instruction("copy_float32", (target,), (source,))


@pytest.mark.parametrize(
    ("threads", "size", "expected"),
    [([0, 0, 1], 4096, [(1 << 20, 16384)]), ([0, 0, 0], 4096, []), ([0, 0, 1], 256, [])],
    ids=["read by another thread", "one thread", "small"],
)
def test_only_what_several_threads_hold_is_evicted_before_it_is_written_again(threads, size, expected):
    instructions = [copy(1, 0, size), copy(2, 1, size), copy(3, 1, size)]
    assert evictions(instructions, threads, ADDRESSES) == [expected, [], []]
