"""What adapters share when they restore the episodes in progress, by replaying their actions."""

import logging

from reinforge.spaces.leaves import Arrays
from reinforge.spaces.ragged import same_values

logger = logging.getLogger("reinforge")

REPLAY_LIMIT = 10_000
"""The most steps that are replayed to restore an episode when a run resumes."""


def same_rows(first: Arrays, second: Arrays) -> bool:
    """Returns whether `second` has the same values in each column of `first`."""
    return all(same_values(column, second.get(name, ())) for name, column in first.items())


def report_unsaved(total: int) -> None:
    """Warns that all episodes start anew, since the env's state cannot be saved."""
    logger.warning(f"The env keeps its own state, which is not saved, so its {total} episodes in progress start anew.")


def report_restarts(restarted: int, total: int) -> None:
    """Warns if the replay of any episode has failed."""
    if restarted:
        logger.warning(
            f"{restarted} of {total} episodes in progress start anew, so this resume is not exact: replaying their "
            f"actions did not lead to the saved observation, or would take over {REPLAY_LIMIT:,} steps."
        )
