"""The bytes that a rank sends for one micro-batch, and how evenly a layout spreads the work."""

from typing import NamedTuple

from longshard.dtensor import Assignment

from .job import Job


class Traffic(NamedTuple):
    """Bytes, by kind."""

    parameters: float
    gradients: float
    keys: float
    experts: float
    """The tokens sent to experts, if the routers spread them evenly."""

    @property
    def total(self) -> float:
        return sum(self)


class Balance(NamedTuple):
    """The fullest rank's share, over the mean."""

    tokens: float
    pairs: float
    """Pairs of a query and a key that it sees."""


def traffic(job: Job) -> Traffic:
    """Estimate what a rank sends in forward and backward."""
    sizes, itemsize, stage, weights = job.sizes, job.itemsize, job.stage, job.weights
    parameters = gradients = 0.0
    for block in (weights.embedding, *weights.layers, weights.head):
        for number, unit in enumerate(job.units(block)):
            others = (unit.ranks - 1) / unit.ranks
            # Gathered for forward and again for backward, if that reaches the unit.
            # It always reaches the layers' own units, and the root's, which holds a tied embedding.
            skipped = number > 0 or (bool(weights.head) and block in (weights.embedding, weights.head))
            in_backward = stage.trains_model or not skipped
            parameters += (1 + in_backward) * others * itemsize * unit.values
            # gloo's reduce-scatter sends twice what is needed.
            shares = others * (2 if job.on_cpu else 1) + 2 * (job.replicas - 1) / job.replicas / unit.ranks
            gradients += shares * 4 * unit.trained

    # While only the indexers train, backward needs no keys. A recomputed layer never needs the indexer's.
    layers, owners = len(weights.layers), sum(weights.owns_indexer)
    again = layers * (job.checkpointed or job.refetch_keys) * stage.trains_model
    attended = sizes.keys * (layers * (1 + stage.trains_model) + again)
    index = sizes.index_dim * owners * (2 if stage.trains_indexers else job.selects)
    keys = (job.cp - 1) * job.tokens * itemsize * (attended + index)

    moes = sum(any(weight.routed for weight in layer) for layer in weights.layers)
    exchanges = 2 + 2 * stage.trains_model * (1 + job.checkpointed)
    rows = job.tokens * sizes.experts_per_token * (job.ep - 1) / job.ep
    return Traffic(parameters, gradients, keys, moes * exchanges * rows * itemsize * sizes.hidden)


def balance(job: Job) -> Balance:
    """Lay one document out over the CP ranks, and compare the fullest rank with the mean."""
    assignment = Assignment.balanced(job.length, job.cp)
    pairs = [int(part.sum()) + len(part) for part in assignment.order.split(list(assignment.sizes))]
    return Balance(max(assignment.sizes) * job.cp / job.length, max(pairs) * job.cp / sum(pairs))
