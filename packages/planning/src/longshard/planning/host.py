"""Estimate what a machine's host memory holds for its ranks, and the bytes that pass between a rank and its host."""

from collections.abc import Callable
from typing import NamedTuple

from .activations import saved_tensors
from .job import Job, pinned


class HostMemory(NamedTuple):
    """The bytes in one machine's host memory, by kind."""

    activations: float
    weights_and_optimizer: float
    checkpoint_being_saved: float
    """The copy that is written while training goes on."""

    @property
    def total(self) -> float:
        """The sum over all kinds."""
        return sum(self)


def host_memory(job: Job) -> HostMemory:
    """Estimate the peak of one machine's host memory, without the processes' own memory and the data.

    Args:
        job: The job and its mesh.

    Returns:
        The bytes of offloaded `activations`, of offloaded `weights_and_optimizer` and of a `checkpoint_being_saved`,
        and their `total`.
    """
    ranks = min(job.devices, job.devices_per_machine)
    weights = job.total(lambda unit: unit.pinned + 8 * unit.trained / unit.ranks) * job.weights_on_host
    # Replicas share the writing. Under LoRA the frozen weights are not saved.
    saved = job.total(lambda unit: (8 * unit.trained + 4 * (unit.trained if job.lora else unit.values)) / unit.ranks)
    return HostMemory(ranks * _offloaded(job, pinned), ranks * weights, ranks * saved / job.replicas)


def host_traffic(job: Job) -> float:
    """Count the bytes between a rank and its host in a micro-batch. Both directions add up, as they do not overlap."""
    shards = job.total(lambda unit: (2 * job.stored_bytes(unit) + 4 * unit.trained) / unit.ranks)
    return 2 * _offloaded(job, int) + shards * job.weights_on_host


def _offloaded(job: Job, rounded: Callable[[int], int]) -> int:
    if not job.activations_on_host:
        return 0
    layers = job.weights.distinct_layers.items()
    return sum(count * rounded(round(size)) for layer, count in layers for size in saved_tensors(job, layer))
