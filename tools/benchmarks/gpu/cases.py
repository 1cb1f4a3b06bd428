"""The operators' calls at a model's widths in bf16, through the public functions, each with a check of its results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from unittest import mock

import torch
from torch import Tensor

from longshard import kernels
from longshard.dtensor.devices import default_device_type
from longshard.kernels import short_documents
from tests.support.compare import relative_error
from tests.support.dsa_inputs import SCALE, SIZES, Size, leaves, sized_inputs

TOLERANCE = 3e-2
"""As in the first-use check: several times the error of bf16, and far below that of a wrong mask or layout."""

Work = Callable[[], Sequence[Tensor]]


@dataclass
class Case:
    name: str
    operations: float
    """The usual count, in which backward has five matmuls, however many the kernels run."""
    prepare: Callable[[str], Work]
    """Takes a backend's name, and returns the work to time."""
    backends: Sequence[str] = ("triton",)

    def error(self, found: Sequence[Tensor]) -> float:
        """Return the largest relative error of these results, which may be the first few. NaN counts as infinite."""
        errors = torch.tensor([_error(ours, theirs) for ours, theirs in zip(found, self._expected, strict=False)])
        return float(errors.nan_to_num(torch.inf).max())

    @cached_property
    def _expected(self) -> list[Tensor]:
        return [tensor.detach() for tensor in self.prepare("torch")()]


def size_of(model: str, *, tiny: bool) -> Size:
    """Return a model's widths, or tiny ones of the same kind."""
    if not tiny:
        return SIZES[model]
    return Size(2, 0, 0, 16, 16, 2, 16, 2, key_heads=1) if SIZES[model].key_heads else Size(2, 32, 8, 8, 16, 2, 16, 2)


class Operands:
    """Random inputs for the last `queries` tokens of a document of `keys` tokens.

    With `similar`, neighbouring queries select mostly the same keys, as in a trained model.
    """

    def __init__(self, size: Size, queries: int, keys: int, *, expanded: bool = False, similar: bool = False) -> None:
        x = sized_inputs(size, queries, keys, torch.bfloat16, expanded=expanded, device=default_device_type())
        for name in ("query_index", "weights") if similar else ():
            x[name] = 0.97 * x[name][::64].repeat_interleave(64, 0)[:queries] + 0.25 * x[name]
        x, ends = leaves(x | {"weights": x["weights"].float()}), torch.arange(keys - queries, keys) + 1
        self.size, self.ranges = size, torch.stack([torch.zeros_like(ends), ends], 1)
        self.attention = [x["query"], x["key"], x.get("value", x["key"])]
        self.rope = [x["query_rope"], x["key_rope"]] if size.rope else []
        self.index = [x["query_index"], x["key_index"], x["weights"]]
        # The operations for one query and one key.
        self.score = 2 * x["query_index"][0].numel()
        self.logit = 2 * (x["query"][0].numel() + x["query_rope"][0].numel())
        self.weighted_sum = 2 * size.heads * self.attention[2].shape[2]

    def select(self, backend: str) -> Tensor:
        return kernels.lightning_indexer(*self.index, topk=self.size.topk, key_ranges=self.ranges, backend=backend)

    @cached_property
    def indices(self) -> Tensor:
        """The selection that all backends attend to."""
        return self.select("torch")

    @property
    def visible_pairs(self) -> int:
        return int(self.ranges.diff().sum())

    @property
    def selected_pairs(self) -> int:
        return int(self.ranges.diff().clamp_max(self.size.topk).sum())


def selection(x: Operands) -> Case:
    return Case("index scores and top-k", x.visible_pairs * x.score, lambda backend: lambda: [x.select(backend)])


def sparse(x: Operands) -> Iterator[Case]:
    """Yield forward first, and backward third. Without key ranges, attention always gathers."""
    attend = partial(kernels.sparse_attention, *x.attention, x.indices, *x.rope, scale=SCALE)
    pairs, stats = x.selected_pairs, attend(backend="torch")[1:]
    forward, backward = pairs * (x.logit + x.weighted_sum), pairs * (3 * x.logit + 2 * x.weighted_sum)
    yield Case("sparse forward", forward, lambda backend: partial(attend, backend=backend))
    yield Case("sparse forward, target", forward, lambda backend: partial(attend, return_target=True, backend=backend))
    yield Case("sparse backward", backward, lambda backend: gradients(attend(backend=backend)[0], x.attention + x.rope))
    loss = partial(kernels.sparse_indexer_loss, *x.attention[:2], *x.index, x.indices, *stats, *x.rope, scale=SCALE)
    yield Case("sparse loss", pairs * (x.logit + 3 * x.score), lambda backend: partial(_loss, loss, x.index, backend))


def dense(x: Operands) -> Iterator[Case]:
    """Yield forward and backward first."""
    attend = partial(kernels.dense_attention, *x.attention, *x.rope, scale=SCALE, key_ranges=x.ranges)
    index_stats = partial(kernels.indexer_softmax_stats, *x.index, key_ranges=x.ranges)
    pairs, both, inputs = x.visible_pairs, ("flash", "triton"), x.attention + x.rope
    forward, backward = pairs * (x.logit + x.weighted_sum), pairs * (3 * x.logit + 2 * x.weighted_sum)
    yield Case("dense forward", forward, lambda backend: lambda: attend(backend=backend)[:1], both)
    yield Case("dense backward", backward, lambda backend: gradients(attend(backend=backend)[0], inputs), both)
    yield Case("index scores and statistics", pairs * x.score, lambda backend: partial(index_stats, backend=backend))
    stats = (*attend(backend="torch")[1:], *index_stats(backend="torch"))
    loss = partial(kernels.dense_indexer_loss, *x.attention[:2], *x.index, *stats, SCALE, *x.rope, key_ranges=x.ranges)
    yield Case("dense loss", pairs * (x.logit + 3 * x.score), lambda backend: partial(_loss, loss, x.index, backend))


def documents(x: Operands) -> Iterator[Case]:
    """Sparse attention's forward and backward as training calls them, with short rows under a mask and without."""
    size, inputs, attend = x.size, x.attention, kernels.sparse_attention
    if size.latent:
        draw = partial(torch.randn, device=inputs[0].device, dtype=inputs[0].dtype)
        query = draw(len(x.ranges), size.heads, size.nope) / size.nope**0.5 / SCALE
        expansions = [draw(size.latent, size.heads, width) / size.latent**0.5 for width in (size.nope, size.value)]
        inputs, attend = [each.requires_grad_() for each in (query, inputs[1], *expansions)], kernels.latent_attention
    options = dict(zip(["query_rope", "key_rope"], x.rope, strict=False)) | {"topk_indices": x.indices, "scale": SCALE}

    def step(backend: str) -> list[Tensor]:
        with mock.patch.object(short_documents, "MIN_SAVING", 0):  # so that a small input takes the mask too
            output, *_, target = attend(*inputs, **options, key_ranges=x.ranges, return_target=True, backend=backend)
            return [output, target, *torch.autograd.grad(output, inputs + x.rope, output)]

    operations = x.selected_pairs * (4 * x.logit + 3 * x.weighted_sum)
    yield Case("both passes", operations, lambda backend: partial(step, backend), ("triton", "triton_gather"))


def gradients(output: Tensor, inputs: list[Tensor]) -> Work:
    """Return the work of a backward, whose incoming gradient is the same for every backend."""
    torch.manual_seed(0)
    d_output = torch.randn(output.shape, device=output.device, dtype=output.dtype)
    return partial(torch.autograd.grad, output, list(dict.fromkeys(inputs)), d_output, retain_graph=True)


def _loss(compute: Callable[..., Tensor], index: list[Tensor], backend: str) -> list[Tensor]:
    loss = compute(backend=backend)
    return [loss, *torch.autograd.grad(loss, index)]


def _error(found: Tensor, expected: Tensor) -> float:
    if found.is_floating_point():
        return relative_error(found, expected)
    # Indices count by the share of the keys that the other row lacks. Unused slots go last, so that rows ascend.
    found, expected = (each.masked_fill(each < 0, 2**31 - 1) for each in (found, expected))
    places = torch.searchsorted(expected, found).clamp_max(expected.shape[-1] - 1)
    return float((expected.gather(-1, places) != found).float().mean())
