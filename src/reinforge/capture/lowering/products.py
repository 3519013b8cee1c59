"""Rules for matrix products."""

import torch

from reinforge.capture.lowering.builder import Builder, lowers
from reinforge.capture.operands import Operand


def _transposed(x: Operand) -> Operand:
    return x.move_last(-2)


def _tile_cost(rows: int, columns: int) -> float:
    """Returns the relative time per step of depth. A narrow panel costs nearly as much as a wide one."""
    return rows * (columns // 16 + 0.7 * -(-(columns % 16) // 8))


def _along_depth(b: Builder, x: Operand) -> Operand:
    if x.is_contiguous_along(-1):
        return x
    return b.dense(x)


def product(b: Builder, left: Operand, right: Operand, initial: Operand | None = None) -> Operand:
    """Returns `initial + left @ right`, for matrices with the same batch axes."""
    *batch, rows, depth = left.shape
    columns = right.shape[-1]
    flipped = _transposed(right)
    if depth == 1:
        if initial:
            return b.map("muladd", left, right, initial)
        return b.map("mul", left, right)
    is_skinny = (columns <= 2 and left.is_contiguous_along(-1)) or (rows <= 2 and flipped.is_contiguous_along(-1))
    if b.dtype != torch.float32 or (is_skinny and depth >= 16):
        factors = [_along_depth(b, b.cast(left, b.dtype)), _along_depth(b, b.cast(flipped, b.dtype))]
        result = b.reduce("dot", [factors[0].unsqueeze(-2), factors[1].unsqueeze(-3)], [left.ndim]).select(-1, 0)
        if initial:
            return b.map("add", result, initial)
        return result
    saving = depth * (_tile_cost(rows, columns) - _tile_cost(columns, rows))
    if initial is None and left.is_contiguous_along(-2) and saving > 2 * rows * columns:
        return _transposed(product(b, flipped, _transposed(left)))
    initial = initial or b.cast(0, b.dtype)
    initial = initial.expand((*initial.shape[:-1], columns))
    result = b.new((*batch, rows, columns), b.dtype)
    reads = [_along_depth(b, initial).unsqueeze(-1), left.unsqueeze(-2), flipped.unsqueeze(-3)]
    b.emit("matmul_float32", [result.unsqueeze(-1)], reads)
    return result


@lowers("mm", "bmm")
def multiply(b: Builder, left: Operand, right: Operand) -> Operand:
    return product(b, left, right)


@lowers("addmm", "baddbmm")
def multiply_add(
    b: Builder, bias: Operand, left: Operand, right: Operand, beta: float = 1, alpha: float = 1
) -> Operand:
    if beta == 1 and alpha == 1:
        return product(b, left, right, bias)
    result = product(b, left, right)
    scaled_bias: Operand | float = b.map("mul", bias, beta) if beta else 0
    return b.map("muladd", result, alpha, scaled_bias)


@lowers("mv")
def multiply_vector(b: Builder, matrix: Operand, vector: Operand) -> Operand:
    return product(b, matrix, vector.unsqueeze(-1)).select(-1, 0)


@lowers("dot")
def dot(b: Builder, left: Operand, right: Operand) -> Operand:
    return b.reduce("dot", [b.cast(left, b.dtype), b.cast(right, b.dtype)], [0]).select(0, 0)
