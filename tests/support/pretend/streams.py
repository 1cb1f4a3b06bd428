"""Streams and events. Work runs at once, so only the host can get ahead: it may read a copy before waiting for it."""

import contextlib
import time

from . import log

_IN_FLIGHT = []


def copy_later(destination, source):
    """Begin a copy to the host. The destination holds garbage until the host has waited, or the device reads it."""
    _IN_FLIGHT.append((destination.data, source.clone()))
    destination.data.fill_(float("nan") if destination.is_floating_point() else 113)


def finish_copies():
    while _IN_FLIGHT:
        destination, source = _IN_FLIGHT.pop(0)
        destination.copy_(source)


def host_waits(reason):
    log.current().waits.append(log.here(reason))
    finish_copies()


class _Queue:
    def __init__(self, *_args, **_kwargs):
        pass

    def query(self):
        finish_copies()
        return True

    def synchronize(self):
        host_waits("synchronize")


class Event(_Queue):
    def record(self, stream=None):
        self._time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)

    def wait(self, stream=None):
        pass


class Stream(_Queue, contextlib.AbstractContextManager):
    stream_id = device_index = device_type = 0  # FSDP2 passes them to an operator that does nothing here

    def record_event(self, event=None):
        return event or Event()

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def __exit__(self, *_error):
        pass
