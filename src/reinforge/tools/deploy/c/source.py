"""Writes the .c file: the constants, the scratch memory, and the function that runs a listing."""

import re

from reinforge.spaces.leaves import Array
from reinforge.tools.deploy.c.arguments import Argument, signature
from reinforge.tools.deploy.c.expressions import C_TYPES, define_function, literal
from reinforge.tools.deploy.c.header import FIRST_LINE, identifier
from reinforge.tools.deploy.c.listing import Listing
from reinforge.tools.deploy.c.loops import Lines, LoopWriter, Place, block

_NUMBERS_ON_A_LINE = 8


def _define_constant(name: str, values: Array) -> Lines:
    dtype = values.dtype.name
    numbers = [literal(number, dtype) for number in values.tolist()]
    declaration = f"static const {C_TYPES[dtype]} {name}[{len(numbers)}]"
    if len(numbers) <= _NUMBERS_ON_A_LINE:
        return [f"{declaration} = {{{', '.join(numbers)}}};"]
    starts = range(0, len(numbers), _NUMBERS_ON_A_LINE)
    rows = [f"    {', '.join(numbers[start : start + _NUMBERS_ON_A_LINE])}," for start in starts]
    return [f"{declaration} = {{", *rows, "};"]


def _places(listing: Listing, arguments: list[Argument]) -> dict[int, Place]:
    inputs = [argument for argument in arguments if not argument.is_output]
    outputs = [argument for argument in arguments if argument.is_output]
    pairs = zip(listing.inputs + listing.outputs, inputs + outputs, strict=True)
    places = {buffer: Place(argument.name) for buffer, argument in pairs}
    places |= {buffer: Place(f"constant_{number}") for number, buffer in enumerate(listing.constants)}
    for dtype, scratch in listing.scratch.items():
        places |= {buffer: Place(f"scratch_{dtype}", offset) for buffer, offset in scratch.offsets.items()}
    return places


def source_text(stem: str, arguments: list[Argument], listing: Listing) -> str:
    """Returns the content of `STEM.c`."""
    places = _places(listing, arguments)
    writer = LoopWriter(places)
    body = [line for instruction in listing.instructions for line in writer.write(instruction)]
    # Compilers warn of whatever is unused.
    used = set(re.findall(r"(\w+)\[", "\n".join(body)))
    unused = [f"(void){argument.name};" for argument in arguments if argument.name not in used]

    lines = [FIRST_LINE, "", f'#include "{stem}.h"', "", "#include <math.h>", "#include <stdint.h>", ""]
    for buffer, values in listing.constants.items():
        if places[buffer].array in used:
            lines += _define_constant(places[buffer].array, values)
    lines.append("")
    for dtype, scratch in listing.scratch.items():
        lines.append(f"static {C_TYPES[dtype]} scratch_{dtype}[{scratch.size}];")
    for kernel in sorted(writer.functions):
        lines += ["", define_function(kernel)]
    lines += ["", *block(signature(identifier(stem), arguments), unused + body)]
    return "\n".join(lines) + "\n"
