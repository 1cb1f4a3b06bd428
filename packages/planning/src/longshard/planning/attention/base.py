"""The costs that all kinds of attention share. The defaults are for a layer with one key for each visible token."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from longshard.dsa.internal import selectable_keys
from longshard.kernels.backend import DENSE_SCRATCH, SCORE_SCRATCH, SPARSE_SCRATCH
from longshard.kernels.internal import flash

from ..job import Job, LayerInfo
from ..layouts import FetchRows, fetch_of


class Workspace(NamedTuple):
    """The bytes that are needed only while attention runs: those that scale with the queries, and with the keys."""

    queries: float
    keys: float


class AttentionCost(ABC):
    """The cost of one layer's attention on the most loaded rank. Sizes are in bytes, unless stated otherwise.

    The memory leaves out what is measured with the layer: the kernel's operands, its output, and their gradients.
    """

    _keeps_residual = False
    """Whether the sparse kernel saves its output's rounding error in half precision, as the dense one does."""

    def __init__(self, job: Job, layer: LayerInfo) -> None:
        self.job, self.sizes, self.itemsize, self.owns_indexer = job, job.sizes, job.itemsize, layer.owns_indexer
        self.selects, self._policy = job.selects(layer), job.policy(layer)
        self._visible = selectable_keys(layer.pattern, job.longest_document)
        """The most keys that a query sees. In a layer with entries, it counts only those."""
        self._pool_size = job.sizes.pool_size or 1

    @property
    def fetch(self) -> FetchRows:
        """The rows of keys that the layer fetches."""
        job = self.job
        return fetch_of(job.length, job.longest_document, job.cp, job.devices_per_machine, self._visible)

    @property
    def key_values(self) -> int:
        """The number of values in all fetched keys."""
        return self.fetch.held * self.sizes.keys

    @property
    def index_keys(self) -> int:
        """How many keys the indexer fetches."""
        return self.fetch.held // self._pool_size

    @property
    def kept_for_keys(self) -> int:
        """The bytes of the fetched keys."""
        return self.itemsize * self.key_values

    @property
    def spares_second_forward(self) -> bool:
        """Whether a checkpointed layer saves attention's results, and so does not compute them again."""
        return self._policy.keeps_kernel_results and self._policy.chunk_tokens is not None

    def kernel_queries(self, chunk: int) -> int:
        """Count the queries for which the kernel has saved tensors, while a chunk of so many is differentiated."""
        return chunk

    def results_per_token(self) -> list[int]:
        """List the bytes of the kernel's results for one query: the output, the row maximum and the row sum."""
        outputs = 2 if self.itemsize < 4 and (self._keeps_residual or not self.selects) else 1
        return [self.itemsize * self.sizes.output] * outputs + [4 * self.sizes.heads] * 2

    def saved_per_token(self) -> int:
        """Count the bytes that the kernel saves for one query's backward."""
        tokens_of_pools = 4 * self.sizes.topk * (self.selects and self._pool_size > 1)
        return sum(self.results_per_token()[1:]) + tokens_of_pools

    @abstractmethod
    def backward_work(self, queries: int) -> Workspace:
        """Estimate the workspace of backward for so many queries, besides the saved tensors and the fetched keys."""

    def forward_work(self, queries: int) -> Workspace:
        """Estimate the workspace of forward. It matters only in stage dense, which has no backward."""
        return Workspace(self._forward_scratch(queries), self._keys_in_warm_up())

    def loss_work(self, queries: int) -> Workspace:
        """Estimate the workspace of the indexer loss in stage dense."""
        return Workspace(self._loss_scratch(queries), self._keys_in_warm_up())

    def return_work(self) -> int:
        """Count the bytes of the keys' gradient while it is sent back: as computed, packed, received and unpacked."""
        width = self.sizes.keys if self.job.stage.trains_model else self.sizes.index_dim // self._pool_size
        return self.itemsize * width * 2 * (self.fetch.held + round(self.fetch.backward))

    def sent(self, *, between_machines: bool) -> float:
        """Count the bytes of keys and of their gradients that a rank sends in a micro-batch."""
        rows = self.fetch.sent(between_machines=between_machines)
        return self.itemsize * (
            self.sizes.keys * self._key_rows(*rows) + self.sizes.index_dim * self._index_rows(*rows) / self._pool_size
        )

    def operations(self) -> float:
        """Count attention's floating-point operations per token, averaged over a document."""
        key, value = self._multiplied_widths()
        again = self.job.checkpointed and not self.spares_second_forward
        backward = 3 * key + 2 * value + again * (key + value)
        return 2 * self._attended_keys() * (key + value + self.job.stage.trains_model * backward)

    def indexer_operations(self) -> float:
        """Count the operations per token of selection and the indexer loss, without the projections."""
        score = 2 * self.sizes.index_heads * self.sizes.index_dim / self._pool_size
        selection = self.selects * score * self._scored_keys()
        # The loss needs the scores and two gradients. The dense one also needs their statistics, and the logits.
        loss = 3 * score + (0 if self.selects else score + 2 * self.sizes.query)
        if self.selects and self.sizes.sinks:  # the kernel's target leaves the sinks out, so the loss makes its own
            loss += 2 * self._multiplied_widths()[0]
        return self.owns_indexer * (selection + self.job.stage.trains_indexers * loss * self._loss_keys())

    def _keys_in_warm_up(self) -> int:
        """Count the fetched keys, and the indexer's with three fp32 tensors for their gradient."""
        return self.kept_for_keys + self.index_keys * (self.itemsize + 12) * self.sizes.index_dim

    def _forward_scratch(self, queries: int) -> float:
        return queries * self.saved_per_token()

    def _loss_scratch(self, queries: int) -> float:
        """Count one block's fp32 gradient of the index query, and the scores."""
        scores = 4 * min(SCORE_SCRATCH, 2 * queries * self.fetch.held) * self.job.on_gpu
        return queries * 4 * self.sizes.index_heads * self.sizes.index_dim + scores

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
        return self._capped_mean(self.sizes.topk if self.selects else self._visible, self.job.longest_document)

    def _scored_keys(self) -> float:
        """Return the mean number of keys that the indexer scores for a query."""
        return self._capped_mean(self._visible, self.job.longest_document)

    def _loss_keys(self) -> float:
        """Return the mean number of keys in a query's indexer loss."""
        return self._attended_keys()

    @staticmethod
    def _capped_mean(limit: int, keys: int) -> float:
        """Return the mean of `min(limit, n)` over `n` from 1 to `keys`."""
        limit = min(limit, keys)
        return limit - limit * (limit - 1) / 2 / max(1, keys)

    def _flash_work(self, queries: int, heads: int, key_heads: int, given_keys: int) -> int:
        """Count what one call of FlashAttention's backward holds for so many heads and keys, besides its inputs."""
        width = flash.kernel_width(self.sizes.query // self.sizes.heads, self.sizes.output // self.sizes.heads)
        read = min(given_keys, queries + 2 * self._visible)  # a rank's queries form two runs
        queries, keys = (min(count, flash.keys_per_call(heads, width)) for count in (queries, read))
        # The query has a gradient, and its fp32 sums. The key and the value each have a copy and a gradient, which for
        # grouped heads is first written for every head.
        for_keys = self.itemsize * (4 * key_heads + 2 * heads * (heads > key_heads))
        # Where a rank's runs of queries share keys, the calls' gradients are added up in fp32.
        for_keys += 8 * key_heads * (self.job.cp > 1)
        # If such runs fit into one call, their keys and values are first gathered end to end.
        for_keys += 2 * self.itemsize * key_heads * (self.job.cp > 1 and keys == read)
        return width * (queries * heads * (self.itemsize + 4) + keys * for_keys)

    def _dense_scratch(self, queries: int) -> int:
        """Count Triton's scratch memory, which holds the logits' gradients for some of the queries."""
        values = queries * self._visible * self.sizes.heads
        return self.itemsize * min(DENSE_SCRATCH, values) * self.job.on_gpu

    def _sparse_scratch(self, queries: int, slots: int) -> int:
        """Count a GPU's scratch memory: per selected key, each head's probability and logit gradient, and one row."""
        values = queries * slots * (2 * self.sizes.heads + self.sizes.keys)
        return self.itemsize * min(SPARSE_SCRATCH, values) * self.job.on_gpu
