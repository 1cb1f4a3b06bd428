"""The floating-point operations of a token, in forward and backward. Only matmuls count."""

import math
from typing import NamedTuple

from .attention import attention_of
from .job import Job, ParameterInfo


class Operations(NamedTuple):
    """The floating-point operations per token, by kind."""

    routed_experts: float
    other_weights: float
    attention: float
    indexers: float
    """Selection and the indexer loss, without the projections."""

    @property
    def total(self) -> float:
        """The sum over all kinds."""
        return sum(self)


def operations(job: Job) -> Operations:
    """Count the floating-point operations of the matmuls in forward, backward and recomputation.

    Args:
        job: The job and its mesh.

    Returns:
        The operations per token, averaged over a document, of `routed_experts`, `other_weights`, `attention` and
        `indexers`, and their `total`.
    """
    sizes, weights, backward = job.sizes, job.weights, job.stage.trains_model

    def matmul(weight: ParameterInfo, again: float) -> float:
        # Forward, the input's gradient, the recomputation and the weight's gradient each cost the same.
        return 2 * math.prod(weight.shape) * (1 + backward * (1 + again) + weight.trains)

    routed = others = 0.0
    for layer, count in weights.distinct_layers.items():
        # Split experts recompute the last of their three matrices only if backward needs their output.
        share = 2 / 3 if job.splits_experts(layer) and not job.measure(layer).recomputes_experts else 1
        matrices = [weight for weight in layer.weights if len(weight.shape) > 1]
        routed += count * sum(matmul(weight, job.checkpointed * share) for weight in matrices if weight.routed)
        others += count * sum(matmul(weight, job.checkpointed) for weight in matrices if not weight.routed)
    # The head always recomputes its logits.
    others += sum(matmul(weight, 1) for weight in weights.head or weights.embedding)
    routed *= sizes.experts_per_token / max(1, sizes.experts)
    layers = [(attention_of(job, layer), count) for layer, count in weights.distinct_layers.items()]
    attention = sum(count * each.operations() for each, count in layers)
    return Operations(routed, others, attention, sum(count * each.indexer_operations() for each, count in layers))
