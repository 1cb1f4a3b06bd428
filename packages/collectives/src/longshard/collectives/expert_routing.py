"""Where a layer's tokens go, and the pass that takes them there and back a chunk at a time.

While a rank computes a chunk, the one before returns and the next arrives.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn import functional
from torch.profiler import record_function

from .exchange import send_rows
from .expert_counts import Chunk, Counts, destinations, plan_chunks, read_counts
from .pending import Tensors, Transfer


class Copies:
    """A copy of a row for each of its keys, in the keys' order. Only the `count` lowest keys get one."""

    def __init__(self, keys: Tensor, count: int) -> None:
        rows, width = keys.shape
        ordered, slots = keys.flatten().sort(stable=True)
        self.keys, self.slots = ordered[:count], slots[:count]
        self.sources = self.slots // width
        sources, self._by_source = self.sources.sort(stable=True)
        self._starts = torch.searchsorted(sources, torch.arange(rows, device=keys.device))

    def sum(self, copies: Tensor) -> Tensor:
        """Add up the copies of each row, in fp32 or wider."""
        # Not `index_add_`, which on a GPU sums in the copies' dtype, and in no fixed order.
        return functional.embedding_bag(self._by_source, copies, self._starts, mode="sum") if len(copies) else copies


class Graph(NamedTuple):
    """The experts' autograd graph for one chunk."""

    pairs: Copies
    tokens: Tensor
    weights: Tensor
    output: GradientEdge


class Routing:
    """Where one layer's tokens go in one call of the model. A recomputation can use it again."""

    def __init__(
        self, chosen: Tensor, own_experts: int, hidden: int, group: dist.ProcessGroup, flags: Sequence[bool] = ()
    ) -> None:
        """The tokens are `hidden` wide. The other arguments are those of `read_counts`."""
        self.chosen = chosen.int()
        self.own_experts = own_experts
        self.hidden = hidden
        self.group = group
        self._flags = flags
        self.graphs: dict[int, Graph | None] = {}
        """By chunk, until backward takes them. `None` if this rank got no tokens."""

    @cached_property
    def counts(self) -> Counts:
        """All ranks must first read this, or `chunks`, together."""
        with record_function("longshard::experts.count"):
            return read_counts(self.chosen, self.own_experts, self.group, self._flags)

    @cached_property
    def chunks(self) -> list[Chunk]:
        return plan_chunks(self.counts, self.chosen, self.own_experts, self.hidden, self.group.size())

    def rows(self, chunk: Chunk) -> Copies:
        """A chunk's tokens, once for each rank that they go to."""
        return Copies(destinations(self.chosen[chunk.tokens], self.own_experts, self.group.size()), sum(chunk.sent))

    def pairs(self, chunk: Chunk, chosen: Tensor) -> Copies:
        """The rows that have arrived, once for each of their experts on this rank."""
        experts = chosen - self.group.rank() * self.own_experts
        return Copies(experts.masked_fill_(experts < 0, self.own_experts), sum(chunk.pairs))


class Pipeline:
    """One pass over the chunks: each goes to its experts' ranks, and what they make of it returns."""

    def __init__(self, routing: Routing, tensors_of: Callable[[int], Sequence[Tensor]]) -> None:
        """Sends the first chunk. `tensors_of` names the tensors, of all tokens, whose rows a chunk takes."""
        self._routing, self._tensors_of = routing, tensors_of
        self._returning: tuple[Chunk, Copies, Transfer] | None = None
        self._next = [self._send(0)]

    def run(self, work: Callable[[int, Tensors], Sequence[Tensor]], results: Sequence[Tensor]) -> None:
        """Sum what `work` makes of each chunk's rows into `results`. The last chunk's part arrives in `finish`."""
        chunks, self._results = self._routing.chunks, results
        for number, chunk in enumerate(chunks):
            rows, transfer = self._next.pop()
            arrived = _wait(transfer)
            # Only now, or on gloo the two would share the link, and this chunk would be late.
            if number + 1 < len(chunks):
                self._next.append(self._send(number + 1))
            made = work(number, arrived)
            del arrived, transfer
            returning = (chunk, rows, self._start(made, chunk.received, chunk.sent)) if results else None
            del made
            self.finish()
            self._returning = returning

    def finish(self) -> Sequence[Tensor]:
        """Wait for the chunk that is on its way back, and return the results."""
        if self._returning is not None:
            (chunk, rows, transfer), self._returning = self._returning, None
            for result, returned in zip(self._results, _wait(transfer), strict=True):
                result[chunk.tokens] = rows.sum(returned)
        return self._results

    def _send(self, number: int) -> tuple[Copies, Transfer]:
        chunk = self._routing.chunks[number]
        rows, tensors = self._routing.rows(chunk), [tensor[chunk.tokens] for tensor in self._tensors_of(number)]
        return rows, self._start(tensors, chunk.sent, chunk.received, rows.sources)

    def _start(
        self, tensors: Sequence[Tensor], sent: list[int], received: list[int], order: Tensor | None = None
    ) -> Transfer:
        with record_function("longshard::experts.start"):
            return send_rows(tensors, sent, received, self._routing.group, order)


def _wait(transfer: Transfer) -> Tensors:
    with record_function("longshard::experts.wait"):
        return transfer.result()
