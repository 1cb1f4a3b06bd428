"""The first-use check, which compares a backend with a trusted one on a small input of a call's heads and widths."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .backend import (
    AttentionInputs,
    Backend,
    BlockBudget,
    BlockIndexerInputs,
    CallKind,
    DeltaInputs,
    IndexerInputs,
    PoolInputs,
    Teacher,
    accumulation_dtype,
)
from .custom_ops.operators import CustomOperators
from .latent.hybrid import can_expand
from .pooled_loss import pool_ranges
from .short_documents import FORCE_MASK

_TOLERANCE = 3e-2
"""This is several times the error of rounding to bf16, and far below that of a wrong mask or layout."""
_MAX_BLOCK_KEYS = 2**14
"""This bounds the check's memory, however large the blocks and their number."""


class _Case(NamedTuple):
    ranges: Tensor
    key_mean: float = 0.0
    """The size, in standard deviations, of a vector that is added to all keys. The values get another."""


def mismatch(backend: Backend, trusted: Backend, kind: CallKind, *, shared_mean: bool = True) -> str | None:
    """Describe how `backend` differs from `trusted`, or the error that it raised. Return `None` if they agree.

    With `shared_mean`, it also tries keys that share a mean, which shows whether backward relies on the rounded output.
    """
    # A thread of its own is unaffected by the caller's grad mode, autocast and checkpointing hooks.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_compare, backend, trusted, kind, shared_mean).result()


def _compare(backend: Backend, trusted: Backend, kind: CallKind, shared_mean: bool) -> str | None:
    if kind.device.type != "cpu":
        torch.get_device_module(kind.device).set_device(kind.device)
    # Autograd's own thread for this device may be the very one that waits for this check.
    with torch.autograd.set_multithreading_enabled(False):
        for masked, variant in _variants(backend, kind):
            FORCE_MASK.set(masked)  # in this thread only
            faults = (_compare_on(case, backend, trusted, variant) for case in _cases(variant, shared_mean))
            if fault := next(filter(None, faults), None):
                return "under a mask, " * masked + fault
    return None


def _variants(backend: Backend, kind: CallKind) -> list[tuple[bool, CallKind]]:
    """List the call itself, and the masked call that replaces it for short documents, each with its mask flag."""
    if kind.operator != "sparse_attention" or not (isinstance(backend, CustomOperators) and backend.masks):
        return [(False, kind)]
    if not kind.head_width:
        return [(False, kind), (True, kind)]
    expanded = kind._replace(key_heads=kind.heads, width=kind.head_width, value=kind.head_value)
    return [(False, kind), *[(True, expanded)] * can_expand(kind.width, kind.head_width, kind.head_value)]


def _cases(kind: CallKind, shared_mean: bool) -> list[_Case]:
    """List the inputs. Short rows run apart from long ones, whose faults their larger values would hide."""
    if kind.operator == "delta_rule":  # the ranges are its sequences
        return [_Case(torch.tensor([(0, 3), (3, 280), (280, 300)]))]
    last = 2 * max(kind.topk, 2 * kind.pool_size, 32) + 75
    if kind.blocks:  # enough blocks that the indexer has a choice
        last += min((2 * kind.blocks + 2) * kind.block_size, _MAX_BLOCK_KEYS)
    # Two documents; then two runs of one, as a balanced layout has them, that see more than top-k keys.
    runs = [[(0, 1, 8), (7, 8, 21)], [(7, last - 30, last - 23), (7, last - 11, last + 1)]]
    short, long = (torch.tensor([(start, end) for start, *ends in own for end in range(*ends)]) for own in runs)
    if not kind.topk:  # a window, and queries that all see one block of keys
        long = torch.cat([long, torch.tensor([*((start, start + 40) for start in range(4)), *[(20, 60)] * 4])])
    shared_mean = shared_mean and kind.operator.endswith("attention")
    return [_Case(short), _Case(long), *[_Case(long, 3.0)] * shared_mean]


def _compare_on(case: _Case, backend: Backend, trusted: Backend, kind: CallKind) -> str | None:
    run = _run_delta if kind.operator == "delta_rule" else _run_blocks if kind.block_size else _run
    expected = run(case, trusted, trusted, kind)
    try:
        found = run(case, backend, trusted, kind)
    except torch.OutOfMemoryError:
        raise  # it says nothing about the backend, and must not be remembered
    except Exception as error:  # a compiler or a vendor library may raise anything
        return f"it raised {type(error).__name__}: {error}"
    for name, wanted in expected.items():
        if name not in found:
            return f"it returned no {name}"
        if found[name].shape != wanted.shape:
            return f"its {name} has the shape {list(found[name].shape)}, not {list(wanted.shape)}"
        if wanted.is_floating_point():
            # The floor is for a result that is exactly zero, as with one key a query.
            distance = float((found[name].float() - wanted.float()).norm() / wanted.float().norm().clamp_min(0.02))
        elif kind.block_size:
            distance = _missed_blocks(found[name], wanted, case.ranges, kind)
        else:
            distance = _missed_keys(found[name], wanted, case.ranges)
        if not distance <= _TOLERANCE:
            return f"its {name} is off by {distance:.1%}"
    return None


def _missed_keys(found: Tensor, wanted: Tensor, ranges: Tensor) -> float:
    """Return the share of keys that the worst row misses.

    Rounding may swap one key at the threshold, but it can never bring in a key from outside the range.
    """
    used = wanted >= 0
    visible = (found >= ranges[:, :1]) & (found < ranges[:, 1:])
    if not (torch.where(used, visible, found == -1).all() and (found.diff() > 0)[used[:, 1:]].all()):
        return 1.0
    missed = max(int(torch.isin(theirs, ours, invert=True).sum()) for ours, theirs in zip(found, wanted, strict=True))
    return max(0, missed - 1) / wanted.shape[1]


def _missed_blocks(found: Tensor, wanted: Tensor, ranges: Tensor, kind: CallKind) -> float:
    """Return the share of blocks that the worst row misses, or that of the rows that miss any, if it is larger.

    Rounding may swap a block at the threshold in a rare row, but never one of the latest blocks.
    """
    found, wanted, ranges = found.flatten(0, 1), wanted.flatten(0, 1), ranges.repeat_interleave(found.shape[1], 0)
    is_local = wanted + kind.local_blocks * kind.block_size >= ranges[:, 1:]
    misplaced = ((found - ranges[:, :1]) % kind.block_size != 0) & (found >= 0)
    if (misplaced | (is_local & (found != wanted))).any():
        return 1.0
    differing = int((found != wanted).any(1).sum())
    return max(_missed_keys(found, wanted, ranges), (differing - 1) / len(found))


def _run_delta(case: _Case, backend: Backend, _trusted: Backend, kind: CallKind) -> dict[str, Tensor]:
    """Return the delta rule's results and gradients, on the host. The decay is slow, so that a lost state shows."""
    lengths, generator = case.ranges.diff()[:, 0].tolist(), torch.Generator().manual_seed(0)
    keys, heads, value_width = (sum(lengths), kind.key_heads, kind.width), (sum(lengths), kind.heads), kind.value or 0
    shapes = keys, keys, (*heads, value_width), (*heads, kind.decay_width), heads
    query, key, value, log_decay, beta = (torch.randn(shape, generator=generator) for shape in shapes)
    initial = torch.randn(len(lengths), kind.heads, kind.width, value_width, generator=generator)
    vectors = [each.to(kind.dtype) for each in (normalize(query, dim=2), normalize(key, dim=2), value)]
    others = [each.to(accumulation_dtype(vectors[0])) for each in (-0.01 * log_decay.abs(), beta.sigmoid(), initial)]
    *tensors, initial = (each.to(kind.device).requires_grad_() for each in (*vectors, *others))
    inputs = DeltaInputs(*tensors)
    output, final = backend.delta_rule(inputs, initial, lengths, True)
    results = {"output": output} | ({} if final is None else {"final state": final})
    scalar = torch.stack([(each * _fixed_noise(each)).sum() for each in results.values()]).sum()
    return _with_gradients(results, scalar, inputs._asdict() | {"initial state": initial})


def _run_blocks(case: _Case, backend: Backend, trusted: Backend, kind: CallKind) -> dict[str, Tensor]:
    """Return a block operator's results and gradients, on the host. `trusted` computes its other inputs."""
    ranges, size = case.ranges, kind.block_size
    drawn = kind._replace(index_heads=kind.index_heads or kind.key_heads)
    attention, value, (query, key, _) = _inputs(drawn, len(ranges), int(ranges.max()), case.key_mean)
    indexer = BlockIndexerInputs(query * max(1, query.shape[2]) ** -0.5, key)
    budget = BlockBudget(size, kind.blocks, kind.local_blocks)
    with torch.no_grad():
        if kind.operator == "block_indexer":
            return {"choice of blocks": backend.block_indexer(indexer, ranges, budget).cpu()}
        indices = trusted.block_indexer(indexer, ranges, budget._replace(local_blocks=1)) if kind.blocks else None

    attending = trusted if kind.index_dtype else backend
    if indices is None:
        output, stats, _ = attending.dense_attention(attention, value, ranges)
    else:
        output, stats, _ = attending.block_attention(attention, value, indices, ranges, size)
    if not kind.index_dtype:
        results = {"output": output, "sum": _sum_of_exponentials(*stats)}
        leaves = {"query": attention.query, "key": attention.key, "value": value}
        return _with_gradients(results, (output * _fixed_noise(output)).sum(), leaves)
    stats = stats._replace(sum=stats.sum.detach())
    loss = backend.block_indexer_loss(attention.detach(), stats, indexer, indices, ranges, size)
    return _with_gradients({"loss": loss}, loss, indexer._asdict())


def _run(case: _Case, backend: Backend, trusted: Backend, kind: CallKind) -> dict[str, Tensor]:
    """Return the operator's results and gradients, on the host. `trusted` computes its other inputs."""
    ranges = case.ranges
    attention, value, indexer = _inputs(kind, len(ranges), int(ranges.max()), case.key_mean)
    with torch.no_grad():
        if kind.operator == "lightning_indexer":
            return {"choice of keys": backend.lightning_indexer(indexer, ranges, kind.topk).cpu()}
        if kind.operator == "indexer_softmax_stats":
            return {"sum": _sum_of_exponentials(*backend.indexer_softmax_stats(indexer, ranges))}
        indices = trusted.lightning_indexer(indexer, ranges, max(1, kind.topk))
        index_stats = trusted.indexer_softmax_stats(indexer, ranges)

    attending = trusted if kind.index_dtype else backend
    if kind.topk:
        output, stats, target = attending.sparse_attention(attention, value, indices, ranges, kind.target)
    else:
        output, stats, target = attending.dense_attention(attention, value, ranges)
    if not kind.index_dtype:
        leaves = dict(zip(attention._fields, attention[:4], strict=False)) | {"value": value}
        scalar = (output * _fixed_noise(output)).sum()
        if kind.lse:  # weighted so that it counts as much in the gradients as the output's many channels
            scalar = scalar + (stats.sum.log() * _fixed_noise(stats.sum)).sum() * output.shape[2] ** 0.5
        results = {"output": output, "sum": _sum_of_exponentials(*stats)} | (
            {} if target is None else {"target": target}
        )
        return _with_gradients(results, scalar, leaves)
    head_weights = (3 * _fixed_noise(stats.sum)).softmax(1) if kind.head_weights else None
    teacher = Teacher(stats._replace(sum=stats.sum.detach()), head_weights, target)
    if kind.pool_size:
        pools = PoolInputs(kind.pool_size, pool_ranges(ranges, kind.pool_size))
        loss = backend.pooled_indexer_loss(attention.detach(), None, teacher.stats, indexer, ranges, pools)
    elif kind.topk:
        loss = backend.sparse_indexer_loss(attention.detach(), teacher, indexer, indices, ranges)
    else:
        loss = backend.dense_indexer_loss(attention.detach(), teacher, indexer, index_stats, ranges)
    return _with_gradients({"loss": loss}, loss, indexer._asdict())


def _inputs(kind: CallKind, queries: int, keys: int, key_mean: float) -> tuple[AttentionInputs, Tensor, IndexerInputs]:
    """Draw inputs whose logits and scores are near 1. Those that the operator does not take are kept small."""
    generator = torch.Generator().manual_seed(0)

    def draw(*size: int, dtype: torch.dtype | None = kind.dtype, spread: float = 1.0, mean: float = 0) -> Tensor:
        # Values that bf16 holds exactly, since a backend may round the weights to it.
        values = spread * torch.randn(size, generator=generator) + mean * torch.randn(size[1:], generator=generator)
        return values.bfloat16().to(kind.device, dtype or torch.float32).requires_grad_()

    query, query_rope = (draw(queries, kind.heads, width) for width in (kind.width, kind.rope))
    key, key_rope, value = (
        draw(keys, kind.key_heads, width, mean=key_mean) for width in (kind.width, kind.rope, kind.value or 0)
    )
    attention = AttentionInputs(query, key, query_rope, key_rope, max(1, kind.width + kind.rope) ** -0.5)
    heads, width = kind.index_heads or 8, kind.index_width or 16
    indexer = IndexerInputs(
        draw(queries, heads, width, dtype=kind.index_dtype),
        draw(keys, width, dtype=kind.index_dtype),
        draw(queries, heads, dtype=kind.weights_dtype, spread=(heads * width) ** -0.5),
    )
    return attention, key if kind.value is None else value, indexer


def _with_gradients(results: dict[str, Tensor], scalar: Tensor, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    gradients = torch.autograd.grad(scalar, list(leaves.values()), materialize_grads=True)
    results |= {f"gradient of the {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: tensor.detach().cpu() for name, tensor in results.items()}


def _fixed_noise(like: Tensor) -> Tensor:
    """Return fixed values from -1 to 1, of which no two are equal."""
    return torch.arange(like.numel(), device=like.device).view(like.shape).sin()


def _sum_of_exponentials(row_max: Tensor, row_sum: Tensor) -> Tensor:
    return (row_max.exp() * row_sum).cpu()
