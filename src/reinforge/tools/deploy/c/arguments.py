"""The arguments of the C function. Each is one flat array that joins the step's inputs or outputs of one kind."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from reinforge.spaces.leaves import Array, Arrays
from reinforge.tools.deploy.step import kind_of

_Values = TypeVar("_Values", Array, torch.Tensor)


class Part(NamedTuple):
    """One input or output of the step, and where it starts in its argument."""

    name: str
    offset: int
    shape: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)


class Argument(NamedTuple):
    """An array of floats. Its name is one of the step's kinds, such as `observation`, and never a user's text."""

    name: str
    is_output: bool
    parts: list[Part]

    @property
    def size(self) -> int:
        return self.parts[-1].end

    def split(self, flat: _Values) -> dict[str, _Values]:
        """Returns each part of the flat array in its own shape."""
        return {part.name: flat[part.offset : part.end].reshape(part.shape) for part in self.parts}

    def join(self, values: Arrays) -> Array:
        """Undoes `split`."""
        return np.concatenate([values[part.name].ravel() for part in self.parts], dtype=np.float32)


def arguments_of(description: Mapping[str, Any]) -> list[Argument]:
    """Returns `observation` and `action`, and then the other inputs and outputs in the step's order."""
    found: dict[str, Argument] = {}
    for side in ("inputs", "outputs"):
        for name, entry in description[side].items():
            kind = kind_of(name)
            parts = found.setdefault(kind, Argument(kind, side == "outputs", [])).parts
            offset = parts[-1].end if parts else 0
            parts.append(Part(name, offset, tuple(entry["shape"])))
    return [found.pop("observation"), found.pop("action"), *found.values()]


def signature(prefix: str, arguments: list[Argument]) -> str:
    """Returns the function's declaration, without a semicolon."""
    parameters = []
    for argument in arguments:
        qualifier = "" if argument.is_output else "const "
        parameters.append(f"{qualifier}float *{argument.name}")
    opening = f"void {prefix}_act("
    separator = ", " if len(parameters) == 2 else ",\n" + " " * len(opening)
    return f"{opening}{separator.join(parameters)})"
