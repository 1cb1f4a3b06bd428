"""Keep nothing of the whole sequence's size between a layer's forward and its backward."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from longshard.collectives import Pending, in_backward, start_gather, sum_to_shard
from longshard.dtensor import SequenceLayout


class _Keys:
    """One layer's shards, and once backward draws near, their second gather."""

    def __init__(self, shards: Sequence[Tensor], layout: SequenceLayout, earlier: "_Keys | None") -> None:
        self._shards, self._layout, self._earlier = [shard.detach() for shard in shards], layout, earlier
        self._pending: Pending | None = None

    def start(self) -> Pending:
        if self._pending is None:
            self._pending = start_gather(self._shards, self._layout)
        return self._pending

    def fetch(self, number: int, shape: torch.Size) -> Tensor:
        whole = self.start().wait()[number]
        if self._earlier is not None:
            self._earlier.start()  # travels during this layer's backward
        return whole.view(shape)


class Refetcher:
    """Of one call of the model. Its layers' saved tensors own the keys, which so go when a layer's backward ends."""

    def __init__(self, layout: SequenceLayout, enabled: bool) -> None:
        self._layout, self._enabled = layout, enabled and layout.mesh.size() > 1
        self._last: _Keys | None = None

    @property
    def active(self) -> bool:
        """Not in a checkpointed layer, which keeps no keys anyway, and must save the same in both its runs."""
        if not self._enabled or not torch.is_grad_enabled() or in_backward():
            return False
        return torch._C._autograd._top_saved_tensors_default_hooks(False) is None

    def dropping(self, shards: Sequence[Tensor], gather: Pending) -> AbstractContextManager[object]:
        """A block in which autograd saves the shards in place of what was gathered from them."""
        if not self.active:
            return nullcontext()
        places = {whole.data_ptr(): number for number, whole in enumerate(gather.wait()) if whole.numel()}
        keys = _Keys(shards, self._layout, self._last)

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            if (number := places.get(tensor.data_ptr())) is None:
                return partial(Tensor.detach, tensor.detach())
            self._last = keys
            return partial(keys.fetch, number, tensor.shape)

        return saved_tensors_hooks(pack, lambda fetch: fetch())

    def begin_backward(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            last.start()


def with_sharded_key_gradient(
    loss_of: Callable[[Tensor, Tensor, Tensor], Tensor],
    index: tuple[Tensor, Tensor, Tensor],
    own_key: Tensor,
    layout: SequenceLayout,
) -> Tensor:
    """An indexer loss keeps its gradient for every gathered key. This one exchanges it at once, and keeps a shard."""
    if not any(tensor.requires_grad for tensor in index):
        return loss_of(*index)
    query, key, weights = (tensor.detach().requires_grad_() for tensor in index)
    loss = loss_of(query, key, weights)
    d_query, d_key, d_weights = torch.autograd.grad(loss, (query, key, weights))
    pairs = ((index[0], d_query), (own_key, sum_to_shard(d_key, layout)), (index[2], d_weights))
    linear = torch.stack([(tensor * gradient).sum(dtype=loss.dtype) for tensor, gradient in pairs]).sum()
    return loss.detach() + (linear - linear.detach())
