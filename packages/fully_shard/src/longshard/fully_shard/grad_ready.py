"""Finish gradient reductions on a side stream, one at a time, while backward goes on."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Protocol

import torch
from torch.profiler import record_function

from longshard.dtensor import get_device_handle


class Handle(Protocol):
    """Asynchronous work, such as the result of `dist.all_reduce(..., async_op=True)`."""

    def wait(self) -> object:
        """Wait for the work, or make the current stream wait for it."""


# A queue, because a callback may set a handle while another is being set.
_IN_FLIGHT: deque[tuple[Handle | None, Callable[[], object] | None]] = deque()


@cache
def _side_stream(_device: object) -> torch.Stream:
    stream: torch.Stream = get_device_handle().Stream()
    return stream


def side_stream() -> torch.Stream:
    """Return the current device's stream for finishing reductions."""
    return _side_stream(get_device_handle().current_device())


def grad_ready_stream() -> AbstractContextManager[object]:
    """Switch to the side stream on which gradient reductions are finished.

    Returns:
        A context manager. Device work inside it runs on that stream.
    """
    context: AbstractContextManager[object] = get_device_handle().stream(side_stream())
    return context


def set_grad_reduce_handle(handle: Handle | None, post_process: Callable[[], object] | None = None) -> None:
    """Finish the reduction that is in flight on the side stream, and register the next one.

    Args:
        handle: The next reduction, as any object with a `wait()` method. With `None`, nothing is awaited.
        post_process: A function that runs once, on the side stream, after `handle.wait()`. It may register another
            handle, and is not repeated if it raises.
    """
    try:
        _finish()
    finally:
        _IN_FLIGHT.append((handle, post_process))


def wait_grad_handle() -> None:
    """Finish the reduction in flight, and make the current stream wait for its results."""
    try:
        _finish()
    finally:
        get_device_handle().current_stream().wait_stream(side_stream())


def _finish() -> None:
    while _IN_FLIGHT:
        handle, post_process = _IN_FLIGHT.popleft()  # first, so that a callback that raises is not run again
        side_stream().wait_stream(get_device_handle().current_stream())
        with grad_ready_stream(), record_function("longshard::wait_grad_handle"):
            if handle is not None:
                handle.wait()
            if post_process is not None:
                post_process()
