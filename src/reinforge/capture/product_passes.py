"""Passes that speed up matrix products without changing any result."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from reinforge.capture.kernels.matmul import ACTIVATIONS, PANEL_WIDTH
from reinforge.capture.lowering.builder import Builder
from reinforge.capture.operands import Entry, Instruction, Operand, coalesce, operands_of

_PRODUCTS = "matmul_float32", "convolve_float32"
# Copying a matrix into panels costs about as much as this many products save by it.
_FEWEST_USES = 8


def _fills_its_span(operand: Operand) -> bool:
    """Returns whether the operand has every element from its first to its last, each at one position."""
    axes = coalesce([operand], [axis for axis, stride in enumerate(operand.strides) if stride])
    return [strides for _, strides in axes] == [(operand.dtype.itemsize,)]


def _with_activation(product: Instruction, follower: Entry, literals: Mapping[int, bytes]) -> Instruction | None:
    """Returns one instruction for both, if the follower is an activation of exactly the product's result."""
    if not isinstance(follower, Instruction) or follower.kernel.removesuffix("_float32") not in ACTIVATIONS:
        return None
    (out,) = product.writes
    (target,) = follower.writes
    source, *saved = follower.reads
    if follower.family == "threshold":
        threshold = saved.pop()
        if literals.get(threshold.buffer) != bytes(4):
            return None
    is_same = (source.buffer, source.offset, source.end) == (out.buffer, out.offset, out.end)
    if not (is_same and _fills_its_span(out) and _fills_its_span(source)):
        return None
    if not all(operand.has_layout_of(source) for operand in (target, *saved)):
        return None
    target, *saved = (out._replace(buffer=x.buffer, offset=x.offset) for x in (target, *saved))
    reads = (*product.reads, *saved)
    if any(read.buffer in (target.buffer, out.buffer) for read in reads):
        return None
    return Instruction(f"{product.family}_{follower.kernel}", (target,), reads)


def merge_activations(entries: Sequence[Entry], pinned: Collection[int], literals: Mapping[int, bytes]) -> list[Entry]:
    """Moves an activation, or its backward pass, into the product whose result only it reads."""
    users: defaultdict[int, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        for buffer in {operand.buffer for operand in operands_of(entry)}:
            users[buffer].append(index)
    remaining = dict(enumerate(entries))
    for index, product in enumerate(entries):
        if not isinstance(product, Instruction) or product.kernel not in _PRODUCTS:
            continue
        result = product.writes[0].buffer
        others = [user for user in users[result] if user != index]
        if result in pinned or not others or others[0] < index:
            continue
        merged = _with_activation(product, entries[others[0]], literals)
        if merged is None:
            continue
        target = merged.writes[0].buffer
        saved = {operand.buffer for operand in merged.reads[len(product.reads) :]}
        is_result_needed = len(others) > 1 and target != result
        is_target_in_use = any(index < user < others[0] for user in users[target])
        changed = {operand.buffer for entry in entries[index : others[0]] for operand in entry.writes}
        if not (is_result_needed or is_target_in_use or saved & changed):
            remaining[index] = merged
            del remaining[others[0]]
    return list(remaining.values())


def _matrix_to_pack(entry: Entry) -> Operand | None:
    """Returns the right matrix of a plain product, as [columns, depth], if it divides into several whole panels."""
    if not isinstance(entry, Instruction) or entry.family != "matmul" or entry.reads[2].ndim != 3:
        return None
    matrix = entry.reads[2].select(0, 0)
    columns = matrix.shape[0]
    return matrix if columns > PANEL_WIDTH and columns % PANEL_WIDTH == 0 else None


def _in_panels(operand: Operand) -> Operand:
    """Turns a view [rows, columns, depth] into [panels, rows, columns of a panel, depth]."""
    rows, columns, depth = operand.shape
    shape = columns // PANEL_WIDTH, rows, PANEL_WIDTH, depth
    return operand.view(shape, (operand.strides[1] * PANEL_WIDTH, *operand.strides))


def pack_once(entries: Sequence[Entry], builder: Builder) -> list[Entry]:
    """Copies a matrix that many products use, as a recurrent layer's steps do, into the panels that they read fastest.

    One copy serves until the matrix changes.
    """
    versions: Counter[int] = Counter()
    matrices: list[tuple[Operand, int] | None] = []
    for entry in entries:
        matrix = _matrix_to_pack(entry)
        matrices.append((matrix, versions[matrix.buffer]) if matrix else None)
        versions.update(operand.buffer for operand in entry.writes)
    uses = Counter(matrices)
    copies: dict[tuple[Operand, int], Operand] = {}
    result: list[Entry] = []
    for entry, key in zip(entries, matrices, strict=True):
        if key is None or uses[key] < _FEWEST_USES:
            result.append(entry)
            continue
        assert isinstance(entry, Instruction)
        initial, left, right, *saved = map(_in_panels, entry.reads)
        if key not in copies:
            source = right.permute([0, 3, 2]).unsqueeze(-1)
            copies[key] = builder.new(source.shape, source.dtype)
            result.append(Instruction("copy_float32_float32", (copies[key],), (source,)))
        packed = copies[key].permute([0, 2, 1]).unsqueeze(1).expand(right.shape)
        result.append(Instruction(entry.kernel, (_in_panels(entry.writes[0]),), (initial, left, packed, *saved)))
    return result
