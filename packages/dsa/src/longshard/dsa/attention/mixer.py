"""Softmax attention as a mixer: fetch the keys, select among them, attend, and compute the indexer's loss.

This is the only place that has the order of those steps. Training, evaluation and generation all run it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from longshard.dtensor import UserError, to_device
from longshard.kernels.internal import keeping

from ..layers.recomputing import call_in_forward_only
from ..layers.tape import Tape
from .queries import IndexOperands, Queries
from .refetch import Refetcher, loss_and_gradients, with_sharded_key_gradient
from .selectors import Selector
from .steps import AttentionSteps
from .visible import Fetch, Indexing, KeySource, SeenKeys

Observer = Callable[[Queries, Sequence[Tensor], Tensor], None]
"""A callback that gets a layer's queries, its fetched keys, and its top-k indices as rows of those keys."""


class GivenKeys(NamedTuple):
    """A selection that was made earlier, for some consecutive queries."""

    indices: Tensor
    """As a selector returns them, but as rows of all the fetched keys."""
    missing: Tensor
    """int64, on the host: the queries among them that have none, and for which the selector runs."""


class _Chunk(NamedTuple):
    rows: slice
    seen: SeenKeys
    is_last: bool


@dataclass(kw_only=True)
class SoftmaxMixer:
    """The `Mixer` of one call of an attention layer. `context_parallel_attention` explains the options."""

    source: KeySource
    """Where the keys come from: the other ranks, or a cache."""
    selector: Selector
    selects: bool
    """Whether the selector chooses keys, unless `choices` has some already."""
    choices: Tensor | None = None
    """The top-k indices, as rows of the fetched keys."""
    replay: Callable[[slice], GivenKeys] | None = None
    """Returns the selection that a chunk of the queries must use in place of the selector's."""
    check_indices: bool = False
    dense: bool = False
    has_loss: bool = False
    refetcher: Refetcher | None = None
    observer: Observer | None = None
    on_index_gradients: Callable[[IndexOperands], None] | None = None
    attend: Callable[..., tuple[Tensor, Any]] | None = None
    """Replaces `Queries.attend`, and gets the queries first. Generation uses it to read only the selected keys."""

    def again(self, choices: Tensor | None, *, with_loss: bool) -> "SoftmaxMixer":
        """Return the mixer that recomputes this call from its top-k indices."""
        return replace(self, choices=choices, has_loss=self.has_loss and with_loss, observer=None)

    def mix(self, steps: list[AttentionSteps], chunks: Sequence[slice], tape: Tape) -> Iterator[Tensor]:
        """Start to fetch the keys of all chunks, and then yield each chunk's output."""
        selects = self.selects and self.choices is None
        indexing: Indexing = None
        if self.has_loss or (selects and self.selector.uses_indexer):
            indexing = tape.loss_graph if self.has_loss else torch.no_grad
        fetch = self.source.fetch(_JoinedSteps(steps, tape), indexing)
        for rows in chunks:
            # The kernels get only the keys that the chunk sees, since some of their work grows with the keys.
            seen = self.source.seen_by(rows) if chunks[1:] else SeenKeys(None, self.source.key_ranges)
            chunk = _Chunk(rows, seen, is_last=rows is chunks[-1])
            yield self._attend(steps.pop(0), chunk, fetch, selects, indexing, tape)

    def _attend(
        self, steps: AttentionSteps, chunk: _Chunk, fetch: Fetch, selects: bool, indexing: Indexing, tape: Tape
    ) -> Tensor:
        """Run one chunk. Forward and backward both overlap only the work between a fetch's start and its wait."""
        runs, ranges = chunk.seen

        def index_operands() -> IndexOperands | None:
            if indexing is None or fetch.index_key is None:
                return None
            with indexing():
                query, weights = steps.index_query()
                key = tape.take(
                    fetch.index_key.wait()[0], None if runs is None else [_pooled(runs[0], fetch.pool_size)]
                )
            return IndexOperands(query, key, weights)

        queries = steps.queries()
        if selects or (self.has_loss and self.selector.block_size > 1):
            _check_block_size(queries, self.selector)
        # The index query is large, so it is made late if it can be. A recomputation must keep forward's order.
        index = index_operands() if self.selects else None
        indices = self._select(index, chunk) if selects else self._chosen(chunk)
        keys = [tape.take(each, runs) for each in fetch.keys.wait()]
        if self.observer is not None and indices is not None:
            call_in_forward_only(self.observer, queries, keys, indices)

        attended = None if self.dense else indices
        check_indices = not self.selector.is_trusted if selects else self.check_indices
        kernel = queries.attend if self.attend is None else partial(self.attend, queries)
        attend = partial(kernel, keys, attended, ranges, self.has_loss, check_indices=check_indices)
        with keeping(tape.kept):
            refetcher = self._active_refetcher()
            heads, stats = refetcher.saving_shards(attend, fetch, keys) if refetcher else attend()
        index = index if self.selects else index_operands()
        output = steps.output(heads)
        del heads

        if self.has_loss and index is not None:
            loss_of = partial(self.selector.loss, queries, keys, attended, ranges, stats, check_indices=check_indices)
            with tape.loss_graph():
                loss = self._loss(loss_of, index, fetch)
            tape.add_loss(loss, is_last=chunk.is_last)
        return output

    def _loss(self, loss_of: Callable[[IndexOperands], Tensor], index: IndexOperands, fetch: Fetch) -> Tensor:
        if self.on_index_gradients is not None:
            loss, gradients = loss_and_gradients(loss_of, index, fetch)
            self.on_index_gradients(gradients)
            return loss
        return with_sharded_key_gradient(loss_of, index, fetch) if self._active_refetcher() else loss_of(index)

    def _active_refetcher(self) -> Refetcher | None:
        """Return the refetcher, if it applies in the present grad mode. The loss may have another than attention."""
        return self.refetcher if self.refetcher is not None and self.refetcher.active else None

    def _select(self, index: IndexOperands | None, chunk: _Chunk) -> Tensor | None:
        """Select the chunk's keys, and record them in `choices`."""
        runs, ranges = chunk.seen
        if self.replay is None:
            indices = self.selector.select(index, ranges[..., :2])
        else:
            given, missing = self.replay(chunk.rows)
            indices = self._completed(_shifted(given, -runs[0].start) if runs else given, missing, index, ranges)
        if runs is None or indices is None:
            self.choices = indices
            return indices
        if self.choices is None:
            self.choices = indices.new_empty(len(indices), len(self.source.key_ranges), *indices.shape[2:])
        self.choices[:, chunk.rows] = _shifted(indices, runs[0].start)
        return indices

    def _completed(self, given: Tensor, missing: Tensor, index: IndexOperands | None, ranges: Tensor) -> Tensor:
        """Select for the queries that have no given keys."""
        if not len(missing):
            return given
        rows = to_device(missing, given.device)
        some = index and index._replace(query=index.query.detach()[:, rows], weights=index.weights.detach()[:, rows])
        return given.index_copy_(1, rows, cast(Tensor, self.selector.select(some, ranges[missing, :2])))

    def _chosen(self, chunk: _Chunk) -> Tensor | None:
        """Return the chunk's part of `choices`."""
        if chunk.seen.runs is None or self.choices is None:
            return self.choices
        return _shifted(self.choices[:, chunk.rows], -chunk.seen.runs[0].start)


def _check_block_size(queries: Queries, selector: Selector) -> None:
    if (size := getattr(queries, "block_size", 1)) != selector.block_size:
        raise UserError(
            f"The selector has a block size of {selector.block_size}, and attention's {type(queries).__name__} has "
            f"{size}. queries() must return BlockQueries for blocks, and PooledQueries for pools."
        )


def _pooled(run: slice, pool_size: int) -> slice:
    """Return the rows of the index key for a run of the fetched keys."""
    first = run.start // pool_size
    return slice(first, first + (run.stop - run.start) // pool_size)


def _shifted(indices: Tensor, by: int) -> Tensor:
    return (indices + by).masked_fill_(indices < 0, -1) if by else indices


class _JoinedSteps:
    """Presents the key-side steps of all chunks as those of one call, since a pooled group may span two chunks."""

    def __init__(self, steps: Sequence[Any], tape: Tape) -> None:
        self._steps, self._tape = steps, tape

    def index_key(self) -> Tensor:
        return self._tape.join([each.index_key() for each in self._steps])

    def entry_rows(self) -> Tensor:
        return self._tape.join([each.entry_rows() for each in self._steps])

    def keys(self) -> Sequence[Tensor]:
        return [self._tape.join(parts) for parts in zip(*(each.keys() for each in self._steps), strict=True)]

    def __getattr__(self, name: str) -> Any:
        """Take the steps that pool entries from the first chunk. They do not depend on its tokens."""
        return getattr(self._steps[0], name)
