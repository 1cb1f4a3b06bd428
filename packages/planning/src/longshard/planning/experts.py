"""How a layer's tokens travel to split experts, in the terms of `longshard.collectives.expert_counts`."""

import math
from typing import NamedTuple

from longshard.collectives.expert_counts import chunk_pairs

from .job import Job


class Dispatch(NamedTuple):
    """A rank's share of one layer."""

    chunks: int
    pairs: float
    """In the largest chunk, as are the rows."""
    rows: float
    rows_a_token: float


def dispatch_of(job: Job) -> Dispatch:
    """Estimate it for routers that choose at random."""
    experts, per_token = job.sizes.experts, job.sizes.experts_per_token
    own, load = experts // job.ep, job.tokens * per_token
    ranks = job.ep * (1 - math.comb(experts - own, per_token) / math.comb(experts, per_token))
    pairs = min(load, chunk_pairs(load, own, job.sizes.hidden, on_cpu=job.on_cpu))
    return Dispatch(-(-load // pairs), pairs, pairs * ranks / per_token, ranks)
