"""Each operator's time and rate at one model's widths, beside FlashMLA and torch's own attention."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from tests.support.dsa_inputs import SCALE

from . import cases
from .cases import TOLERANCE, Case, Operands, Work, gradients, size_of
from .tasks import Settings
from .timing import matmul_tflops, record_profile, seconds

Contender = tuple[Case, str, Callable[[], Work]]
"""A case, the name of what runs it, and a function that prepares that."""


def time_operators(settings: Settings, model: str) -> None:
    size, limit = size_of(model, tiny=settings.is_rehearsal), matmul_tflops(settings)
    queries, long, longest = (2, 4, 6) if settings.is_rehearsal else (8192, 2**17, 2**20)
    sdpa = [SDPBackend.MATH] if settings.is_rehearsal else [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    documents = [3] if settings.is_rehearsal else [4096, 8192, 16384]
    groups = [
        (_sparse, long, {}),
        (partial(_dense, sdpa), queries, {"expanded": True}),
        (_selection, long, {}),
        (_sparse, long, {"similar": True}),
        *((_documents, tokens, {"queries": tokens}) for tokens in documents),
        (_selection, longest, {}),
    ]
    for contenders, keys, changes in groups:
        label = f"{model}, {keys:,} keys{', similar queries' if 'similar' in changes else ''}"
        with settings.report.attempt(label):
            for case, backend, prepare in contenders(Operands(size, **{"queries": queries, "keys": keys} | changes)):
                with settings.report.attempt(name := f"{label}, {case.name}, {backend}"):
                    _time(name, case, prepare, limit, settings)


def _time(name: str, case: Case, prepare: Callable[[], Work], limit: float, settings: Settings) -> None:
    try:
        work = prepare()
    except _UnavailableError as error:
        settings.report.add(name, unavailable=str(error)[:200])
        return
    error, took = case.error(work()), seconds(work, settings)
    rate = case.operations / took / 1e12
    settings.report.compare(name, error, TOLERANCE, ms=1000 * took, tflops=rate, of_matmul=rate / limit)
    record_profile(name, work, settings)


class _UnavailableError(Exception):
    """Another library is missing, or has no kernel for these widths. That is no failure of longshard."""


def _ours(case: Case) -> Iterator[Contender]:
    return ((case, backend, partial(case.prepare, backend)) for backend in case.backends)


def _selection(x: Operands) -> Iterator[Contender]:
    return _ours(cases.selection(x))


def _documents(x: Operands) -> Iterator[Contender]:
    return (contender for case in cases.documents(x) for contender in _ours(case))


def _sparse(x: Operands) -> Iterator[Contender]:
    for case in cases.sparse(x):
        yield from _ours(case)
        if case.name == "sparse forward" and x.size.latent:
            yield case, "FlashMLA", partial(_flash_mla, x)


def _dense(sdpa: list[SDPBackend], x: Operands) -> Iterator[Contender]:
    for case in cases.dense(x):
        yield from _ours(case)
        if case.name in ("dense forward", "dense backward"):
            for backend in sdpa:
                yield case, f"torch's {backend.name}", partial(_sdpa, x, backend, case.name == "dense backward")


def _flash_mla(x: Operands) -> Work:
    try:
        from flash_mla import flash_mla_sparse_fwd
    except (ImportError, OSError) as error:
        raise _UnavailableError(error) from error
    query, kv = (torch.cat(pair, 2).detach() for pair in zip(x.attention, x.rope, strict=False))
    # Only its earlier kernels take a rope part.
    return lambda: flash_mla_sparse_fwd(query, kv, x.indices, SCALE, x.size.latent, use_legacy=True)[:1]


def _sdpa(x: Operands, backend: SDPBackend, is_backward: bool) -> Work:
    """Joining the rope parts is not timed, but splitting their gradients is."""
    query, key, value = x.attention
    if x.rope:
        query, key = (torch.cat(pair, 2) for pair in zip((query, key), x.rope, strict=True))
    if backend == SDPBackend.FLASH_ATTENTION:  # it takes one width for all
        value = pad(value, (0, query.shape[2] - value.shape[2]))
    tensors = [tensor[None].transpose(1, 2) for tensor in (query, key, value)]

    def attend() -> list[Tensor]:
        with sdpa_kernel(backend):
            output = scaled_dot_product_attention(*tensors, is_causal=True, scale=SCALE, enable_gqa=True)
        return [output[0].transpose(0, 1)[..., : x.attention[2].shape[2]]]

    try:
        (output,) = attend()
    except RuntimeError as error:
        raise _UnavailableError(error) from error
    return gradients(output, x.attention + x.rope) if is_backward else attend
