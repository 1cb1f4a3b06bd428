"""What the pretend accelerator has been asked to do, and by which line of code."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

_CALLERS = ("longshard.", "transformers.", "peft.", "torch.distributed.fsdp.", "torch.optim.", "packages.")


class Event(NamedTuple):
    kind: str
    site: str
    layer: int | None
    """The decoder layer whose forward was running, for the first time or in recomputation."""
    backward: bool


class Collective(NamedTuple):
    kind: str
    site: str
    layer: int | None
    backward: bool
    ranks: tuple[int, ...]
    """The group's members. Empty on the host."""
    dtype: torch.dtype | None
    sent: float
    """The minimum number of bytes that this rank sends to others."""
    on_host: bool


class Stalls(NamedTuple):
    host_collectives: int
    """The collectives between hosts, in all layers together."""
    waits_in_a_layer: int
    """The most host waits in any one layer's forward."""
    waits_in_backward: int
    """The host waits in backward, recomputation included."""


@dataclass
class Log:
    launches: Counter = field(default_factory=Counter)
    """The kernel launches, counted by operator or by Triton kernel."""
    waits: list[Event] = field(default_factory=list)
    """Each time that the host waited for the device."""
    pageable: list[Event] = field(default_factory=list)
    """Non-blocking copies from or to host memory that is not pinned, for which a host may have to wait."""
    collectives: list[Collective] = field(default_factory=list)
    peak: int = 0
    peak_by_site: Counter = field(default_factory=Counter)
    """The bytes at the peak, by the line that allocated them."""
    peak_at: Event | None = None
    pinned_peak: int = 0

    def sent(self):
        """The bytes that the device has sent."""
        return sum(each.sent for each in self.collectives if not each.on_host)

    def stalls(self):
        """Count what would leave a device idle between two layers. All of backward counts as inside a layer."""
        inside = [each for each in self.collectives if each.on_host and (each.layer is not None or each.backward)]
        forward = Counter(wait.layer for wait in self.waits if wait.layer is not None and not wait.backward)
        return Stalls(len(inside), max(forward.values(), default=0), sum(wait.backward for wait in self.waits))


class _State:
    def __init__(self):
        self.log = Log()
        self.held = Counter()
        self.total = 0
        self.pinned = 0


_STATE = _State()


def current():
    return _STATE.log


def held_bytes():
    return _STATE.total


@contextmanager
def recording():
    """Yield a log of what happens in the block. Its peaks include what was allocated before."""
    _STATE.log = Log(peak=_STATE.total, peak_by_site=+_STATE.held, pinned_peak=_STATE.pinned)
    try:
        yield _STATE.log
    finally:
        _STATE.log = Log()


def count_bytes(site, change):
    _STATE.held[site] += change
    _STATE.total += change
    if _STATE.total > (log := _STATE.log).peak:
        log.peak, log.peak_by_site, log.peak_at = _STATE.total, +_STATE.held, here("allocation")


def count_pinned_bytes(change):
    _STATE.pinned += change
    _STATE.log.pinned_peak = max(_STATE.log.pinned_peak, _STATE.pinned)


def calling_site():
    """Return the innermost line of longshard, or of a library that it drives, as `module:line`."""
    for frame in _frames():
        if (module := frame.f_globals.get("__name__", "")).startswith(_CALLERS):
            return f"{module}:{frame.f_lineno}"
    node = torch._C._current_autograd_node()
    return node.name() if node else "elsewhere"


def here(kind):
    modules = (frame.f_locals["self"] for frame in _frames() if frame.f_code.co_name == "_call_impl")
    layer = next((module.self_attn.layer_idx for module in modules if hasattr(module, "self_attn")), None)
    return Event(kind, calling_site(), layer, torch._C._current_graph_task_id() != -1)


def _frames():
    frame = sys._getframe(2)
    while frame:
        yield frame
        frame = frame.f_back
