"""Share a kernel's tasks among as many threads as torch has.

Tasks are numbered, and a thread claims the next one when it is free. A task waits only for earlier ones, which some
thread is then running, so any number of threads gets through them all.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from .compiling import compiled, entry_point
from .pointers import Longs, Typed, address, call_llvm
from .team import run_together

_CLAIMED, _FINISHED = 0, 8
"""The positions of the two counters, which are a cache line apart."""
_WORK_PER_THREAD = 2**22
"""The fewest multiplications that are worth waking a thread for."""
_SECONDS_PER_CALL = 0.1
"""The quota follows the tasks' cost, so that one call of the kernel takes about this long."""
_ENTRY_POINTS: dict[object, Callable[..., bool]] = {}


class Tasks(NamedTuple):
    """The tasks of one kernel call, and the counters that its threads share."""

    counters: Longs
    total: int
    quota: int
    """The most tasks that one call of the kernel runs. Between calls, Python can see a Ctrl-C."""


def visible_pairs(ranges: Tensor, keys: int) -> tuple[Tensor, int]:
    """Return key ranges as the kernels read them, and the number of (query, key) pairs that they hold."""
    ranges = ranges.long().clamp(0, keys).contiguous()  # a wrong range must not reach memory
    return ranges, int(ranges.diff().sum())


def thread_count(multiplications: int) -> int:
    """Return the number of threads that so much work is worth."""
    return max(1, min(torch.get_num_threads(), multiplications // _WORK_PER_THREAD))


def run_tasks(kernel: Any, total: int, threads: int, arguments: Callable[[], tuple[object, ...]]) -> None:
    """Call `kernel(tasks, *arguments())` on each thread, until it returns True to say that no task is left."""
    counters = torch.zeros(2 * _FINISHED, dtype=torch.int64, device="cpu")
    tasks, own = Tasks(address(counters), total, 1), arguments()
    if kernel not in _ENTRY_POINTS:  # the types never change, and Numba is slow to work them out
        _ENTRY_POINTS[kernel] = entry_point(kernel, tasks, *own)
    entry, everything = _ENTRY_POINTS[kernel], tasks._replace(quota=total)

    def in_short_calls() -> None:
        some, began = tasks, time.perf_counter()
        try:
            while not entry(some, *own):
                now = time.perf_counter()
                growth = _SECONDS_PER_CALL / max(now - began, _SECONDS_PER_CALL / 8)
                some, began = some._replace(quota=math.ceil(growth * some.quota)), now
        finally:
            counters[_CLAIMED] = total  # after an error or a Ctrl-C, the other threads stop at their next task

    run_together(in_short_calls, [partial(entry, everything, *arguments()) for _ in range(1, min(threads, total))])


@compiled
def claim(tasks: Tasks) -> int:
    """Return the number of a task for this thread. From `tasks.total` on, none is left."""
    return int(_atomic_add(tasks.counters + _CLAIMED, 1))


@compiled
def finish(tasks: Tasks) -> None:
    """Report a task as done. Only a kernel whose tasks wait for others needs to."""
    _atomic_add(tasks.counters + _FINISHED, 1)


@compiled
def finished(tasks: Tasks) -> Longs:
    """Return a pointer to the count of finished tasks."""
    return tasks.counters + _FINISHED


@compiled
def report_progress(counter: Longs, value: int) -> None:
    """Set a counter that only this thread writes. Whoever waits for it sees all that this thread wrote before."""
    _atomic_add(counter, value - counter[0])


@compiled
def wait_for(counter: Longs, value: int) -> None:
    """Spin until the counter has reached `value`, yielding the processor meanwhile."""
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
