"""Under torchrun, end every rank within seconds after one has failed, and print the cause on each machine.

torchrun gives the survivors on its own machine 30 seconds, and tells no other machine. NCCL may not notice a lost peer
before its timeout. So the ranks form a tree of idle connections, each of which carries one final notice each way.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
from rich.console import Console
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from longshard.collectives.internal import lazy_gloo_group

from ..errors import describe
from .stalls import is_timeout, stall_message

_BYTES = 2**14
_FOREVER = timedelta(days=10_000)
_SECONDS_TO_SETTLE = 1


class _Notice(NamedTuple):
    """What went wrong on a rank. The error is empty if the rank was killed."""

    rank: int
    error: str = ""


_FINISHED = _Notice(-1)


@contextmanager
def watchdog(store: Store, timeout: int) -> Iterator[None]:
    """Make every rank's process exit if this block fails on any rank, or if a rank is killed in it."""
    tree = _Tree(store, timeout)
    try:
        yield
    except KeyboardInterrupt:
        tree.fail("It was interrupted.", code=130)
    except Exception as error:
        if isinstance(error, RuntimeError):
            time.sleep(_SECONDS_TO_SETTLE / 2)  # if a connection broke, a notice of the cause is on its way
        tree.fail(describe(error))
    tree.leave()


class _Tree:
    """This rank's connections to its parent and its children."""

    def __init__(self, store: Store, timeout: int) -> None:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        group = lazy_gloo_group(PrefixStore("watchdog", store), rank, size, timedelta(seconds=timeout))
        self._rank, self._timeout, self._ending = rank, timeout, threading.Lock()
        neighbours = [(rank - 1) // 2, 2 * rank + 1, 2 * rank + 2]
        self._links = [_Link(group, other, self._end) for other in neighbours if 0 <= other < size]
        for link in self._links:
            link.start()

    def leave(self) -> None:
        for link in self._links:
            link.send(_FINISHED)
        for link in self._links:
            link.join()

    def fail(self, error: str, code: int = 1) -> NoReturn:
        self._end(_Notice(self._rank, error), code)

    def _end(self, notice: _Notice, code: int = 1) -> NoReturn:
        self._ending.acquire()  # never released: only the first cause is reported
        try:
            for link in self._links:
                link.send(notice)
            # The notice must reach every rank before this rank's connections break.
            time.sleep(_SECONDS_TO_SETTLE)
            if self._prints(notice):
                Console().show_cursor()  # the progress bar has hidden it
                print(f"Error: {self._explain(notice)}", file=sys.stderr, flush=True)
            time.sleep(_SECONDS_TO_SETTLE / 2)  # the first exit on a machine makes torchrun end the others
            sys.stdout.flush()
        finally:
            os._exit(code)  # an orderly exit would wait for threads that wait for other ranks

    def _prints(self, notice: _Notice) -> bool:
        """Whether this rank prints the cause: the machine's first rank does, or its second if the first was killed."""
        local = int(os.environ.get("LOCAL_RANK", "0"))
        return local == (1 if notice == _Notice(self._rank - local) else 0)

    def _explain(self, notice: _Notice) -> str:
        if not notice.error:
            return f"Rank {notice.rank} was killed, or has crashed. The launcher on its machine tells how."
        return (
            stall_message("A rank", self._timeout)
            if is_timeout(notice.error)
            else f"Rank {notice.rank} failed: {notice.error}"
        )


class _Link(threading.Thread):
    """A connection to a neighbour in the tree, which waits for that rank's final notice."""

    def __init__(self, group: dist.ProcessGroupGloo, other: int, end: Callable[[_Notice], NoReturn]) -> None:
        super().__init__(daemon=True)
        self._group, self._other, self._end, self._sent = group, other, end, threading.Lock()
        # Connect now, so that a neighbour's death is noticed from here on.
        greetings = (transfer([torch.zeros(1)], other, 0) for transfer in (group.recv, group.send))  # type: ignore[attr-defined]
        for greeting in list(greetings):
            greeting.wait()

    def run(self) -> None:
        buffer = bytearray(_BYTES)
        try:
            self._group.recv([torch.frombuffer(buffer, dtype=torch.uint8)], self._other, 0).wait(_FOREVER)  # type: ignore[attr-defined]
        except RuntimeError:
            self._end(_Notice(self._other))
        rank, _, error = buffer.rstrip(b"\0").decode(errors="ignore").partition(" ")
        if (notice := _Notice(int(rank), error)) != _FINISHED:
            self._end(notice)
        self.send(_FINISHED)  # so that the neighbour can exit while this rank is still working

    def send(self, notice: _Notice) -> None:
        if self._sent.acquire(blocking=False):
            text = f"{notice.rank} {notice.error}".encode(errors="backslashreplace")[:_BYTES]
            buffer = torch.frombuffer(bytearray(text.ljust(_BYTES, b"\0")), dtype=torch.uint8)
            with suppress(RuntimeError):  # the neighbour is gone, which `run` reports
                self._group.send([buffer], self._other, 0).wait(timedelta(seconds=5))  # type: ignore[attr-defined]
