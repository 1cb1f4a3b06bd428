"""Estimate what one iteration of each loop costs, from a kernel's sm_90 machine code.

The instructions are counted. The cycles are a model: in one cycle a multiprocessor does 4,096 half-precision
operations on its tensor cores, moves 128 bytes of shared memory, and issues 4 warp instructions.
"""

import re
from typing import NamedTuple

from tests.support.sass import Instruction, instructions

OPERATIONS_PER_CYCLE = 4096
_SHARED_BYTES_PER_CYCLE, _ISSUED_PER_CYCLE = 128, 4
_MMA_SYNC_RATE = 0.63
"""The share of `wgmma`'s rate that the older `mma.sync` reaches on Hopper."""


class Loop(NamedTuple):
    """The cost of one iteration, over all warps of a program."""

    operations: int
    tensor_cycles: float
    shared_cycles: float
    issue_cycles: float
    mma_sync: int
    spills: int
    """Loads from and stores to local memory."""
    written_bytes: int
    """The bytes that stores and atomics write to global memory."""

    @property
    def cycles(self) -> float:
        """The cycles that it takes if matmuls, shared memory and instruction issue overlap perfectly."""
        return max(self.tensor_cycles, self.shared_cycles, self.issue_cycles)


def hot_loops(listing: str, warps: int) -> list[Loop]:
    """The innermost loops with matmuls in a listing of `cuobjdump -sass`. If none has any, all innermost loops."""
    code = instructions(listing)
    end = max(each.address for each in code if each.opcode == "EXIT")  # after it, waits for barriers jump back
    spans = {each.target: each.address for each in code if each.target is not None and each.target < each.address < end}
    loops = {
        span: _count([each for each in code if span[0] <= each.address <= span[1]], warps) for span in spans.items()
    }
    loops = {span: loop for span, loop in loops.items() if loop.operations} or loops
    return [loop for (first, last), loop in loops.items() if not any(first < a and b <= last for a, b in loops)]


def _count(body: list[Instruction], warps: int) -> Loop:
    operations = mma_sync = spills = shared = written = 0
    tensor_cycles = 0.0
    for instruction in body:
        kind = instruction.kind
        if shape := re.match(r"HGMMA\.64x(\d+)x(\d+)", instruction.opcode):
            # Four warps share the instruction. They read its right operand from shared memory, and often the left.
            columns, depth = int(shape[1]), int(shape[2])
            left_rows = 64 if instruction.operands[1].startswith("gdesc") else 0
            operations += 2 * 16 * columns * depth
            tensor_cycles += 2 * 16 * columns * depth / OPERATIONS_PER_CYCLE
            shared += 2 * (columns + left_rows) * depth // 4
        elif shape := re.match(r"HMMA\.168(\d+)", instruction.opcode):
            operations += 2 * 16 * 8 * int(shape[1])
            tensor_cycles += 2 * 16 * 8 * int(shape[1]) / OPERATIONS_PER_CYCLE / _MMA_SYNC_RATE
            mma_sync += 1
        elif kind.endswith("MMA"):
            raise ValueError(f"The cost of {instruction.opcode} is not known.")
        elif kind in ("LDS", "STS", "LDSM", "STSM", "LDGSTS", "LDL", "STL", "SHFL"):
            shared += instruction.bytes_per_warp()
            spills += kind in ("LDL", "STL")
        elif kind in ("STG", "RED", "REDG", "ATOMG"):
            written += instruction.bytes_per_warp()
    cycles = (tensor_cycles, shared / _SHARED_BYTES_PER_CYCLE, len(body) / _ISSUED_PER_CYCLE)
    tensor_cycles, shared_cycles, issue_cycles = (warps * each for each in cycles)
    return Loop(warps * operations, tensor_cycles, shared_cycles, issue_cycles, mma_sync, spills, warps * written)
