"""The cost of grouped-query attention."""

from typing_extensions import override

from longshard.kernels.internal import CALL_VALUES, MAX_MASKED_QUERIES

from .base import AttentionCost, Workspace


class GroupedCost(AttentionCost):
    """Ranks exchange the keys and values uncompressed."""

    @override
    def forward_work(self, queries: int) -> Workspace:
        scratch, keys = super().forward_work(queries)
        # The kernel joins the keys and values in one table, and each call of FlashAttention copies its part of that.
        copied = min(self.key_values, CALL_VALUES) if self.job.on_gpu else 0
        return Workspace(scratch, keys + self.itemsize * (self.key_values + copied))

    @override
    def backward_work(self, queries: int) -> Workspace:
        # It holds the keys in one table, and that table's gradient, which is in fp32 except in a GPU's dense kernel.
        gradient = self.itemsize if self.job.on_gpu and not self.selects else 4
        if self.selects and self._policy.chunk_tokens is None:
            gradient += 4  # a document's first queries attend densely, and add their gradient to a sum of its own
        return Workspace(self._scratch(queries), self.key_values * (self.itemsize + gradient))

    def _scratch(self, queries: int) -> int:
        sizes = self.sizes
        if not self.job.on_gpu:
            return 0
        if not self.selects:
            key_heads = sizes.heads * sizes.keys // (sizes.query + sizes.output)
            return self._flash_work(queries, sizes.heads, key_heads, self.fetch.held)
        # Short documents take Triton's dense kernels, which sum the query's gradient in fp32, and under a mask also
        # compute the output and its residual again.
        masked = min(queries, MAX_MASKED_QUERIES) * (4 * sizes.query + 2 * self.itemsize * sizes.output)
        return max(self._dense_scratch(queries) + masked, self._sparse_scratch(queries, sizes.topk))
