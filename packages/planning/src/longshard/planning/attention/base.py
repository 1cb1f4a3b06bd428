"""The costs that all kinds of attention share. The defaults are for a layer with one key for each earlier token."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from longshard.kernels import flash
from longshard.kernels.backend import DENSE_SCRATCH, SCORE_SCRATCH, SPARSE_SCRATCH

from ..job import Job, LayerInfo
from ..layouts import FetchRows


class Workspace(NamedTuple):
    """The bytes that are needed only while attention runs: those that scale with the queries, and with the keys."""

    queries: float
    keys: float


class AttentionCost(ABC):
    """The cost of one layer's attention on the most loaded rank. Sizes are in bytes, unless stated otherwise."""

    def __init__(self, job: Job, layer: LayerInfo) -> None:
        self.job, self.sizes, self.itemsize, self.owns_indexer = job, job.sizes, job.itemsize, layer.owns_indexer

    @property
    def fetch(self) -> FetchRows:
        """The rows of keys that the layer fetches."""
        return self.job.fetch

    @property
    def selects(self) -> bool:
        """Whether attention runs on the top-k keys, and not on all."""
        return self.job.stage.attends_sparsely and self.job.longest_document > self.sizes.topk

    @property
    def key_values(self) -> int:
        """The number of values in all fetched keys."""
        return self.fetch.held * self.sizes.keys

    @property
    def index_keys(self) -> int:
        """How many keys the indexer fetches."""
        return self.fetch.held

    @property
    def kept_for_keys(self) -> int:
        """The bytes of the fetched keys and of what else their backward needs, whatever the chunk size."""
        return self.itemsize * self.key_values

    @property
    def selection(self) -> int:
        """The bytes of the top-k indices that the layer's indexer makes."""
        return self.job.tokens * 4 * self.sizes.topk * (self.selects and self.owns_indexer)

    @property
    def spares_second_forward(self) -> bool:
        """Whether a checkpointed layer saves attention's results, and so does not compute them again."""
        return self.job.offloads_activations

    def results_per_token(self) -> list[int]:
        """List the bytes of the kernel's results for one query: the output, the row maximum and the row sum."""
        # Dense attention in half precision also saves its output's rounding error.
        outputs = 1 if self.selects or self.itemsize == 4 else 2
        return [self.itemsize * self.sizes.output] * outputs + [4 * self.sizes.heads] * 2

    @abstractmethod
    def kept_per_token(self) -> int:
        """Count the bytes that one query saves for backward, from attention's normed input to its output projection."""

    @abstractmethod
    def backward_work(self, queries: int) -> Workspace:
        """Estimate the workspace of backward for so many queries, besides the saved tensors and the fetched keys."""

    def warm_up_work(self, queries: int) -> Workspace:
        """Estimate the workspace in stage dense, whose forward also computes the indexer loss's gradients."""
        sizes, itemsize = self.sizes, self.itemsize
        own = queries * itemsize * (sizes.query + sizes.index_heads * sizes.index_dim)
        keys = itemsize * self.key_values + self.fetch.held * (itemsize + 12) * sizes.index_dim
        return Workspace(own + max(self._dense_forward_work(queries), self._dense_loss_work(queries)), keys)

    def return_work(self) -> int:
        """Count the bytes of the keys' gradient while it is sent back: as computed, packed, received and unpacked."""
        return self.itemsize * self.sizes.keys * 2 * (self.fetch.held + round(self.fetch.backward))

    def sent(self, *, between_machines: bool) -> float:
        """Count the bytes of keys and of their gradients that a rank sends in a micro-batch."""
        rows = self.fetch.sent(between_machines=between_machines)
        return self.itemsize * (
            self.sizes.keys * self._key_rows(*rows) + self.sizes.index_dim * self._index_rows(*rows)
        )

    def operations(self) -> float:
        """Count attention's floating-point operations per token, averaged over a document."""
        key, value = self._multiplied_widths()
        again = self.job.checkpointed and not self.spares_second_forward
        backward = 3 * key + 2 * value + again * (key + value)
        return 2 * self._attended_keys() * (key + value + self.job.stage.trains_model * backward)

    def indexer_operations(self) -> float:
        """Count the operations per token of selection and the indexer loss, without the projections."""
        score = 2 * self.sizes.index_heads * self.sizes.index_dim
        selection = self.selects * score * self._scored_keys()
        # The loss needs the scores and two gradients. The dense one also needs their statistics, and the logits.
        loss = 3 * score + (0 if self.selects else score + 2 * self.sizes.query)
        if self.selects and self.sizes.sinks:  # the kernel's target leaves the sinks out, so the loss makes its own
            loss += 2 * self._multiplied_widths()[0]
        return self.owns_indexer * (selection + self.job.stage.trains_indexers * loss * self._loss_keys())

    def _dense_forward_work(self, queries: int) -> float:
        return queries * sum(self.results_per_token())

    def _dense_loss_work(self, queries: int) -> float:
        """Count the output, the index query's fp32 gradient (its running sum and one block's), and the scores."""
        sizes, scores = self.sizes, 4 * min(SCORE_SCRATCH, 2 * queries * self.fetch.held) * self.job.on_gpu
        return queries * (self.itemsize * sizes.output + 8 * sizes.index_heads * sizes.index_dim) + scores

    def _multiplied_widths(self) -> tuple[int, int]:
        """Return the widths of the key and the value in the kernels' matmuls, summed over the heads."""
        return self.sizes.query, self.sizes.output

    def _key_rows(self, forward: float, backward: float, *, refetched: bool = True) -> float:
        """Count the rows that attention's fetch sends in all. While only the indexers train, backward sends none."""
        again = self.job.checkpointed or (refetched and self.job.refetch_keys)
        return forward + self.job.stage.trains_model * (backward + forward * again)

    def _index_rows(self, forward: float, backward: float) -> float:
        """Count the rows that the indexer's fetch sends in all. A recomputed layer never repeats it."""
        return self.owns_indexer * (forward + backward if self.job.stage.trains_indexers else forward * self.selects)

    def _attended_keys(self) -> float:
        """Return the mean number of keys that a query attends to."""
        document = self.job.longest_document
        return self._capped_mean(self.sizes.topk if self.selects else document, document)

    def _scored_keys(self) -> float:
        """Return the mean number of keys that the indexer scores for a query."""
        return (self.job.longest_document + 1) / 2

    def _loss_keys(self) -> float:
        """Return the mean number of keys in a query's indexer loss."""
        return self._attended_keys()

    @staticmethod
    def _capped_mean(limit: int, keys: int) -> float:
        """Return the mean of `min(limit, n)` over `n` from 1 to `keys`."""
        limit = min(limit, keys)
        return limit - limit * (limit - 1) / 2 / max(1, keys)

    def _gradients(self, queries: int) -> int:
        """Count the gradients of the queries and the output. Sparse kernels let the latter replace the output."""
        return queries * self.itemsize * (self.sizes.query + self.sizes.output * (not self.selects))

    def _flash_work(self, queries: int, heads: int, key_heads: int) -> int:
        """Count what one call of FlashAttention's backward holds for so many heads, besides its inputs."""
        width = flash.kernel_width(self.sizes.query // self.sizes.heads, self.sizes.output // self.sizes.heads)
        queries, keys = (min(count, flash.keys_per_call(heads, width)) for count in (queries, self.fetch.held))
        # The query has a gradient, and its fp32 sums. The key and the value each have a copy and a gradient, which for
        # grouped heads is first written for every head.
        for_keys = self.itemsize * (4 * key_heads + 2 * heads * (heads > key_heads))
        # Where a rank's runs of queries share keys, the calls' gradients are added up in fp32.
        for_keys += 8 * key_heads * (self.job.cp > 1)
        # If such runs fit into one call, their keys and values are first gathered end to end.
        for_keys += 2 * self.itemsize * key_heads * (self.job.cp > 1 and keys == self.fetch.held)
        return width * (queries * heads * (self.itemsize + 4) + keys * for_keys)

    def _dense_scratch(self, queries: int) -> int:
        """Count Triton's scratch memory, which holds the logits' gradients for some of the queries."""
        values = queries * self.job.longest_document * self.sizes.heads
        return self.itemsize * min(DENSE_SCRATCH, values) * self.job.on_gpu

    def _sparse_scratch(self, queries: int, slots: int) -> int:
        """Count a GPU's scratch memory: per selected key, each head's probability and logit gradient, and one row."""
        values = queries * slots * (2 * self.sizes.heads + self.sizes.keys)
        return self.itemsize * min(SPARSE_SCRATCH, values) * self.job.on_gpu
