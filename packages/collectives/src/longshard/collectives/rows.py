"""Several tensors of any dtypes in one buffer, a row of bytes per token, so that one collective carries them all."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
    mine: Tensor, sent: Sequence[int], received: Sequence[int], group: dist.ProcessGroup, out: Tensor | None = None
) -> tuple[Tensor, dist.Work | None]:
    """Launch an all-to-all, with these numbers of rows for and from each rank."""
    if group.size() == 1:
        return mine, None
    rows = mine.new_empty(sum(received), mine.shape[1]) if out is None else out
    return rows, dist.all_to_all_single(rows, mine, list(received), list(sent), group=group, async_op=True)


class RowFormat:
    """Where each tensor's values for a token lie in that token's row.

    Copies go in the widest words that divide every tensor's bytes in a row. A device copies single bytes at a fraction
    of its bandwidth.
    """

    def __init__(self, tensors: Sequence[Tensor], dim: int) -> None:
        self._dim = dim
        self._fields = [(t.movedim(dim, 0).shape[1:], t.dtype) for t in tensors]
        widths = [math.prod(shape) * dtype.itemsize for shape, dtype in self._fields]
        self._word = _WORDS[math.gcd(8, *widths)]
        self._widths = [width // self._word.itemsize for width in widths]

    def pack(self, tensors: Sequence[Tensor], rows: int, *, order: Tensor | None = None) -> Tensor:
        """A new uint8 `[rows, width]`, taking the tokens in `order`; spare rows are zero.

        Always a copy: a write to a tensor after an asynchronous launch would change what is sent.
        """
        packed = tensors[0].new_empty(rows, sum(self._widths), dtype=self._word)
        filled = tensors[0].shape[self._dim] if order is None else len(order)
        for tokens, columns in zip(self._as_words(tensors), packed[:filled].split(self._widths, 1), strict=True):
            if order is None:
                columns.copy_(tokens)
            else:
                torch.index_select(tokens, 0, order, out=columns)
        if filled < rows:
            packed[filled:].zero_()
        return self._as_bytes(packed)

    def scatter(self, tensors: Sequence[Tensor], rows: int, places: Tensor) -> Tensor:
        """As `pack`, with each token in the row that `places` gives it."""
        packed = tensors[0].new_zeros(rows, sum(self._widths), dtype=self._word)
        for tokens, columns in zip(self._as_words(tensors), packed.split(self._widths, 1), strict=True):
            columns.index_copy_(0, places, tokens)
        return self._as_bytes(packed)

    def unpack(self, packed: Tensor, *, order: Tensor | None = None) -> tuple[Tensor, ...]:
        """The tensors in `packed`, taking the rows in `order`. Without an order, a lone tensor may be a view of it."""
        return tuple(field.movedim(0, self._dim).contiguous() for field in self.fields(packed, order=order))

    def fields(self, packed: Tensor, *, order: Tensor | None = None) -> Iterator[Tensor]:
        """As `unpack`, one at a time, and with the rows in dimension 0."""
        words = _reinterpret(packed, self._word).view(len(packed), sum(self._widths))
        for (shape, dtype), columns in zip(self._fields, words.split(self._widths, 1), strict=True):
            if order is not None:
                own = columns.index_select(0, order)
            else:
                own = columns if len(self._fields) == 1 else columns.clone(memory_format=torch.contiguous_format)
            yield _reinterpret(own, dtype).view(len(own), *shape)

    def _as_words(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        for tensor, width in zip(tensors, self._widths, strict=True):
            yield _reinterpret(tensor.movedim(self._dim, 0), self._word).view(tensor.shape[self._dim], width)

    def _as_bytes(self, packed: Tensor) -> Tensor:
        """Every backend takes uint8."""
        return _reinterpret(packed, torch.uint8).view(len(packed), packed.shape[1] * self._word.itemsize)


def _reinterpret(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor.contiguous()
    if tensor.storage_offset() * tensor.element_size() % dtype.itemsize:
        tensor = tensor.clone()
    # `view(dtype)` wants a last stride of 1, which a contiguous tensor with under two elements need not have.
    return tensor.as_strided((tensor.numel(),), (1,)).view(dtype)
