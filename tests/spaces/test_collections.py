"""Sequence, Graph, Text and OneOf observations, from an env's value to ragged columns and back."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from reinforge.spaces import AgentSpec, ObservationReader, SpaceViolation
from reinforge.spaces.json_form import space_from_json, space_to_json
from reinforge.spaces.ragged import flattened, padded, padded_length, ragged, unflattened
from tests.item_toys import NESTED, NUMBER

GRAPH = spaces.Graph(NUMBER, spaces.Discrete(2))
NODES = np.zeros((2, 1))


def read(space, value):
    return ObservationReader(AgentSpec(observation_space=space, action_space=spaces.Discrete(2))).read(value, {})


def test_sizes_are_rounded_up_to_few_lengths():
    assert [padded_length(it) for it in (1, 8, 9, 12, 13, 16, 17, 20, 25, 1000)] == [
        8,
        8,
        12,
        12,
        16,
        16,
        24,
        24,
        32,
        1024,
    ]


def test_padding_adds_zeros_on_every_level_and_keeps_the_leading_axes():
    column = ragged([ragged([np.array([1, 2]), np.array([3])]), ragged([np.array([4])])]).reshape(1, 2)
    full = padded(column)
    assert full.shape == (1, 2, 8, 8)
    assert full[0, :, :2, :3].tolist() == [[[1, 2, 0], [3, 0, 0]], [[4, 0, 0], [0, 0, 0]]]
    assert full.sum() == 10
    assert np.array_equal(padded(unflattened(*flattened(column))), full)


def test_a_row_holds_only_its_own_items_and_does_not_share_the_envs_array():
    given = np.array([[0.25], [0.5]], np.float32)
    columns = read(spaces.Sequence(NUMBER, stack=True), given)
    given[:] = 1
    assert columns["observation/items"][0].tolist() == [[0.25], [0.5]]
    assert columns["observation/exists"][0].tolist() == [True, True]
    assert read(spaces.Sequence(NUMBER), ())["observation/exists"][0].tolist() == [False]


def test_any_nesting_comes_back_as_it_was_given_also_by_way_of_json():
    spec = AgentSpec(observation_space=NESTED, action_space=spaces.Discrete(2))
    NESTED.seed(0)
    for _ in range(20):
        given = NESTED.sample()
        plain = json.loads(json.dumps(given, default=lambda it: it.tolist()))
        for form in (given, plain):
            back = spec.observation_from({name: column[0] for name, column in read(NESTED, form).items()})
            assert json.dumps(back, default=lambda it: it.tolist()) == json.dumps(plain)
    assert space_from_json(json.loads(json.dumps(space_to_json(NESTED)))) == NESTED


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Text(9, min_length=0), ""),
        (spaces.Text(9), "größer 猫"),
        (spaces.Sequence(spaces.Sequence(spaces.Text(3))), ()),
        (spaces.Sequence(spaces.Sequence(spaces.Text(3))), ((), ("a",))),
        (GRAPH, spaces.GraphInstance(NODES.astype(np.float32), None, None)),
    ],
)
def test_empty_collections_and_any_script_come_back_too(space, value):
    spec = AgentSpec(observation_space=space, action_space=spaces.Discrete(2))
    assert data_equivalence(spec.observation_from({key: it[0] for key, it in read(space, value).items()}), value)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Sequence(NUMBER), np.zeros((1025, 1)), "has 1,025 items, and the limit is 1,024"),
        (spaces.Sequence(NUMBER), np.zeros((3, 2)), r"items has shape \(3, 2\)"),
        (spaces.Sequence(NUMBER), [[0], [np.nan]], r"items\[1, 0\] is nan"),
        (spaces.Sequence(NUMBER), 3, "one value for each item"),
        (spaces.Sequence(spaces.Discrete(2)), [0, 2], "holds 2, which is outside"),
        (spaces.Sequence(spaces.Dict(a=NUMBER, b=NUMBER)), [{"a": 0}], "observation/items has the keys.*lacks.*'b'"),
        (
            spaces.Sequence(spaces.Dict(a=NUMBER, b=NUMBER), stack=True),
            {"a": NODES, "b": NODES[:1]},
            "a has 2, .*b has 1",
        ),
        (GRAPH, (NODES, [0], [[0, 2]]), "names the node 2, but there are 2 nodes"),
        (GRAPH, (NODES, [0], [[0, 1], [1, 0]]), "edges has 1, observation/edge_links has 2"),
        (GRAPH, NODES, "should be a GraphInstance"),
        (spaces.Text(5), b"bytes", "should be a str"),
        (spaces.Text(5), "a" * 65_537, "65,537 bytes, and the limit is 65,536"),
        (spaces.OneOf([NUMBER, NUMBER]), (2, [0]), "with an index below 2"),
    ],
    ids=lambda it: it[:30] if isinstance(it, str) else "",
)
def test_a_faulty_collection_is_named(space, value, message):
    with pytest.raises(SpaceViolation, match=message):
        read(space, value)
