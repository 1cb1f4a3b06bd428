"""Time and peak memory, each case in a process of its own."""

import gc
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

Result = TypeVar("Result")


class Cost(NamedTuple):
    seconds: float
    gib: float
    """The peak of resident memory, above what the process held before."""


def measure(work: Callable[[], object]) -> Cost:
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present size
    idle, began = _peak_gib(), time.perf_counter()
    work()
    return Cost(time.perf_counter() - began, _peak_gib() - idle)


def in_fresh_process(function: Callable[..., Result], *args: object) -> Result:
    """Memory that an earlier case freed, but the allocator kept, would hide a later case's peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _peak_gib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
