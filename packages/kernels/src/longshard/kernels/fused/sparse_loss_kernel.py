"""The sparse indexer loss and its gradients, one query at a time, from attention's target."""

import math
from typing import NamedTuple

from .compiling import LANES, compiled, kernel
from .key_gradient import KeyGradient, finish_query, next_query, record_of
from .layout import Layout
from .pointers import Floats, fill
from .rows import Rows, Scalars, read_row, scalars_at, write_row
from .selected import Selected, dot_products, list_keys, mix_keys, softmax, write_heads
from .tasks import Tasks
from .vectors import broadcast, four_heads, lane, load, store, sum_over_heads, sum_over_keys, where_positive


class Loss(NamedTuple):
    query: Rows
    weights: Scalars
    target: Scalars
    losses: Floats
    """One for each query."""
    with_gradients: bool
    d_query: Rows
    d_weights: Scalars


@kernel
def sparse_loss(tasks: Tasks, layout: Layout, selected: Selected, gradient: KeyGradient, loss: Loss) -> bool:
    heads = layout.heads
    for _ in range(tasks.quota):
        query = next_query(tasks, layout, gradient)
        if query < 0:
            return True
        count = list_keys(layout, selected, query)
        if count:
            operands, products = record_of(layout, gradient, query)
            for head in range(heads):
                read_row(loss.query, query, head, operands + layout.by_row[head], 1.0)
            dot_products(layout, selected, count, operands, products, False)
            _score(layout, products, scalars_at(loss.weights, query), count, selected.by_lane)
            loss.losses[query] = _divergence(selected, scalars_at(loss.target, query), count)
            if loss.with_gradients:
                _through_relu(layout, loss, query, products, count, selected.by_lane)
                mix_keys(layout, selected, count, products, 0, layout.key_width)
                for head in range(heads):
                    write_row(loss.d_query, query, head, selected.acc + layout.by_row[head], 1.0)
        finish_query(tasks, layout, gradient, selected, query, count if loss.with_gradients else 0)
    return False


@compiled
def _score(layout: Layout, products: Floats, weights: Floats, count: int, scores: Floats) -> None:
    """Apply the ReLU to the grid `products`, and write each key's score into all four of its lanes in `scores`."""
    fill(scores, layout.group_stride, 0.0)
    for head in range(0, layout.heads, 4):
        group, four_weights = products + layout.by_head[head], four_heads(weights + head, layout.heads - head)
        for start in range(0, 4 * count, LANES):
            positive = where_positive(load(group + start), load(group + start))
            store(group + start, positive)
            store(scores + start, load(scores + start) + four_weights * positive)
    for start in range(0, 4 * count, LANES):
        store(scores + start, sum_over_heads(load(scores + start)))


@compiled
def _divergence(selected: Selected, target: Floats, count: int) -> float:
    """The query's loss. Replaces the scores in `selected.by_lane` by their gradient."""
    scores, largest = selected.by_lane, -math.inf
    for key in range(count):
        largest = max(largest, scores[4 * key])
    # The sum of target * (log target - score + log-sum-exp), in fp64, since its terms nearly cancel.
    total, mass = 0.0, 0.0
    for key in range(count):
        wanted = target[selected.slots[key]]
        if wanted != 0:
            total += wanted * (math.log(wanted) - (scores[4 * key] - largest))
            mass += wanted
    row_sum = lane(softmax(scores, count)[1], 0)
    for key in range(count):
        fill(scores + 4 * key, 4, mass * scores[4 * key] - target[selected.slots[key]])
    return total + mass * math.log(row_sum)


@compiled
def _through_relu(layout: Layout, loss: Loss, query: int, products: Floats, count: int, d_scores: Floats) -> None:
    """Write the head weights' gradient, and replace the grid `products` by its gradient."""
    for head in range(0, layout.heads, 4):
        group, heads = products + layout.by_head[head], layout.heads - head
        weights, d_weights = four_heads(scalars_at(loss.weights, query) + head, heads), broadcast(0.0)
        for start in range(0, 4 * count, LANES):
            positive, d_score = load(group + start), load(d_scores + start)
            d_weights = d_weights + positive * d_score
            store(group + start, where_positive(positive, weights * d_score))
        write_heads(scalars_at(loss.d_weights, query) + head, sum_over_keys(d_weights), heads)
