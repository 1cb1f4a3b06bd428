"""Write each result to a file and to the terminal as it comes, so that a crash or a deadline loses none."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Report:
    """Appends one part's results to a JSON Lines file. Several processes may do so at once."""

    file: Path
    part: str
    is_rehearsal: bool

    def add(self, name: str, *, failure: str | None = None, **figures: object) -> None:
        """Record a result. `failure` says what went wrong, if anything did."""
        entry = {"part": self.part, "name": name, **figures}
        entry |= {"failure": failure} if failure else {}
        entry |= {"rehearsal": True} if self.is_rehearsal else {}
        with self.file.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        shown = ", ".join(f"{key} {_shown(value)}" for key, value in figures.items())
        print(f"{name}:", shown, *([f"FAILED: {failure}"] if failure else []), flush=True)

    def compare(self, name: str, error: float, tolerance: float, **figures: object) -> None:
        """Record a result with its error, as a failure unless that is within the tolerance."""
        failure = None if error <= tolerance else f"the error is above {tolerance:g}"
        self.add(name, failure=failure, **figures, error=error)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Record an error of the block as a failure, and go on."""
        try:
            yield
        except Exception:
            self.add(name, failure=traceback.format_exc(limit=-4)[-1500:])

    def entries(self) -> list[dict[str, Any]]:
        """Return all that the file holds, also from earlier commands."""
        return [json.loads(line) for line in self.file.read_text().splitlines()] if self.file.exists() else []


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
