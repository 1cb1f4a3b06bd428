"""The bytes of a layer's routed experts. Pairs, rows and chunks are as in `longshard.moe.parallel.counts`."""

import math
from typing import NamedTuple

from longshard.moe import chunk_pairs

from .job import Job, LayerInfo


class DispatchSizes(NamedTuple):
    """The sizes with which a rank's tokens are sent to split experts."""

    chunks: int
    pairs: int
    """The pairs of a token and an expert in the largest chunk."""
    rows_per_token: float
    """The mean number of ranks that a token is sent to."""


class ExpertBytes(NamedTuple):
    """The bytes that routed experts need, besides their input, their output and the gradients of those."""

    saved: float = 0
    forward_work: float = 0
    backward_work: float = 0
    gradients: float = 0
    """The gradients of their weights, if they are split. Otherwise those are among the layer's."""


def dispatch_of(job: Job) -> DispatchSizes:
    """Estimate the dispatch's sizes for routers that choose at random."""
    experts, per_token = job.sizes.experts, job.sizes.experts_per_token
    own, load = experts // job.ep, job.tokens * per_token
    pairs = min(load, chunk_pairs(load, own, job.sizes.hidden, on_cpu=job.on_cpu))
    ranks = job.ep * (1 - math.comb(experts - own, per_token) / math.comb(experts, per_token))
    return DispatchSizes(-(-load // pairs), pairs, ranks)


def expert_bytes(job: Job, layer: LayerInfo) -> ExpertBytes:
    """Estimate the bytes of a layer's routed experts, if it has any."""
    if not layer.has_experts:
        return ExpertBytes()
    # The last matmul saves its input only if its weights train.
    inner_values = job.measure(layer).activation_values + (0 if job.lora else 1)
    return (_split if job.splits_experts(layer) else _whole)(job, layer, inner_values)


def _whole(job: Job, layer: LayerInfo, inner_values: float) -> ExpertBytes:
    """Estimate transformers' grouped matmuls, which copy each token once for each of its experts."""
    pairs = (job.chunk(layer) or job.tokens) * job.sizes.experts_per_token
    copies, inner = pairs * job.itemsize * job.sizes.hidden, pairs * job.itemsize * job.sizes.expert_width
    return ExpertBytes(inner_values * inner + copies * (1 if job.lora else 2), 3 * copies + 2 * inner, 3 * copies)


def _split(job: Job, layer: LayerInfo, inner_values: float) -> ExpertBytes:
    sizes, itemsize = job.sizes, job.itemsize
    chunks, pairs, rows_per_token = dispatch_of(job)
    rows, pair = pairs * rows_per_token / sizes.experts_per_token * itemsize * sizes.hidden, pairs * itemsize
    # While one chunk is computed, the next arrives and the last returns, each from a buffer into another.
    in_flight = rows * (4 if chunks > 1 else 0)
    forward = 2 * rows + in_flight + 2 * pair * sizes.hidden
    backward = rows + in_flight + pair * (2 * sizes.hidden + 2 * sizes.expert_width)
    # Chunks are summed in fp32. The last of the three matrices is still in the compute dtype when the others are
    # upcast.
    sums = 4 + itemsize / 3 * (itemsize < 4) if chunks > 1 else 0
    gradients = (itemsize + sums) * job.units(layer.weights)[1].trained
    if job.checkpointed and not job.measure(layer).recomputes_experts:
        # The tokens travel again, beside the output's gradient.
        backward += rows + in_flight / 2 + pair * (sizes.hidden + 2 * sizes.expert_width)
        return ExpertBytes(0, forward, backward, gradients)
    per_pair = (0 if job.lora and not job.checkpointed else sizes.hidden) + (1 + inner_values) * sizes.expert_width
    if chunks > 1:  # the sums exist only after the first chunk has freed what it saved
        backward -= pair * per_pair
    return ExpertBytes(job.tokens * sizes.experts_per_token * itemsize * per_pair, forward, backward, gradients)
