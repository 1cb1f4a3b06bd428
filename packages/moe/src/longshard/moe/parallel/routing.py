"""The routing of a layer's tokens, and the pipeline that sends them to their experts and back in chunks.

While a rank computes one chunk, the previous chunk's results return and the next chunk's tokens arrive.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.profiler import record_function

from longshard.collectives.internal import Tensors, Transfer, send_rows

from ..permutation import RowPermutation
from .counts import Chunk, Counts, destinations, plan_chunks, read_counts


class ChunkGraph(NamedTuple):
    """The experts' autograd graph for one chunk."""

    pairs: RowPermutation
    tokens: Tensor
    weights: Tensor
    output: GradientEdge


class Routing:
    """Says where one layer's tokens go in one call of the model. A recomputation of the layer can reuse it.

    Args:
        chosen: `[tokens, k]`: the experts of this rank's tokens.
        own_experts: The number of experts on each rank.
        hidden: The width of a token.
        group: The expert-parallel ranks.
        flags: Booleans that `counts.any_flags` combines over the ranks.
    """

    def __init__(
        self, chosen: Tensor, own_experts: int, hidden: int, group: dist.ProcessGroup, flags: Sequence[bool] = ()
    ) -> None:
        self.chosen = chosen.int()
        self.own_experts = own_experts
        self.hidden = hidden
        self.group = group
        self._flags = flags
        self.graphs: dict[int, ChunkGraph | None] = {}
        """The graphs that are kept for backward, by chunk. An entry is `None` if this rank received no tokens."""

    @cached_property
    def counts(self) -> Counts:
        """The counts of all ranks. The first read of this or of `chunks` is a collective."""
        with record_function("longshard::experts.count"):
            return read_counts(self.chosen, self.own_experts, self.group, self._flags)

    @cached_property
    def chunks(self) -> list[Chunk]:
        """The chunks, in order. Every rank has equally many."""
        return plan_chunks(self.counts, self.chosen, self.own_experts, self.hidden, self.group.size())

    def rows(self, chunk: Chunk) -> RowPermutation:
        """Return the permutation that repeats a chunk's tokens once for each rank that they go to."""
        return RowPermutation(
            destinations(self.chosen[chunk.tokens], self.own_experts, self.group.size()), sum(chunk.sent)
        )

    def pairs(self, chunk: Chunk, chosen: Tensor) -> RowPermutation:
        """Return the permutation that repeats the received rows once for each of their experts on this rank."""
        experts = chosen - self.group.rank() * self.own_experts
        return RowPermutation(experts.masked_fill_(experts < 0, self.own_experts), sum(chunk.pairs))


class Pipeline:
    """One pass over the chunks. Each is sent to its experts' ranks, and their results are sent back.

    The constructor starts to send the first chunk.

    Args:
        routing: Where the tokens go.
        tensors_of: Given a chunk's number, it returns the tensors `[tokens, ...]` from which that chunk's rows are
            sent.
    """

    def __init__(self, routing: Routing, tensors_of: Callable[[int], Sequence[Tensor]]) -> None:
        self._routing, self._tensors_of = routing, tensors_of
        self._returning: tuple[Chunk, RowPermutation, Transfer] | None = None
        self._incoming = [self._send(0)]

    def run(self, work: Callable[[int, Tensors], Sequence[Tensor]], results: Sequence[Tensor]) -> None:
        """Call `work` on each chunk's rows, and sum its outputs into `results`. `finish` adds the last chunk's."""
        chunks, self._results = self._routing.chunks, results
        for number, chunk in enumerate(chunks):
            rows, transfer = self._incoming.pop()
            arrived = _wait(transfer)
            # The next transfer starts only now. On gloo the two would share the link, and delay this chunk.
            if number + 1 < len(chunks):
                self._incoming.append(self._send(number + 1))
            outputs = work(number, arrived)
            del arrived, transfer
            returning = (chunk, rows, self._start(outputs, chunk.received, chunk.sent)) if results else None
            del outputs
            self.finish()
            self._returning = returning

    def finish(self) -> Sequence[Tensor]:
        """Wait for the chunk that is on its way back, and return the results."""
        if self._returning is not None:
            (chunk, rows, transfer), self._returning = self._returning, None
            for result, returned in zip(self._results, _wait(transfer), strict=True):
                result[chunk.tokens] = rows.sum(returned)
        return self._results

    def _send(self, number: int) -> tuple[RowPermutation, Transfer]:
        chunk = self._routing.chunks[number]
        rows, tensors = self._routing.rows(chunk), [tensor[chunk.tokens] for tensor in self._tensors_of(number)]
        return rows, self._start(tensors, chunk.sent, chunk.received, rows.source_rows)

    def _start(
        self, tensors: Sequence[Tensor], sent: list[int], received: list[int], order: Tensor | None = None
    ) -> Transfer:
        with record_function("longshard::experts.start"):
            return send_rows(tensors, sent, received, self._routing.group, order)


def _wait(transfer: Transfer) -> Tensors:
    with record_function("longshard::experts.wait"):
        return transfer.result()
