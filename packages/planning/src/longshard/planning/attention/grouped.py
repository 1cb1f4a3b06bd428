"""Attention with grouped queries."""

from longshard.kernels.short_documents import MOST_QUERIES

from .base import Attention, Work


class Grouped(Attention):
    """Keys and values travel as they are used."""

    def kept_a_token(self) -> int:
        # A norm keeps its input. RoPE follows it, and keeps none.
        return self.itemsize * (self.sizes.query + sum(self.sizes.norms)) + sum(self.results_a_token())

    def backward_work(self, queries: int) -> Work:
        # The keys in one table, and its gradient. Only a GPU's dense kernel does not sum all of that in fp32.
        gradient = self.itemsize if self.job.on_gpu and not self.selects else 4
        return Work(self._gradients(queries) + self._scratch(queries), self.key_values * (self.itemsize + gradient))

    def _scratch(self, queries: int) -> int:
        if not self.job.on_gpu:
            return 0
        # The dense kernels, which short documents take in every stage, sum the query's gradient in fp32.
        sizes, dense = self.sizes, self._dense_scratch(queries)
        if not self.selects:
            return dense + queries * 4 * sizes.query
        # Under a mask they also compute the output and its residual again.
        masked = min(queries, MOST_QUERIES) * (4 * sizes.query + 2 * self.itemsize * sizes.output)
        return max(dense + masked, self._sparse_scratch(queries, sizes.topk))
