"""The CPU kernels' rates at DeepSeek-V3.2's shape, beside a plain matrix product."""

from collections.abc import Callable

import torch

from longshard import kernels
from tests.support.compare import relative_error
from tests.support.dsa_inputs import FULL_SIZES, SCALE, leaves, sized_inputs

from .measure import check, measure

_SIZE = FULL_SIZES["deepseek"]


def rates(queries: int = 256, keys: int = 16384) -> None:
    """Sparse attention's and the indexer's GFLOPS on one thread, for the last queries of one document."""
    torch.set_num_threads(1)
    for dtype in (torch.float32, torch.bfloat16):
        cases, error = _cases(queries, keys, dtype)
        # In turns, so that all meet the same disturbances.
        rounds = [[operations / measure(work).seconds / 1e9 for operations, work in cases.values()] for _ in range(5)]
        best = dict(zip(cases, map(max, *rounds), strict=True))
        print(f"\n{dtype!s:20}GFLOPS  of torch.mm's")
        for name, rate in best.items():
            print(f"{name:20}{rate:6.0f}{rate / best['torch.mm']:7.2f}")
        check("the output and its gradient differ from the reference's by", error, 4e-6 + torch.finfo(dtype).eps)


def _cases(queries: int, keys: int, dtype: torch.dtype) -> tuple[dict[str, tuple[int, Callable[[], object]]], float]:
    x, ends = leaves(sized_inputs(_SIZE, queries, keys, dtype)), torch.arange(keys - queries, keys) + 1
    # Without instructions for bf16, torch's product of the full size takes minutes.
    side = 3072 if dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported() else 512
    ranges, square = torch.stack([torch.zeros_like(ends), ends], 1), torch.randn(side, side).to(dtype)

    def select() -> torch.Tensor:
        index = (x["query_index"], x["key_index"], x["weights"])
        return kernels.lightning_indexer(*index, topk=_SIZE.topk, key_ranges=ranges)

    def attend() -> torch.Tensor:
        rope = (x["query_rope"], x["key_rope"])
        return kernels.sparse_attention(x["query"], x["key"], x["key"], indices, *rope, scale=SCALE)[0]

    def backward() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(output, [x["query"], x["key"]], output.detach(), retain_graph=True)

    indices = select()
    output, chosen = attend(), indices[0, 0]
    # The reference expands every key to every head, so it gets the first query's keys alone.
    few = leaves({name: x[name][chosen] if "key" in name else x[name][:1] for name in x}, torch.float32)
    tensors = (few["query"], few["key"], few["key"], torch.arange(len(chosen))[None, None])
    wanted = kernels.sparse_attention(*tensors, few["query_rope"], few["key_rope"], scale=SCALE, backend="reference")[0]
    wanted.backward(output[:1].detach().float())
    error = max(relative_error(output[:1], wanted), relative_error(backward()[0][:1], few["query"].grad))

    pairs, key = 2 * queries * _SIZE.heads * _SIZE.topk, _SIZE.latent + _SIZE.rope
    cases = {
        "torch.mm": (2 * len(square) ** 3, lambda: square @ square),
        "the same on oneDNN": (2 * len(square) ** 3, kernels.fast_cpu_products()(lambda: square @ square)),
        "attention forward": (pairs * (key + _SIZE.latent), attend),
        "attention backward": (pairs * (3 * key + 2 * _SIZE.latent), backward),
        "indexer with top-k": (2 * int(ends.sum()) * _SIZE.index_heads * _SIZE.index_width, select),
    }
    return cases, error
