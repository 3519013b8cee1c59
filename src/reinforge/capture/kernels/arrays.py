"""Reads a NumPy array's address, shape and strides from the object itself, whose layout is part of NumPy's C API."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reinforge.capture.kernels.frame import pointer, word
from reinforge.capture.kernels.language import Value

# After Python's own header come the address of the data, the number of axes, and the addresses of shape and strides.
_HEADER = object.__basicsize__


def address_of_array(array: NDArray[Any]) -> int:
    """Returns `array.ctypes.data`, in a fifth of the time."""
    return ctypes.c_size_t.from_address(id(array) + _HEADER).value


class NativeArray:
    """An array as native code sees it, given the address of its Python object."""

    def __init__(self, handle: Value, dtype: np.dtype[Any], ndim: int) -> None:
        if not dtype.isnative:
            raise TypeError(f"an array of {dtype} has the wrong byte order")
        fields = handle + _HEADER
        self.dtype = dtype.name
        self.address = pointer(fields, 0)
        self.shape = [word(pointer(fields, 2), axis) for axis in range(ndim)]
        self.strides = [word(pointer(fields, 3), axis) for axis in range(ndim)]
