"""What the server's thread hands to the trainer's."""

from typing import NamedTuple

from reinforge.spaces.leaves import Arrays


class Arrival(NamedTuple):
    """One checked step of a simulator."""

    slot: int
    step: int
    row: Arrays
    ends: bool
    terminated: bool
