"""Notice when PyTorch moves a tensor's memory, as `share_memory_` does: a tape would then use freed memory."""

import ctypes
from collections.abc import Callable, Iterable

import torch

_HEADER_WORDS = 6


def watch(storages: Iterable[torch.UntypedStorage]) -> Callable[[], bool]:
    """A function that tells whether any of the storages has moved. The caller keeps them alive."""
    watched = [storage for storage in storages if storage.data_ptr()]
    addresses = [storage.data_ptr() for storage in watched]
    # Asking each storage would add a fifth to a small step, so read the word in which it keeps its address.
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
