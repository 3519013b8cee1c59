"""Captured functions that read large containers, or that get many shapes."""

import numpy as np
import pytest
import torch

from reinforge.capture import CapturedFunction, look_for_changes


@pytest.mark.parametrize(
    "table",
    [dict.fromkeys(range(1000), 1.0), [1.0] * 1000, np.ones(100_000)],
    ids=["dict", "list", "array"],
)
@pytest.mark.parametrize("vigilant", [False, True])
def test_a_change_to_the_first_of_many_entries_applies_in_the_next_iteration(table, vigilant):
    table = table.copy()

    def scaled(values):
        return [values * float(table[0])]

    function = CapturedFunction(scaled, name="scaled", engine="captured", reads=lambda: [scaled], vigilant=vigilant)
    for _ in range(70):
        function(np.ones(1, np.float32))
    table[0] = 3.0
    look_for_changes()
    assert function(np.ones(1, np.float32))[0].tolist() == [3]


def pairwise(values):
    return [(values[:, None] * values).tanh().sum(0).sum(0, keepdim=True)]


def test_the_recordings_of_all_shapes_share_one_scratch_memory():
    function = CapturedFunction(pairwise, name="pairwise", engine="captured")
    for size in (8, 64, 180, 8, 64, 32, 180):
        values = np.linspace(0, 1, size, dtype=np.float32)
        assert function(values)[0] == pytest.approx(pairwise(torch.tensor(values))[0].numpy(), rel=1e-4)
    places = [plan._places.values() for capture in function._captures.values() for plan in capture.tape.plans]
    large = {storage.data_ptr() for own in places for storage, _ in own if storage.nbytes() >= 32 * 32 * 4}
    assert (len(function._captures), len(large)) == (4, 1)


def test_rare_shapes_run_eagerly_and_the_number_of_recordings_levels_off(monkeypatch):
    monkeypatch.setattr("reinforge.capture.function._MOST_SHAPES", 18)
    function = CapturedFunction(lambda values: [values.sum(0, keepdim=True)], name="sum", engine="captured")
    sizes = range(4, 181)
    assert [function(np.ones(size, np.float32))[0].item() for size in sizes] == list(sizes)
    assert len(function._captures) == 16
    for size in [100, 101, 102] * 25:
        assert function(np.ones(size, np.float32))[0].item() == size
    assert (len(function._captures), function.engine) == (18, "captured")
