"""Selects, in one file of a table, the columns that each dataset setting names."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from logging import INFO, WARNING
from pathlib import Path

from reinforge.core.errors import DatasetError
from reinforge.core.settings import suggestion
from reinforge.data.datasets import names as naming
from reinforge.data.datasets.cells import Cells
from reinforge.data.datasets.disk import Tell
from reinforge.data.datasets.header import matching
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.spaces import AgentSpec
from reinforge.spaces.columns import Column, Columns
from reinforge.spaces.keys import key_places, parts_of

_SETTINGS = ("observation", "action", "mask", "reward", "end", "cut", "episode", "time", "probability")
_IF_NONE = {
    "reward": " If it has none, set this to null.",
    "episode": " If each row is a decision of its own, set dataset.one_step=true. If only `end` or the files separate "
    "the episodes, set this to null.",
    "end": " If each row is a decision of its own, set dataset.one_step=true. Otherwise set this to null where "
    "episodes end for good, or to false if a time limit cuts them off.",
}


def _patterns(settings: DatasetSettings, setting: str) -> list[str]:
    if settings.one_step and setting in ("episode", "end"):
        return []
    given = getattr(settings, setting)
    if isinstance(given, str):
        return [given]
    return list(given or ())


def _is_truncation(name: str) -> bool:
    words = set(parts_of(name)) - {"is", "was", "time", "limit", "episode", "info", "infos"}
    return len(words) == 1 and words <= {"truncated", "truncation", "truncations"}


class Sheet:
    """One file of a dataset, with the names of the columns that each dataset setting selects in it."""

    def __init__(
        self, path: str, settings: DatasetSettings, agent: AgentSpec | None, before: Columns | None, tell: Tell
    ) -> None:
        """Opens the file and selects its columns.

        `agent` gives the spaces, if they are known. `before` gives earlier columns that this file's must correspond to.
        """
        self._settings = settings
        self._agent = agent
        self._tell = tell
        given = {setting: _patterns(settings, setting) for setting in _SETTINGS}
        self._given = {setting: patterns for setting, patterns in given.items() if patterns}
        landmarks = [pattern for patterns in given.values() for pattern in patterns]
        if before:
            landmarks += [before.observation[0].name, before.action[0].name]
        self.cells = Cells(Path(path), list(dict.fromkeys(landmarks)), settings.decimal)
        self.names: dict[str, list[str]] = {}
        self._find_truncations()
        for setting in self._given:
            self.names[setting] = self._select(setting, getattr(before, setting, ()))
        self.categories = self._categories(before)
        self._check()
        head = next(self.cells.batches(self.used, self.cells.scalars), None)
        if head is None:
            raise DatasetError(f"{path} has no rows below its header.")
        self.head, self.head_rows = head

    def _find_truncations(self) -> None:
        """Selects a column such as `truncated` as the cut. A table that has one needs no `terminated`."""
        settings = self._settings
        if settings.end and _is_truncation(settings.end):
            raise DatasetError(
                f"dataset.end: is for episodes that end for good, but '{settings.end}' marks those that were cut off. "
                "Leave dataset.end out, or in a fork set it to null. If they do end for good, rename the column to "
                "`terminated`, and set dataset.end=terminated."
            )
        found = [name for name in self.cells.names if _is_truncation(name)]
        named = [pattern for patterns in self._given.values() for pattern in patterns]
        if len(found) == 1 and not (settings.cut or settings.one_step or any(matching(named, found))):
            self._given["cut"] = found
        lacks_ends = not any(re.search("terminat|terminal|done", name.lower()) for name in self.cells.names)
        if "cut" in self._given and settings.is_default("end") and lacks_ends:
            del self._given["end"]

    def _select(self, setting: str, earlier: Sequence[Column]) -> list[str]:
        path = str(self.cells.path)
        patterns = self._given[setting]
        matches = matching(patterns, self.cells.names)
        found = [name for names in matches for name in naming.by_number(names)]
        if setting == "observation":
            found = self._without_future(found, earlier)
        if self._settings.is_default(setting):
            implied = self._implied(setting, found, earlier)
        else:
            implied = []
        missing = [pattern for pattern, names in zip(patterns, matches, strict=True) if not names]
        if missing and not implied:
            is_garbled = "\ufffd" in "".join(self.cells.names)
            if is_garbled:
                hint = "Save the file as UTF-8."
            else:
                hint = suggestion(missing[0], self.cells.names)
            raise DatasetError(
                f"dataset.{setting}: {path} has no column '{missing[0]}'. {hint}{_IF_NONE.get(setting, '')}"
            )
        found = implied or found
        if not earlier:
            return found
        first = self._settings.path[0]
        has_policy = self._agent is not None and self._agent.columns is not None
        ordered = naming.as_before(found, earlier, setting, path, "the policy" if has_policy else first)
        extra = [name for name in found if name not in ordered]
        if extra and not has_policy:
            raise DatasetError(f"dataset.{setting}: {first} has no column '{extra[0]}', which {path} has.")
        if extra:
            self._tell(
                WARNING, f"dataset.{setting}: the policy has no place for {', '.join(extra)}, which is left out."
            )
        return ordered

    def _without_future(self, found: list[str], earlier: Sequence[Column]) -> list[str]:
        """Leaves out columns such as `obs_next_0`, unless a setting, a policy or an env's key names them."""
        path = str(self.cells.path)
        if earlier:
            with suppress(DatasetError):
                known = [column.name for column in earlier]
                later = naming.next_observations(found, path)
                return [name for name in found if name not in later or naming.same_name(name, known)]
            return found
        listed = {name for names in matching(self._given["observation"], found) if len(names) == 1 for name in names}
        if self._agent:
            keys = key_places(found, self._agent.observation_leaves, "observation")
        else:
            keys = {}
        later = naming.next_observations([name for name in found if name not in listed and name not in keys], path)
        if later:
            self._tell(INFO, f"These columns follow the action, so they are no inputs: {', '.join(later)}")
        return [name for name in found if name not in later]

    def _categories(self, before: Columns | None) -> set[str]:
        """Returns the columns that `dataset.categories` names."""
        patterns = self._settings.categories or ()
        inputs = [*self.names["observation"], *self.names["action"]]
        matches = matching(patterns, inputs)
        for pattern, names in zip(patterns, matches, strict=True):
            if not names:
                hint = suggestion(pattern, inputs)
                raise DatasetError(f"dataset.categories: '{pattern}' is no observation or action column. {hint}")
        found = {name for names in matches for name in names}
        if before and self._agent is not None:
            for name, column in zip(inputs, (*before.observation, *before.action), strict=False):
                if name in found and not column.words:
                    raise DatasetError(f"dataset.categories: the policy learned from '{name}' as numbers.")
        return found

    @property
    def used(self) -> list[str]:
        """The columns that any setting selects."""
        return [name for names in self.names.values() for name in names]

    def next_observation(self) -> list[str]:
        """Returns the columns that hold the observation after each row's action, if there are any."""
        used = set(self.used)
        return naming.later_names(self.names["observation"], [name for name in self.cells.names if name not in used])

    def _implied(self, setting: str, found: list[str], earlier: Sequence[Column]) -> list[str]:
        """Returns the columns for a setting left at its default.

        They are the columns that a policy learned from, or else those named after the env's keys.
        """
        if earlier:
            same = [naming.same_name(column.name, self.cells.names) for column in earlier]
            if None in same or set(same) <= set(found):
                return []
            return [name for name in same if name]
        if self._agent is None or setting not in ("observation", "action"):
            return []
        leaves = getattr(self._agent, f"{setting}_leaves")
        others = [
            pattern for other, patterns in self._given.items() if other not in (setting, "time") for pattern in patterns
        ]
        free = [name for name in self.cells.names if not any(matching(others, [name]))]

        def covers_leaves(places: dict[str, tuple[int, list[int]]]) -> bool:
            return len({leaf for leaf, _ in places.values()}) == len(leaves)

        here = key_places(found, leaves, setting)
        anywhere = key_places(free, leaves, setting)
        fills = len(found) == sum(math.prod(leaf.shape) for leaf in leaves)
        if covers_leaves(anywhere) and not covers_leaves(here) and not fills:
            return list(anywhere)
        return []

    def _check(self) -> None:
        path = self.cells.path
        header = self.cells.names
        likely = [name for name in header if re.search("truncat|timeout", name.lower()) and name not in self.used]
        if likely and not (self._settings.one_step or self.names.keys() & {"episode", "cut"}):
            raise DatasetError(f"{path}: the column '{likely[0]}' seems to end episodes too. Name it as dataset.cut.")
        time = self.names.get("time", [])
        if len(time) > 1:
            raise DatasetError(f"dataset.time: should name one column, but matches {', '.join(time)}.")
        # The time column may also be part of the observation, as may one of several that label an episode.
        if len(self.names.get("episode", ())) > 1:
            shared = {"time", "episode"}
        else:
            shared = {"time"}
        used = [name for setting, names in self.names.items() if setting not in shared for name in names]
        twice = [name for name in self.used if used.count(name) > 1 or header.count(name) > 1]
        if twice:
            raise DatasetError(f"{path}: the column '{twice[0]}' is there twice, or two settings name it.")
