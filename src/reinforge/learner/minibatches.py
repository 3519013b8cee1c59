"""Deals a rollout's rows into minibatches of windows."""

from collections.abc import Iterator

from reinforge.spaces import Array, Arrays
from reinforge.steps import power_of_two
from reinforge.table import Table, deal


def dealt(table: Table, names: list[str], index: Array, valid: Array, size: int) -> Iterator[Arrays]:
    """Deals windows [count, length] into batches [length, size], each window with the memory at its start."""
    place, real = deal(len(index), min(max(size // index.shape[1], 1), power_of_two(len(index))))
    cells = index[place].swapaxes(1, 2)
    memories = [name for name in ("memory", "critic_memory") if name in table.columns]
    columns = table.gather(names, cells) | table.gather(memories, cells[:, 0])
    columns["valid"] = (valid[place] & real[..., None]).swapaxes(1, 2)
    for batch in range(len(cells)):
        yield {name: column[batch] for name, column in columns.items()}
