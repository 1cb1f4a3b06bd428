"""Find and rank the meshes on which a job fits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from .communication import traffic
from .host import host_memory
from .job import Job
from .memory import peak_memory
from .timing import Speeds, micro_batch_time

USABLE = 0.9
"""The share of a device's or a host's memory that a job may use. The rest is left for the runtime and fragmentation."""


class Capacity(NamedTuple):
    """The memory that the hardware has.

    Attributes:
        device: The bytes of one device.
        host: The bytes of one machine's host.
    """

    device: float
    host: float = math.inf


def meshes(job: Job) -> Iterator[Job]:
    """Enumerate the meshes of a job's devices.

    Args:
        job: The job. Its `cp`, `ep` and `replicas` are ignored.

    Yields:
        A copy of the job for each valid combination of `cp`, `ep` and `replicas`.
    """
    for replicas in _divisors(job.devices):
        ranks = job.devices // replicas
        for cp in _divisors(ranks):
            for ep in _divisors(ranks):
                if max(1, job.sizes.experts) % ep == 0:
                    yield replace(job, cp=cp, ep=ep, replicas=replicas)


def fits(job: Job, capacity: Capacity) -> bool:
    """Tell whether a job fits in memory.

    Args:
        job: The job and its mesh.
        capacity: The hardware's memory.

    Returns:
        Whether its peaks on a device and on a host are both within the share `USABLE` of the capacity.
    """
    return _fits(job, peak_memory(job).total, capacity)


def tokens_per_second(job: Job, speeds: Speeds) -> float:
    """Estimate a job's throughput.

    Args:
        job: The job and its mesh.
        speeds: The hardware's rates.

    Returns:
        The tokens that all devices together train on in a second.
    """
    return job.length * (job.devices // job.cp) / micro_batch_time(job, speeds).total


def ranked(jobs: list[Job], capacity: Capacity, speeds: Speeds) -> list[Job]:
    """Sort jobs from the best to the worst.

    Args:
        jobs: The candidates, usually from `meshes`.
        capacity: The hardware's memory.
        speeds: The hardware's rates.

    Returns:
        First the jobs that fit, the fastest first, and at equal speed the one with less traffic per token. Then the
        others, the one with the lowest peak memory first.
    """

    def cost(job: Job) -> tuple[float, ...]:
        if not _fits(job, peak := peak_memory(job).total, capacity):
            return 1, peak
        return 0, -float(f"{tokens_per_second(job, speeds):.9g}"), traffic(job).total / job.tokens

    return sorted(jobs, key=cost)


def _fits(job: Job, peak: float, capacity: Capacity) -> bool:
    return peak <= USABLE * capacity.device and host_memory(job).total <= USABLE * capacity.host


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
