"""Independent random streams from one seed."""

import zlib

import numpy as np


def derive_seed(seed: int, *labels: str | int) -> int:
    """Returns a seed for the purpose that the labels name. It has 31 bits, which every simulator accepts."""
    key = tuple(zlib.crc32(label.encode()) if isinstance(label, str) else label for label in labels)
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)
