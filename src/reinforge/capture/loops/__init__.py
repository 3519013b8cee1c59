"""Compiles small Python loops over NumPy arrays, for work that no array operation expresses.

A compiled function does what it does in Python, with 64-bit integers and floats. It may use `for` over a `range`,
`while`, `if`, arithmetic, comparisons, elements of arrays, `len`, `.shape[axis]`, `min`, `max`, `abs`, `exp`, `int`,
`float` and its module's constants. It allocates nothing, and returns an integer or nothing. A variable keeps the type
of its first value. This package does not import PyTorch.
"""

from reinforge.capture.loops.compiling import compiled

__all__ = ["compiled"]
