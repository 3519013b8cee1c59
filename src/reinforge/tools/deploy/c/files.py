"""Writes one step of the actor as a .c file and its header, once they have passed the check."""

import ctypes
import logging
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.core.errors import SettingsError
from reinforge.core.files import move, sync, writing
from reinforge.spaces.leaves import Arrays
from reinforge.tools.deploy.c.arguments import Argument, arguments_of
from reinforge.tools.deploy.c.compiler import COMPILERS, find_compiler, load_library
from reinforge.tools.deploy.c.header import FIRST_LINE, header_text, identifier
from reinforge.tools.deploy.c.listing import Listing, NotInC, list_instructions
from reinforge.tools.deploy.c.source import source_text
from reinforge.tools.deploy.step import OneStep
from reinforge.tools.deploy.trial import Trial

logger = logging.getLogger("reinforge")


def _refuse_bad_place(file: Path) -> None:
    # An #include has no way to escape a character.
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]*", file.stem):
        raise SettingsError(
            f"{file.name!r} also names the C function, so it should start with a letter, and have only ASCII letters, "
            "digits, '_', '-' and '.'"
        )
    header = file.with_suffix(".h")
    with writing(header):
        is_ours = header.is_file() and header.read_bytes().startswith(FIRST_LINE.encode())
    # The user did not name the header, and so may not expect to lose it.
    if header.exists() and not is_ours:
        raise SettingsError(f"{header} exists and is not from an export. Remove it, or choose another name.")


def _listing_of(step: OneStep, arguments: list[Argument]) -> Listing:
    inputs = [argument for argument in arguments if not argument.is_output]
    outputs = [argument for argument in arguments if argument.is_output]

    def on_flat_arrays(*flats: Tensor) -> list[Tensor]:
        given: dict[str, Tensor] = {}
        for argument, flat in zip(inputs, flats, strict=True):
            # A module may change its input in place. Otherwise the copy is optimised away.
            given |= argument.split(flat.clone())
        results = dict(zip(step.output_names, step([given[name] for name in step.example]), strict=True))
        return [torch.cat([results[part.name].reshape(-1) for part in argument.parts]) for argument in outputs]

    example = {name: value.numpy() for name, value in step.example.items()}
    return list_instructions(on_flat_arrays, [torch.from_numpy(argument.join(example)) for argument in inputs])


def _call_compiled(function: Any, arguments: list[Argument], flats: Arrays) -> None:
    function(*(ctypes.c_void_p(flats[argument.name].ctypes.data) for argument in arguments))


def _call_listing(listing: Listing, arguments: list[Argument], flats: Arrays) -> None:
    inputs = [flats[argument.name] for argument in arguments if not argument.is_output]
    outputs = [flats[argument.name] for argument in arguments if argument.is_output]
    listing.run(inputs, outputs)


def _run(call: Callable[[list[Argument], Arrays], None], arguments: list[Argument], feed: Arrays) -> Arrays:
    """Takes one step through the C function's arguments, and returns the step's outputs."""
    outputs = [argument for argument in arguments if argument.is_output]
    flats = {argument.name: argument.join(feed) for argument in arguments if not argument.is_output}
    flats |= {argument.name: np.full(argument.size, np.nan, np.float32) for argument in outputs}
    # The header allows this, so the check covers it.
    if "state" in flats:
        flats["next_state"] = flats["state"]
    call(arguments, flats)
    return {name: values for argument in outputs for name, values in argument.split(flats[argument.name]).items()}


def _replace_together(file: Path, texts: Mapping[str, str]) -> None:
    """Puts the texts beside `file`. All are on the disk before any replaces an earlier one."""
    with writing(file), TemporaryDirectory(prefix=f".{file.name}.", dir=file.absolute().parent) as staging:
        for name, text in texts.items():
            Path(staging, name).write_bytes(text.encode())
            sync(Path(staging, name))
        for name in texts:
            move(Path(staging, name), file.with_name(name))


def write_c(step: OneStep, trial: Trial, file: Path) -> None:
    """Writes the file and its header, if the C function takes the trial's actions."""
    _refuse_bad_place(file)
    if step.item_axes:
        raise NotInC(f"its arrays have fixed sizes, but {next(iter(step.item_axes))} has any number of items.")
    description = step.description()
    arguments = arguments_of(description)
    listing = _listing_of(step, arguments)
    header = file.with_suffix(".h")
    texts = {
        file.name: source_text(file.stem, arguments, listing),
        header.name: header_text(file.stem, arguments, description, listing),
    }
    compiler = find_compiler()
    if compiler:
        call = partial(_call_compiled, load_library(compiler, texts)[f"{identifier(file.stem)}_act"])
    else:
        call = partial(_call_listing, listing)
    verdict = trial.check(step, partial(_run, call, arguments))
    _replace_together(file, texts)
    sizes = f"{listing.constant_bytes:,} bytes of constants and {listing.scratch_bytes:,} of scratch memory"
    logger.info(f"Wrote {file} and {header.name}, with {sizes}. {verdict}")
    if not compiler:
        logger.warning(
            f"The C text itself is untested, as the PATH has no working compiler ({', '.join(COMPILERS)}). The check "
            "ran the instructions that it was written from."
        )
