"""Compare a device backend with a trusted one, on a small input of a call's own heads and widths."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Attention, Backend, Indexer, Shape, Teacher
from .custom_ops.operators import CustomOperators
from .latent.mixed import can_expand
from .short_documents import FORCED

_TOLERANCE = 3e-2
"""Several times what rounding to bf16 does, and far below what a wrong mask or layout does."""


class _Probe(NamedTuple):
    ranges: Tensor
    key_mean: float = 0.0
    """The size of a vector that all keys share, and likewise all values, in standard deviations."""


def mismatch(backend: Backend, trusted: Backend, shape: Shape, *, shared_mean: bool = True) -> str | None:
    """What differs, or the error that `backend` raised; `None` if all is well.

    `shared_mean` also tries keys that share a mean, which shows whether backward relies on the rounded output.
    """
    # In a thread of its own, out of reach of the caller's grad mode, autocast and checkpointing hooks.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_compare, backend, trusted, shape, shared_mean).result()


def _compare(backend: Backend, trusted: Backend, shape: Shape, shared_mean: bool) -> str | None:
    if shape.device.type != "cpu":
        torch.get_device_module(shape.device).set_device(shape.device)
    # Autograd's own thread for this device may be the very one that waits for this check.
    with torch.autograd.set_multithreading_enabled(False):
        for masked, kind in _kinds(backend, shape):
            FORCED.set(masked)  # in this thread only
            faults = (_compare_on(probe, backend, trusted, kind) for probe in _probes(kind, shared_mean))
            if fault := next(filter(None, faults), None):
                return "under a mask, " * masked + fault
    return None


def _kinds(backend: Backend, shape: Shape) -> list[tuple[bool, Shape]]:
    """The call itself, and the masked one that takes its place for short documents."""
    if shape.operator != "sparse_attention" or not (isinstance(backend, CustomOperators) and backend.masks):
        return [(False, shape)]
    if not shape.head_width:
        return [(False, shape), (True, shape)]
    expanded = shape._replace(key_heads=shape.heads, width=shape.head_width, value=shape.head_value)
    return [(False, shape), *[(True, expanded)] * can_expand(shape.width, shape.head_width, shape.head_value)]


def _probes(shape: Shape, shared_mean: bool) -> list[_Probe]:
    """Short rows and long ones apart: the short ones' larger values would hide a fault in the long ones."""
    last = 2 * max(shape.topk, 32) + 75
    # Two documents; then two runs of one, as a balanced layout has them, that see more than top-k keys.
    runs = [[(0, 1, 8), (7, 8, 21)], [(7, last - 30, last - 23), (7, last - 11, last + 1)]]
    short, long = (torch.tensor([(start, end) for start, *ends in own for end in range(*ends)]) for own in runs)
    if not shape.topk:  # a window, and queries that all see one block of keys
        long = torch.cat([long, torch.tensor([*((start, start + 40) for start in range(4)), *[(20, 60)] * 4])])
    shared_mean = shared_mean and shape.operator.endswith("attention")
    return [_Probe(short), _Probe(long), *[_Probe(long, 3.0)] * shared_mean]


def _compare_on(probe: _Probe, backend: Backend, trusted: Backend, shape: Shape) -> str | None:
    expected = _run(probe, trusted, trusted, shape)
    try:
        found = _run(probe, backend, trusted, shape)
    except torch.OutOfMemoryError:
        raise  # it says nothing about the backend, and must not be remembered
    except Exception as error:  # a compiler or a vendor library may raise anything
        return f"it raised {type(error).__name__}: {error}"
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape:
            return f"its {name} has the shape {list(found[name].shape)}, not {list(wanted.shape)}"
        if wanted.is_floating_point():
            # The floor is for a result that is exactly zero, as with one key a query.
            distance = float((found[name].float() - wanted.float()).norm() / wanted.float().norm().clamp_min(0.02))
        else:
            distance = _missed_keys(found[name], wanted, probe.ranges)
        if not distance <= _TOLERANCE:
            return f"its {name} is off by {distance:.1%}"
    return None


def _missed_keys(found: Tensor, wanted: Tensor, ranges: Tensor) -> float:
    """The worst row's share. Rounding may swap a key at the threshold, but never bring in a hidden one."""
    used = wanted >= 0
    visible = (found >= ranges[:, :1]) & (found < ranges[:, 1:])
    if not (torch.where(used, visible, found == -1).all() and (found.diff() > 0)[used[:, 1:]].all()):
        return 1.0
    missed = max(int(torch.isin(theirs, ours, invert=True).sum()) for ours, theirs in zip(found, wanted, strict=True))
    return max(0, missed - 1) / wanted.shape[1]


def _run(probe: _Probe, backend: Backend, trusted: Backend, shape: Shape) -> dict[str, Tensor]:
    """The operator's results and gradients, on the host. Its other inputs come from `trusted`."""
    ranges = probe.ranges
    attention, value, indexer = _inputs(shape, len(ranges), int(ranges.max()), probe.key_mean)
    with torch.no_grad():
        if shape.operator == "lightning_indexer":
            return {"choice of keys": backend.lightning_indexer(indexer, ranges, shape.topk).cpu()}
        if shape.operator == "indexer_softmax_stats":
            return {"sum": _softmax_mass(*backend.indexer_softmax_stats(indexer, ranges))}
        indices = trusted.lightning_indexer(indexer, ranges, max(1, shape.topk))
        index_stats = trusted.indexer_softmax_stats(indexer, ranges)

    attending = trusted if shape.index_dtype else backend
    if shape.topk:
        output, stats, target = attending.sparse_attention(attention, value, indices, ranges, shape.target)
    else:
        output, stats, target = attending.dense_attention(attention, value, ranges)
    if not shape.index_dtype:
        leaves = dict(zip(attention._fields, attention[:4], strict=False)) | {"value": value}
        scalar = (output * _waves(output)).sum()
        if shape.lse:  # weighted so that it counts as much in the gradients as the output's many channels
            scalar = scalar + (stats.sum.log() * _waves(stats.sum)).sum() * output.shape[2] ** 0.5
        results = {"output": output, "sum": _softmax_mass(*stats)} | ({} if target is None else {"target": target})
        return _with_gradients(results, scalar, leaves)
    head_weights = (3 * _waves(stats.sum)).softmax(1) if shape.head_weights else None
    teacher = Teacher(stats._replace(sum=stats.sum.detach()), head_weights, target)
    if shape.topk:
        loss = backend.sparse_indexer_loss(attention.detach(), teacher, indexer, indices, ranges)
    else:
        loss = backend.dense_indexer_loss(attention.detach(), teacher, indexer, index_stats, ranges)
    return _with_gradients({"loss": loss}, loss, indexer._asdict())


def _inputs(shape: Shape, queries: int, keys: int, key_mean: float) -> tuple[Attention, Tensor, Indexer]:
    """Logits and scores near 1. A side that the operator does not take is as small as can be."""
    generator = torch.Generator().manual_seed(0)

    def draw(*size: int, dtype: torch.dtype | None = shape.dtype, spread: float = 1.0, mean: float = 0) -> Tensor:
        # Values that bf16 holds exactly, since a backend may round the weights to it.
        values = spread * torch.randn(size, generator=generator) + mean * torch.randn(size[1:], generator=generator)
        return values.bfloat16().to(shape.device, dtype or torch.float32).requires_grad_()

    query, query_rope = (draw(queries, shape.heads, width) for width in (shape.width, shape.rope))
    key, key_rope, value = (
        draw(keys, shape.key_heads, width, mean=key_mean) for width in (shape.width, shape.rope, shape.value or 0)
    )
    attention = Attention(query, key, query_rope, key_rope, max(1, shape.width + shape.rope) ** -0.5)
    heads, width = shape.index_heads or 8, shape.index_width or 16
    indexer = Indexer(
        draw(queries, heads, width, dtype=shape.index_dtype),
        draw(keys, width, dtype=shape.index_dtype),
        draw(queries, heads, dtype=shape.weights_dtype, spread=(heads * width) ** -0.5),
    )
    return attention, key if shape.value is None else value, indexer


def _with_gradients(results: dict[str, Tensor], scalar: Tensor, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    gradients = torch.autograd.grad(scalar, list(leaves.values()), materialize_grads=True)
    results |= {f"gradient of the {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: tensor.detach().cpu() for name, tensor in results.items()}


def _waves(like: Tensor) -> Tensor:
    """Fixed values from -1 to 1, unlike in every place."""
    return torch.arange(like.numel(), device=like.device).view(like.shape).sin()


def _softmax_mass(row_max: Tensor, row_sum: Tensor) -> Tensor:
    return (row_max.exp() * row_sum).cpu()
