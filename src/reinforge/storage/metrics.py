"""metrics.jsonl and the TensorBoard events."""

import json
import math
import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c

from reinforge.errors import CheckpointError
from reinforge.storage.files import replace_text

METRICS = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / METRICS
    rows = []
    # What follows the last newline is still being written, or was torn by a crash.
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else (), 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            raise CheckpointError(f"{path}, line {number} is not JSON. Mend or delete that line.") from None
    return rows


def _with_checksum(content: bytes) -> bytes:
    """As a TFRecord frames it. TensorBoard's own writer sums in Python, which takes a tenth of a quick iteration."""
    checksum = google_crc32c.value(content)
    return content + struct.pack("<I", ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _append(file: BinaryIO, content: bytes) -> None:
    """All of it or, as on a full disk, none."""
    end = file.tell()
    try:
        while content:
            content = content[file.write(content) :]
    except OSError as error:
        file.truncate(file.seek(end))
        raise CheckpointError(f"cannot write {file.name}: {error.strerror}.") from None


class MetricsLog:
    """Opening it at `steps` discards later rows: a resumed run is about to write them again."""

    def __init__(self, folder: Path, steps: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        kept = [json.dumps(row) + "\n" for row in read_metrics(folder) if row["steps"] <= steps]
        replace_text(folder / METRICS, "".join(kept))
        self._lines = (folder / METRICS).open("ab", buffering=0)
        self._event = Event
        self._events = (folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}").open("wb", buffering=0)
        self._write_event(Event(file_version="brain.Event:2"))
        self._write_event(Event(step=steps + 1, session_log=SessionLog(status=SessionLog.START)))

    def _write_event(self, event: Any) -> None:
        event.wall_time = time.time()
        content = event.SerializeToString()
        _append(self._events, _with_checksum(struct.pack("<Q", len(content))) + _with_checksum(content))

    def write(self, metrics: Mapping[str, Any]) -> None:
        row = {name: None if isinstance(it, float) and not math.isfinite(it) else it for name, it in metrics.items()}
        _append(self._lines, f"{json.dumps(row)}\n".encode())
        event = self._event(step=row["steps"])
        for name, value in row.items():
            if isinstance(value, int | float) and name != "steps":
                event.summary.value.add(tag=name, simple_value=value)
        self._write_event(event)

    def sync(self) -> None:
        """So that no checkpoint outlasts the rows before it."""
        os.fsync(self._lines.fileno())

    def close(self) -> None:
        self._lines.close()
        self._events.close()
