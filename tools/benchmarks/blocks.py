"""The CPU's block kernels, beside a plain matmul and torch's dense attention."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from longshard import kernels
from tests.support.compare import relative_error

from .measure import check, measure

_Cases = dict[str, tuple[float, Callable[[], object]]]
"""Each case's useful operations, and a function that runs it."""
_CHECKED_QUERIES = 8


def blocks(
    tokens: int = 32768,
    key_heads: int = 8,
    group: int = 4,
    width: int = 128,
    block_size: int = 128,
    blocks: int = 16,
    dense: bool = True,
    repeats: int = 3,
) -> None:
    """A layer's block attention, indexer and loss on one thread in fp32, for one document. The defaults are Qwen3-8B's.

    Each key head has GROUP query heads. Every case does the same work for each key head, so fewer key heads give
    about the same ratios sooner. The inputs are random, so neighbouring queries share only their own block. Rates count
    only the visible keys, with two matmuls for forward and five for backward. Each time is the best of REPEATS, but
    torch's dense attention runs once.
    """
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shapes = [(tokens, heads, width) for heads in (key_heads * group, key_heads, key_heads, key_heads, 1)]
    query, key, value, query_index, key_index = (torch.randn(shape) for shape in shapes)
    inputs = [tensor.requires_grad_() for tensor in (query, key, value, query_index * width**-0.5, key_index)]
    cases = _block_cases(inputs, block_size, blocks)
    # In turns, so that all meet the same disturbances.
    rounds = [[measure(work).seconds for _, work in cases.values()] for _ in range(repeats)]
    seconds = dict(zip(cases, map(min, zip(*rounds, strict=True)), strict=True))
    layer = sum(seconds.values()) - seconds["torch.mm"]
    if dense:
        cases |= _dense_cases(query, key, value)
        seconds |= {name: measure(work).seconds for name, (_, work) in cases.items() if name not in seconds}

    rates = {name: cases[name][0] / time / 1e9 for name, time in seconds.items()}
    print(f"{'':28}seconds  GFLOPS  of torch.mm's")
    for name, rate in rates.items():
        print(f"{name:28}{seconds[name]:7.3f}{rate:8.0f}{rate / rates['torch.mm']:7.2f}")
    if dense:
        ratio = (seconds["dense forward"] + seconds["dense backward"]) / layer
        print(f"Attention, indexer and loss take {layer:.2f} s, and are {ratio:.2f} times as fast as dense attention.")


def _block_cases(inputs: list[Tensor], block_size: int, blocks: int) -> _Cases:
    query, key, value, *index = inputs
    (tokens, heads, width), key_heads, square = query.shape, key.shape[1], torch.randn(2048, 2048)

    def select() -> Tensor:
        return kernels.block_indexer(*index, block_size=block_size, blocks=blocks)

    def attend() -> tuple[Tensor, ...]:
        return kernels.block_attention(query, key, value, indices, block_size=block_size, scale=width**-0.5)

    def backward() -> tuple[Tensor, ...]:
        return torch.autograd.grad(output, [query, key, value], output.detach(), retain_graph=True)

    def loss() -> tuple[Tensor, ...]:
        total = kernels.block_indexer_loss(
            query, key, index[0], index[1], indices, stats[0], stats[1], block_size=block_size, scale=width**-0.5
        )
        return torch.autograd.grad(total, index)

    indices = select()
    output, *stats = attend()
    error = _error(inputs, indices, block_size, [output, backward()[0], loss()[0]])
    check("the last queries' output and gradients differ from the reference's by", error, 1e-5)

    ends = torch.arange(1, tokens + 1)[:, None, None]
    selected = 2 * width * int((ends - indices).clamp_max(block_size)[indices >= 0].sum())
    # A query scores no block if it selects them all, and never its own.
    scored = ((ends - 1) // block_size * block_size)[ends > blocks * block_size]
    group = heads // key_heads
    return {
        "torch.mm": (2 * len(square) ** 3, lambda: square @ square),
        "attention forward": (2 * group * selected, attend),
        "attention backward": (5 * group * selected, backward),
        "indexer": (2 * width * key_heads * int(scored.sum()), select),
        "loss with its gradients": ((group + 3) * selected, loss),
    }


def _error(inputs: list[Tensor], indices: Tensor, block_size: int, found: list[Tensor]) -> float:
    """Compare the last queries' output, and their gradients for attention and the indexer, with the reference's."""
    (tokens, _, width), last = inputs[0].shape, slice(-_CHECKED_QUERIES, None)
    query, query_index = (inputs[number][last].detach().requires_grad_() for number in (0, 3))
    key, value, key_index = (inputs[number].detach() for number in (1, 2, 4))
    ends = torch.arange(1, tokens + 1)[last]
    options = {"block_size": block_size, "scale": width**-0.5, "key_ranges": torch.stack([0 * ends, ends], 1)}
    output, *stats = kernels.block_attention(query, key, value, indices[last], **options, backend="reference")
    loss = kernels.block_indexer_loss(
        query, key, query_index, key_index, indices[last], *stats, **options, backend="reference"
    )
    gradients = torch.autograd.grad([output, loss], [query, query_index], [found[0][last].detach(), None])
    return max(relative_error(ours[last], wanted) for ours, wanted in zip(found, [output, *gradients], strict=True))


def _dense_cases(query: Tensor, key: Tensor, value: Tensor) -> _Cases:
    """Return torch's fused causal attention, on inputs in the layout that it prefers. Forward must run first."""
    inputs = [tensor.detach().transpose(0, 1).contiguous()[None].requires_grad_() for tensor in (query, key, value)]
    outputs: list[Tensor] = []

    def forward() -> None:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            outputs.append(scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True))

    matmul = query.numel() * (len(query) + 1)
    return {
        "dense forward": (2 * matmul, forward),
        "dense backward": (5 * matmul, lambda: torch.autograd.grad(outputs, inputs, outputs[0].detach())),
    }
