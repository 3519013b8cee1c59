"""The walk over a user's objects, and the states of their random generators."""

import random

import numpy as np
import pytest
import torch

from reinforge.core.python_state import generator_state, items_of, set_generator_state, walk


def children(value):
    return items_of(value) if isinstance(value, dict | list) else ()


def test_an_object_that_is_held_twice_has_one_path_and_a_cycle_ends():
    shared = object()
    root = {"first": [shared], "last": [shared]}
    root["itself"] = root
    paths = [path for path, _ in walk([("root", root)], children)]
    assert paths == [("root",), ("root", "last"), ("root", "last", 0), ("root", "first")]


def test_a_walk_stops_at_its_depth_and_leaves_out_what_was_seen():
    known = []
    root = {"known": known, "deep": [[object()]]}
    paths = [path for path, _ in walk([("root", root)], children, 2, {id(known): known})]
    assert paths == [("root",), ("root", "deep")]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, random.Random.random),
        (np.random.default_rng, np.random.Generator.random),
        (np.random.RandomState, np.random.RandomState.random),
        (torch.Generator, lambda generator: torch.rand((), generator=generator)),
    ],
    ids=["Python", "NumPy", "old NumPy", "PyTorch"],
)
def test_a_generator_goes_on_from_a_state(make, draw):
    generator = make()
    state = generator_state(generator)
    first = draw(generator)
    set_generator_state(generator, state)
    assert draw(generator) == first
