"""Identifies the dataset that a policy learned from, and which of its episodes were held out."""

from reinforge.core.settings import Settings


class Fingerprints(Settings):
    """Hashes by which a dataset's episodes are found among others. Their size is bounded."""

    episodes: int
    learned: int
    """The number of episodes that were not held out."""
    total: str
    """The sum of the hashes of all episodes, which their order does not change."""
    sample: str
    """The lowest hashes of the episodes that were learned from, in Base64."""


class LearnedFrom(Settings):
    """Describes the dataset that a policy learned from.

    A resume uses this to notice changed data, and an estimate to leave out the episodes that were learned from.
    """

    seed: int
    """The seed that picked the held-out episodes."""
    validation: float
    episodes: tuple[int, ...] = ()
    """The number of episodes, or for a server's logs that of each file. It is empty if it is not known."""
    can_grow: bool = False
    """Whether later episodes leave the choice among the earlier ones as it is."""
    copies_together: bool = False
    """Whether equal episodes were taken for copies, and kept on one side of the split."""
    steps_digest: str = ""
    rewards_digest: str = ""
    settings_digest: str = ""
    fingerprints: Fingerprints | None = None
    grown_from: tuple[int, ...] = ()
    """The numbers of episodes that a table had in earlier runs. What each run added is split by itself."""
    earlier: tuple["LearnedFrom", ...] = ()
    """What the runs that this one goes on from have learned, as far as this one has not learned it too."""

    def inherited(self) -> "LearnedFrom":
        """Returns it for a run that only goes on from this one, and so may learn from whatever the files hold now."""
        return self.changed(settings_digest="")

    @property
    def is_inherited(self) -> bool:
        """Whether the policy has since been trained without this dataset."""
        return not self.settings_digest
