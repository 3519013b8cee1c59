import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import table_of


def test_two_agents_taking_turns_are_linked_each_to_its_own_next_row():
    table = table_of([7, 8, 7, 8, 7])
    assert table["next"].tolist() == [2, 3, 4, -1, -1]
    assert table.trainable.tolist() == [True, True, True, False, False]


def test_a_sequence_ends_with_its_trajectory_and_repeats_its_last_row():
    table = table_of([0, 1, 0, 1, 0, 0, 0])
    index, valid = table.partition(table.trainable, 3)
    assert index.tolist() == [[0, 2, 4], [1, 1, 1], [5, 5, 5]]
    assert valid.tolist() == [[True, True, True], [True, False, False], [True, False, False]]


def test_a_sequence_ends_where_the_weights_changed():
    table = table_of([0, 0, 0, 0], version=[0, 1, 1, 1])
    assert table.partition(table.trainable, 3)[0].tolist() == [[0, 0, 0], [1, 2, 2]]


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.integers(1, 6))
def test_sequences_cover_each_trainable_row_once_within_one_trajectory(streams, length):
    table = table_of(streams)
    index, valid = table.partition(table.trainable, length)
    assert sorted(index[valid]) == np.flatnonzero(table.trainable).tolist()
    assert (table["stream"][index] == table["stream"][index[:, :1]]).all()
    assert (table["next"][index[:, :-1]] == index[:, 1:])[valid[:, 1:]].all()
