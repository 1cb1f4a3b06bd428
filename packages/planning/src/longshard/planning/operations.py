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

    matrices = [(w, n) for layer, n in weights.distinct_layers.items() for w in layer.weights if len(w.shape) > 1]
    # Split experts do not recompute the last of their three matrices. The head always recomputes its logits.
    again = job.checkpointed * (2 / 3 if job.ep > 1 and not job.recomputes_mlp_output else 1)
    routed = sum(n * matmul(w, again) for w, n in matrices if w.routed)
    others = sum(n * matmul(w, job.checkpointed) for w, n in matrices if not w.routed)
    others += sum(matmul(weight, 1) for weight in weights.head or weights.embedding)
    routed *= sizes.experts_per_token / max(1, sizes.experts)
    layers = [(attention_of(job, layer), count) for layer, count in weights.distinct_layers.items()]
    attention = sum(count * each.operations() for each, count in layers)
    return Operations(routed, others, attention, sum(count * each.indexer_operations() for each, count in layers))
