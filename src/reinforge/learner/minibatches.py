"""Deals a rollout's rows into minibatches of windows."""

from collections.abc import Iterator

import torch
from torch import Tensor

from reinforge.capture.named import power_of_two
from reinforge.core.spaces import Array, Arrays
from reinforge.data.table import Table, split_evenly_padded

MEMORIES = "memory", "critic_memory"


def split_into_minibatches(table: Table, names: list[str], index: Array, valid: Array, size: int) -> Iterator[Arrays]:
    """Deals windows [count, length] into batches [length, size], each window with the memory at its start."""
    place, real = split_evenly_padded(len(index), min(max(size // index.shape[1], 1), power_of_two(len(index))))
    cells = index[place].swapaxes(1, 2)
    memories = [name for name in MEMORIES if name in table.columns]
    valid = (valid[place] & real[..., None]).swapaxes(1, 2)
    if isinstance(first := table[names[0]], Tensor):
        rows, real_cells = (torch.tensor(it.copy(), device=first.device) for it in (cells, valid))
        for own, kept in zip(rows, real_cells, strict=True):
            yield {it: table[it][own] for it in names} | {it: table[it][own[0]] for it in memories} | {"valid": kept}
        return
    columns = table.gather(names, cells) | table.gather(memories, cells[:, 0]) | {"valid": valid}
    for batch in range(len(cells)):
        yield {name: column[batch] for name, column in columns.items()}
