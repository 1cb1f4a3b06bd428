"""The keys of a layer that works in chunks: each chunk makes its own tokens', and they travel together."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from longshard.kernels.backend import wide_dtype

from .pooling import CompressorSteps, with_pooling
from .recomputing import GradientSums
from .refetch import own_graph
from .steps import AttentionSteps
from .visible import Arriving, VisibleKeys


class ChunkKeys:
    """Attention's keys, or the indexer's: their fetch, and their gradients' way back to the chunks.

    Args:
        differentiable: Whether to record the graphs that `gradients` needs.
    """

    pending: Arriving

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
            own = [torch.cat([part.detach() for part in kind], 1) for kind in parts]
            if torch.is_grad_enabled():
                self._parts += parts
                self._own += [each.requires_grad_() for each in own]
        return own

    def parts(self) -> list[Tensor]:
        """The chunks' tensors whose graphs `gradients` will hand out."""
        return [part for kind in self._parts for part in kind]

    def seen(self, runs: Sequence[slice]) -> list[Tensor]:
        """These rows of the fetched tensors, each as a leaf."""
        cuts = ([fetched.detach()[:, run] for run in runs] for fetched in self.pending.wait())
        return [(torch.cat(cut, 1) if cut[1:] else cut[0]).requires_grad_() for cut in cuts]

    def add_gradients(self, runs: Sequence[slice], gradients: Sequence[Tensor | None]) -> None:
        """Add up the gradients of what `seen` returned."""
        self._sums = self._sums or [torch.zeros_like(each, dtype=wide_dtype(each)) for each in self.pending.wait()]
        for total, gradient in zip(self._sums, gradients, strict=True):
            if gradient is not None:
                for run, part in zip(runs, gradient.split([run.stop - run.start for run in runs], 1), strict=True):
                    total[:, run] += part

    def gradients(self, sums: GradientSums) -> Iterator[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        """For each chunk, the tensors that it made, and their gradients summed over the ranks.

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
    """Begin to fetch the keys of all chunks' `steps`, and the indexer's if they are asked for."""
    joined = with_pooling(cast(AttentionSteps, _Joined(steps, keys, index_keys)), visible)
    if index_keys is not None:
        with index_keys.graph():
            index_keys.pending = visible.start([joined.index_key()])
    with keys.graph():
        keys.pending = visible.start_keys(joined.keys())


class _Joined:
    """The key-side steps of all chunks, as those of one call. A group of tokens may span two chunks."""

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
