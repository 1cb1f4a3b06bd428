"""The gated delta rule as matmuls on chunks of tokens.

Within a chunk, let `G` be the running sum of the log decays, and `S` the state before the chunk. What each token
writes, `u`, depends on what the earlier ones wrote, so all of it comes from one triangular system:

    (I + beta * strictly_lower(K Kᵀ)) U = beta * (V - (K * exp G) S)
    O = (Q * exp G) S + lower(Q Kᵀ) U

Each product of tokens `i` and `j` in `K Kᵀ` and `Q Kᵀ` is weighted by `exp(G_i - G_j)`. Only `S` passes from chunk to
chunk. A *span* is as many chunks as are worked on at once. Backward recomputes it, so only its first state is saved.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from ..backend import DeltaInputs, accumulation_dtype, state_shape, without_autocast
from ..cpu_matmuls import fast_cpu_products
from ..ranges import to_device

CHUNK = 64
SPAN_VALUES = 2**22
"""The most values in one of a span's tensors."""


def delta_rule(
    inputs: DeltaInputs, initial: Tensor | None, lengths: Sequence[int], with_state: bool
) -> tuple[Tensor, Tensor | None]:
    """Pad each sequence to whole chunks with tokens that change nothing, and run the spans in turn."""
    value, counts = inputs.value, [-(-length // CHUNK) for length in lengths]
    bounds = [0, *accumulate(counts)]
    shifts = [CHUNK * chunk - token for chunk, token in zip(bounds[:-1], accumulate([0, *lengths[:-1]]), strict=True)]
    slots = torch.tensor(shifts, device="cpu").repeat_interleave(torch.tensor(lengths, device="cpu"))
    slots = to_device(slots + torch.arange(len(value), device="cpu"), value.device)

    heads, *widths = shape = state_shape(inputs)
    state = value.new_zeros(shape, dtype=accumulation_dtype(value))
    begins = dict(zip(bounds[:-1], [state] * len(lengths) if initial is None else initial.unbind(), strict=True))
    ends = set(bounds[1:] if with_state else ())
    size = max(1, SPAN_VALUES // (CHUNK * heads * max(CHUNK, *widths)))
    padded = (each.new_zeros(bounds[-1] * CHUNK, *each.shape[1:]).index_put_((slots,), each) for each in inputs)
    outputs, finals = [], []
    for number, span in enumerate(zip(*(each.split(size * CHUNK) for each in padded), strict=True)):
        chunks = range(number * size, (number + 1) * size)
        run = partial(_span, [(chunk in begins, chunk + 1 in ends) for chunk in chunks])
        fresh = [begins[chunk] for chunk in chunks if chunk in begins]
        output, state, *ended = _Recomputed.apply(run, *span, state, *fresh)  # type: ignore[no-untyped-call]
        outputs.append(output)
        finals += ended
    return torch.cat(outputs).index_select(0, slots), torch.stack(finals) if with_state else None


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    function: Callable[..., tuple[Tensor, ...]]


class _Recomputed(torch.autograd.Function):
    """A checkpoint whose backward, unlike that of torch's, is not downcast when it is called under autocast."""

    @staticmethod
    def forward(ctx: _Context, function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*tensors)
        with fast_cpu_products(tensors[0].device.type):
            return function(*tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [each.detach().requires_grad_() for each in ctx.saved_tensors]
        with torch.enable_grad(), without_autocast(device := leaves[0].device), fast_cpu_products(device.type):
            return None, *torch.autograd.grad(ctx.function(*leaves), leaves, gradients, allow_unused=True)


def _span(edges: list[tuple[bool, bool]], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Return a span's output, its last state, and the wanted states of the sequences that end in it.

    For each chunk, `edges` says whether a sequence begins with it, and whether the state after it is wanted. `tensors`
    are the five inputs, the state before the span, and the initial state of each sequence that begins in it.
    """
    inputs, (state, *fresh) = DeltaInputs(*tensors[:5]), tensors[5:]
    query, key, value, log_decay, beta = inputs.by_value_head(state.dtype)
    query, key, value, log_decay, beta = (  # each [chunks, N, CHUNK, width]
        each.unflatten(0, (-1, CHUNK)).transpose(1, 2) for each in (query, key, value, log_decay, beta[..., None])
    )
    # A decay of this much leaves nothing of the state, and a lower value would swamp the later ones in the sum.
    summed = log_decay.clamp_min(1.5 * math.log(torch.finfo(state.dtype).eps)).cumsum(2)
    readers = torch.stack([key, query], 2)
    with_keys, with_queries = _decayed_products(readers, key[:, :, None], summed[:, :, None]).unbind(2)
    solved = torch.linalg.solve_triangular(
        beta * with_keys.tril(-1), beta[..., 0].diag_embed(), upper=False, unitriangular=True
    )
    readers = (readers * summed.exp()[:, :, None]).flatten(2, 3)
    writers, decays = (key * (summed[:, :, -1:] - summed).exp()).mT, summed[:, :, -1, :, None].exp()

    outputs, finals = [], []
    chunks = zip(*(each.unbind() for each in (readers, writers, decays, value, solved, with_queries)), strict=True)
    for (reader, writer, decay, target, solver, products), (begins, is_wanted) in zip(chunks, edges, strict=False):
        state = fresh.pop(0) if begins else state
        held, read = (reader @ state).chunk(2, 1)
        written = solver @ (target - held)
        outputs.append(read.baddbmm(products, written).transpose(0, 1))
        state = (decay * state).baddbmm(writer, written)
        if is_wanted:
            finals.append(state.clone())  # the last one must not be the same tensor as another result
    return torch.cat(outputs).to(inputs.value.dtype), state, *finals


def _decayed_products(readers: Tensor, key: Tensor, summed: Tensor) -> Tensor:
    """Return `[..., CHUNK, CHUNK]`: the sum over channels of `readers_i * key_j * exp(summed_i - summed_j)`, for i ≥ j.

    No exponent is positive, so nothing overflows, however fast the decay.
    """
    if summed.shape[-1] == 1:
        return ((readers @ key.mT) * (summed - summed.mT).tril().exp()).tril()
    # With a decay for each channel, a block is a matmul only if one token lies between all its rows and its columns.
    # That holds for the lower left quarter of a square on the diagonal, so the squares are doubled until one is left.
    squares, size = (readers * key).sum(-1)[..., None, None], 1
    while size < CHUNK:
        (_, later), (earlier, _), (before, after) = (
            each.unflatten(-2, (-1, 2, size)).unbind(-3) for each in (readers, key, summed)
        )
        middle = before[..., -1:, :]
        quarter = (later * (after - middle).exp()) @ (earlier * (middle - before).exp()).mT
        first, second = squares.unflatten(-3, (-1, 2)).unbind(-3)
        rows = torch.cat([first, torch.zeros_like(first)], -1), torch.cat([quarter, second], -1)
        squares, size = torch.cat(rows, -2), 2 * size
    return squares[..., 0, :, :]
