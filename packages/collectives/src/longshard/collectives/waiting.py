"""Barriers after slow work, whose timeout starts again whenever the work makes progress."""

import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import compress

import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from longshard.dtensor import UserError

from .agreement import agree
from .torch_private import timeout_of


@contextmanager
def failing_together(group: dist.ProcessGroup, channel: int = 0) -> Iterator[None]:
    """Enclose work on files, and leave once every rank has finished it.

    The work may take longer than the group's timeout, which counts from the last time that any rank computed, read or
    wrote. One rank's progress serves for all, since the others may be waiting for its download.

    Args:
        group: The ranks, which all enter the block. They must not call `agree` inside it.
        channel: As for `agree`.

    Raises:
        UserError: On every rank, if the block raises `UserError` or `OSError` on one.
        RuntimeError: If ranks have finished, and the others make no progress until the timeout.
    """
    problem, timeout, stalled = None, timeout_of(group).total_seconds(), list[int]()

    def meet(working: bool, active: bool = False, late: bool = False) -> list[bool]:
        """Return whether any rank is working, has been active, and has failed."""
        if not stalled:
            workers, *flags, gave_up = agree(group, {}, [working, active, problem is not None, late], channel=channel)
            if not (any(workers) and any(gave_up)):
                return list(map(any, (workers, *flags)))
            stalled.extend(compress(dist.get_process_group_ranks(group), workers))
        raise RuntimeError(f"The ranks timed out: rank {stalled[0]} has made no progress for {timeout:g} seconds.")

    with _reporting_activity(partial(meet, True), timeout):
        try:
            yield
        except (UserError, OSError) as error:
            problem = str(error)
    working, active, failed, deadline = True, True, False, 0.0
    while working:
        if active:
            deadline = time.monotonic() + timeout
        working, active, failed = meet(working=False, late=time.monotonic() > deadline)
    if failed:
        agree(group, {}, problem=problem, channel=channel)


@contextmanager
def waiting_for_all(store: Store, ranks: int, timeout: float) -> Iterator[None]:
    """Enclose work of the main thread before the process group exists, and leave once every rank has finished it.

    Args:
        store: A store that all ranks share, and that has served no earlier call.
        ranks: The number of ranks.
        timeout: How many seconds to wait while no rank computes, reads or writes.

    Raises:
        TimeoutError: If those seconds pass.
    """
    main = threading.get_ident()

    def report(active: bool) -> None:
        # Polling the lock of a rank that does the work is no progress.
        if active and not sys._current_frames()[main].f_globals["__name__"].startswith("filelock"):
            store.add("progress", 1)

    with _reporting_activity(report, timeout):
        yield
    store.add("prepared", 1)
    seen, deadline = (0, 0), 0.0
    while (state := (store.add("prepared", 0), store.add("progress", 0)))[0] < ranks:
        if state != seen:
            seen, deadline = state, time.monotonic() + timeout
        elif time.monotonic() > deadline:
            raise TimeoutError(f"A rank stalled: none that is still at work has made progress in {timeout} seconds.")
        time.sleep(0.2)


@contextmanager
def _reporting_activity(report: Callable[[bool], object], timeout: float) -> Iterator[None]:
    """Have another thread `report` every few seconds whether this one has computed, or any has read or written."""
    linux = sys.platform == "linux"
    clock = time.pthread_getcpuclockid(threading.get_ident()) if linux else time.CLOCK_PROCESS_CPUTIME_ID
    done = threading.Event()

    def activity() -> object:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return time.clock_gettime(clock), usage.ru_inblock, usage.ru_oublock

    def watch() -> None:
        # The worker meets a timeout or a broken connection itself, after the block. Its clock is gone if it has failed.
        with suppress(RuntimeError, OSError):
            before = activity()
            while not done.wait(min(timeout / 4, 5)):
                report(before != (before := activity()))

    (reporter := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
    reporter.join()  # not after an error, which must not wait for the other ranks
