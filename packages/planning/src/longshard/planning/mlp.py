"""The bytes of one layer's MLP or experts. Pairs, rows and chunks are as in `longshard.collectives.expert_counts`."""

import math
from typing import NamedTuple

from longshard.collectives.expert_counts import chunk_pairs

from .job import Job, LayerInfo
from .residual import gate_kept, mixing_kept


class DispatchSizes(NamedTuple):
    """The sizes with which a rank's tokens are sent to split experts."""

    chunks: int
    pairs: int
    """The pairs of a token and an expert in the largest chunk."""
    rows_per_token: float
    """The mean number of ranks that a token is sent to."""


class MlpBytes(NamedTuple):
    """The bytes that an MLP or a mixture of experts needs."""

    kept: float
    """What it saves for backward, starting with the norm before it."""
    forward_work: float
    """The workspace of a forward without a graph."""
    backward_work: float
    """The workspace of backward."""


def dispatch_of(job: Job) -> DispatchSizes:
    """Estimate the dispatch's sizes for routers that choose at random."""
    experts, per_token = job.sizes.experts, job.sizes.experts_per_token
    own, load = experts // job.ep, job.tokens * per_token
    pairs = min(load, chunk_pairs(load, own, job.sizes.hidden, on_cpu=job.on_cpu))
    ranks = job.ep * (1 - math.comb(experts - own, per_token) / math.comb(experts, per_token))
    return DispatchSizes(-(-load // pairs), pairs, ranks)


def mlp_bytes(job: Job, layer: LayerInfo, tokens: int) -> MlpBytes:
    """Estimate the MLP's bytes for so many tokens at once, with those of the hyper-connection around it."""
    kept, forward, backward = _branch_bytes(job, layer, tokens)
    kept += mixing_kept(job, tokens) + layer.has_experts * gate_kept(job, tokens)
    return MlpBytes(kept, forward, backward)


def _branch_bytes(job: Job, layer: LayerInfo, tokens: int) -> MlpBytes:
    sizes, itemsize = job.sizes, job.itemsize
    hidden, value = tokens * itemsize * sizes.hidden, tokens * itemsize
    # It saves the gate before and after its activation, the up projection and, if the weights train, their product.
    gated = 3 if job.lora else 4
    if not layer.has_experts:
        return MlpBytes(2 * hidden + gated * value * sizes.mlp, 3 * value * sizes.mlp, (6 - gated) * value * sizes.mlp)
    router = tokens * (8 * sizes.experts + 4 * sizes.hidden * (layer.has_fp32_router and itemsize < 4))
    kept, per_token = 2 * hidden + router + gated * value * sizes.shared_width, sizes.experts_per_token
    gated += 2 * sizes.clamped_experts
    if job.ep == 1:
        copies, inner = per_token * hidden, per_token * value * sizes.expert_width
        return MlpBytes(kept + gated * inner + copies * (1 if job.lora else 2), 3 * copies + 2 * inner, 3 * copies)

    chunks, pairs, rows_per_token = dispatch_of(job)
    rows, pair = pairs * rows_per_token / per_token * itemsize * sizes.hidden, pairs * itemsize
    # While one chunk is computed, the next arrives and the last returns, each from a buffer into another.
    in_flight = rows * (4 if chunks > 1 else 0)
    forward = 2 * hidden + 2 * rows + in_flight + 2 * pair * sizes.hidden
    backward = hidden + rows + in_flight + pair * (2 * sizes.hidden + 2 * sizes.expert_width)
    if job.checkpointed and not job.recomputes_mlp_output:
        # The tokens travel again, beside the output's gradient.
        return MlpBytes(kept, forward, backward + rows + in_flight / 2 + pair * (sizes.hidden + 2 * sizes.expert_width))
    per_pair = (0 if job.lora and not job.checkpointed else sizes.hidden) + (1 + gated) * sizes.expert_width
    return MlpBytes(kept + per_token * value * per_pair, forward, backward)
