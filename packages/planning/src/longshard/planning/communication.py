"""The bytes that a rank sends for one micro-batch."""

from typing import NamedTuple

from .attention import attention_of
from .experts import dispatch_of
from .job import Job


class Traffic(NamedTuple):
    """The bytes that a rank sends, by kind."""

    parameters: float
    gradients: float
    keys: float
    experts: float

    @property
    def total(self) -> float:
        """The sum over all kinds."""
        return sum(self)


def traffic(job: Job, *, between_machines: bool = False) -> Traffic:
    """Estimate the bytes that a rank sends in one micro-batch's forward and backward.

    Args:
        job: The job and its mesh.
        between_machines: Whether to count only the bytes that leave the rank's machine.

    Returns:
        The bytes of `parameters`, `gradients`, `keys` and tokens for `experts`, and their `total`.
    """
    return Traffic(*_weights(job, between_machines), _keys(job, between_machines), _experts(job, between_machines))


def _weights(job: Job, between_machines: bool) -> tuple[float, float]:
    def ring(ranks: int, stride: int) -> float:
        """Return the share of a tensor that a rank sends in a ring. A machine's ranks share what leaves it."""
        share, together = (ranks - 1) / ranks, max(1, job.devices_per_machine // stride)
        return share * (together < ranks) / together if between_machines else share

    weights, shard_ranks = job.weights, job.devices // job.replicas
    parameters, gradients = _lookups(job, between_machines)
    for block, count in weights.blocks:
        for number, unit in enumerate(job.units(block)):
            others = ring(unit.ranks, shard_ranks // unit.ranks)
            # A unit is gathered for forward, and again if backward reaches it. Backward always reaches the layers' own
            # units, and the root's, which holds a tied embedding.
            skipped = number > 0 or (bool(weights.head) and block in (weights.embedding, weights.head))
            in_backward = job.stage.trains_model or not skipped
            parameters += count * (1 + in_backward) * others * unit.gathered
            # gloo's reduce-scatter sends twice what is needed.
            shares = others * (2 if job.on_cpu else 1) + 2 * ring(job.replicas, shard_ranks) / unit.ranks
            gradients += count * shares * 4 * unit.trained
    return parameters, gradients


def _keys(job: Job, between_machines: bool) -> float:
    layers = job.weights.distinct_layers.items()
    return sum(count * attention_of(job, layer).sent(between_machines=between_machines) for layer, count in layers)


def _lookups(job: Job, between_machines: bool) -> tuple[float, float]:
    """Count the rows of n-gram tables with their numbers, and their gradients, as if no n-gram occurred twice."""
    staying = min(job.devices, job.devices_per_machine) if between_machines else 1
    rows = gradients = 0.0
    for layer in job.weights.layers:
        if (table := layer.table) is not None:
            count = job.tokens * layer.lookups * (1 - staying / job.devices)
            rows += count * (8 + table.shape[1] * job.frozen_itemsize)
            gradients += count * table.trains * 4 * table.shape[1]
    return rows, gradients


def _experts(job: Job, between_machines: bool) -> float:
    if job.ep == 1:
        return 0
    staying = min(job.ep, job.devices_per_machine) if between_machines else 1
    rows = job.tokens * dispatch_of(job).rows_per_token * (job.ep - staying) / job.ep
    # A token is sent with its experts' indices and weights, and the weights' gradients come back.
    values, per_token = job.itemsize * job.sizes.hidden, 4 * job.sizes.experts_per_token
    out = values + 2 * per_token
    total = 0.0
    for layer, count in job.weights.distinct_layers.items():
        if layer.has_experts:
            backward = 2 * values + per_token + job.checkpointed * out + job.measure(layer).recomputes_experts * values
            total += count * rows * (out + values + job.stage.trains_model * backward)
    return total
