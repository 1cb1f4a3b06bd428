"""The keys of a layer that works in chunks. Each chunk computes its own tokens' keys, and one fetch carries all."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from longshard.kernels.backend import accumulation_dtype

from .pooling import CompressorSteps, with_pooling
from .recomputing import GradientSums
from .refetch import own_graph
from .steps import AttentionSteps
from .visible import PendingKeys, VisibleKeys


class ChunkKeys:
    """Holds the fetch of attention's or the indexer's keys, and routes their gradients back to the chunks.

    Args:
        differentiable: Whether to record the graphs that `gradients` needs.
    """

    pending: PendingKeys

    def __init__(self, *, differentiable: bool) -> None:
        self.graph = own_graph if differentiable else torch.no_grad
        self._parts: list[Sequence[Tensor]] = []
        """For each tensor of `_own`, its chunks' parts."""
        self._own: list[Tensor] = []
        self._sums: list[Tensor] = []

    def join(
        self, step: Callable[[CompressorSteps], Sequence[Tensor]], steps: Sequence[AttentionSteps]
    ) -> list[Tensor]:
        """Run a step for every chunk, and return its tensors for all tokens."""
        with self.graph():
            parts = list(zip(*(step(cast(CompressorSteps, each)) for each in steps), strict=True))
            own = [torch.cat([part.detach() for part in chunk_parts], 1) for chunk_parts in parts]
            if torch.is_grad_enabled():
                self._parts += parts
                self._own += [each.requires_grad_() for each in own]
        return own

    def parts(self) -> list[Tensor]:
        """Return the chunks' tensors that `gradients` will yield."""
        return [part for chunk_parts in self._parts for part in chunk_parts]

    def select_rows(self, runs: Sequence[slice]) -> list[Tensor]:
        """Return these rows of each fetched tensor, as autograd leaves."""
        selections = ([fetched.detach()[:, run] for run in runs] for fetched in self.pending.wait())
        return [
            (torch.cat(selection, 1) if selection[1:] else selection[0]).requires_grad_() for selection in selections
        ]

    def add_gradients(self, runs: Sequence[slice], gradients: Sequence[Tensor | None]) -> None:
        """Add up the gradients of what `select_rows` returned."""
        self._sums = self._sums or [
            torch.zeros_like(each, dtype=accumulation_dtype(each)) for each in self.pending.wait()
        ]
        for total, gradient in zip(self._sums, gradients, strict=True):
            if gradient is not None:
                for run, part in zip(runs, gradient.split([run.stop - run.start for run in runs], 1), strict=True):
                    total[:, run] += part

    def gradients(self, sums: GradientSums) -> Iterator[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        """Yield, for each chunk, the tensors that it computed, and their gradients summed over the ranks.

        The gradients of the parameters that pool entries go to `sums`.
        """
        with own_graph():
            summed = cast(Sequence[Tensor], sums.backward(self.pending.wait(), self._sums, self._own))
        parts, sizes = self._parts, [part.shape[1] for part in self._parts[0]]
        del self.pending, self._parts, self._own, self._sums
        by_chunk = zip(*(gradient.split(sizes, 1) for gradient in summed), strict=True)
        return zip(zip(*parts, strict=True), by_chunk, strict=True)


def start_keys(
    steps: Sequence[AttentionSteps], visible: VisibleKeys, keys: ChunkKeys, index_keys: ChunkKeys | None = None
) -> None:
    """Start to fetch the keys of all chunks' `steps`, and the indexer's keys if `index_keys` is given."""
    joined = with_pooling(cast(AttentionSteps, _JoinedSteps(steps, keys, index_keys)), visible)
    if index_keys is not None:
        with index_keys.graph():
            index_keys.pending = visible.start([joined.index_key()])
    with keys.graph():
        keys.pending = visible.start_keys(joined.keys())


class _JoinedSteps:
    """Presents the key-side steps of all chunks as those of one call, since a pooled group may span two chunks."""

    def __init__(self, steps: Sequence[AttentionSteps], keys: ChunkKeys, index_keys: ChunkKeys | None) -> None:
        self._steps, self._keys, self._index_keys = steps, keys, index_keys

    def index_key(self) -> Tensor:
        assert self._index_keys is not None
        return self._index_keys.join(lambda steps: [steps.index_key()], self._steps)[0]

    def entry_rows(self) -> Tensor:
        return self._keys.join(lambda steps: [steps.entry_rows()], self._steps)[0]

    def keys(self) -> Sequence[Tensor]:
        return self._keys.join(lambda steps: steps.keys(), self._steps)

    def pool(self, groups: Tensor, positions: Tensor) -> Tensor:
        return cast(CompressorSteps, self._steps[0]).pool(groups, positions)

    def pool_index(self, groups: Tensor, positions: Tensor) -> Tensor:
        return cast(CompressorSteps, self._steps[0]).pool_index(groups, positions)
