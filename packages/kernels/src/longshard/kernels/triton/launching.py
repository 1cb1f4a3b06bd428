"""Choose a kernel's block sizes, and launch it.

Sizes for real models on a Hopper GPU are in `hopper.json`, which `tools/benchmark gpu tune` makes. Any other shape
or GPU gets the largest blocks that fit by an estimate. If the GPU refuses a kernel all the same, it gets smaller ones.
"""

import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

import torch
import triton
from triton.runtime.errors import OutOfResources, PTXASError

TUNED_FILE = Path(__file__).with_name("hopper.json")
OPTIONS = {"enable_fp_fusion": True}
"""The compiler's options for every kernel. Triton 3.9 warns that its default for this one is about to change."""

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_LOG = logging.getLogger("longshard.kernels")
_TOO_LARGE: dict[tuple[str, torch.device], int] = {}
"""For each launch that a GPU has refused, the `Budget.shared_bytes` of the smallest blocks that it refused."""


class Blocks(NamedTuple):
    """A kernel's two block sizes, and its numbers of warps and pipeline stages."""

    outer: int
    """The size of what a program owns, such as its queries."""
    inner: int
    """The size of what one step of its loop reads, such as keys."""
    warps: int
    stages: int


class Budget(NamedTuple):
    """How many values a kernel keeps for each element of its outer and its inner block."""

    shared_per_outer: int
    shared_per_inner: int
    sums_per_outer: int
    """This and the next count fp32 accumulators. The first two count half-precision values in shared memory."""
    sums_per_inner: int = 0
    outer: tuple[int, int] = (16, 128)
    """The least and the greatest outer size that it can use."""

    def shared_bytes(self, blocks: Blocks) -> int:
        """Estimate the shared memory that these blocks need."""
        outer, inner, _, stages = blocks
        return 2 * (outer * self.shared_per_outer + stages * inner * (self.shared_per_inner + outer))

    def fits(self, blocks: Blocks, shared_bytes: int) -> bool:
        """Estimate whether these blocks fit the shared memory and the registers."""
        outer, inner, warps, _ = blocks
        registers = outer * self.sums_per_outer + inner * self.sums_per_inner + outer * inner
        return self.shared_bytes(blocks) <= shared_bytes and registers <= _SUMS_PER_THREAD * 32 * warps

    def smallest_blocks(self) -> Blocks:
        """Return the blocks of last resort."""
        return Blocks(self.outer[0], 16, 8, 1)


_SUMS_PER_THREAD = 160
"""So many of a thread's 255 registers may hold accumulators. The rest hold addresses, masks and operands."""


class _BlocksShrunkError(Exception):
    """A kernel did not fit the GPU, and will have smaller blocks from now on."""


def shrinking_blocks(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a function that makes a `Launch`, so that it starts again whenever a kernel has got smaller blocks.

    The launch alone cannot be repeated, because grids and buffers depend on the blocks.
    """

    @wraps(function)
    def repeat(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        while True:
            with suppress(_BlocksShrunkError):
                return function(*args, **kwargs)

    return repeat


class Launch:
    """A kernel with its blocks for one shape. `sizes` are those of its constants that the best blocks depend on."""

    def __init__(self, kernel: triton.JITFunction, budget: Budget, device: torch.device, /, **sizes: int) -> None:
        self.kernel, self.sizes, self._budget, self._device = kernel, sizes, budget, device
        self.name = " ".join([kernel.__name__, *(f"{name}={int(size)}" for name, size in sizes.items())])
        self.blocks = choose_blocks(self.name, budget, device, _TOO_LARGE.get((self.name, device), math.inf))

    def __call__(self, grid: Sequence[int], /, **arguments: object) -> None:
        """Launch the kernel on this grid."""
        options = {"num_warps": self.blocks.warps, "num_stages": self.blocks.stages}
        try:
            run(self.name, self.kernel, grid, {**self.sizes, **arguments, **options})
        except (OutOfResources, PTXASError) as error:
            if self.blocks == self._budget.smallest_blocks():
                raise
            _LOG.info("%s does not fit with %s, and gets smaller blocks: %s", self.name, self.blocks, error)
            _TOO_LARGE[self.name, self._device] = self._budget.shared_bytes(self.blocks)
            raise _BlocksShrunkError from error


def run(_name: str, kernel: triton.JITFunction, grid: Sequence[int], arguments: dict[str, object]) -> None:
    """Launch a kernel. Every launch comes here, so that the tuner can time it by name, and the tests can compile it."""
    if all(grid):
        first = next(value for value in arguments.values() if isinstance(value, torch.Tensor))
        with torch.cuda.device_of(first):
            kernel[tuple(grid)](**arguments, **OPTIONS)


@cache
def choose_blocks(name: str, budget: Budget, device: torch.device, too_large: float) -> Blocks:
    """Return the best blocks for this launch that, by its budget, need less shared memory than `too_large`."""
    smaller = (blocks for blocks in _best_blocks(name, budget, device) if budget.shared_bytes(blocks) < too_large)
    return next(smaller, budget.smallest_blocks())


def _best_blocks(name: str, budget: Budget, device: torch.device) -> Iterator[Blocks]:
    """Yield the tuned blocks, and then all that fit the budget, the largest first."""
    capability, shared_bytes = gpu_of(device)
    if capability == (9, 0) and (tuned := json.loads(TUNED_FILE.read_text()).get(name)):
        yield Blocks(*tuned)
    for size, inner in ((128, 64), (64, 64), (64, 32), (32, 32), (16, 32), (16, 16)):
        outer = min(max(size, budget.outer[0]), budget.outer[1])
        for blocks in (Blocks(outer, inner, warps, stages) for warps in (4, 8) for stages in (3, 2)):
            if outer <= 16 * blocks.warps and budget.fits(blocks, shared_bytes):
                yield blocks


@cache
def gpu_of(device: torch.device) -> tuple[tuple[int, int], int]:
    """Return the compute capability, and a program's shared memory in bytes. The interpreter counts as an H100."""
    if device.type != "cuda":
        return (9, 0), 227 * 1024
    shared_bytes: int = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return torch.cuda.get_device_capability(device), shared_bytes


def padded(width: int) -> int:
    """Round a width up to a power of two, as Triton's blocks need, and to at least 16, as its matmuls need."""
    return 1 << (max(16, width) - 1).bit_length()


def blocks_of(length: int, size: int) -> int:
    """Divide and round up. `triton.cdiv` would take 5 µs a call."""
    return -(-length // size)
