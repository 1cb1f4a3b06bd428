"""Each operator's time and rate in bf16, through the public functions, at one model's sizes."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
import typer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from longshard import kernels
from tests.support.dsa_inputs import SCALE, SIZES, Size, leaves, sized_inputs

from .timing import matmul_tflops, print_profile, seconds


class Case(NamedTuple):
    name: str
    operations: float
    """The usual count, in which backward has five matmuls, however many the kernels run."""
    work: Callable[[], object]


def main(model: str, small: bool = False, profile: bool = False) -> None:
    """With `profile`, also print which kernels each case spends its time in."""
    size, queries = SIZES[model], 4096 if small else 8192
    print(f"\n{model} on {torch.cuda.get_device_name()}, whose matmul reaches {matmul_tflops():.0f} TFLOPS")
    print(f"{f'The last {queries:,} queries of':44}{'keys':>10}{'ms':>9}{'TFLOPS':>8}")
    own = cases(size, queries, [queries] if small else [queries, 2**17, 2**20])
    baselines = ((queries, case) for case in _baselines(size, queries)) if size.key_heads else ()
    for keys, case in chain(own, baselines):
        took = seconds(case.work)
        print(f"{case.name:44}{keys:10,}{1000 * took:9.2f}{case.operations / took / 1e12:8.0f}")
        if profile:
            print_profile(case.work)


def cases(size: Size, queries: int, lengths: list[int]) -> Iterator[tuple[int, Case]]:
    """The operators on the last `queries` tokens of a document of each length."""
    for keys in lengths:
        found = _sparse_cases(size, queries, keys, similar=False)
        yield from ((keys, case) for case in found)
        if keys == 2**17:
            yield from ((keys, case) for case in _sparse_cases(size, queries, keys, similar=True))
    yield from ((queries, case) for case in _dense_cases(size, queries))
    for tokens in (queries // 2, queries, 2 * queries):
        yield from ((tokens, case) for case in _document_cases(size, tokens))


def _sparse_cases(size: Size, queries: int, keys: int, *, similar: bool) -> Iterator[Case]:
    """With `similar`, neighbouring queries select mostly the same keys, as in a trained model."""
    x, ranges = _inputs(size, queries, keys, expanded=False)
    if similar:
        for name in ("query_index", "weights"):
            x[name].data = 0.97 * x[name][::64].repeat_interleave(64, 0) + 0.25 * x[name]
    attention, rope, index = _operands(x)
    options = {"key_ranges": ranges, "backend": "triton"}
    select = partial(kernels.lightning_indexer, *index, topk=size.topk, **options)
    indices, options = select(), {"backend": "triton"}  # without key ranges, attention always gathers
    attend = partial(kernels.sparse_attention, *attention, indices, *rope, scale=SCALE, **options)
    output, *stats = attend()
    loss = partial(kernels.sparse_indexer_loss, *attention[:2], *index, indices, *stats, *rope, scale=SCALE, **options)

    shared = float(torch.isin(indices[-1], indices[-2]).float().mean())
    pairs, (score, logit, weighted_sum) = int((indices >= 0).sum()), _operations(x)
    if not similar:
        yield Case("index scores and top-k", int(ranges.diff().sum()) * score, select)
    if keys > 2**17:  # attention's time no longer changes
        return
    note = f", {shared:.0%} shared keys"
    yield Case("sparse forward" + note, pairs * (logit + weighted_sum), attend)
    yield Case("with the target" + note, pairs * (logit + weighted_sum), partial(attend, return_target=True))
    yield Case("sparse backward" + note, pairs * (3 * logit + 2 * weighted_sum), _backward(output, [*attention, *rope]))
    yield Case("sparse loss" + note, pairs * (logit + 3 * score), loss)


def _dense_cases(size: Size, tokens: int) -> Iterator[Case]:
    x, ranges = _inputs(size, tokens, tokens, expanded=True)
    attention, rope, index = _operands(x)
    options = {"key_ranges": ranges, "backend": "triton"}
    attend = partial(kernels.dense_attention, *attention, *rope, scale=SCALE, **options)
    index_stats = partial(kernels.indexer_softmax_stats, *index, **options)
    output, *stats = attend()
    loss = partial(kernels.dense_indexer_loss, *attention[:2], *index, *stats, *index_stats(), SCALE, *rope, **options)

    pairs, (score, logit, weighted_sum) = int(ranges.diff().sum()), _operations(x)
    yield Case("index scores and statistics", pairs * score, index_stats)
    yield Case("dense forward", pairs * (logit + weighted_sum), attend)
    yield Case("dense backward", pairs * (3 * logit + 2 * weighted_sum), _backward(output, [*attention, *rope]))
    yield Case("dense loss", pairs * (logit + 3 * score), loss)


def _document_cases(size: Size, tokens: int) -> Iterator[Case]:
    """Sparse attention on a whole document, as training calls it: with short rows under a mask, and all gathered."""
    x, ranges = _inputs(size, tokens, tokens, expanded=False)
    (query, key, value), rope, index = _operands(x)
    indices = kernels.lightning_indexer(*index, topk=size.topk, key_ranges=ranges, backend="triton")
    inputs, attend = [query, key, value], kernels.sparse_attention
    if size.latent:
        shapes = (
            (tokens, size.heads, size.nope),
            (size.latent, size.heads, size.nope),
            (size.latent, size.heads, size.value),
        )
        query, *expansions = ((query.new_empty(shape).normal_() / 16).requires_grad_() for shape in shapes)
        inputs, attend = [query, key, *expansions], kernels.latent_attention
    options = dict(zip(["query_rope", "key_rope"], rope, strict=False)) | {"topk_indices": indices, "scale": SCALE}

    def step(key_ranges: Tensor | None) -> None:
        output = attend(*inputs, **options, key_ranges=key_ranges, return_target=True, backend="triton")[0]
        torch.autograd.grad(output, [*inputs, *rope], output)

    _, logit, weighted_sum = _operations(x)
    operations = int((indices >= 0).sum()) * (4 * logit + 3 * weighted_sum)
    yield Case("a whole document, masked where that pays", operations, partial(step, ranges))
    yield Case("a whole document, gathered", operations, partial(step, None))


def _baselines(size: Size, tokens: int) -> Iterator[Case]:
    """Yield torch's own fused kernels, on the same causal grouped-query attention."""
    x, ranges = _inputs(size, tokens, tokens, expanded=True)
    tensors = [tensor.detach()[None].transpose(1, 2).requires_grad_() for tensor in _operands(x)[0]]
    forward = int(ranges.diff().sum()) * sum(_operations(x)[1:])
    for name, backend in (("FlashAttention-2", SDPBackend.FLASH_ATTENTION), ("cuDNN", SDPBackend.CUDNN_ATTENTION)):
        attend = partial(scaled_dot_product_attention, *tensors, is_causal=True, enable_gqa=True)
        with sdpa_kernel(backend):
            yield Case(f"{name} forward", forward, attend)
            yield Case(f"{name} backward", 2.5 * forward, _backward(attend(), tensors))


def _inputs(size: Size, queries: int, keys: int, *, expanded: bool) -> tuple[dict[str, Tensor], Tensor]:
    x = sized_inputs(size, queries, keys, torch.bfloat16, expanded=expanded, device="cuda")
    ends = torch.arange(keys - queries, keys) + 1
    return leaves(x | {"weights": x["weights"].float()}), torch.stack([torch.zeros_like(ends), ends], 1)


def _operands(x: dict[str, Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Return the operators' arguments in three lists: query, key and value; the rope parts, if any; the indexer's."""
    rope = [x["query_rope"], x["key_rope"]] if x["key_rope"].numel() else []
    return [x["query"], x["key"], x.get("value", x["key"])], rope, [x["query_index"], x["key_index"], x["weights"]]


def _operations(x: dict[str, Tensor]) -> tuple[int, int, int]:
    """Count the operations for one query and one key: of the index score, the logits, and the weighted values."""
    heads, value = x["query"].shape[1], x.get("value", x["key"]).shape[2]
    logits = x["query"][0].numel() + x["query_rope"][0].numel()
    return 2 * x["query_index"][0].numel(), 2 * logits, 2 * heads * value


def _backward(output: Tensor, inputs: list[Tensor]) -> Callable[[], object]:
    return partial(torch.autograd.grad, output, list(set(inputs)), torch.randn_like(output), retain_graph=True)


if __name__ == "__main__":
    typer.run(main)
