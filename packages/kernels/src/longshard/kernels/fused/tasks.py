"""Share a kernel's tasks among as many threads as torch has.

Tasks are numbered, and a thread claims the next one when it is free. A task waits only for earlier ones, which some
thread is then running, so any number of threads gets through them all. Numba's own thread pools are not used: each
ends the process, either after a fork or when two threads call it.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, NamedTuple

import numba
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from .compiling import compiled
from .pointers import Longs, Typed, address, call_llvm

_CLAIMED, _FINISHED = 0, 8
"""Positions of the two counters, a cache line apart."""
_WORK_A_THREAD = 2**22
"""The multiplications that are worth waking a thread for."""
_SECONDS_TO_GROW = 0.02
"""The quota grows for so long, after which a call takes about eight times this."""
_ENTRY_POINTS: dict[object, Callable[..., bool]] = {}


class Tasks(NamedTuple):
    counters: Longs
    total: int
    quota: int
    """The most that one call of the kernel runs. Between calls, Python can see a Ctrl-C."""


def visible_pairs(ranges: Tensor, keys: int) -> tuple[Tensor, int]:
    """Key ranges as the kernels read them, and the pairs of a query and a key that they hold."""
    ranges = ranges.long().clamp(0, keys).contiguous()  # a wrong range must not reach memory
    return ranges, int(ranges.diff().sum())


def thread_count(multiplications: int) -> int:
    return max(1, min(torch.get_num_threads(), multiplications // _WORK_A_THREAD))


def run_tasks(kernel: Any, total: int, threads: int, arguments: Callable[[], tuple[object, ...]]) -> None:
    """Call `kernel(tasks, *arguments())` on each thread, until it returns True to say that no task is left."""
    counters = torch.zeros(2 * _FINISHED, dtype=torch.int64, device="cpu")
    tasks, own = Tasks(address(counters), total, 1), arguments()
    if kernel not in _ENTRY_POINTS:  # the types never change, and Numba is slow to work them out
        _ENTRY_POINTS[kernel] = kernel.compile(tuple(map(numba.typeof, (tasks, *own))))
    entry, everything = _ENTRY_POINTS[kernel], tasks._replace(quota=total)
    helpers: list[Future[bool]] = []
    try:
        helpers += (_pool().submit(entry, everything, *arguments()) for _ in range(1, threads))
        began = time.perf_counter()
        while not entry(tasks, *own):
            if time.perf_counter() - began < _SECONDS_TO_GROW:
                tasks = tasks._replace(quota=8 * tasks.quota)
    finally:
        counters[_CLAIMED] = total
        wait([helper for helper in helpers if not helper.cancel()])


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "longshard-kernel")


os.register_at_fork(after_in_child=_pool.cache_clear)


@compiled
def claim(tasks: Tasks) -> int:
    """The number of a task for this thread. From `tasks.total` on, none is left."""
    return int(_atomic_add(tasks.counters + _CLAIMED, 1))


@compiled
def finish(tasks: Tasks) -> None:
    """Report a task as done. Only a kernel whose tasks wait for others needs to."""
    _atomic_add(tasks.counters + _FINISHED, 1)


@compiled
def finished(tasks: Tasks) -> Longs:
    """The counter of the tasks that are done."""
    return tasks.counters + _FINISHED


@compiled
def report_progress(counter: Longs, value: int) -> None:
    """Set a counter that only this thread writes. Whoever waits for it sees all that this thread wrote before."""
    _atomic_add(counter, value - counter[0])


@compiled
def wait_for(counter: Longs, value: int) -> None:
    while _atomic_load(counter) < value:
        _yield_processor()


@intrinsic
def _atomic_add(_typing: Any, counter: Any, _amount: Any) -> Typed:
    signature = types.int64(counter, types.int64)
    return signature, lambda _context, builder, _signature, args: builder.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def _atomic_load(_typing: Any, counter: Any) -> Typed:
    return types.int64(counter), lambda _context, builder, _signature, args: builder.load_atomic(*args, "acquire", 8)


@intrinsic
def _yield_processor(_typing: Any) -> Typed:
    return types.int32(), lambda _context, builder, _signature, _args: call_llvm(
        builder, "sched_yield", cgutils.int32_t
    )
