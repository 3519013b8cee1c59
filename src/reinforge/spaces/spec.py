"""The spaces of an agent group, and where its action mask is found."""

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import takewhile
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from reinforge.core.errors import SettingsError
from reinforge.core.settings import Settings
from reinforge.spaces.collections import value_from
from reinforge.spaces.columns import Columns
from reinforge.spaces.json_form import space_from_json, space_to_json
from reinforge.spaces.learned_from import LearnedFrom
from reinforge.spaces.leaves import Arrays, Leaf, Path, Space, children, choices, is_text, item_space, leaves, nest
from reinforge.spaces.mask_forms import dependent_elements, element_counts
from reinforge.spaces.values import pick

MASK_KEYS = ("action_mask", "action_masks")

StoredSpace = Annotated[
    Space,
    PlainValidator(lambda given: space_from_json(given) if type(given) is dict else given),
    PlainSerializer(space_to_json),
]


def mask_in(info: Mapping[str, Any] | None) -> Any:
    """Returns the action mask that an info holds, or None."""
    if info:
        # This runs at every step, where a loop is several times quicker than a generator.
        for key in MASK_KEYS:
            if key in info:
                return info[key]
    return None


def find_mask(space: Space) -> Path | None:
    """Returns the keys that lead to the action mask in an observation space, or None if it holds none."""
    inner = children(space) or {}
    for key in MASK_KEYS:
        if key in inner:
            return (key,)
    for key, child in inner.items():
        path = find_mask(child)
        if path:
            return (key, *path)
    return None


class AgentSpec(Settings):
    """An agent's observation and action spaces, and where its action mask comes from."""

    observation_space: StoredSpace
    action_space: StoredSpace
    mask: Literal["observation", "info", "method"] | None = None
    dependent_masks: tuple[int, ...] = ()
    """The discrete elements of the action whose mask has a leading axis for each earlier one."""
    state_space: StoredSpace | None = None
    """The space of the global state, which a central critic sees."""
    columns: Columns | None = None
    """The columns that fill the spaces, for a policy that learned from a table."""
    learned_from: LearnedFrom | None = None
    """The dataset, for a policy that learned from one."""
    tools: tuple[dict[str, Any], ...] = ()
    """The JSON schema of each tool that a language model may call."""

    @classmethod
    def discover(
        cls, observation_space: Space, action_space: Space, *, in_info: bool, has_method: bool, first_mask: Any = None
    ) -> Self:
        """Returns the spec for an env's spaces, and finds out where its action mask comes from.

        `first_mask` is a mask from the info or the method, if one is at hand.
        """
        if is_text(action_space):
            raise SettingsError("env: its actions are text, which needs a plain Gymnasium env with a single agent")
        path = find_mask(observation_space)
        places = {"observation": path, "info": in_info, "method": has_method}
        mask: Any = next((place for place, found in places.items() if found), None)
        if path:
            declared = pick(observation_space, path)
            shapes = {leaf.name: leaf.shape for leaf in leaves(declared, "mask")}
            first_mask = nest(declared, "mask", lambda name: np.ones(shapes[name]))
        dependent = dependent_elements(first_mask, action_space)
        spec = cls(observation_space=observation_space, action_space=action_space, mask=mask, dependent_masks=dependent)
        if not spec.action_leaves:
            raise SettingsError("the action space holds nothing")
        if not spec.observation_leaves:
            raise SettingsError("the observation space holds nothing")
        if mask and not spec.mask_size:
            raise SettingsError(f"the env has an action mask in its {mask}, but no discrete action: {action_space}")
        return spec

    def with_state(self, space: Space | None) -> "AgentSpec":
        return self.changed(state_space=space)

    def with_columns(self, columns: Columns | None) -> "AgentSpec":
        return self.changed(columns=columns)

    @cached_property
    def mask_path(self) -> Path | None:
        """The keys that lead to the action mask in the observation, if it holds one."""
        return find_mask(self.observation_space)

    @cached_property
    def observation_leaves(self) -> list[Leaf]:
        """The observation's leaves without the action mask, sorted so that the order of a Dict's keys never matters."""
        mask = self.mask_path
        found = leaves(self.observation_space, "observation")
        if mask:
            found = [leaf for leaf in found if leaf.path[: len(mask)] != mask]
        return sorted(found, key=lambda leaf: leaf.name)

    @cached_property
    def state_leaves(self) -> list[Leaf]:
        if self.state_space is None:
            return []
        return sorted(leaves(self.state_space, "state"), key=lambda leaf: leaf.name)

    @cached_property
    def action_leaves(self) -> list[Leaf]:
        return leaves(self.action_space, "action")

    @cached_property
    def mask_shapes(self) -> list[tuple[int, ...]]:
        """The shape of the mask of each discrete element of the action."""
        counts = element_counts(self.action_space)
        shapes = []
        for element, count in enumerate(counts):
            if element in self.dependent_masks:
                shapes.append(tuple(counts[: element + 1]))
            else:
                shapes.append((count,))
        return shapes

    @cached_property
    def mask_size(self) -> int:
        """The length of a flat mask, which has the entries of each discrete element of the action in order."""
        return sum(map(math.prod, self.mask_shapes))

    def with_mask_leaves(self, columns: Arrays) -> Arrays:
        """Adds the leaves of a mask that the observation holds to the columns of one row or of many."""
        known = dict(columns)
        ends = dict[Path, int]()
        for leaf in leaves(self.observation_space, "observation"):
            if leaf.name not in known:
                # A Dict of masks may have its keys in another order than the action, or leave some out.
                keys = tuple(takewhile(lambda key: isinstance(key, str), leaf.path[len(self.mask_path or ()) :]))
                start = ends.get(keys) or self._mask_start(keys)
                ends[keys] = start + math.prod(leaf.shape)
                part = columns["mask"][..., start : ends[keys]]
                known[leaf.name] = part.reshape(*part.shape[:-1], *leaf.shape).astype(leaf.dtype)
        return known

    def _mask_start(self, keys: Path) -> int:
        """Returns where the part of the action under these keys starts in a flat mask."""
        before = takewhile(lambda leaf: leaf.path[: len(keys)] != keys, self.action_leaves)
        elements = sum(len(element_counts(leaf.space)) for leaf in before)
        return sum(map(math.prod, self.mask_shapes[:elements]))

    def observation_from(self, row: Arrays) -> Any:
        """Rebuilds an observation as the env gave it."""
        if self.mask_path:
            row = self.with_mask_leaves(row)
        return value_from(self.observation_space, "observation", row)

    def _words(self) -> dict[str, tuple[str, ...]]:
        return self.columns.words if self.columns else {}

    def _observation_form(self) -> dict[str, tuple[Any, ...]]:
        """Returns what a network relies on in each leaf: its shape, its dtype and its discrete values."""
        return {
            leaf.name: (leaf.shape, leaf.dtype.name, str(choices(item_space(leaf.space))))
            for leaf in self.observation_leaves
        }

    def difference(self, other: "AgentSpec") -> str | None:
        """Returns why a policy for this spec cannot act for `other`, or None if it can.

        Observation bounds may differ.
        """
        my_words = self._words()
        their_words = other._words()
        if list(my_words.values()) != list(their_words.values()):
            if their_words:
                return f"the table has the words {their_words}, not {my_words or 'numbers'}"
            return (
                f"it learned from words in the column '{next(iter(my_words))}', and nothing says which number each "
                "one is here. Write the env's numbers in the table, and train again with `env`"
            )
        if self._observation_form() != other._observation_form():
            problem = f"the observation space is {other.observation_space}, not {self.observation_space}"
            if self.columns and not other.columns:
                problem += ". Name the table's columns after the env's keys, or train on it with `env`"
            return problem
        # A language model ignores the limits of a Text space.
        both_write = is_text(self.action_space) and is_text(other.action_space)
        if not both_write and space_to_json(self.action_space) != space_to_json(other.action_space):
            return f"the action space is {other.action_space}, not {self.action_space}"
        offered = [tool["function"]["name"] for tool in other.tools]
        for tool in self.tools:
            if tool["function"]["name"] not in offered:
                return f"the tool `{tool['function']['name']}` is not among the env's `tools`"
        if bool(self.mask) != bool(other.mask):
            if self.mask:
                return "there is no action mask"
            return "there is an action mask, which training did not have"
        if self.mask_shapes != other.mask_shapes:
            return f"the parts of the action mask have the shapes {other.mask_shapes}, not {self.mask_shapes}"
        return None
