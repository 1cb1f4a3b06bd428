"""Several tensors of any dtypes in one buffer, a row of bytes per token, so that one collective carries them all."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def renamed(name: str, before: str) -> Callable[..., dist.Work | None]:
    """A collective that torch 2.13 renames, warning about the only name that older releases have."""
    collective: Callable[..., dist.Work | None] = getattr(dist, name if hasattr(dist, name) else before)
    return collective


def gather_rows(mine: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, dist.Work | None]:
    """Launch an all-gather of equally many rows."""
    if group.size() == 1:
        return mine, None
    rows = mine.new_empty(group.size() * len(mine), mine.shape[1])
    return rows, renamed("all_gather_single", "all_gather_into_tensor")(rows, mine, group=group, async_op=True)


def exchange_rows(
    mine: Tensor, sent: Sequence[int], received: Sequence[int], group: dist.ProcessGroup
) -> tuple[Tensor, dist.Work | None]:
    """Launch an all-to-all, with these numbers of rows for and from each rank."""
    if group.size() == 1:
        return mine, None
    rows = mine.new_empty(sum(received), mine.shape[1])
    return rows, dist.all_to_all_single(rows, mine, list(received), list(sent), group=group, async_op=True)


class RowFormat:
    """Where each tensor's values for a token lie in that token's row."""

    def __init__(self, tensors: Sequence[Tensor], dim: int) -> None:
        self._dim = dim
        self._fields = [(t.movedim(dim, 0).shape[1:], t.dtype) for t in tensors]
        self._widths = [math.prod(shape) * dtype.itemsize for shape, dtype in self._fields]

    def pack(self, tensors: Sequence[Tensor], rows: int, *, order: Tensor | None = None) -> Tensor:
        """A new uint8 `[rows, width]`, taking the tokens in `order`; spare rows are zero.

        Always a copy: a write to a tensor after an asynchronous launch would change what is sent.
        """
        packed = tensors[0].new_empty(rows, sum(self._widths), dtype=torch.uint8)
        for tensor, columns in zip(tensors, packed.split(self._widths, 1), strict=True):
            tokens = tensor.movedim(self._dim, 0)
            tokens = tokens.contiguous() if order is None else tokens.index_select(0, order)
            columns[: len(tokens)] = _reinterpret(tokens, torch.uint8).view(len(tokens), columns.shape[1])
            columns[len(tokens) :] = 0
        return packed

    def unpack(self, packed: Tensor, *, order: Tensor | None = None) -> tuple[Tensor, ...]:
        """The tensors in `packed`, each in its own memory, taking the rows in `order`."""
        tensors = []
        for (shape, dtype), columns in zip(self._fields, packed.split(self._widths, 1), strict=True):
            own = columns.clone(memory_format=torch.contiguous_format) if order is None else columns[order]
            tensors.append(_reinterpret(own, dtype).view(len(own), *shape).movedim(0, self._dim).contiguous())
        return tuple(tensors)


def _reinterpret(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # `view(dtype)` wants a last stride of 1, which a contiguous tensor with under two elements need not have.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(dtype)
