"""Copies observations into columns, checking them against their space."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reinforge.spaces.collections import read_collection, read_each
from reinforge.spaces.leaves import Array, Arrays, Leaf, choices, empty_column, wholes
from reinforge.spaces.masks import MaskReader
from reinforge.spaces.spec import AgentSpec, mask_in
from reinforge.spaces.values import all_finite, conform, info_of, pick
from reinforge.spaces.violation import SpaceViolation


def is_omitted(observation: Any, terminated: bool) -> bool:
    """Returns whether a final observation is None.

    That is allowed only after a termination, which needs no bootstrap.
    """
    if observation is None and not terminated:
        raise SpaceViolation(
            "the observation is None after a truncation, but its value is needed to bootstrap. "
            "Return the last observation, or report `terminated` if nothing follows"
        )
    return observation is None


def mask_of_row(spec: AgentSpec, observations: Any, row: int, count: int) -> Any:
    """Returns one of a batch of observations, but with only the action mask in it, if it holds one."""
    if spec.mask_path:
        own = info_of(pick(observations, spec.mask_path), row, count)
    else:
        own = None
    for key in reversed(spec.mask_path or ()):
        own = {key: own}
    return own


class ObservationReader:
    """Copies observations into one column for each leaf, and action masks into the column `mask`."""

    def __init__(self, spec: AgentSpec, leaves: Sequence[Leaf] | None = None) -> None:
        self.spec = spec
        self.leaves = spec.observation_leaves if leaves is None else leaves
        self.casts: dict[str, tuple[np.dtype[Any], np.dtype[Any]]] = {}
        """The actual and the declared dtype of each leaf that had to be converted."""
        self._masks = MaskReader(spec) if spec.mask else None
        fixed = [leaf for leaf in self.leaves if leaf.whole is None]
        self._plan = [(leaf, leaf.name, leaf.path, leaf.shape, leaf.dtype) for leaf in fixed]
        self._floats = [leaf.name for leaf in fixed if leaf.dtype.kind == "f"]
        self._discrete: list[tuple[Leaf, Array, Array]] = []
        for leaf in fixed:
            found = choices(leaf.space)
            if found:
                self._discrete.append((leaf, *found))
        self._of_items = [leaf for leaf in self.leaves if leaf.whole]
        self._collections = wholes(self._of_items)

    @property
    def finite_columns(self) -> Sequence[str] | None:
        """If `check` only requires some columns of float32 or float64 to be finite, their names."""
        dtypes = {leaf.dtype.name for leaf in self.leaves if leaf.name in self._floats}
        if self._discrete or self._masks or dtypes - {"float32", "float64"}:
            return None
        return self._floats

    def allocate(self, count: int) -> Arrays:
        """Returns uninitialised columns of `count` rows: one for each leaf, and `mask` if there is one."""
        columns = {}
        for _, name, _, shape, dtype in self._plan:
            columns[name] = np.empty((count, *shape), dtype)
        for leaf in self._of_items:
            columns[leaf.name] = empty_column(leaf.space, count)
        if self._masks:
            columns["mask"] = np.empty((count, self._masks.size), np.bool_)
        return columns

    def write(self, columns: Arrays, row: int, observation: Any, info: Any, final: bool = False) -> None:
        """Copies one observation and its action mask into a row. A `final` one needs no mask."""
        for leaf, name, path, shape, dtype in self._plan:
            if path:
                value = pick(observation, path)
            else:
                value = observation
            if type(value) is not np.ndarray or value.shape != shape or value.dtype is not dtype:
                if type(value) is np.ndarray and value.dtype != dtype:
                    self.casts[name] = value.dtype, dtype
                value = conform(leaf, value, shape)
            columns[name][row] = value
        for whole in self._collections:
            for name, value in read_collection(whole.space, whole.name, pick(observation, whole.path)).items():
                columns[name][row] = value
        if self._masks or (info and mask_in(info) is not None):
            self.write_mask(columns, row, observation, info, final)

    def write_batch(self, columns: Arrays, observations: Any, count: int) -> None:
        """Copies observations that are batched as a vector env's are. It leaves out the masks."""
        for leaf, name, path, shape, _ in self._plan:
            columns[name][...] = conform(leaf, pick(observations, path), (count, *shape))
        for whole in self._collections:
            values = pick(observations, whole.path)
            if not isinstance(values, tuple | list) or len(values) != count:
                raise SpaceViolation(f"{whole.name} should be a tuple of {count} values, but is {values!r:.80}")
            for name, column in read_each(whole.space, whole.name, values).items():
                columns[name][...] = column

    def repeat(self, columns: Arrays, row: int, earlier: Arrays, earlier_row: int) -> None:
        """Fills a final row that came without an observation by copying the agent's previous row."""
        for leaf in self.leaves:
            columns[leaf.name][row] = earlier[leaf.name][earlier_row]
        if self._masks:
            columns["mask"][row] = earlier["mask"][earlier_row]

    def write_final(self, columns: Arrays, row: int, observation: Any, info: Any, terminated: bool) -> bool:
        """Copies a trajectory's last observation. It returns false if a termination came without a readable one."""
        if is_omitted(observation, terminated):
            return False
        try:
            self.write(columns, row, observation, info, final=True)
        except SpaceViolation:
            if not terminated:
                raise
            return False
        return True

    def write_mask(self, columns: Arrays, row: int, observation: Any, info: Any, final: bool) -> None:
        """Copies the action mask from the observation or the info. A `final` row without one allows everything."""
        if self.spec.mask_path:
            mask = pick(observation, self.spec.mask_path)
        else:
            mask = mask_in(info)
        if self._masks is None:
            if mask is not None:
                raise SpaceViolation(
                    "info holds an action mask, but the info of the first reset did not. Return it there too"
                )
        elif mask is not None:
            columns["mask"][row] = self._masks.read(mask)
        elif final:
            columns["mask"][row] = True
        else:
            raise SpaceViolation("the action mask is missing: info needs the key 'action_mask'")

    def check(self, columns: Arrays, final: bool = False) -> None:
        """Runs the checks that are cheaper on a whole batch: finite floats, discrete ranges and usable masks.

        The observation after a termination is never acted on or bootstrapped from, so it is made to fit instead.
        """
        try:
            self._check(columns, final)
        except SpaceViolation:
            if "terminated" not in columns:
                raise
            self._make_fit(columns, columns["terminated"])
            self._check(columns, final)

    def _make_fit(self, columns: Arrays, rows: Array) -> None:
        for name in self._floats:
            columns[name][rows] = np.nan_to_num(columns[name][rows], posinf=0, neginf=0)
        for leaf, start, count in self._discrete:
            columns[leaf.name][rows] = columns[leaf.name][rows].clip(start, start + count - 1)

    def _check(self, columns: Arrays, final: bool) -> None:
        for name in self._floats:
            if not all_finite(columns[name]):
                row, *position = np.argwhere(~np.isfinite(columns[name]))[0].tolist()
                raise SpaceViolation(f"{name}{position or ''} is {columns[name][(row, *position)]}", row)
        for leaf, start, count in self._discrete:
            values = columns[leaf.name]
            outside = (values < start) | (values >= start + count)
            if outside.any():
                row = int(np.argwhere(outside)[0, 0])
                raise SpaceViolation(f"{leaf.name} is {values[row]}, which is outside {leaf.space}", row)
        if self._masks and not final:
            self._masks.check(columns["mask"])

    def read(self, observation: Any, info: Any, final: bool = False) -> Arrays:
        """Returns one observation as checked columns of a single row."""
        columns = self.allocate(1)
        self.write(columns, 0, observation, info, final)
        self.check(columns, final)
        return columns
