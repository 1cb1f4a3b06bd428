"""A run's log of steps, which is cut back to the checkpoint that the run resumes from."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ..folders import durable


class StepLog:
    """A file with a line of JSON for each step. While the disk is full, lines wait in memory to be written whole.

    Args:
        file: The log. What it holds of later steps than `steps_done` is dropped at the first `flush`.
        steps_done: The step that the run resumes from.
    """

    def __init__(self, file: Path, steps_done: int) -> None:
        self._file, self._waiting = file, b""
        self._size = self._last_size = 0
        self._last: dict[str, Any] = {}
        with suppress(FileNotFoundError, ValueError), file.open("rb") as lines:
            for line in islice(lines, steps_done):
                if not line.endswith(b"\n") or (entry := json.loads(line))["step"] > steps_done:
                    break
                self._size, self._last_size, self._last = self._size + len(line), len(line), entry

    def add(self, entry: Mapping[str, Any]) -> None:
        """Add a step's line.

        Args:
            entry: JSON with a `step`. If the file's last line is of the same step, the two are merged.
        """
        if entry["step"] == self._last.get("step"):
            entry, self._size = self._last | dict(entry), self._size - self._last_size
        self._waiting, self._last = self._waiting + json.dumps(entry).encode() + b"\n", {}

    def flush(self, *, sync: bool = False) -> None:
        """Write the lines that wait. If that raises `OSError`, they go on waiting.

        Args:
            sync: Whether to wait until they are on the disk.
        """
        with self._file.open("ab", buffering=0) as log:
            if log.tell() > self._size:
                log.truncate(self._size)
            try:
                rest = self._waiting
                while rest:
                    rest = rest[log.write(rest) :]
            except OSError:
                with suppress(OSError):
                    log.truncate(self._size)
                raise
        self._size, self._waiting = self._size + len(self._waiting), b""
        if sync:
            durable.sync(self._file)
