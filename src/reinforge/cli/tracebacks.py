"""Decides when to show a traceback: for a fault in the user's env or network, but not for a wrong setting."""

import errno
import traceback

_OUR_MODULES = ("reinforge.", "importlib", "_frozen_importlib")


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch has no exception class for running out of CPU memory.
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def show_users_traceback(error: BaseException | None) -> None:
    """Prints the error's traceback if it passes through code other than Reinforge's."""
    if error is None or is_full_disk(error) or type(error).__module__.startswith("reinforge"):
        return
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not all(module.startswith(_OUR_MODULES) for module in modules):
        traceback.print_exception(error)
