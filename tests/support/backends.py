"""What each backend promises, and the one comparison that holds it to the reference.

Triton and FlashAttention run on a GPU if there is one, and otherwise in Triton's interpreter and on a stand-in.
Ascend's kernels always run on a stand-in.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch

from longshard import kernels
from longshard.kernels.latent import absorbed, expanded
from longshard.kernels.tiled import tiles
from tests.support.compare import BF16_TOLERANCE, assert_near
from tests.support.dsa_inputs import dsa_layer, leaves, with_gradients

ON_GPU = torch.cuda.device_count() > 0
GPU_OR_CPU = "cuda" if ON_GPU else "cpu"


def assert_each_near(found, expected, tolerance, name):
    """Compare value by value, relative to the largest."""
    largest = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(found.to(expected.dtype), expected, rtol=0, atol=tolerance * max(1.0, largest), msg=name)


@dataclass(frozen=True)
class Backend:
    name: str
    tolerances: dict
    """For each dtype that it takes, the main one first."""
    device: str = "cpu"
    compare: Callable = assert_near
    reference_dtype: torch.dtype | None = torch.float64
    """What the reference computes in, or `None` for the inputs' dtype."""
    sums_exactly: bool = False
    """Whether the statistics and the loss keep to fp32's tolerance, even for inputs in half precision."""
    swapped_rows: float = 0
    """The share of the queries for which rounding may swap keys at the top-k's threshold."""
    has_true_max: bool = True
    """Whether `softmax_max` is the largest logit, and not just any value up to the log-sum-exp."""
    is_general: bool = True
    """Whether its sparse operators take any shape. Otherwise the common cases are only dense."""
    has_keywords: bool = True
    """Whether it takes `return_lse`, `head_weights` and the target."""
    has_blocks: bool = True
    is_interpreted: bool = False
    seeds: int = 12
    may_refuse: str | None = None
    """A call that it refuses with these words runs on the torch backend. Any other refusal is an error."""
    small_limits: dict = field(default_factory=dict)
    """Settings of `longshard.kernels` with which even a small call runs in several pieces."""
    calls: Counter = field(default_factory=Counter)
    """How often it has run each operator."""

    @property
    def dtype(self):
        return next(iter(self.tolerances))

    @property
    def is_reference(self):
        return self.name == "reference"

    def use_small_pieces(self, monkeypatch):
        for name, limit in self.small_limits.items():
            monkeypatch.setattr(f"longshard.kernels.{name}", limit)

    def run(self, tensors, layer=dsa_layer, *, dtype=None, indices=None, **options):
        """Return a layer's results and gradients by name. `indices` replace the indexer's own."""
        x = leaves({name: tensor.to(self.device) for name, tensor in tensors.items()}, dtype)
        return with_gradients(layer(Operators(self, indices), x, **options), x)

    def assert_conforms(
        self, tensors, layer=dsa_layer, *, tolerance=None, trusted="reference", indices=None, **options
    ):
        """Compare a layer's results, gradients and dtypes with those of the trusted backend, and return them."""
        dtype, found = tensors["query"].dtype, self.run(tensors, layer, indices=indices, **options)
        run_trusted = partial(
            Backend(trusted, {}, self.device).run, tensors, layer, dtype=self.reference_dtype, **options
        )
        expected = run_trusted(indices=indices)
        if "indices" in found:
            chosen, wanted = found["indices"], expected["indices"]
            assert chosen.dtype == wanted.dtype
            assert torch.equal(chosen < 0, wanted < 0)
            swapped = (chosen != wanted).any(-1)
            assert swapped.sum() <= self.swapped_rows * swapped.numel()
            if swapped.any():  # the rest is compared on one choice of keys
                expected = run_trusted(indices=chosen)

        comparable = self._comparable(expected)
        for name, tensor in self._comparable(found).items():
            is_rounded = name == "output" or name.startswith("d_")
            assert tensor.dtype == (dtype if is_rounded else torch.promote_types(dtype, torch.float32)), name
            if comparable[name].any():
                allowed = tolerance or self.tolerances[tensor.dtype if self.sums_exactly else dtype]
                self.compare(tensor, comparable[name], allowed, name)
            else:  # as the query's gradient with one key, which a kernel gets as the difference of two rounded sums
                assert tensor.shape == comparable[name].shape, name
                assert (tensor.abs() <= min(1e-5, self.tolerances[dtype])).all(), name
        return found

    def _comparable(self, results):
        results = {name: tensor for name, tensor in results.items() if name != "indices"}
        if not self.has_true_max:
            results["sum of exponentials"] = (results.pop("max").exp() * results.pop("sum")).log1p()
        return results


class Operators:
    """The functions of `longshard.kernels`, on one backend."""

    def __init__(self, backend, indices=None):
        self._backend = backend
        if indices is not None:
            self.lightning_indexer = self.block_indexer = lambda *_, **__: indices.to(backend.device)

    def __getattr__(self, operator):
        return partial(self._call, operator)

    def _call(self, operator, *arguments, **options):
        call = partial(getattr(kernels, operator), *arguments, **options)
        try:
            results = call(backend=self._backend.name)
        except ValueError as error:
            if not self._backend.may_refuse or self._backend.may_refuse not in str(error):
                raise
            return call(backend="torch")
        self._backend.calls[operator] += 1
        return results


def mostly_slow(values, quick):
    """Return a test's parameters, of which all but the `quick` ones are marked slow."""
    return [pytest.param(value, marks=[] if value in quick else [pytest.mark.slow]) for value in values]


def use_small_latent_pieces(monkeypatch):
    """A piece then has 16 absorbed queries, or 256 expanded keys."""
    for form in (absorbed, expanded):
        monkeypatch.setattr(form, "_CPU_VALUES", 1)
        monkeypatch.setattr(form, "_ACCELERATOR_VALUES", 1)


_HALF = {torch.bfloat16: BF16_TOLERANCE, torch.float16: 4e-3}
_UPCAST_HALF = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

REFERENCE = Backend("reference", {torch.float32: 1e-5})
TORCH = Backend(
    "torch",
    {torch.float64: 1e-10, torch.float32: 1e-5, **_UPCAST_HALF},
    sums_exactly=True,
    seeds=60,
    small_limits={
        "tiled.tiles._CPU": tiles.TileSize(rows=20, keys=7, queries=5, gathered=700),
        "tiled.blocks._SLOTS": 2000,
    },
)
NUMBA = Backend(
    "numba",
    {torch.float32: 2e-5, **_UPCAST_HALF},
    compare=assert_each_near,
    sums_exactly=True,
    small_limits={"fused.blocks._MAX_PAIRS": 20},
)
TRITON = Backend(
    "triton",
    _HALF if ON_GPU else _HALF | {torch.float32: 1e-5},
    GPU_OR_CPU,
    swapped_rows=0.02,
    is_interpreted=not ON_GPU,
    small_limits={"triton.indexer.SCORE_SCRATCH": 100, "triton.sparse.SPARSE_SCRATCH": 100},
)
FLASH = Backend(
    "flash",
    {torch.float16: 4e-3, torch.bfloat16: BF16_TOLERANCE},
    GPU_OR_CPU,
    has_true_max=False,
    is_general=False,
    has_blocks=False,
    may_refuse="it has no",
    small_limits={"flash.CALL_VALUES": 1500},
)
NPU = Backend(
    "npu",
    {dtype: 2 * torch.finfo(dtype).eps for dtype in (torch.float16, torch.bfloat16)},
    reference_dtype=None,
    is_general=False,
    has_keywords=False,
    has_blocks=False,
    small_limits={"npu.limits.MAX_KEYS": 16},
)
BUILT_IN = {each.name: each for each in (REFERENCE, TORCH, NUMBA, TRITON, FLASH, NPU)}


def registered(name, device):
    """Describe a user's backend. It may refuse any call, and gets the freedoms that any built-in backend has."""
    tolerances = {torch.float32: 2e-5, torch.float64: 1e-10, torch.bfloat16: 1.6e-2, torch.float16: 4e-3}
    return Backend(name, tolerances, device, swapped_rows=0.02, has_true_max=False, may_refuse="cannot run this")
