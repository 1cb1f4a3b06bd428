"""DeepSeek-V4's attention at its real widths, on a document's last queries."""

from typing import NamedTuple

import torch

from longshard import kernels
from longshard.dsa import IndexOperands, WindowedQueries

HEADS, WIDTH, WINDOW, INDEX_HEADS, INDEX_WIDTH, TOPK = 64, 512, 128, 64, 128, 512


class WindowedLayer(NamedTuple):
    queries: WindowedQueries
    table: torch.Tensor
    index: IndexOperands
    ranges: torch.Tensor

    @classmethod
    def of(cls, queries, tokens, rate, dtype, device="cpu", heads=HEADS):
        """Logits and scores are near 1. In every dtype the values are those of bf16."""
        generator, ends = torch.Generator().manual_seed(0), torch.arange(tokens - queries, tokens) + 1

        def draw(*shape, spread=1.0, dtype=dtype):
            if device == "meta":
                return torch.empty(shape, dtype=dtype, device=device, requires_grad=True)
            return (spread * torch.randn(shape, generator=generator)).bfloat16().to(device, dtype).requires_grad_()

        entries, recent = tokens // rate, torch.stack([(ends - WINDOW).clamp_min(0), ends])
        recent += entries + 1 - int(recent.min())
        ranges = torch.stack([0 * ends, ends // rate, *recent, 0 * ends + entries], 1).int()
        weights = draw(1, queries, INDEX_HEADS, spread=(INDEX_HEADS * INDEX_WIDTH) ** -0.5, dtype=torch.float32)
        index = IndexOperands(draw(1, queries, INDEX_HEADS, INDEX_WIDTH), draw(1, entries, 1, INDEX_WIDTH), weights)
        sinks = draw(heads, spread=4.0, dtype=torch.float32)
        windowed = WindowedQueries(draw(1, queries, heads, WIDTH), sinks, WIDTH**-0.5)
        return cls(windowed, draw(1, int(recent.max()), 1, WIDTH), index, ranges)

    def select(self):
        return kernels.lightning_indexer(*self.index, topk=TOPK, key_ranges=self.ranges[:, :2])

    def attend(self, indices, with_target=True):
        return self.queries.attend([self.table], indices, self.ranges, with_target, check_indices=False)

    def loss(self, indices, stats):
        return self.queries.indexer_loss([self.table], indices, self.ranges, stats, self.index, check_indices=False)

    def results(self, indices):
        """The output, the loss, and all gradients."""
        output, stats = self.attend(indices)
        loss = self.loss(indices, stats)
        return (
            output,
            loss,
            *torch.autograd.grad(output.float().sin().sum() + loss, [*self.queries[:2], self.table, *self.index]),
        )
