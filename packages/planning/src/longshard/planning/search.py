"""The meshes on which a job fits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from .host import host_memory
from .job import Job
from .memory import peak_memory
from .timing import Speeds, micro_batch_time
from .traffic import traffic

USABLE = 0.9
"""The share of a memory that a job may take. The runtime, its buffers and fragmentation take the rest."""


class Capacity(NamedTuple):
    """Bytes of memory."""

    device: float
    host: float = math.inf
    """Of one machine."""


def meshes(job: Job) -> Iterator[Job]:
    """Yield the job on every mesh of its devices."""
    for copies in _divisors(job.devices):
        ranks = job.devices // copies
        for context in _divisors(ranks):
            for split in _divisors(ranks):
                if max(1, job.sizes.experts) % split == 0:
                    yield replace(job, cp=context, ep=split, replicas=copies)


def fits(job: Job, capacity: Capacity) -> bool:
    """Whether the job's peaks are within the usable shares of a device's memory and a host's."""
    return _fits(job, peak_memory(job).total, capacity)


def tokens_per_second(job: Job, speeds: Speeds) -> float:
    """Estimate the rate of all devices together."""
    return job.length * (job.devices // job.cp) / micro_batch_time(job, speeds).total


def ranked(jobs: list[Job], capacity: Capacity, speeds: Speeds) -> list[Job]:
    """Sort the jobs: those that fit by their estimated speed and then their traffic, and the others by their memory."""

    def cost(job: Job) -> tuple[float, ...]:
        if not _fits(job, peak := peak_memory(job).total, capacity):
            return 1, peak
        return 0, -float(f"{tokens_per_second(job, speeds):.9g}"), traffic(job).total / job.tokens

    return sorted(jobs, key=cost)


def _fits(job: Job, peak: float, capacity: Capacity) -> bool:
    return peak <= USABLE * capacity.device and host_memory(job).total <= USABLE * capacity.host


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
