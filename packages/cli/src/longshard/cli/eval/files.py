"""Write `--json` and `--plot` without harming what is there. It imports nothing slow, so a bad path fails at once."""

import json
import os
import stat
from contextlib import suppress
from pathlib import Path

PLOT_MARK = "longshard eval --retrieval"
"""A plot's metadata names this as its creator."""
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_BYTES = 2**23
"""Results and plots are far smaller. A larger file is not read to find out that it is neither."""


def refusal(file: Path) -> str | None:
    """Say why the results must not be written to this path, if so."""
    if file.is_dir() or not file.resolve().parent.is_dir():
        return f"--json must name a file in a folder that exists, not {file}."
    if file.exists() and not _is_stream(file) and not _is_result(file):
        return f"--json would overwrite {file}, which is not an earlier result. Choose another name."
    return None


def plot_refusal(file: Path) -> str | None:
    """Say why the plot must not be written to this path, if so."""
    if file.is_dir() or not file.resolve().parent.is_dir() or file.suffix.lower() not in PLOT_SUFFIXES:
        return f"--plot must name a {', '.join(PLOT_SUFFIXES)} file in a folder that exists, not {file}."
    is_small = file.is_file() and file.stat().st_size <= _MAX_BYTES
    if file.exists() and not (is_small and (not file.stat().st_size or PLOT_MARK.encode() in file.read_bytes())):
        return f"--plot would overwrite {file}, which is not an earlier plot. Choose another name."
    return None


def write_plot(file: Path, content: bytes) -> None:
    """Write a new plot, or replace an earlier one atomically."""
    from longshard.dtensor import UserError
    from longshard.storage import durable

    if problem := plot_refusal(file):
        raise UserError(problem)
    durable.write_bytes(file.resolve(), content)


def write_results(file: Path, results: dict[str, object]) -> None:
    """Write to a pipe or a terminal, or else replace an earlier result atomically."""
    from longshard.dtensor import UserError
    from longshard.storage import durable

    if problem := refusal(file):  # something may have been put there during the evaluation
        raise UserError(problem)
    text = json.dumps(results, indent=2) + "\n"
    if file.exists() and _is_stream(file):
        with file.open("a") as stream:
            stream.write(text)
        return
    durable.write_text(file.resolve(), text)


def _is_stream(file: Path) -> bool:
    """Tell whether it is a pipe, a character device, or the file that this command's own output is redirected to."""
    found = file.stat()
    for descriptor in (1, 2):
        with suppress(OSError):  # it may be closed
            if os.path.samestat(found, os.fstat(descriptor)):
                return True
    return stat.S_ISFIFO(found.st_mode) or stat.S_ISCHR(found.st_mode)


def _is_result(file: Path) -> bool:
    """An empty file counts too, since `mktemp` makes one."""
    if not file.is_file() or file.stat().st_size > _MAX_BYTES:
        return False
    try:
        if not file.stat().st_size:
            return True
        keys = set(json.loads(file.read_bytes()).keys())
        return keys >= {"lm_loss", "loss_by_position"} or keys == {"model", "retrieval"}
    except (ValueError, AttributeError):
        return False
