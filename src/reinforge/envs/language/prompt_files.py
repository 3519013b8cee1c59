"""Reads a file of prompts into rows."""

import csv
import json
from pathlib import Path
from typing import Any

from reinforge.core.errors import SettingsError


def _from_json(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not JSON: {error.msg}") from None


def read_prompt_rows(path: Path) -> list[dict[str, Any]]:
    """Returns a dict for each prompt, with the key `prompt` and every other column of the file.

    A prompt is text or a list of messages. The other values are plain Python, as reward functions get them.
    """
    with path.open(encoding="utf-8-sig") as file:
        match path.suffix.lower():
            case ".csv":
                entries: Any = list(csv.DictReader(file))
            case ".json":
                entries = json.load(file)
            case ".jsonl":
                entries = [_from_json(line, number) for number, line in enumerate(file, 1) if line.strip()]
            case _:
                entries = [line.removesuffix("\n") for line in file if line.strip()]
    if not isinstance(entries, list):
        raise SettingsError(f"{path}: should hold a list of prompts")
    rows = [entry if isinstance(entry, dict) else {"prompt": entry} for entry in entries]
    for row in rows:
        if "prompt" not in row:
            raise SettingsError(f"{path}: needs the column `prompt`, but has {', '.join(map(str, row)) or 'none'}")
    return rows
