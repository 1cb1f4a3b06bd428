"""The meshes on which a job fits."""

from collections.abc import Iterator
from dataclasses import replace

from .job import Job
from .memory import peak_memory
from .traffic import traffic

USABLE = 0.9
"""The share of a device's memory that a job may take. The runtime, its buffers and fragmentation take the rest."""


def meshes(job: Job) -> Iterator[Job]:
    """Yield the job on every mesh of its devices."""
    for copies in _divisors(job.devices):
        ranks = job.devices // copies
        for context in _divisors(ranks):
            for split in _divisors(ranks):
                if max(1, job.sizes.experts) % split == 0:
                    yield replace(job, cp=context, ep=split, replicas=copies)


def fits(job: Job, memory: float) -> bool:
    """Whether the job's peak is within the usable share of `memory` bytes."""
    return peak_memory(job).total <= USABLE * memory


def ranked(jobs: list[Job], memory: float) -> list[Job]:
    """Sort the jobs: those that fit by their bytes sent for each token, and then the others by their memory."""

    def cost(job: Job) -> tuple[float, float]:
        return (0, traffic(job).total / job.tokens) if fits(job, memory) else (1, peak_memory(job).total)

    return sorted(jobs, key=cost)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
