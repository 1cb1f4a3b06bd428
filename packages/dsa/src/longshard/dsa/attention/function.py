"""One context-parallel attention layer as a function, for a model of the user's own."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from longshard.dtensor import SequenceLayout, UserError

from ..layers.tape import Tape
from .mixer import Observer, SoftmaxMixer
from .patterns import Pattern
from .queries import IndexOperands
from .refetch import Refetcher
from .selectors import Selector
from .steps import AttentionSteps
from .visible import visible_keys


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
    pattern: Pattern = None,
    topk: int | None = None,
    selector: Callable[[int], Selector] = Selector,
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
        pattern: With a `SlidingWindow`, queries see only the latest keys. With a `KeyPattern`, they see a window and
            entries, and the indexer selects among the entries. The queries are then `WindowedQueries`, and with
            entries `steps` are `CompressorSteps`. With `Pools`, the selector is a `PoolSelector`, the queries are
            `PooledQueries`, and `steps` have the `index_key` and the `pool_index` of `CompressorSteps`.
        topk: How many keys the indexer selects for each query. Without it or `topk_indices`, attention is dense.
        selector: `Selector` or a subclass of it, which is made from `topk`.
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
    visible, tape = visible_keys(layout, pattern), Tape()
    mixer = SoftmaxMixer(
        source=visible,
        selector=selector(topk or 0),
        selects=topk is not None,
        choices=topk_indices if local_indices or topk_indices is None else visible.to_rows(topk_indices),
        check_indices=check_indices,
        dense=dense,
        has_loss=indexer_loss,
        refetcher=refetcher,
        observer=observer,
        on_index_gradients=on_index_gradients,
    )
    (output,) = mixer.mix([steps], [slice(None)], tape)
    if topk_indices is None and mixer.choices is not None:
        topk_indices = mixer.choices if local_indices else visible.to_positions(mixer.choices)
    return AttentionResult(output, tape.loss(), topk_indices)
