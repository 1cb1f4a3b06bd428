"""Block sizes, the grid, and the launch."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor


class Blocks(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Budget(NamedTuple):
    """What a kernel keeps for each row and each key of a block, in values."""

    shared_per_row: int
    shared_per_key: int
    sums_per_row: int
    """In fp32 registers, as the next is."""
    sums_per_key: int = 0

    def fits(self, blocks: Blocks, shared_bytes: int) -> bool:
        logits = blocks.rows * blocks.keys
        shared = 2 * (blocks.rows * self.shared_per_row + blocks.stages * blocks.keys * self.shared_per_key + logits)
        registers = blocks.rows * self.sums_per_row + blocks.keys * self.sums_per_key + logits
        return shared <= shared_bytes and registers <= _SUMS_PER_THREAD * 32 * blocks.warps


_SUMS_PER_THREAD = 160
"""Of 255 registers. The rest hold addresses, masks and operands."""

# Largest first. They are chosen to fit, by what the compiler reports; none has been timed.
_CANDIDATES = [
    Blocks(128, 64, 8, 2),
    Blocks(64, 64, 8, 2),
    Blocks(64, 32, 8, 2),
    Blocks(32, 32, 8, 2),
    Blocks(32, 16, 8, 2),
    Blocks(16, 32, 8, 1),
    Blocks(16, 16, 8, 1),
]


class Slots(NamedTuple):
    """Each query's slots, as `blocks.py` describes them."""

    ranges: Tensor
    indices: Tensor | None

    @classmethod
    def of_ranges(cls, ranges: Tensor, device: torch.device) -> "Slots":
        return cls(ranges.to(device, torch.int32, non_blocking=True).contiguous(), None)

    @classmethod
    def of_indices(cls, indices: Tensor) -> "Slots":
        """Up to the last one in use, so that short documents cost little."""
        counted = torch.arange(1, indices.shape[1] + 1, dtype=torch.int32, device=indices.device)
        ends = (counted * (indices >= 0)).amax(1)
        return cls(torch.stack([torch.zeros_like(ends), ends], 1), indices.int().contiguous())

    def part(self, rows: slice) -> "Slots":
        return Slots(self.ranges[rows], None if self.indices is None else self.indices[rows])


class Plan(NamedTuple):
    blocks: Blocks
    queries: int
    heads: int
    parts: int
    """Programs that share a query."""
    splits: int = 1
    """Programs that share its slots."""


def plan(slots: Slots, heads: int, key_heads: int, budget: Budget, *, all_heads: bool = False) -> Plan:
    group, limit = heads // key_heads, shared_memory(slots.ranges.device)
    blocks = next((blocks for blocks in _CANDIDATES if budget.fits(blocks, limit)), _CANDIDATES[-1])
    if slots.indices is not None:  # a query's keys are its own
        queries, own = 1, padded(group) if all_heads else min(padded(group), blocks.rows)
    else:
        own = triton.next_power_of_2(group) if all_heads else min(triton.next_power_of_2(group), blocks.rows)
        queries = max(1, blocks.rows // own)
    return Plan(blocks, queries, own, key_heads * -(-group // own))


def launch(kernel: triton.JITFunction, plan: Plan, slots: Slots, /, **arguments: Tensor | float) -> None:
    if queries := len(slots.ranges):
        sparse = slots.indices is not None
        indices = slots.ranges if slots.indices is None else slots.indices  # not read in a dense call
        arguments |= {"ranges": slots.ranges, "indices": indices, "topk": indices.shape[1], "queries": queries}
        arguments |= {"SPARSE": sparse, "QUERIES": plan.queries, "HEADS": plan.heads, "KEYS": plan.blocks.keys}
        with torch.cuda.device(indices.device) if indices.is_cuda else nullcontext():
            run(kernel, (-(-queries // plan.queries), plan.parts, plan.splits), plan.blocks, arguments)


def run(kernel: triton.JITFunction, grid: Sequence[int], blocks: Blocks, arguments: dict[str, Tensor | float]) -> None:
    kernel[grid](**arguments, num_warps=blocks.warps, num_stages=blocks.stages)


def padded(width: int) -> int:
    """Triton's blocks are powers of two, and its products need 16."""
    size: int = triton.next_power_of_2(max(16, width))
    return size


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes that a block may have; in the interpreter, as on an H100."""
    if device.type != "cuda":
        return 227 * 1024
    limit: int = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return limit
