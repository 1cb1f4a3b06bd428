"""The cost of latent attention, which runs in absorbed form on top-k keys, and in expanded form on all keys."""

from typing_extensions import override

from longshard.kernels.internal import heads_per_piece, indices_for_dense_loss, queries_per_piece, values_per_piece

from .base import AttentionCost, Workspace


class LatentCost(AttentionCost):
    """Ranks exchange the latents, and the kernels work on a part of the queries or the keys at a time."""

    @property
    @override
    def spares_second_forward(self) -> bool:
        return super().spares_second_forward and not self._keeps_absorbed_output  # which is too large to save

    @override
    def saved_per_token(self) -> int:
        return super().saved_per_token() + (self.itemsize * self._absorbed if self._keeps_absorbed_output else 0)

    @override
    def backward_work(self, queries: int) -> Workspace:
        itemsize, on_cpu = self.itemsize, self.job.on_cpu
        if self.selects:
            # It holds one piece's absorbed query, its gradient and the output's, and the previous piece's gradient.
            piece = self._piece(queries)
            pieces = itemsize * self._absorbed * piece * (3 + (piece < queries) + on_cpu)
            keys = self.key_values * (itemsize * (1 + (piece < queries)) + 8)
            if self.job.on_npu:
                # Ascend's kernels recompute the output, and need their own copies of the inputs and outputs.
                pieces += 4 * itemsize * self._absorbed * piece
                keys += self.key_values * (3 * itemsize + 8)
            return Workspace(pieces + self._sparse_scratch(piece, self.sizes.topk), keys)
        # Over several blocks of keys, the expanded form sums the query's gradient in fp32.
        table, in_blocks = self._expanded_table(queries)
        sums = queries * self.sizes.query * (4 - itemsize + itemsize * on_cpu) * in_blocks
        heads = self._heads_per_piece(queries)
        keys = table * self.sizes.heads // (self.itemsize * heads * (self.sizes.query + self.sizes.output))
        kernel = self._flash_work(queries, heads, heads, keys) * self.job.on_gpu
        return Workspace(sums + 2 * table + kernel, self.key_values * (itemsize + 4))

    @override
    def _forward_scratch(self, queries: int) -> float:
        # Each piece of the heads has results of its own. Ascend's kernels also take copies of their operands.
        results, table = queries * sum(self.results_per_token()), self._expanded_table(queries)[0]
        share = self._heads_per_piece(queries) / self.sizes.heads
        copies = (table + share * queries * self.itemsize * self.sizes.query) * self.job.on_npu
        return super()._forward_scratch(queries) + results * share + table + copies

    @override
    def _loss_scratch(self, queries: int) -> float:
        work, sizes = super()._loss_scratch(queries), self.sizes
        if self.job.on_npu and (slots := indices_for_dense_loss(sizes.query // sizes.heads, self.job.longest_document)):
            # The sparse loss runs instead, on absorbed queries with every visible key selected.
            return work + 4 * queries * slots + 2 * self.itemsize * self._absorbed * self._piece(queries)
        return work + self._expanded_table(queries)[0]

    @override
    def _multiplied_widths(self) -> tuple[int, int]:
        return (self.sizes.heads * self.sizes.keys, self._absorbed) if self.selects else super()._multiplied_widths()

    @property
    def _absorbed(self) -> int:
        """The values in an absorbed query or output."""
        return self.sizes.heads * self.sizes.latent

    @property
    def _keeps_absorbed_output(self) -> bool:
        return self.selects and self.job.on_gpu

    def _piece(self, queries: int) -> int:
        """The queries that are absorbed at once."""
        return min(queries, queries_per_piece(self._absorbed, self.fetch.held, on_cpu=self.job.on_cpu))

    def _heads_per_piece(self, queries: int) -> int:
        """The heads whose keys are expanded at once."""
        width = (self.sizes.query + self.sizes.output) // self.sizes.heads
        return heads_per_piece(self.sizes.heads, queries, self.fetch.held, width, on_cpu=self.job.on_cpu)

    def _expanded_table(self, queries: int) -> tuple[int, bool]:
        """The bytes of one piece of expanded keys, and whether it is only a block of the keys."""
        sizes, most = self.sizes, values_per_piece(self.job.on_cpu)
        whole = self.fetch.held * (sizes.query + sizes.output) // sizes.heads * self._heads_per_piece(queries)
        return self.itemsize * min(whole, most), whole > most
