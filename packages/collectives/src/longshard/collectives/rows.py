"""Pack several tensors of any dtypes into one buffer, with a row of bytes per token, for a single collective."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def torch_collective(name: str, old_name: str) -> Callable[..., dist.Work | None]:
    """Return `dist.<name>`, or `dist.<old_name>` before torch 2.13. That release warns about the old names."""
    collective: Callable[..., dist.Work | None] = getattr(dist, name if hasattr(dist, name) else old_name)
    return collective


def gather_rows(outgoing: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, dist.Work | None]:
    """Launch an all-gather of equally many rows from each rank, and return the output and the work."""
    if group.size() == 1:
        return outgoing, None
    rows = outgoing.new_empty(group.size() * len(outgoing), outgoing.shape[1])
    return rows, torch_collective("all_gather_single", "all_gather_into_tensor")(
        rows, outgoing, group=group, async_op=True
    )


def exchange_rows(
    outgoing: Tensor, sent: Sequence[int], received: Sequence[int], group: dist.ProcessGroup, out: Tensor | None = None
) -> tuple[Tensor, dist.Work | None]:
    """Launch an all-to-all with these numbers of rows for and from each rank, and return the output and the work."""
    if group.size() == 1:
        return outgoing, None
    rows = outgoing.new_empty(sum(received), outgoing.shape[1]) if out is None else out
    return rows, dist.all_to_all_single(rows, outgoing, list(received), list(sent), group=group, async_op=True)


class RowFormat:
    """Says where each tensor's values for a token lie in that token's row.

    Copies use the widest integer type that divides every tensor's bytes in a row, because a device copies single bytes
    at a fraction of its bandwidth.

    Args:
        tensors: Tensors with the shapes and dtypes to pack.
        dim: The dimension of their tokens.
    """

    def __init__(self, tensors: Sequence[Tensor], dim: int) -> None:
        self._dim = dim
        self._fields = [(t.movedim(dim, 0).shape[1:], t.dtype) for t in tensors]
        widths = [math.prod(shape) * dtype.itemsize for shape, dtype in self._fields]
        self._word = _WORDS[math.gcd(8, *widths)]
        self._widths = [width // self._word.itemsize for width in widths]

    def pack(self, tensors: Sequence[Tensor], rows: int, *, order: Tensor | None = None) -> Tensor:
        """Return a new uint8 `[rows, width]` with the tokens in `order`. Spare rows are zero.

        It always copies, because a write to a tensor after an asynchronous launch would change what is sent.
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

    def scatter(self, tensors: Sequence[Tensor], rows: int, indices: Tensor) -> Tensor:
        """Like `pack`, but put each token in the row that `indices` gives it."""
        packed = tensors[0].new_zeros(rows, sum(self._widths), dtype=self._word)
        for tokens, columns in zip(self._as_words(tensors), packed.split(self._widths, 1), strict=True):
            columns.index_copy_(0, indices, tokens)
        return self._as_bytes(packed)

    def unpack(self, packed: Tensor, *, order: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return the tensors in `packed`, with the rows in `order`. Without one, a single tensor may be a view."""
        return tuple(field.movedim(0, self._dim).contiguous() for field in self.fields(packed, order=order))

    def fields(self, packed: Tensor, *, order: Tensor | None = None) -> Iterator[Tensor]:
        """Like `unpack`, but yield one tensor at a time, with the rows in dimension 0."""
        words = _reinterpret(packed, self._word).view(len(packed), sum(self._widths))
        for (shape, dtype), columns in zip(self._fields, words.split(self._widths, 1), strict=True):
            if order is not None:
                values = columns.index_select(0, order)
            else:
                values = columns if len(self._fields) == 1 else columns.clone(memory_format=torch.contiguous_format)
            yield _reinterpret(values, dtype).view(len(values), *shape)

    def _as_words(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        for tensor, width in zip(tensors, self._widths, strict=True):
            yield _reinterpret(tensor.movedim(self._dim, 0), self._word).view(tensor.shape[self._dim], width)

    def _as_bytes(self, packed: Tensor) -> Tensor:
        """View the rows as uint8, which every backend accepts."""
        return _reinterpret(packed, torch.uint8).view(len(packed), packed.shape[1] * self._word.itemsize)


def _reinterpret(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor.contiguous()
    if tensor.storage_offset() * tensor.element_size() % dtype.itemsize:
        tensor = tensor.clone()
    # `view(dtype)` wants a last stride of 1, which a contiguous tensor with under two elements need not have.
    return tensor.as_strided((tensor.numel(),), (1,)).view(dtype)
