"""The cost of attention over a window, compressed entries and a sink, as `longshard.dsa.windowed` runs it."""

from functools import cached_property

from typing_extensions import override

from longshard.dsa import KeyPattern
from longshard.dsa.internal import SINK_CHANNELS, listed_entries

from ..job import Job, LayerInfo
from ..layouts import FetchRows, PatternFetches, pattern_fetches
from .base import AttentionCost, Workspace


class CompressedCost(AttentionCost):
    """One table holds a rank's entries and its queries' windows. It is both the keys and the values."""

    def __init__(self, job: Job, layer: LayerInfo) -> None:
        super().__init__(job, layer)
        assert isinstance(layer.pattern, KeyPattern)
        self._pattern, self._entries = layer.pattern, self._visible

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

    @override
    def saved_per_token(self) -> int:
        if not self._slots:  # the window and the entries each have results of their own
            return 2 * sum(self.results_per_token())
        return (self.itemsize * SINK_CHANNELS + 12) * self.sizes.heads + 4 * self._slots

    @override
    def backward_work(self, queries: int) -> Workspace:
        keys = self.key_values * (2 * self.itemsize + 4)
        if self._slots:
            return Workspace(self._sparse_scratch(queries, self._slots), keys)
        # Each of the two calls has a gradient for its output and for the query. A GPU sums the latter in fp32.
        heads = queries * self.sizes.query * (self.itemsize + 4 * self.job.on_gpu)
        return Workspace(heads + self._dense_scratch(queries), keys)

    @override
    def _forward_scratch(self, queries: int) -> float:
        if self._slots:  # the indices, and the loss's target
            return queries * self._slots * (16 if self.owns_indexer else 8)
        return 2.5 * queries * self.itemsize * self.sizes.query  # two calls have an output each, merged in fp32

    @override
    def _loss_scratch(self, queries: int) -> float:
        return self._forward_scratch(queries) if self._slots else super()._loss_scratch(queries)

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
