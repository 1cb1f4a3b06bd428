"""Free a layer's fetched keys after forward, and fetch them again for backward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks

from longshard.collectives import in_backward
from longshard.context_parallel.internal import saved_tensors_pack_hook
from longshard.dtensor import SequenceLayout

from ..layers.recomputing import own_graph
from .queries import IndexOperands, SoftmaxStats
from .visible import Fetch, PendingKeys, VisibleKeys


class _SavedShards:
    """One layer's key shards, and their second fetch once backward has started it."""

    def __init__(self, shards: Sequence[Tensor], visible: VisibleKeys, previous_layer: "_SavedShards | None") -> None:
        self._shards = [shard.detach() for shard in shards]
        self._visible = visible
        self._previous_layer = previous_layer
        self._pending: PendingKeys | None = None

    def start(self) -> PendingKeys:
        if self._pending is None:
            self._pending = self._visible.start_keys(self._shards)
        return self._pending

    def fetch(self, number: int, shape: torch.Size, strides: tuple[int, ...], offset: int) -> Tensor:
        """Return the view of the fetched tensor `number` that a kernel had saved."""
        keys = self.start().wait()[number]
        if self._previous_layer is not None:
            self._previous_layer.start()  # this overlaps with the current layer's backward
        return keys.as_strided(shape, strides, offset)


class _NeedsKeys(torch.autograd.Function):
    """Makes every rank join the second fetch. Depending on its data, a rank's kernel may save a copy or nothing."""

    @staticmethod
    def forward(ctx: FunctionCtx, heads: Tensor, keys: Tensor) -> Tensor:
        ctx.save_for_backward(keys)
        return heads.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors  # unpacking the saved tensors runs the fetch
        return gradient, None


class Refetcher:
    """Makes the layers of one forward pass save their key shards for backward, in place of the fetched keys.

    Each layer's keys are fetched again while the layer after it runs its backward, and are freed when its own ends.

    Args:
        layout: The layout of the forward pass.
    """

    def __init__(self, layout: SequenceLayout) -> None:
        self.layout = layout
        self._last_layer: _SavedShards | None = None

    @property
    def active(self) -> bool:
        """Whether refetching applies now. It does not on one rank, without gradients, or in a checkpointed layer.

        A checkpointed layer keeps no keys anyway, and must save the same tensors in both of its runs.
        """
        if self.layout.mesh.size() == 1 or not torch.is_grad_enabled() or in_backward():
            return False
        return saved_tensors_pack_hook() is None

    def saving_shards(
        self, attend: Callable[[], tuple[Tensor, SoftmaxStats]], fetch: Fetch, fetched: Sequence[Tensor]
    ) -> tuple[Tensor, SoftmaxStats]:
        """Run attention, and have autograd save the key shards in place of the fetched keys.

        Args:
            attend: Runs attention on `fetched`.
            fetch: The layer's fetch, which has this rank's shards.
            fetched: Its result, each `[B, T, ...]`.

        Returns:
            The result of `attend()`.
        """
        # Tensors are matched by storage, since an empty tensor has no address, and a view may have another.
        numbers = {id(keys.untyped_storage()): number for number, keys in enumerate(fetched)}
        assert fetch.visible is not None
        saved = _SavedShards(fetch.own_keys, fetch.visible, self._last_layer)

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            if (number := numbers.get(id(tensor.untyped_storage()))) is None:
                return partial(Tensor.detach, tensor.detach())
            self._last_layer = saved
            return partial(saved.fetch, number, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

        with saved_tensors_hooks(pack, lambda unpack: unpack()):
            heads, stats = attend()
            return _NeedsKeys.apply(heads, fetched[0].detach()), stats  # type: ignore[no-untyped-call]

    def begin_backward(self) -> None:
        """Start the last layer's fetch early. Call this just before backward."""
        last, self._last_layer = self._last_layer, None
        if last is not None:
            last.start()


def with_sharded_key_gradient(loss_of: Callable[[IndexOperands], Tensor], index: IndexOperands, fetch: Fetch) -> Tensor:
    """Return `loss_of(index)`, and keep for backward only this rank's shard of the index key's gradient.

    An indexer loss computes its gradients in forward, and would keep one for every fetched key.
    """
    if not any(tensor.requires_grad for tensor in index):
        return loss_of(index)
    loss, gradients = loss_and_gradients(loss_of, index, fetch)
    assert fetch.own_index_key is not None
    pairs = zip(index._replace(key=fetch.own_index_key), gradients, strict=True)
    linear = torch.stack([(tensor * gradient).sum(dtype=loss.dtype) for tensor, gradient in pairs]).sum()
    return loss + (linear - linear.detach())


def loss_and_gradients(
    loss_of: Callable[[IndexOperands], Tensor], index: IndexOperands, fetch: Fetch
) -> tuple[Tensor, IndexOperands]:
    """Return `loss_of(index)`, detached, and its gradients. The key's is summed over the ranks and sharded."""
    assert fetch.visible is not None
    with own_graph():
        leaves = IndexOperands(*(tensor.detach().requires_grad_() for tensor in index))
        loss = loss_of(leaves)
        d_query, d_key, d_weights = torch.autograd.grad(loss, leaves)
    return loss.detach(), IndexOperands(d_query, fetch.visible.sum_to_shard(d_key), d_weights)
