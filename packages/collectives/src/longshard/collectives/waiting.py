"""Barriers for slow work. Their timeout restarts whenever the work makes progress."""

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
    """Run a block of file work on every rank, wait for all of them, and raise any rank's error on all.

    The work may take longer than the group's timeout, which counts from the last time that any rank computed, read or
    wrote. One rank's progress counts for all, since the others may be waiting for its download.

    Args:
        group: The process group. Every rank in it must enter the block, and must not call `agree` inside it.
        channel: A tag that keeps threads apart. A thread that communicates beside the main one needs its own number,
            which must be the same on all ranks.

    Raises:
        UserError: On every rank, if the block raises `UserError` or `OSError` on any.
        RuntimeError: If some ranks have finished, and the others make no progress until the timeout.
    """
    problem, timeout, stalled = None, timeout_of(group).total_seconds(), list[int]()

    def exchange_status(working: bool, active: bool = False, timed_out: bool = False) -> list[bool]:
        """Return whether any rank is working, has been active, and has failed."""
        if not stalled:
            workers, *flags, timeouts = agree(
                group, {}, [working, active, problem is not None, timed_out], channel=channel
            )
            if not (any(workers) and any(timeouts)):
                return list(map(any, (workers, *flags)))
            stalled.extend(compress(dist.get_process_group_ranks(group), workers))
        raise RuntimeError(f"The ranks timed out: rank {stalled[0]} has made no progress for {timeout:g} seconds.")

    with _reporting_activity(partial(exchange_status, True), timeout):
        try:
            yield
        except (UserError, OSError) as error:
            problem = str(error)
    working, active, failed, deadline = True, True, False, 0.0
    while working:
        if active:
            deadline = time.monotonic() + timeout
        working, active, failed = exchange_status(working=False, timed_out=time.monotonic() > deadline)
    if failed:
        agree(group, {}, problem=problem, channel=channel)


@contextmanager
def waiting_for_all(store: Store, ranks: int, timeout: float) -> Iterator[None]:
    """Run a block on every rank's main thread before the process group exists, and wait for all of them.

    Args:
        store: A store that all ranks share, and that no earlier call has used.
        ranks: The number of ranks.
        timeout: How many seconds to wait while no rank computes, reads or writes.

    Raises:
        TimeoutError: If those seconds pass.
    """
    main = threading.get_ident()

    def report(active: bool) -> None:
        # Polling a file lock that the working rank holds does not count as progress.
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
    """Call `report` from another thread every few seconds, with whether this thread computed or any did I/O."""
    linux = sys.platform == "linux"
    clock = time.pthread_getcpuclockid(threading.get_ident()) if linux else time.CLOCK_PROCESS_CPUTIME_ID
    done = threading.Event()

    def activity() -> object:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return time.clock_gettime(clock), usage.ru_inblock, usage.ru_oublock

    def monitor() -> None:
        # The working thread will find a timeout or a broken connection itself, after the block. If it has failed, its
        # clock no longer exists.
        with suppress(RuntimeError, OSError):
            before = activity()
            while not done.wait(min(timeout / 4, 5)):
                report(before != (before := activity()))

    (reporter := threading.Thread(target=monitor, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
    reporter.join()  # This is skipped after an error, which must not wait for the other ranks.
