"""The CPU kernels' rates at three shapes, beside a plain matmul."""

from collections.abc import Callable
from itertools import product

import torch

from longshard import kernels
from tests.support.compare import relative_error
from tests.support.dsa_inputs import SCALE, SIZES, Size, leaves, sized_inputs

from .measure import check, measure

_CASES = {
    # The size, and the numbers of queries and of keys.
    "DeepSeek-V3.2": (SIZES["deepseek"], 256, 16384),
    "16 heads": (Size(16, 128, 32, 64, 64, 8, 64, 256), 4096, 8192),
    "SmolLM2-135M": (SIZES["smollm2"], 4096, 8192),
}


def rates(backend: str | None = None, bf16: bool = True, repeats: int = 5) -> None:
    """Sparse attention's and the indexer's GFLOPS on one thread, for the last queries of one document."""
    torch.set_num_threads(1)
    dtypes = (torch.float32, torch.bfloat16) if bf16 else (torch.float32,)
    for (title, sizes), dtype in product(_CASES.items(), dtypes):
        cases, error = _cases(*sizes, dtype, backend)
        # In turns, so that all meet the same disturbances.
        rounds = [[flops / measure(work).seconds / 1e9 for flops, work in cases.values()] for _ in range(repeats)]
        best = dict(zip(cases, map(max, zip(*rounds, strict=True)), strict=True))
        print(f"\n{f'{title}, {dtype}':32}GFLOPS  of torch.mm's in fp32")
        for name, rate in best.items():
            print(f"{name:32}{rate:6.0f}{rate / best['torch.mm']:7.2f}")
        check("the output and its gradient differ from the reference's by", error, 4e-6 + torch.finfo(dtype).eps)


def _cases(
    size: Size, queries: int, keys: int, dtype: torch.dtype, backend: str | None
) -> tuple[dict[str, tuple[int, Callable[[], object]]], float]:
    x, ends = leaves(sized_inputs(size, queries, keys, dtype)), torch.arange(keys - queries, keys) + 1
    ranges, square = torch.stack([torch.zeros_like(ends), ends], 1), torch.randn(2048, 2048)

    def select() -> torch.Tensor:
        index = (x["query_index"], x["key_index"], x["weights"])
        return kernels.lightning_indexer(*index, topk=size.topk, key_ranges=ranges, backend=backend)

    def attend(t: dict[str, torch.Tensor], chosen: torch.Tensor, backend: str | None) -> torch.Tensor:
        tensors = (t["query"], t["key"], t.get("value", t["key"]), chosen, t["query_rope"], t["key_rope"])
        return kernels.sparse_attention(*tensors, scale=SCALE, backend=backend)[0]

    def backward() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(output, [x["query"], x["key"]], output.detach(), retain_graph=True)

    indices = select()
    output, chosen = attend(x, indices, backend), indices[0, 0]
    # The reference expands every key to every head, so it gets the first query's keys alone.
    few = leaves(
        {name: x[name][:1] if "query" in name else x[name][chosen] for name in x.keys() - {"weights"}}, torch.float32
    )
    wanted = attend(few, torch.arange(len(chosen))[None, None], "reference")
    wanted.backward(output[:1].detach().float())
    error = max(relative_error(output[:1], wanted), relative_error(backward()[0][:1], few["query"].grad))

    pairs, key, value = 2 * queries * size.heads * size.topk, x["key"].shape[2] + size.rope, output.shape[2]
    cases = {
        "torch.mm": (2 * len(square) ** 3, lambda: square @ square),
        "the same on oneDNN": (2 * len(square) ** 3, kernels.fast_cpu_products()(lambda: square @ square)),
        "attention forward": (pairs * (key + value), lambda: attend(x, indices, backend)),
        "attention backward": (pairs * (3 * key + 2 * value), backward),
        "indexer with top-k": (2 * int(ends.sum()) * size.index_heads * size.index_width, select),
    }
    return cases, error
