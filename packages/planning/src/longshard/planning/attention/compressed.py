"""The cost of attention over a window, compressed entries and a sink, as `longshard.dsa.windowed` runs it."""

from functools import cached_property

from typing_extensions import override

from longshard.dsa.attention.windowed import SINK_CHANNELS, listed_entries

from ..job import Job, LayerInfo
from ..layouts import FetchRows, PatternFetches, pattern_fetches
from .base import AttentionCost, Workspace


class CompressedCost(AttentionCost):
    """One table holds a rank's entries and its queries' windows. It is both the keys and the values."""

    def __init__(self, job: Job, layer: LayerInfo) -> None:
        super().__init__(job, layer)
        assert layer.pattern is not None
        self._pattern, self._entries = layer.pattern, layer.pattern.entries(job.longest_document)

    @cached_property
    def _fetches(self) -> PatternFetches:
        """Computed lazily, because it lays out the sequence, which counting operations does not need."""
        job = self.job
        return pattern_fetches(job.length, job.longest_document, job.cp, job.devices_per_machine, self._pattern)

    @property
    @override
    def fetch(self) -> FetchRows:
        window, _, entries = self._fetches
        return FetchRows._make(first + second for first, second in zip(window, entries, strict=True))

    @property
    @override
    def index_keys(self) -> int:
        return self._fetches.entries.held

    @property
    @override
    def selects(self) -> bool:
        return self.owns_indexer and self.job.stage.attends_sparsely and self._entries > self.sizes.topk

    @property
    @override
    def kept_for_keys(self) -> int:
        # The compressor keeps its groups of rows, and their gates' softmax in fp32.
        pooled = self.job.tokens * self._row_width(self.sizes.keys)
        return super().kept_for_keys + pooled * (self.itemsize + 2)

    @property
    @override
    def spares_second_forward(self) -> bool:
        return False

    @override
    def kept_per_token(self) -> int:
        sizes = self.sizes
        # The output is saved as its projection gets it, after the inverse RoPE. That projection never has an adapter.
        values = sizes.query + sizes.output * (not self.job.lora) + sizes.output_latent + 2 * sum(sizes.norms)
        if not self._slots:  # the window and the entries each have results of their own
            return self.itemsize * values + 2 * sum(self.results_per_token())
        return self.itemsize * (values + sizes.heads * SINK_CHANNELS) + 12 * sizes.heads + 4 * self._slots

    @override
    def backward_work(self, queries: int) -> Workspace:
        heads, keys = queries * self.itemsize * self.sizes.query, self.key_values * (2 * self.itemsize + 4)
        if self._slots:
            return Workspace(heads + self._sparse_scratch(queries, self._slots), keys)
        # Each of the two calls has a gradient for its output and for the query. A GPU sums the latter in fp32.
        return Workspace(
            2 * heads + 4 * queries * self.sizes.query * self.job.on_gpu + self._dense_scratch(queries), keys
        )

    @override
    def warm_up_work(self, queries: int) -> Workspace:
        sizes, heads = self.sizes, queries * self.itemsize * self.sizes.query
        index = queries * sizes.index_heads * sizes.index_dim * self.owns_indexer
        # It holds the query, and the output before and after the inverse RoPE. Two dense calls have an output each, and
        # merge them in fp32.
        work = 3 * heads if self._slots else 4.5 * heads
        by_slot = queries * self._slots * (8 + 8 * self.owns_indexer)  # the indices, and the loss's target
        keys = self.itemsize * self.key_values + self.index_keys * (self.itemsize + 12) * sizes.index_dim
        return Workspace(work + by_slot + self.itemsize * index, keys)

    @override
    def sent(self, *, between_machines: bool) -> float:
        window, halo, entries = (fetch.sent(between_machines=between_machines) for fetch in self._fetches)
        width, index = self.sizes.keys, self.sizes.index_dim
        keys = width * (self._key_rows(*window) + self._key_rows(*entries))
        # Refetching brings back the table, which needs no halo.
        keys += self._row_width(width) * self._key_rows(*halo, refetched=False)
        return self.itemsize * (
            keys + index * self._index_rows(*entries) + self._row_width(index) * self._index_rows(*halo)
        )

    @override
    def _attended_keys(self) -> float:
        return self._capped_mean(self._pattern.window, self.job.longest_document) + self._loss_keys()

    @override
    def _scored_keys(self) -> float:
        return self._entries / 2

    @override
    def _loss_keys(self) -> float:
        return self._capped_mean(self.sizes.topk if self.selects else self._entries, self._entries)

    @property
    def _slots(self) -> int:
        """The number of a query's indices in the one sparse call, or 0 if it sees too many entries for that call."""
        chosen = self.sizes.topk if self.selects else listed_entries(self._entries, self.itemsize * self.sizes.query)
        return chosen and 1 + self._pattern.window + chosen

    def _row_width(self, width: int) -> int:
        """Count a token's inputs to the compressor: values and gates for each entry that pools it."""
        return 2 * (1 + self._pattern.overlap) * width * bool(self._pattern.rate)
