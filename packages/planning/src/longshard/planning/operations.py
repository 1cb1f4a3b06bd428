"""The floating-point operations of a token, in forward and backward. Only matmuls count."""

import math
from typing import NamedTuple

from .job import Job, Weight


class Operations(NamedTuple):
    """Operations a token, by kind."""

    routed_experts: float
    other_weights: float
    attention: float
    indexers: float
    """Selection and the indexer loss, without the projections."""

    @property
    def total(self) -> float:
        return sum(self)


def operations(job: Job) -> Operations:
    """Count them for the mean token of a document, with what checkpointing computes again."""
    sizes, weights, backward = job.sizes, job.weights, job.stage.trains_model

    def matmuls(listed: list[Weight], again: float) -> float:
        # Forward, the input's gradient, the recomputation and the weight's gradient each cost the same.
        return sum(2 * math.prod(w.shape) * (1 + backward * (1 + again) + w.trains) for w in listed)

    in_layers = [weight for layer in weights.layers for weight in layer.weights if len(weight.shape) > 1]
    # Split experts do not recompute the last of their three matrices. The head always recomputes its logits.
    routed = matmuls([w for w in in_layers if w.routed], job.checkpointed * (2 / 3 if job.ep > 1 else 1))
    others = matmuls([w for w in in_layers if not w.routed], job.checkpointed)
    others += matmuls(list(weights.head or weights.embedding), 1)
    routed *= sizes.experts_per_token / max(1, sizes.experts)
    return Operations(routed, others, len(weights.layers) * _attention(job), weights.indexers * _indexer(job))


def _attention(job: Job) -> float:
    sizes = job.sizes
    absorbed = job.selects and sizes.latent
    key, value = (sizes.heads * sizes.keys, sizes.heads * sizes.latent) if absorbed else (sizes.query, sizes.output)
    again = job.checkpointed and not job.keeps_attention_output
    backward = 3 * key + 2 * value + again * (key + value)
    return 2 * _attended_keys(job) * (key + value + job.stage.trains_model * backward)


def _indexer(job: Job) -> float:
    score = 2 * job.sizes.index_heads * job.sizes.index_dim
    selection = job.selects * score * (job.longest_document + 1) / 2
    # The loss needs the scores and two gradients. The dense one also needs their statistics, and attention's logits.
    loss = 3 * score + (0 if job.selects else score + 2 * job.sizes.query)
    return selection + job.stage.trains_indexers * loss * _attended_keys(job)


def _attended_keys(job: Job) -> float:
    most = job.sizes.topk if job.selects else job.longest_document
    return most - most * (most - 1) / 2 / job.longest_document
