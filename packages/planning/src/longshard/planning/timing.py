"""Estimate a micro-batch's time from its operations and bytes."""

from typing import NamedTuple

from .communication import traffic
from .experts import dispatch_of
from .flops import operations
from .host import host_traffic
from .job import Job


class Speeds(NamedTuple):
    """The rates that one device sustains. The links' rates are for one direction."""

    operations: float
    """Floating-point operations per second."""
    machine_link: float
    """Bytes per second to the other devices of its machine."""
    network: float
    """Bytes per second to other machines."""
    host_link: float
    """Bytes per second to its host's memory."""


class Time(NamedTuple):
    """The seconds of compute, and those of each kind of transfer that do not overlap with compute."""

    compute: float
    keys: float
    experts: float
    weights: float
    """The wait for parameters and gradients."""
    host_copies: float

    @property
    def total(self) -> float:
        """The sum over all kinds."""
        return sum(self)


def micro_batch_time(job: Job, speeds: Speeds) -> Time:
    """Estimate the time of one micro-batch's forward and backward. Latency, stragglers and the optimizer are ignored.

    Args:
        job: The job and its mesh.
        speeds: The hardware's rates.

    Returns:
        The seconds of `compute`, the seconds spent waiting for `keys`, `experts`, `weights` and `host_copies`, and
        their `total`.
    """
    sent, between = traffic(job), traffic(job, between_machines=True)
    parameters, gradients, keys, experts = (
        max((all_bytes - far) / speeds.machine_link, far / speeds.network)
        for all_bytes, far in zip(sent, between, strict=True)
    )
    counts, seconds_each = operations(job), job.tokens / speeds.operations
    compute, waiting = counts.total * seconds_each, 0.0
    if job.ep > 1:
        # Transfers and compute are pipelined, so the shorter overlaps with the longer except for one chunk.
        waiting = experts - min(experts, counts.routed_experts * seconds_each) * (1 - 1 / dispatch_of(job).chunks)
    # FSDP's transfers and the host's copies run a layer ahead, so they overlap with anything that leaves their link
    # free. Only a few projections overlap with a fetch of keys, so all of its time counts.
    weights = max(0, parameters + gradients + experts - waiting - compute)
    busy = compute + keys + waiting + weights
    return Time(compute, keys, waiting, weights, max(0, host_traffic(job) / speeds.host_link - busy))
