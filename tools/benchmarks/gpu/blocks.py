"""The block operators' calls with their checks, and their times on a whole document beside torch's FlashAttention."""

from collections.abc import Iterator
from copy import copy
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from longshard import kernels
from longshard.dtensor.devices import default_device_type
from tests.support.block_sizes import BLOCK_SIZES, BlockSize, sized_block_inputs
from tests.support.dsa_inputs import SCALE

from .cases import TOLERANCE, Case
from .tasks import Settings
from .timing import record_profile, seconds

TINY_SIZE = BlockSize(2, 1, 16, 2, 2)


class BlockOperands:
    """Random inputs for the last `queries` tokens of a document, and the operators' calls on them.

    The calls return only the last `checked` rows of their results. Those depend on no earlier query, so a slow backend
    can check them on the `tail` alone.
    """

    def __init__(self, size: BlockSize, queries: int, keys: int, checked: int | None = None) -> None:
        self.size, self._checked = size, checked or keys
        self._x = sized_block_inputs(size, queries, keys, device=default_device_type())
        self._x["d_output"], ends = torch.randn_like(self._x["query"]), torch.arange(keys - queries, keys) + 1
        self.ranges = torch.stack([torch.zeros_like(ends), ends], 1)
        self._derive("torch" if checked is None else "triton")

    def tail(self) -> "BlockOperands":
        """Return the operands of the checked queries."""
        tail, rows = copy(self), slice(-self._checked, None)
        tail._x = self._x | {name: self._x[name][rows] for name in ("query", "query_index", "d_output")}
        tail.ranges = self.ranges[rows]
        tail._derive("torch", self._indices[rows])
        return tail

    def cases(self) -> Iterator[Case]:
        """Yield the three operators of the sparse stage, and then the warm-up's loss."""
        size, seen = self.size, self.ranges.diff()
        visible, selected = int(seen.sum()), int(seen.clamp_max(size.blocks * size.block_size).sum())
        logit, score = 2 * size.heads * size.width, 2 * size.key_heads * size.width
        for name, operations, call in (
            ("block selection", visible * score, lambda backend: self._last(self._select(backend))),
            ("block attention, both passes", selected * 7 * logit, self._both_passes),
            ("block loss", selected * (logit + 3 * score), partial(self._loss, self._indices, self._stats)),
            ("block loss of the warm-up", visible * (logit + 3 * score), partial(self._loss, None, self._dense_stats)),
        ):
            yield Case(name, operations, partial(partial, call))

    def dense_case(self, sdpa: SDPBackend) -> Case:
        """Return both passes of dense attention. Any backend but `"torch"` stands for torch's own kernel."""
        operations = int(self.ranges.diff().sum()) * 14 * self.size.heads * self.size.width
        return Case("dense attention, both passes", operations, partial(partial, self._dense_passes, sdpa))

    @torch.no_grad()
    def _derive(self, backend: str, indices: Tensor | None = None) -> None:
        """Compute what one operator takes from another."""
        self._indices = self._select(backend) if indices is None else indices
        self._stats, self._dense_stats = self._attend(backend)[1:], self._attend_densely(backend)[1:]

    def _select(self, backend: str) -> Tensor:
        budget = {"block_size": self.size.block_size, "blocks": self.size.blocks}
        return kernels.block_indexer(*self._index, **budget, key_ranges=self.ranges, backend=backend)

    def _attend(self, backend: str) -> tuple[Tensor, ...]:
        return kernels.block_attention(*self._attention, self._indices, **self._options, backend=backend)

    def _attend_densely(self, backend: str) -> tuple[Tensor, ...]:
        return kernels.dense_attention(*self._attention, scale=SCALE, key_ranges=self.ranges, backend=backend)

    def _both_passes(self, backend: str) -> list[Tensor]:
        return self._with_gradients(self._attend(backend)[0])

    def _dense_passes(self, sdpa: SDPBackend, backend: str) -> list[Tensor]:
        if backend == "torch":
            return self._with_gradients(self._attend_densely(backend)[0])
        with sdpa_kernel(sdpa):
            tensors = (tensor[None].transpose(1, 2) for tensor in self._attention)
            output = scaled_dot_product_attention(*tensors, is_causal=True, scale=SCALE, enable_gqa=True)
        return self._with_gradients(output[0].transpose(0, 1))

    def _loss(self, indices: Tensor | None, stats: tuple[Tensor, ...], backend: str) -> list[Tensor]:
        inputs = (*self._attention[:2], *self._index, indices, *stats)
        loss = kernels.block_indexer_loss(*inputs, **self._options, backend=backend)
        return self._last(*torch.autograd.grad(loss, self._index))

    def _with_gradients(self, output: Tensor) -> list[Tensor]:
        return self._last(output, *torch.autograd.grad(output, self._attention, self._x["d_output"]))

    def _last(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor[-self._checked :] for tensor in tensors]

    @property
    def _attention(self) -> list[Tensor]:
        return [self._x[name] for name in ("query", "key", "value")]

    @property
    def _index(self) -> list[Tensor]:
        return [self._x["query_index"], self._x["key_index"]]

    @property
    def _options(self) -> dict[str, object]:
        """As a parallelized model passes them."""
        return {"block_size": self.size.block_size, "scale": SCALE, "key_ranges": self.ranges, "check_indices": False}


def time_blocks(settings: Settings, model: str) -> None:
    """Time each operator, and record how many times as fast as torch's FlashAttention the sparse stage is."""
    size, lengths, checked = BLOCK_SIZES[model], [2**15, 2**17], 256
    sdpa = SDPBackend.FLASH_ATTENTION
    if settings.is_rehearsal:
        size, lengths, checked, sdpa = TINY_SIZE, [6], 2, SDPBackend.MATH
    for tokens in lengths:
        with settings.report.attempt(label := f"{model}, {tokens:,} tokens"):
            tail = (whole := BlockOperands(size, tokens, tokens, checked)).tail()
            pairs = zip(whole.cases(), tail.cases(), strict=True)
            selection, attention, loss, _ = (_time(label, *pair, "triton", settings) for pair in pairs)
            dense = _time(label, whole.dense_case(sdpa), tail.dense_case(sdpa), f"torch's {sdpa.name}", settings)
            speedups = {"attention": dense / attention, "with_the_indexer": dense / (selection + attention + loss)}
            settings.report.add(f"{label}, speed-up of blocks", **speedups)


def _time(label: str, case: Case, on_tail: Case, backend: str, settings: Settings) -> float:
    name, work = f"{label}, {case.name}, {backend}", case.prepare(backend)
    error, took = on_tail.error(work()), seconds(work, settings)
    settings.report.compare(name, error, TOLERANCE, ms=1000 * took, tflops=case.operations / took / 1e12)
    record_profile(name, work, settings)
    return took
