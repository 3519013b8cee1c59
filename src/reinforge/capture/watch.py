"""Notices when PyTorch moves a tensor's memory, as `share_memory_` does. A tape would otherwise use freed memory."""

import ctypes
from collections.abc import Callable, Iterable

import torch

_HEADER_WORDS = 6


def watch(storages: Iterable[torch.UntypedStorage]) -> Callable[[], bool]:
    """Returns a function that tells whether any of the storages has moved. The caller must keep them alive."""
    watched = [storage for storage in storages if storage.data_ptr()]
    addresses = [storage.data_ptr() for storage in watched]
    # This check runs before every replay. Calling `data_ptr()` on each storage would add a tenth to a small policy's
    # acting, and about 1% to a whole step of DQN on CartPole. So the address is read straight from PyTorch's C++
    # storage struct, and `data_ptr()` is only the fallback for when it is not found there.
    cells = []
    for storage, address in zip(watched, addresses, strict=True):
        header = list((ctypes.c_size_t * _HEADER_WORDS).from_address(storage._cdata))
        if address not in header:
            return lambda: [storage.data_ptr() for storage in watched] != addresses
        cells.append(
            ctypes.c_size_t.from_address(storage._cdata + header.index(address) * ctypes.sizeof(ctypes.c_size_t))
        )
    expected = b"".join(cells)
    return lambda: b"".join(cells) != expected
