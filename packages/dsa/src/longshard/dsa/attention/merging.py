"""Merge attention over several sets of keys, and a sink, into one softmax."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

_CPU_VALUES, _ACCELERATOR_VALUES = 2**20, 2**26
"""The number of output values that are upcast at a time."""


class Merged(NamedTuple):
    """What `merge_attention` returns."""

    output: Tensor
    """The merged output, `[B, S, N, V]`."""
    lse: Tensor
    """`[B, S, N]`: the log-sum-exp over all keys and the sink, without a gradient."""

    def head_weights(self, lse: Tensor) -> Tensor:
        """Return the indexer loss's `head_weights` under the merged softmax, for the key set that has this `lse`."""
        return (lse.detach() - self.lse).softmax(-1)


def merge_attention(outputs: Sequence[Tensor], lses: Sequence[Tensor], sinks: Tensor) -> Merged:
    """Join the results of attention on disjoint sets of keys. Backward keeps `outputs`, and no copy of them.

    Args:
        outputs: Each set's output, `[B, S, N, V]`.
        lses: Each set's log-sum-exp, `[B, S, N]`, from `return_lse=True`.
        sinks: `[N]`: each head's logit for a key without a value.

    Returns:
        The output and the log-sum-exp of the one softmax.
    """
    logits = torch.stack([*lses, sinks.to(lses[0].dtype).expand_as(lses[0])])
    output = _WeightedSum.apply(logits.softmax(0)[:-1], *outputs)  # type: ignore[no-untyped-call]
    return Merged(output, logits.detach().logsumexp(0))


def token_pieces(heads: Tensor) -> list[slice]:
    """Split the tokens of `[B, S, N, V]` into slices, so that temporaries stay small and fit in a CPU's cache."""
    if torch.compiler.is_compiling():  # it fuses the temporaries away, and a loop would tie its graph to one length
        return [slice(None)]
    size = max(1, (_CPU_VALUES if heads.is_cpu else _ACCELERATOR_VALUES) // max(1, heads[:, :1].numel()))
    return [slice(first, first + size) for first in range(0, heads.shape[1], size)]


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, shares: Tensor, *outputs: Tensor) -> Tensor:
        ctx.save_for_backward(shares, *outputs)
        merged = torch.empty_like(outputs[0])
        for rows in token_pieces(merged):
            acc = outputs[0][:, rows] * shares[0, :, rows, :, None]
            for output, share in zip(outputs[1:], shares[1:], strict=True):
                acc.addcmul_(output[:, rows], share[:, rows, :, None])
            merged[:, rows] = acc
        return merged

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_merged: Tensor) -> tuple[Tensor, ...]:
        shares, *outputs = ctx.saved_tensors
        d_shares, d_outputs = torch.empty_like(shares), [torch.empty_like(output) for output in outputs]
        for rows in token_pieces(d_merged):
            upcast = d_merged[:, rows].to(shares.dtype)
            for number, output in enumerate(outputs):
                d_shares[number, :, rows] = (upcast * output[:, rows]).sum(-1)
                d_outputs[number][:, rows] = upcast * shares[number, :, rows, :, None]
        return d_shares, *d_outputs
