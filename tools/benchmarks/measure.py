"""Measure time and peak memory, with each case in a process of its own."""

import gc
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

Result = TypeVar("Result")
multiprocessing.set_forkserver_preload([f"{__package__}.plans"])  # saves each process seconds of imports


class Cost(NamedTuple):
    """The time and the memory that some work took."""

    seconds: float
    gib: float
    """The peak of resident memory, above what the process held before."""


def measure(work: Callable[[], object]) -> Cost:
    """Run `work` in this process, and return what it cost."""
    idle, began = reset_peak(), time.perf_counter()
    work()
    return Cost(time.perf_counter() - began, peak_gib() - idle)


def on_ranks(ranks: int, function: Callable[..., Result], *args: object) -> list[Result]:
    """Return each rank's result. The processes are new, so that no earlier case hides their peak memory."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(ranks, multiprocessing.get_context("forkserver")) as pool,
    ):
        store = Path(folder, "store").as_uri()
        jobs = [pool.submit(_as_rank, rank, ranks, store, function, args) for rank in range(ranks)]
        return [job.result() for job in jobs]


def alone(function: Callable[..., Result], *args: object) -> Result:
    """Return the result of `function` in one new process."""
    return on_ranks(1, function, *args)[0]


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative L2 error."""
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def check(what: str, found: float, limit: float) -> None:
    """Exit if `found` is above `limit`, because a figure counts only if the result behind it is right."""
    print(f"Checked: {what} {found:.1e}, within {limit:.1e}", flush=True)
    if not found <= limit:
        sys.exit("The check has failed.")


def _as_rank(rank: int, ranks: int, store: str, function: Callable[..., Result], args: tuple[object, ...]) -> Result:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=ranks, rank=rank)
    result = function(*args)
    dist.barrier()
    dist.destroy_process_group()
    return result


def reset_peak() -> float:
    """Reset the peak of resident memory to its present size, and return that in GiB."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return peak_gib()


def peak_gib() -> float:
    """Return this process's peak of resident memory since `reset_peak`."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
