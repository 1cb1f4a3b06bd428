"""The cost of grouped-query attention to the blocks that each key head selects."""

from typing_extensions import override

from longshard.kernels.backend import SPARSE_SCRATCH

from .base import AttentionCost, Workspace

_TILE, _SEGMENT_ROWS = 128, 4096
"""On a GPU, a program takes up to so many keys of a block, and so many of the heads that read them."""


class BlockCost(AttentionCost):
    """A layer that selects. On a GPU, each block gives its queries partial results, which a second kernel adds up."""

    _keeps_residual = True

    @override
    def forward_work(self, queries: int) -> Workspace:
        return Workspace(self._forward_scratch(queries) + self._partials(queries, self.sizes.output), 0)

    @override
    def loss_work(self, queries: int) -> Workspace:
        # The target and the index query's partial gradients are in fp32.
        width = 2 * self.sizes.index_heads * (self._tile + self.sizes.index_dim)
        return Workspace(self._partials(queries, width), self.index_keys * (self.itemsize + 8) * self.sizes.index_dim)

    @override
    def backward_work(self, queries: int) -> Workspace:
        partials, key_heads = self._partials(queries, self.sizes.query), self.sizes.key_heads
        # Each program also writes its keys' fp32 gradient. There is one for each tile, and more where many read it.
        heads_at_once = max(1, SPARSE_SCRATCH * key_heads // (queries * self._slots * self.sizes.query))
        for_tiles = 4 * self.key_values * min(1, heads_at_once / key_heads) * self.job.on_gpu
        for_queries = partials * (1 + 8 * self._tile / (self.itemsize * _SEGMENT_ROWS))
        return Workspace(for_queries, self.key_values * (self.itemsize + 4) + for_tiles)

    @override
    def indexer_operations(self) -> float:
        """Count the operations per token of selection and the loss, which computes attention's logits again."""
        score = 2 * self.sizes.index_heads * self.sizes.index_dim
        loss = (4 * score + 2 * self.sizes.query) * self._loss_keys()
        return score * self._scored_keys() + self.job.stage.trains_indexers * loss

    @override
    def _attended_keys(self) -> float:
        # On average, a query sees half of its own block.
        return self._capped_mean(self.sizes.topk - self.sizes.block_size // 2, self.job.longest_document)

    @property
    def _tile(self) -> int:
        return min(self.sizes.block_size, _TILE)

    @property
    def _slots(self) -> int:
        """The tiles that a query reads for each key head."""
        return self.sizes.topk // self.sizes.block_size * -(-self.sizes.block_size // self._tile)

    def _partials(self, queries: int, width: int) -> int:
        """Count a GPU's partial results, which have `width` values for each query and tile."""
        return self.itemsize * min(SPARSE_SCRATCH, queries * self._slots * width) * self.job.on_gpu
