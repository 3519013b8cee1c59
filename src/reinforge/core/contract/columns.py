"""The columns of the table that a policy learned from, which it keeps so that they can be found again by name."""

import unicodedata

from reinforge.core.settings import Count, Settings

TRUTH_VALUES = {"true": "1", "false": "0", "yes": "1", "no": "0"}


def spelled(word: str) -> str:
    """An accent may be stored with its letter or after it, and looks the same."""
    return unicodedata.normalize("NFC", word.strip())


class Column(Settings):
    name: str
    size: Count = 1
    """The number of values in one cell."""
    words: tuple[str, ...] = ()
    """For a column of categories. The network knows each word by its index here."""


class Columns(Settings):
    observation: tuple[Column, ...]
    action: tuple[Column, ...]
    mask: tuple[Column, ...] = ()

    @property
    def words(self) -> dict[str, tuple[str, ...]]:
        """By column, for those that hold categories."""
        return {it.name: it.words for it in (*self.observation, *self.action) if it.words}
