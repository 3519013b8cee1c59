import os
import pickle

import numpy as np
import pytest

from reinforge.envs.process.channel import Channel
from reinforge.envs.process.system import new_memory, wires


@pytest.fixture(params=["with all that this system has", "without what macOS lacks"])
def ends(request, monkeypatch):
    if "macOS" in request.param:
        for name in ("memfd_create", "posix_fallocate"):
            monkeypatch.delattr(os, name, raising=False)
    memory = new_memory()
    pair = [Channel(wire, own) for wire, own in zip(wires(), (memory, os.dup(memory)), strict=True)]
    yield pair
    for end in pair:
        end.close()


@pytest.mark.parametrize(
    "array",
    [
        np.zeros((0, 3)),
        np.array(True),
        np.arange(6).reshape(2, 3).T,
        np.arange(9, dtype=">f4")[::-2],
        np.arange(300_000),
        np.array(["text"]),
    ],
    ids=["empty", "scalar", "transposed", "strided and big-endian", "large", "text"],
)
def test_an_array_arrives_whole_and_outlives_the_next_message(ends, array):
    here, there = ends
    here.send(array)
    received = there.receive()
    there.send(bytes(100))
    assert here.receive() == bytes(100)
    np.testing.assert_array_equal(received, array, strict=True)


def test_a_message_that_cannot_be_sent_does_not_spoil_the_next(ends):
    here, there = ends
    with pytest.raises((pickle.PicklingError, AttributeError)):
        here.send(("step", ["abc"], lambda: 0))
    assert not there.wait(0)
    here.send(("step", ["abc"]))
    assert there.wait(1e9)
    assert there.receive() == ("step", ["abc"])
