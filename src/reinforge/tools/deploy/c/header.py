"""Writes the .h file, which declares the function and documents its arguments."""

import re
import textwrap
from collections.abc import Mapping
from typing import Any

from reinforge.tools.deploy.c.arguments import Argument, Part, signature
from reinforge.tools.deploy.c.listing import Listing
from reinforge.tools.deploy.reasons import PROBABILITIES
from reinforge.tools.deploy.step import MEANINGS, START

FIRST_LINE = "/* Exported by Reinforge. Another export replaces this file. */"
_MOST_BOUNDS = 16
_MEANINGS = MEANINGS | {
    "state": "the memory of one agent: what the call before wrote to next_state. Its parts are internal",
    "next_state": "for the next call's state. It may be the same array as state",
    START: "1 at an episode's first step, where state and reward are ignored, and otherwise 0",
}


def identifier(text: str) -> str:
    """Returns the text as a C identifier. That of its stem begins the names in `STEM.h`."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))


def _harmless(text: str) -> str:
    """Escapes each character that could end or nest a comment, join two lines, or form a trigraph."""
    return "".join(it if it.isprintable() and it not in "*?\\" else f"<U+{ord(it):04X}>" for it in text)


def _comment(paragraphs: list[str]) -> list[str]:
    """Returns a comment. All of a user's text that is not an `identifier` passes through here."""
    lines = []
    for paragraph in paragraphs:
        lines += textwrap.wrap(_harmless(paragraph), 110, break_on_hyphens=False) or [""]
    if len(lines) == 1:
        return [f"/* {lines[0]} */"]
    return ["/*", *(f" * {line}".rstrip() for line in lines), " */"]


def _bound(stored: Any) -> str:
    if isinstance(stored, list):
        return f"[{', '.join(map(_bound, stored))}]"
    return f"{float(stored):.7g}"


def _values(entry: Mapping[str, Any], size: int) -> str:
    """Says which values a part of the observation or of the action may have."""
    space = entry.get("space", {})
    if "words" in entry:
        return ", ".join(f'{index} for "{word}"' for index, word in enumerate(entry["words"]))
    match space.get("type"):
        case "Discrete":
            return f"a whole number from {space['start']} to {space['start'] + space['n'] - 1}"
        case "MultiDiscrete" if size <= _MOST_BOUNDS:
            return f"whole numbers, with {space['n']} choices that count from {space['start']}"
        case "MultiDiscrete":
            return "whole numbers"
        case "MultiBinary":
            return "0 or 1"
        case "Simplex":
            return "fractions that sum to 1 along the last axis"
        case "Box":
            kind = "numbers" if space["dtype"].startswith("float") else "whole numbers"
            if size > _MOST_BOUNDS and any(isinstance(space[bound], list) for bound in ("low", "high")):
                return kind
            return f"{kind} from {_bound(space['low'])} to {_bound(space['high'])}"
    return "numbers"


def _describe_part(part: Part, description: Mapping[str, Any]) -> str:
    entry = (description["inputs"] | description["outputs"])[part.name]
    # Only a team has more than one row.
    shape = part.shape if "team" in description else part.shape[1:]
    return f"{part.name}, of shape {list(shape or [1])}: {_values(entry, part.end - part.offset)}."


def _describe_argument(macro: str, argument: Argument, description: Mapping[str, Any]) -> list[str]:
    """Returns the comments and the macros for an argument's size and for the offsets of its parts."""
    direction = "output" if argument.is_output else "input"
    paragraphs = [f"{argument.name} ({direction}): {_MEANINGS[argument.name]}."]
    parts = argument.parts if argument.name in ("observation", "action", PROBABILITIES) else []
    if parts and parts[0].name == argument.name:
        paragraphs.append(_describe_part(parts[0], description))
        parts = []
    columns = description.get("columns", {}).get(argument.name)
    if columns and not parts:
        names = [it["name"] if it["size"] == 1 else f"{it['name']} ({it['size']} numbers)" for it in columns]
        paragraphs.append(f"The table's columns, in order: {', '.join(names)}.")
    lines = [*_comment(paragraphs), f"#define {macro}_{argument.name.upper()}_SIZE {argument.size}"]
    taken = set()
    for part in parts:
        # Keys may differ only in characters that an identifier lacks.
        name = stem = identifier(part.name).upper()
        number = 1
        while name in taken:
            number += 1
            name = f"{stem}_{number}"
        taken.add(name)
        lines += [*_comment([_describe_part(part, description)]), f"#define {macro}_{name}_OFFSET {part.offset}"]
    return lines


def _introduction(description: Mapping[str, Any], listing: Listing) -> list[str]:
    paragraphs = [
        "One step of a greedy policy, with its preprocessing. Compile the .c file as C99 or C++, without -ffast-math, "
        "and link libm.",
        "",
        "Each argument is a flat array of floats in row-major order, where true is 1 and false is 0. The inputs are "
        "not validated.",
        "",
        f"The weights are {listing.constant_bytes:,} bytes of constants. Nothing is allocated: all calls share "
        f"{listing.scratch_bytes:,} bytes of static scratch memory, so two must not run at the same time. No call "
        "leaves anything there for the next.",
    ]
    if "team" in description:
        members = ", ".join(description["team"])
        paragraphs += ["", f"Each part of an argument has one row for each member of the team: {members}."]
    if description["wrappers"]:
        paragraphs += [
            "",
            "These wrappers of the env, innermost first, are NOT included. Your code must do what they do to "
            "observations and actions:",
            *(f"- {wrapper}" for wrapper in description["wrappers"]),
        ]
    return _comment(paragraphs)


def header_text(stem: str, arguments: list[Argument], description: Mapping[str, Any], listing: Listing) -> str:
    """Returns the content of `STEM.h`. `description` is that of the step."""
    prefix = identifier(stem)
    macro = prefix.upper()
    guard = f"REINFORGE_{macro}_H"
    lines = [FIRST_LINE, "", *_introduction(description, listing), "", f"#ifndef {guard}", f"#define {guard}", ""]
    for argument in arguments:
        lines += [*_describe_argument(macro, argument, description), ""]
    lines += [
        f"#define {macro}_SCRATCH_BYTES {listing.scratch_bytes}",
        "",
        "#ifdef __cplusplus",
        'extern "C" {',
        "#endif",
        "",
        f"{signature(prefix, arguments)};",
        "",
        "#ifdef __cplusplus",
        "}",
        "#endif",
        "",
        "#endif",
    ]
    return "\n".join(lines) + "\n"
