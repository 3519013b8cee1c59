"""Writes a run's metrics to metrics.jsonl and to TensorBoard events, and reads them back."""

import json
import logging
import math
import os
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c

from reinforge.core.errors import CheckpointError
from reinforge.core.files import replace_bytes, writing

logger = logging.getLogger("reinforge")

METRICS = "metrics.jsonl"
_DROPPED = "metrics-dropped.jsonl"


def _lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
    """Yields each line with its parsed row. The row is None for a last line that is incomplete, as after a crash."""
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if isinstance(row, dict) and type(row.get("steps")) in (int, float):
            yield line, row
        elif line.strip() and number < len(lines):
            raise CheckpointError(
                f"{path}, line {number} is not JSON with a number of `steps`. Mend or delete that line."
            )
        elif line.strip():
            yield line, None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Returns the rows of a run's metrics.jsonl, without a last one that is incomplete."""
    return [row for _, row in _lines(folder / METRICS) if row]


def _rewind(folder: Path, steps: int) -> None:
    """Moves the rows beyond `steps` to a file of their own, as a resumed run is about to write them again."""
    kept: list[bytes] = []
    dropped: list[bytes] = []
    reached = 0
    for line, row in _lines(folder / METRICS):
        if row and row["steps"] <= steps:
            kept.append(line + b"\n")
            reached = max(reached, row["steps"])
        else:
            dropped.append(line + b"\n")
    if reached < steps:
        logger.warning(f"{folder / METRICS} has lost rows: it has none from step {reached:,} to {steps:,}.")
    if dropped:
        with writing(folder / _DROPPED), (folder / _DROPPED).open("ab", buffering=0) as file:
            _append(file, b"".join(dropped))
            os.fsync(file.fileno())
        logger.warning(f"Rows of {folder / METRICS} beyond step {steps:,} move to {_DROPPED}: {len(dropped):,} in all.")
    replace_bytes(folder / METRICS, b"".join(kept))


def _with_checksum(content: bytes) -> bytes:
    """Appends a TFRecord checksum. TensorBoard's writer computes it in Python, which costs 10% of a quick iteration."""
    checksum = google_crc32c.value(content)
    return content + struct.pack("<I", ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _append(file: BinaryIO, content: bytes) -> None:
    """Appends all of the content or, if that fails as on a full disk, none of it."""
    end = file.tell()
    with writing(file.name):
        try:
            while content:
                content = content[file.write(content) :]
        except OSError:
            file.truncate(file.seek(end))
            raise


class MetricsLog:
    """The writer of a run's metrics. Opening it at `steps` moves any later rows to a separate file."""

    def __init__(self, folder: Path, steps: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        _rewind(folder, steps)
        self._event = Event
        with writing(folder):
            self._lines = (folder / METRICS).open("ab", buffering=0)
            self._events = (folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}").open("wb", buffering=0)
        self._write_event(Event(file_version="brain.Event:2"))
        self._write_event(Event(step=steps + 1, session_log=SessionLog(status=SessionLog.START)))

    def _write_event(self, event: Any) -> None:
        event.wall_time = time.time()
        content = event.SerializeToString()
        _append(self._events, _with_checksum(struct.pack("<Q", len(content))) + _with_checksum(content))

    def write(self, metrics: Mapping[str, Any]) -> None:
        """Appends a row to both files. A number that is not finite is written as null."""
        row = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in metrics.items()
        }
        event = self._event(step=row["steps"])
        for name, value in row.items():
            if isinstance(value, int | float) and name != "steps":
                event.summary.value.add(tag=name, simple_value=value)
        self._write_event(event)
        # This comes last, so that a row whose writing failed can be written again without being there twice.
        _append(self._lines, f"{json.dumps(row)}\n".encode())

    def sync(self) -> None:
        """Forces the rows to disk, so that a crash cannot keep a checkpoint but lose the rows before it."""
        with writing(self._lines.name):
            os.fsync(self._lines.fileno())

    def close(self) -> None:
        self._lines.close()
        self._events.close()
