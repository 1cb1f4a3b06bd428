"""The sparse indexer loss and its gradients, one query at a time, from attention's target."""

import math
from typing import NamedTuple

from .compiling import LANES, compiled, kernel
from .key_gradient import KeyGradient, finish_query, next_query, record_of
from .layout import Layout
from .pointers import Floats, fill
from .rows import Rows, Scalars, read_row, scalars_at, write_row
from .selected import Selected, accumulate_keys, dot_products, list_keys, softmax, write_heads
from .tasks import Tasks
from .vectors import broadcast, four_heads, lane, load, store, sum_over_heads, sum_over_keys, where_positive


class LossArguments(NamedTuple):
    """The loss's inputs, other than the index key, and its results."""

    query: Rows
    weights: Scalars
    target: Scalars
    losses: Floats
    """Each query's loss."""
    with_gradients: bool
    d_query: Rows
    d_weights: Scalars


@kernel
def sparse_loss(tasks: Tasks, layout: Layout, selected: Selected, gradient: KeyGradient, loss: LossArguments) -> bool:
    """Compute the losses and the gradients of up to `tasks.quota` queries. Return whether no task is left."""
    heads = layout.heads
    for _ in range(tasks.quota):
        query = next_query(tasks, layout, gradient)
        if query < 0:
            return True
        count = list_keys(layout, selected, query)
        if count:
            operands, dots = record_of(layout, gradient, query)
            for head in range(heads):
                read_row(loss.query, query, head, operands + layout.by_row[head], 1.0)
            dot_products(layout, selected, count, operands, dots, 0, layout.key_width)
            _score(layout, dots, scalars_at(loss.weights, query), count, selected.by_lane)
            loss.losses[query] = _divergence(selected, scalars_at(loss.target, query), count)
            if loss.with_gradients:
                _through_relu(layout, loss, query, dots, count, selected.by_lane)
                accumulate_keys(layout, selected, count, dots, 0, layout.key_width)
                for head in range(heads):
                    write_row(loss.d_query, query, head, selected.acc + layout.by_row[head], 1.0)
        finish_query(tasks, layout, gradient, selected, query, count if loss.with_gradients else 0)
    return False


@compiled
def _score(layout: Layout, dots: Floats, weights: Floats, count: int, scores: Floats) -> None:
    """Apply the ReLU to the packed matrix `dots`, and write each key's score into all four of its lanes in `scores`."""
    fill(scores, layout.group_stride, 0.0)
    for head in range(0, layout.heads, 4):
        group, four_weights = dots + layout.by_head[head], four_heads(weights + head, layout.heads - head)
        for start in range(0, 4 * count, LANES):
            positive = where_positive(load(group + start), load(group + start))
            store(group + start, positive)
            store(scores + start, load(scores + start) + four_weights * positive)
    for start in range(0, 4 * count, LANES):
        store(scores + start, sum_over_heads(load(scores + start)))


@compiled
def _divergence(selected: Selected, target: Floats, count: int) -> float:
    """Return the query's loss, and replace the scores in `selected.by_lane` by their gradient."""
    scores, row_max = selected.by_lane, -math.inf
    for key in range(count):
        row_max = max(row_max, scores[4 * key])
    # The loss is the sum of target * (log target - score + log-sum-exp). It is in fp64, since its terms nearly cancel.
    loss, target_sum = 0.0, 0.0
    for key in range(count):
        probability = target[selected.slots[key]]
        if probability != 0:
            loss += probability * (math.log(probability) - (scores[4 * key] - row_max))
            target_sum += probability
    row_sum = lane(softmax(scores, count)[1], 0)
    for key in range(count):
        fill(scores + 4 * key, 4, target_sum * scores[4 * key] - target[selected.slots[key]])
    return loss + target_sum * math.log(row_sum)


@compiled
def _through_relu(layout: Layout, loss: LossArguments, query: int, dots: Floats, count: int, d_scores: Floats) -> None:
    """Write the head weights' gradient, and replace the packed matrix `dots` by its gradient."""
    for head in range(0, layout.heads, 4):
        group, heads = dots + layout.by_head[head], layout.heads - head
        weights, d_weights = four_heads(scalars_at(loss.weights, query) + head, heads), broadcast(0.0)
        for start in range(0, 4 * count, LANES):
            positive, d_score = load(group + start), load(d_scores + start)
            d_weights = d_weights + positive * d_score
            store(group + start, where_positive(positive, weights * d_score))
        write_heads(scalars_at(loss.d_weights, query) + head, sum_over_keys(d_weights), heads)
