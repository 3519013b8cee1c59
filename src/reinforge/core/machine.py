"""Finds the machine's cores, memory and disk space, and refuses what cannot fit."""

import tempfile
from decimal import Decimal
from pathlib import Path

import psutil

from reinforge.core.errors import SettingsError


def usable_cores() -> int:
    """Returns the number of cores that this process may use, given its affinity and its container's CPU limit."""
    # Workers import this module too, and should start quickly.
    from joblib import cpu_count

    return int(cpu_count())


def machine_memory() -> int:
    """Returns the bytes of memory and swap space together."""
    try:
        swap = psutil.swap_memory().total
    except (OSError, RuntimeError):  # Windows does not tell where its performance counters are off.
        swap = 0
    return int(psutil.virtual_memory().total + swap)


def refuse_beyond_memory(setting: str, what: str, size: int) -> None:
    """Raises if `size` bytes exceed the machine's memory. Pass a lower bound, so that nothing that fits is refused."""
    room = machine_memory()
    if size > room:
        raise SettingsError(
            f"{setting}: {what} would take at least {Decimal(size) / 2**30:,.1f} GiB. "
            f"The limit is this machine's memory, {room / 2**30:,.1f} GiB."
        )


def require_room(folder: Path, size: int) -> None:
    """Raises OSError unless `size` bytes fit in the folder.

    It writes them, since reported free space ignores quotas.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(0, size, 2**16):
            file.write(bytes(2**16))


class Growth:
    """Measures memory use while many similar objects are made, and raises early if all of them will not fit."""

    # Less growth than this, over fewer objects than this, could be noise from the allocator.
    _TELLING_BYTES = 2**25
    _TELLING_COUNT = 4096

    def __init__(self, setting: str, things: str, total: int) -> None:
        self._setting = setting
        self._things = things
        self._total = total
        self._before = 0

    def note(self, made: int) -> None:
        """Takes the number of objects made so far, and raises if at this rate all of them will not fit."""
        # The first few objects may load data that all of them share. After those, each doubling is measured.
        if made >= 4 and made.bit_count() == 1:
            now = psutil.Process().memory_info().rss
            grown = now - self._before
            if self._before and (grown > self._TELLING_BYTES or made >= self._TELLING_COUNT):
                what = f"{self._total:,} {self._things}"
                refuse_beyond_memory(self._setting, what, grown * self._total // (made // 2))
            self._before = now
