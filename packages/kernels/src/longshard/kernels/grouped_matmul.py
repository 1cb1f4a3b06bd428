"""The grouped matmul of experts, which multiplies each run of rows by its own matrix without making the host wait."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.nn import functional

from .backend import without_autocast
from .cpu_matmuls import matmul_dtype
from .packing import Packing
from .unpacking import unpacked

_UNPACKED_VALUES = 2**27
"""The most values of a packed weight that an accelerator upcasts at once, unless one matrix has more."""


class Groups(NamedTuple):
    """The runs of consecutive rows that share a matrix."""

    ends: Tensor
    """int32 `[groups]`, on the rows' device: where each run ends. The last entry is the number of rows."""
    sizes: Sequence[int] | None = None
    """The runs' lengths, if the host knows them. Without them, a device with no grouped kernel must read `ends`."""


@torch.compiler.disable  # type: ignore[untyped-decorator]
def grouped_linear(
    rows: Tensor, weight: Tensor, groups: Groups, *, packing: Packing | None = None, backward_only: bool = False
) -> Tensor:
    """Compute `rows @ weight[g].T` for the rows of each group `g`.

    Args:
        rows: `[rows, in]`, in the order of their groups.
        weight: `[groups, out, in]`, in the dtype of `rows`.
        groups: Which rows belong to which group. A group may be empty.
        packing: The layout of `weight`, if that is packed. Forward and backward each upcast it a few groups at a time.
        backward_only: Whether only the result's backward is wanted. Its values are then not computed.

    Returns:
        `[rows, out]`.
    """
    output: Tensor = _GroupedLinear.apply(rows, weight, groups, packing, backward_only)  # type: ignore[no-untyped-call]
    return output


def has_ascend_kernel(tensor: Tensor) -> bool:
    """Return whether `npu_grouped_matmul` takes this tensor. On Ascend, torch's own version makes the host wait."""
    return tensor.device.type == "npu" and tensor.itemsize == 2 and hasattr(torch.ops.npu, "npu_grouped_matmul")


def _has_cuda_kernel(left: Tensor, right: Tensor) -> bool:
    if left.device.type != "cuda" or left.dtype != torch.bfloat16:
        return False
    # The kernel needs rows that are multiples of 16 bytes.
    aligned = all(stride == 1 or stride % 8 == 0 for stride in (*left.stride(), *right.stride()))
    return aligned and right.shape[-1] % 8 == 0 and torch.cuda.get_device_capability(left.device)[0] in (9, 10)


def _matmul(left: Tensor, right: Tensor, groups: Groups) -> Tensor:
    """Compute `[rows, k] @ [groups, k, n] -> [rows, n]`, or `[m, rows] @ [rows, n] -> [groups, m, n]`."""
    sums_rows, count = right.ndim == 2, len(groups.ends)
    if count > 1 and has_ascend_kernel(left):
        outputs: list[Tensor] = torch.ops.npu.npu_grouped_matmul(
            [left], [right], group_list=groups.ends.long(), split_item=3, group_type=2 * sums_rows, group_list_type=0
        )
        return _zero_empty_groups(outputs[0], groups) if sums_rows else outputs[0]
    if count > 1 and _has_cuda_kernel(left, right):
        output = functional.grouped_mm(left, right, offs=groups.ends)
        return _zero_empty_groups(output, groups) if sums_rows else output

    sizes = _sizes(groups, len(right if sums_rows else left))
    if sums_rows:
        output = left.new_empty(count, len(left), right.shape[1])
        parts = zip(left.split(sizes, 1), right.split(sizes), output, strict=True)
    else:
        output = left.new_empty(len(left), right.shape[2])
        parts = zip(left.split(sizes), right, output.split(sizes), strict=True)
    for first, second, out in parts:
        _matmul_into(out, first, second)
    return output


def _matmul_into(output: Tensor, left: Tensor, right: Tensor) -> None:
    if not left.numel():
        output.zero_()
    elif (dtype := matmul_dtype(left)) == left.dtype:
        torch.mm(left, right, out=output)
    else:
        output.copy_(left.to(dtype) @ right.to(dtype))


def _sizes(groups: Groups, rows: int) -> list[int]:
    if len(groups.ends) == 1:
        return [rows]
    return list(groups.sizes or groups.ends.diff(prepend=groups.ends.new_zeros(1)).tolist())


def _matrices_at_once(packed: Tensor, packing: Packing) -> int:
    """On a CPU it is one, which is then still in the cache when its matmul begins."""
    return 1 if packed.is_cpu else max(1, _UNPACKED_VALUES // (packed.shape[1] * packing.columns))


def _by_weight(rows: Tensor, weight: Tensor, groups: Groups, packing: Packing | None, *, transposed: bool) -> Tensor:
    """Multiply each group's rows by its matrix, or by its transpose."""

    def matrices(span: slice) -> Tensor:
        values = weight[span] if packing is None else unpacked(weight[span], packing, rows.dtype)
        return values.mT if transposed else values

    if packing is None:
        return _matmul(rows, matrices(slice(None)), groups)
    if (step := _matrices_at_once(weight, packing)) >= len(weight):
        return _matmul(rows, matrices(slice(None)), groups)
    sizes = _sizes(groups, len(rows))
    starts, output = (
        [0, *accumulate(sizes)],
        rows.new_empty(len(rows), weight.shape[1] if transposed else packing.columns),
    )
    for first in range(0, len(weight), step):
        span = slice(first, min(first + step, len(weight)))
        if (own := slice(starts[span.start], starts[span.stop])).start == own.stop:
            continue
        if step == 1:
            _matmul_into(output[own], rows[own], matrices(span)[0])
        else:
            output[own] = _matmul(rows[own], matrices(span), Groups(groups.ends[span] - own.start, sizes[span]))
    return output


def _zero_empty_groups(sums: Tensor, groups: Groups) -> Tensor:
    """Write the sums over no rows, which torch's kernel is reported to leave unwritten on a B200 (pytorch#172439)."""
    if groups.sizes is None:
        is_empty = groups.ends.diff(prepend=groups.ends.new_zeros(1)) == 0
        return sums.masked_fill_(is_empty[:, None, None], 0)
    for group, size in enumerate(groups.sizes):
        if not size:
            sums[group].zero_()
    return sums


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor | None, Tensor | None, Tensor]
    needs_input_grad: tuple[bool, ...]
    sizes: Sequence[int] | None
    packing: Packing | None


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, rows: Tensor, weight: Tensor, groups: Groups, packing: Packing | None, backward_only: bool
    ) -> Tensor:
        for_rows, for_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(rows if for_weight else None, weight if for_rows else None, groups.ends)  # type: ignore[arg-type]
        ctx.sizes, ctx.packing = groups.sizes, packing
        if backward_only:
            return rows.new_empty_strided((len(rows), weight.shape[1]), (0, 0))
        with without_autocast(rows.device):
            return _by_weight(rows, weight, groups, packing, transposed=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, ends = ctx.saved_tensors
        d_output, groups = d_output.contiguous(), Groups(ends, ctx.sizes)
        with without_autocast(d_output.device):
            d_rows = None if weight is None else _by_weight(d_output, weight, groups, ctx.packing, transposed=False)
            d_weight = None if rows is None else _matmul(d_output.T, rows, groups)
        return d_rows, d_weight, None, None, None
