"""Shows a traceback where it helps: for a fault in the user's env or network, and not for a wrong setting."""

import errno
import traceback

_OUR_MODULES = ("reinforge.", "importlib", "_frozen_importlib")


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_out_of_memory(error: BaseException) -> bool:
    # On the CPU, PyTorch has no class of its own for this.
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def show_users_traceback(error: BaseException | None) -> None:
    if error is None or is_full_disk(error) or type(error).__module__.startswith("reinforge"):
        return
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not all(module.startswith(_OUR_MODULES) for module in modules):
        traceback.print_exception(error)
