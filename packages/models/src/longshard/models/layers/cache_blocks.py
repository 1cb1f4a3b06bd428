"""Fuse a chain of elementwise operators on a CPU, by running it on blocks of tokens that fit in the cache.

On whole tensors, each operator would write fresh pages of memory, which takes longer than its arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

_BLOCK_VALUES = 2**17
_FEWEST_BLOCKS = 16
"""Smaller tensors are in a cache anyway."""

Chain = Callable[..., Sequence[Tensor]]


def in_cache_blocks(chain: Chain, per_token: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """Compute `chain(*per_token, *weights)`. On a CPU, only these inputs are saved, and backward runs the chain again.

    Args:
        chain: It treats each token separately, uses each input, and has no operator that autocast changes.
        per_token: Tensors that have the tokens in dimension 1, as the chain's results do.
        weights: The other tensors that may need a gradient.
    """
    first = per_token[0]
    if not first.is_cpu or torch.compiler.is_compiling() or first.numel() < _FEWEST_BLOCKS * _BLOCK_VALUES:
        return chain(*per_token, *weights)
    tokens = first.shape[1]
    size = max(1, _BLOCK_VALUES * torch.get_num_threads() * tokens // first.numel())
    blocks = [slice(start, start + size) for start in range(0, tokens, size)]
    return cast(Sequence[Tensor], _Fused.apply(chain, blocks, len(per_token), *per_token, *weights))  # type: ignore[no-untyped-call]


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    call: tuple[Chain, list[slice], int]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, chain: Chain, blocks: list[slice], count: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = chain, blocks, count
        ctx.save_for_backward(*inputs)
        outputs: list[Tensor] = []
        for rows in blocks:
            results = chain(*(each[:, rows] for each in inputs[:count]), *inputs[count:])
            outputs = outputs or [each.new_empty(*inputs[0].shape[:2], *each.shape[2:]) for each in results]
            for output, result in zip(outputs, results, strict=True):
                output[:, rows] = result
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (chain, blocks, count), inputs = ctx.call, ctx.saved_tensors
        gradients = {
            number: each.new_empty(each.shape) if number < count else torch.zeros_like(each, dtype=torch.float64)
            for number, each in enumerate(inputs)
            if ctx.needs_input_grad[3 + number]
        }
        for rows in blocks:
            leaves = [each.detach() for each in (*(each[:, rows] for each in inputs[:count]), *inputs[count:])]
            wanted = [leaves[number].requires_grad_() for number in gradients]
            with torch.enable_grad():
                found = torch.autograd.grad(chain(*leaves), wanted, [each[:, rows] for each in d_outputs])
            for (number, total), part in zip(gradients.items(), found, strict=True):
                if number < count:
                    total[:, rows] = part
                else:
                    total += part
        return None, None, None, *map(gradients.get, range(len(inputs)))
