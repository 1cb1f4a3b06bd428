"""One context-parallel attention layer as a function: start the fetches, select, wait, attend, compute the loss."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from longshard import kernels
from longshard.dtensor import SequenceLayout, UserError

from .patterns import KeyPattern
from .pooling import with_pooling
from .queries import IndexOperands, Queries
from .recomputing import call_in_forward_only
from .refetch import Refetcher, loss_and_gradients, with_sharded_key_gradient
from .steps import AttentionSteps
from .visible import visible_keys

Observer = Callable[[Queries, Sequence[Tensor], Tensor], None]
"""A callback that gets a layer's queries, its fetched keys, and its top-k indices as rows of those keys."""


class AttentionResult(NamedTuple):
    """What `context_parallel_attention` returns."""

    output: Tensor
    """The result of `AttentionSteps.output`."""
    indexer_loss: Tensor | None
    """The indexer's loss, summed over this rank's queries, or `None` if it was not requested."""
    topk_indices: Tensor | None
    """int32 `[B, S, 1, topk]`: the keys that were selected or given, if any, numbered as `local_indices` says."""


def context_parallel_attention(
    steps: AttentionSteps,
    layout: SequenceLayout,
    *,
    pattern: KeyPattern | None = None,
    topk: int | None = None,
    topk_indices: Tensor | None = None,
    local_indices: bool = False,
    check_indices: bool = True,
    dense: bool = False,
    indexer_loss: bool = False,
    refetcher: Refetcher | None = None,
    observer: Observer | None = None,
    on_index_gradients: Callable[[IndexOperands], None] | None = None,
) -> AttentionResult:
    """Run one attention layer on a sequence that is split over ranks.

    Queries stay on their rank. The keys that they see are fetched once, for attention and loss together, while the
    queries are computed and the indexer selects. Backward overlaps their gradients' exchange likewise. Every
    rank of the layout's mesh must make the call, with the same options. Each gets its own tokens' part of the
    parameters' gradients, so sum those over the ranks.

    Args:
        steps: The layer's projections of this rank's tokens.
        layout: Which tokens this rank holds, and which keys each of them sees.
        pattern: If given, queries see a window and entries, and the indexer selects among the entries. The queries are
            then `WindowedQueries`. With entries, `steps` are `CompressorSteps`.
        topk: How many keys the indexer selects for each query. Without it or `topk_indices`, attention is dense.
        topk_indices: `[B, S, 1, topk]`, an earlier selection to use. Nothing is selected then.
        local_indices: Whether the indices, both given and returned, are rows of the fetched keys instead of positions
            in the whole sequence. That avoids renumbering and copying them.
        check_indices: Whether to check the values of `topk_indices`, for which an NPU's host must wait. Turn it off
            only for a selection that this function returned for the same layout.
        dense: Whether to attend to all visible keys. A selection is then only observed and returned.
        indexer_loss: Whether to compute the indexer's loss, over the keys that attention sees.
        refetcher: Frees the fetched keys after forward, and fetches them again for backward. Share one among the
            layers of a forward pass.
        observer: Called before attention, if there is a selection, and not again when a checkpoint recomputes the
            layer. `visible_keys` describes the keys' rows.
        on_index_gradients: Called with the loss's gradients for this rank's index query, index key and head weights,
            in any grad mode. The loss is then returned detached, and passing them on is up to the caller.

    Returns:
        The output, the indexer loss and the selection.

    Raises:
        UserError: If `refetcher` was made for another layout.
    """
    if refetcher is not None and refetcher.layout is not layout:
        raise UserError("The Refetcher was made for another layout. Make a new one for each forward pass.")
    visible, earlier_indices = visible_keys(layout, pattern), topk_indices
    steps, ranges = with_pooling(steps, visible), visible.key_ranges
    if earlier_indices is not None and not local_indices:
        topk_indices = visible.to_rows(earlier_indices)
    runs_indexer = indexer_loss or (topk is not None and topk_indices is None)
    check_indices = check_indices and earlier_indices is not None  # a new selection needs no check

    # The order matters: forward and backward both overlap only the work between a fetch's start and its wait.
    if runs_indexer:
        own_index_key = steps.index_key()
        pending_index_key = visible.start([own_index_key])
    own_keys = steps.keys()
    pending_keys = visible.start_keys(own_keys)
    queries = steps.queries()
    if runs_indexer:
        index_query, weights = steps.index_query()
        index = IndexOperands(index_query, pending_index_key.wait()[0], weights)
        if topk is not None and topk_indices is None:
            topk_indices = kernels.lightning_indexer(*index, topk=topk, key_ranges=ranges[:, :2])
    keys = pending_keys.wait()

    if observer is not None and topk_indices is not None:
        call_in_forward_only(observer, queries, keys, topk_indices)
    attended = None if dense else topk_indices
    refetcher = refetcher if refetcher is not None and refetcher.active else None
    attend = partial(queries.attend, keys, attended, ranges, indexer_loss, check_indices=check_indices)
    heads, stats = refetcher.saving_shards(attend, visible, own_keys, keys) if refetcher else attend()
    output = steps.output(heads)

    loss = None
    if indexer_loss:
        loss_of = partial(queries.indexer_loss, keys, attended, ranges, stats, check_indices=check_indices)
        if on_index_gradients is not None:
            loss, gradients = loss_and_gradients(loss_of, index, visible)
            on_index_gradients(gradients)
        else:
            loss = with_sharded_key_gradient(loss_of, index, own_index_key, visible) if refetcher else loss_of(index)
    if topk_indices is not None and not local_indices:
        topk_indices = visible.to_positions(topk_indices) if earlier_indices is None else earlier_indices
    return AttentionResult(output, loss, topk_indices)
