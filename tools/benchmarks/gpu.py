"""Each kernel's rate on a GPU, in bf16, at GLM-5's shape."""

import subprocess
import sys
from collections.abc import Callable, Iterator

import torch
import typer
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.benchmark import Timer

from longshard import kernels
from tests.support.dsa_inputs import FULL_SIZES, SCALE, leaves, sized_inputs

SIZE = FULL_SIZES["glm"]
Case = tuple[str, float, Callable[[], object]]
"""A name, the operations that count, and the work."""


def gpu(tests: bool = True) -> None:
    """Run the device tests, then print each kernel's TFLOPS beside the torch backend and two yardsticks."""
    if not torch.cuda.is_available():
        raise typer.BadParameter("there is no CUDA device")
    files = ["packages/kernels/tests/test_triton.py", "packages/kernels/tests/test_choice.py", "tests/test_device.py"]
    if (
        tests
        and subprocess.run([sys.executable, "-m", "pytest", *files, "-k", "not compiles and not ascend"]).returncode
    ):
        raise typer.Exit(1)
    print(torch.cuda.get_device_name())
    for keys in (8 * 1024, 128 * 1024):
        _report(8 * 1024, keys, "cuda")


def _report(queries: int, keys: int, device: str, dtype: torch.dtype = torch.bfloat16) -> None:
    """For the last `queries` tokens of a document of `keys`."""
    print(f"\n{queries:,} queries, {keys:,} keys\n{'TFLOPS':28}{'triton':>9}{'torch':>9}")
    for own, other in zip(*(_cases(queries, keys, device, dtype, name) for name in ("triton", "torch")), strict=True):
        print(f"{own[0]:28}{_tflops(own):9.1f}{_tflops(other):9.1f}", flush=True)
    for case in _yardsticks(queries, keys, device, dtype):
        print(f"{case[0]:28}{_tflops(case):9.1f}", flush=True)


def _tflops(case: Case) -> float:
    _, operations, work = case
    work()  # compiles
    return operations / Timer("work()", globals={"work": work}).blocked_autorange(min_run_time=0.5).median / 1e12


def _backward(output: Tensor, inputs: list[Tensor]) -> Callable[[], object]:
    gradient = torch.randn_like(output)
    return lambda: torch.autograd.grad(output, inputs, gradient, retain_graph=True)


def _cases(queries: int, keys: int, device: str, dtype: torch.dtype, backend: str) -> Iterator[Case]:
    x = leaves(sized_inputs(SIZE, queries, keys, dtype, device=device))
    ends = torch.arange(keys - queries, keys) + 1
    options = {"key_ranges": torch.stack([torch.zeros_like(ends), ends], 1), "backend": backend}
    query, key, rope = x["query"], x["key"], (x["query_rope"], x["key_rope"])
    index = (x["query_index"], x["key_index"], x["weights"])
    visible, selected = int(ends.sum()), int(ends.clamp_max(SIZE.topk).sum())
    # Operations for each (query, key) pair.
    score, logit = 2 * SIZE.index_heads * SIZE.index_width, 2 * SIZE.heads * (SIZE.latent + SIZE.rope)
    mix = 2 * SIZE.heads * SIZE.latent

    def select() -> Tensor:
        return kernels.lightning_indexer(*index, topk=SIZE.topk, **options)

    def sparse() -> tuple[Tensor, Tensor, Tensor]:
        return kernels.sparse_attention(query, key, key, indices, *rope, scale=SCALE, **options)

    def dense() -> tuple[Tensor, Tensor, Tensor]:
        return kernels.dense_attention(query, key, key, *rope, scale=SCALE, **options)

    def sparse_loss() -> Tensor:
        return kernels.sparse_indexer_loss(query, key, *index, indices, *stats, *rope, scale=SCALE, **options)

    def dense_loss() -> Tensor:
        return kernels.dense_indexer_loss(query, key, *index, *stats, *index_stats, SCALE, *rope, **options)

    indices, index_stats = select(), kernels.indexer_softmax_stats(*index, **options)
    yield "index scores and statistics", visible * score, lambda: kernels.indexer_softmax_stats(*index, **options)
    yield "index scores and top-k", visible * score, select
    for name, pairs, attend, loss in (("sparse", selected, sparse, sparse_loss), ("dense", visible, dense, dense_loss)):
        output, *stats = attend()
        yield f"{name} forward", pairs * (logit + mix), attend
        yield f"{name} backward", pairs * (3 * logit + 2 * mix), _backward(output, [query, key, *rope])
        yield f"{name} loss and gradients", pairs * (logit + 3 * score), loss


def _yardsticks(queries: int, keys: int, device: str, dtype: torch.dtype) -> Iterator[Case]:
    heads, width = 16, 128
    tensors = [
        torch.randn(1, heads, n, width, device=device, dtype=dtype).requires_grad_() for n in (queries, keys, keys)
    ]
    forward = 4 * heads * width * (queries * keys - queries * (queries - 1) // 2)

    def flash() -> Tensor:
        return scaled_dot_product_attention(*tensors, causal_lower_right(queries, keys))

    yield "flash attention forward", forward, flash
    yield "flash attention backward", 2.5 * forward, _backward(flash(), tensors)
    square = torch.randn(queries, queries, device=device, dtype=dtype)
    yield "matrix product", 2 * queries**3, lambda: square @ square
