import numpy as np
import pytest

from reinforge.capture.loops import compiled
from reinforge.data.table import link

LIMIT = 3


@compiled
def everything(numbers, flags, grid, scale: float, start: int, is_reversed: bool) -> int:
    """Has each construct that a loop may have."""
    count = 0
    for row in range(len(grid) - 1, start, -1):
        if row % 4 == 1 and not flags[row]:
            continue
        total = 0.0
        column = 0
        while column < grid.shape[1] and (grid[row, column] != 0 or is_reversed):
            total += max(grid[row, column], -LIMIT) / 2 + min(abs(numbers[-1 - column]), 0.5) * scale
            column += 1
            if total > 2 * LIMIT:
                break
        if total >= 1:
            numbers[row] = -total
        elif flags[row]:
            grid[row, 0] = (int(7 * total) - 5) // LIMIT
        else:
            numbers[row] = float(grid[row, 1] % LIMIT) - 1
        flags[row] = total <= 0
        count += flags[row]
        if count > 12:
            return -row
    return count


@pytest.mark.parametrize("seed", range(12))
def test_a_compiled_loop_does_what_python_does(seed):
    def arguments():
        random = np.random.default_rng(seed)
        grid = random.integers(-5, 5, (6, 30)).astype((np.int64, np.int32)[seed % 2]).T[:, ::-1]
        return random.normal(size=60)[::2], random.random(30) < 0.5, grid, 0.3, seed - 1, seed % 3 == 0

    native, python = arguments(), arguments()
    assert everything(*native) == everything.__wrapped__(*python)
    for mine, expected in zip(native, python, strict=True):
        np.testing.assert_array_equal(mine, expected)


@compiled
def element(values, index: int) -> int:
    return values[index]


def test_an_index_is_checked_and_may_be_negative():
    values = np.array([7, 200], np.uint8)
    assert [element(values, index) for index in (-2, -1, 0, 1)] == [7, 200, 7, 200]
    for index in (-3, 2):
        with pytest.raises(IndexError, match="element"):
            element(values, index)


@compiled
def summed(values) -> int:
    total = 0
    total += values[0]
    return total


@compiled
def allocating(values) -> int:
    return len([values])


def test_what_would_differ_from_python_is_refused():
    with pytest.raises(TypeError, match="total began as an integer"):
        summed(np.ones(1))
    with pytest.raises(TypeError, match="byte order"):
        summed(np.ones(1, np.dtype(np.int64).newbyteorder()))
    with pytest.raises(SyntaxError, match=r"len\(\[values\]\)"):
        allocating(np.ones(1))


def test_rows_are_linked_whatever_their_ids():
    ids = np.array([-5, 0, 2**40, 2**40 + 401, 401, 2**62, -(2**62), 1])
    stream = np.random.default_rng(0).choice(ids, 200)
    later = [[other for other in range(row + 1, 200) if stream[other] == stream[row]] for row in range(200)]
    assert link(stream).tolist() == [rows[0] if rows else -1 for rows in later]
