"""Softmax attention as a mixer: fetch the keys, select among them, attend, and compute the indexer's loss.

This is the only place that has the order of those steps. Training, evaluation and generation all run it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longshard.kernels.custom_ops.replay import keeping

from ..layers.recomputing import call_in_forward_only
from ..layers.tape import Tape
from .queries import IndexOperands, Queries
from .refetch import Refetcher, loss_and_gradients, with_sharded_key_gradient
from .selectors import Selector
from .steps import AttentionSteps
from .visible import Fetch, Indexing, KeySource, SeenKeys

Observer = Callable[[Queries, Sequence[Tensor], Tensor], None]
"""A callback that gets a layer's queries, its fetched keys, and its top-k indices as rows of those keys."""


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
    check_indices: bool = False
    dense: bool = False
    has_loss: bool = False
    refetcher: Refetcher | None = None
    observer: Observer | None = None
    on_index_gradients: Callable[[IndexOperands], None] | None = None
    attend: Callable[..., tuple[Tensor, Any]] | None = None
    """Called in place of `Queries.attend`, with the queries as its first argument."""

    def again(self, choices: Tensor | None, *, with_loss: bool) -> "SoftmaxMixer":
        """Return the mixer that recomputes this call from its top-k indices."""
        return replace(self, selects=False, choices=choices, has_loss=self.has_loss and with_loss, observer=None)

    def mix(self, steps: list[AttentionSteps], chunks: Sequence[slice], tape: Tape) -> Iterator[Tensor]:
        """Start to fetch the keys of all chunks, and then yield each chunk's output."""
        selects, indexing = self.selects and self.choices is None, None
        if self.has_loss or (selects and self.selector.uses_indexer):
            indexing = tape.loss_graph if self.has_loss else torch.no_grad
        fetch = self.source.fetch(_JoinedSteps(steps, tape), indexing)
        for rows in chunks:
            yield self._attend(steps.pop(0), rows if chunks[1:] else None, fetch, selects, indexing, tape)

    def _attend(
        self,
        steps: AttentionSteps,
        rows: slice | None,
        fetch: Fetch,
        selects: bool,
        indexing: Indexing,
        tape: Tape,
    ) -> Tensor:
        """Run one chunk. Forward and backward both overlap only the work between a fetch's start and its wait."""
        # The kernels get only the keys that the chunk sees, since some of their work grows with the keys.
        runs, ranges = seen = SeenKeys(None, self.source.key_ranges) if rows is None else self.source.seen_by(rows)
        queries, index = steps.queries(), None
        if indexing is not None and fetch.index_key is not None:
            with indexing():
                query, weights = steps.index_query()
                index = IndexOperands(query, tape.take(fetch.index_key.wait()[0], runs and runs[:1]), weights)
        indices = self._select(index, rows, seen) if selects else self._chosen(rows, seen)
        keys = [tape.take(each, runs) for each in fetch.keys.wait()]

        if self.observer is not None and indices is not None:
            call_in_forward_only(self.observer, queries, keys, indices)
        attended, checks = None if self.dense else indices, self.check_indices and not selects
        kernel = queries.attend if self.attend is None else partial(self.attend, queries)
        attend = partial(kernel, keys, attended, ranges, self.has_loss, check_indices=checks)
        refetcher = self.refetcher if self.refetcher and self.refetcher.active else None
        with keeping(tape.kept):
            heads, stats = refetcher.saving_shards(attend, fetch, keys) if refetcher else attend()
        output = steps.output(heads)
        del heads

        if self.has_loss and index is not None:
            loss_of = partial(self.selector.loss, queries, keys, attended, ranges, stats, check_indices=checks)
            with tape.loss_graph():
                if self.on_index_gradients is not None:
                    loss, gradients = loss_and_gradients(loss_of, index, fetch)
                    self.on_index_gradients(gradients)
                else:
                    shards = self.refetcher and self.refetcher.active  # the loss may have a graph of its own
                    loss = with_sharded_key_gradient(loss_of, index, fetch) if shards else loss_of(index)
            tape.add_loss(loss)
        return output

    def _select(self, index: IndexOperands | None, rows: slice | None, seen: SeenKeys) -> Tensor | None:
        """Select the chunk's keys, and record them in `choices`."""
        indices = self.selector.select(index, seen.ranges[..., :2])
        if rows is None or seen.runs is None or indices is None:
            self.choices = indices
            return indices
        if self.choices is None:
            self.choices = indices.new_empty(len(indices), len(self.source.key_ranges), *indices.shape[2:])
        self.choices[:, rows] = _shifted(indices, seen.runs[0].start)
        return indices

    def _chosen(self, rows: slice | None, seen: SeenKeys) -> Tensor | None:
        """Return the chunk's part of `choices`."""
        if seen.runs is None or self.choices is None:
            return self.choices
        return _shifted(self.choices[:, rows], -seen.runs[0].start)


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
