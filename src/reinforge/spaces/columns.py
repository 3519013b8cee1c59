"""Describes the dataset columns that a policy learned from. The policy keeps this to find its inputs by name."""

import re
import unicodedata

from reinforge.core.settings import Count, Settings

TRUTH_VALUES = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


def spelled(word: str) -> str:
    """Returns the word stripped and Unicode-normalised, since an accented letter can be stored in two ways."""
    return unicodedata.normalize("NFC", word.strip())


class Column(Settings):
    """One column of the table that a policy learned from."""

    name: str
    size: Count = 1
    """The number of values in one cell."""
    words: tuple[str, ...] = ()
    """The categories, if the column holds words. The network sees each word as its index in this list."""
    unit: str = ""
    """What each of its numbers is written with, such as `%`. The network sees 84 for `84%`."""

    @property
    def labels(self) -> tuple[str | float, ...]:
        """The categories as an actor takes and returns them, which is as numbers if all of them are."""
        if not all(map(_PLAIN_NUMBER.fullmatch, self.words)):
            return self.words
        return tuple(float(word) if "." in word else int(word) for word in self.words)


class Columns(Settings):
    """The table columns that fill a policy's observation, action and action mask."""

    observation: tuple[Column, ...]
    action: tuple[Column, ...]
    mask: tuple[Column, ...] = ()

    @property
    def words(self) -> dict[str, tuple[str, ...]]:
        """The categories of each column that holds words, by column name."""
        return {column.name: column.words for column in (*self.observation, *self.action) if column.words}
