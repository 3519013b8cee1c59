import os
import pickle
from socket import socketpair

import numpy as np
import pytest

from reinforge.envs.process.channel import Channel


@pytest.fixture
def ends():
    memory = os.memfd_create("test")
    pair = [Channel(it.detach(), own) for it, own in zip(socketpair(), (memory, os.dup(memory)), strict=True)]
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
