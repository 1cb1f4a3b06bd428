"""The block indexer's scores, which are pooled before they leave the chip."""

import triton
import triton.language as tl

from .blocks import at_least_one_step, load

_NO_START = tl.constexpr(2**31 - 1)

# fmt: off


@triton.jit(do_not_specialize=["rows", "local_blocks"])
def block_scores(
    query: tl.tensor, key: tl.tensor, ranges: tl.tensor, rows: tl.tensor, local_blocks: tl.tensor,
    scores: tl.tensor, width: tl.tensor,
    G: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, BLOCK: tl.constexpr, PART: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Write `scores[row, block]`, the largest visible `query . key`. A row is one of the `G` heads of a query.

    A step takes `PART` keys each of `KEYS / PART` blocks. The latest blocks get NaN, which `top_k` ranks highest. The
    grid's second dimension splits the blocks.
    """
    BLOCKS: tl.constexpr = KEYS // PART
    PARTS: tl.constexpr = (BLOCK + PART - 1) // PART
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    q = load(query + row * D, row < rows, D, DP)
    start, end = tl.load(ranges + row // G * 2, row < rows, 0), tl.load(ranges + row // G * 2 + 1, row < rows, 0)
    start, column = tl.where(start < end, start, _NO_START), tl.arange(0, KEYS)
    # Blocks count from a document's start, so the rows of each document take their turn.
    document = tl.min(start)
    while document < _NO_START:
        length = tl.where(start == document, end - document, 0)
        longest, shortest = tl.max(length), tl.min(tl.where(start == document, length, _NO_START))
        steps = tl.cdiv(tl.cdiv(longest, BLOCK * BLOCKS) - tl.program_id(1), tl.num_programs(1)) * PARTS
        blocks, best = tl.cdiv(length, BLOCK)[:, None], tl.full([ROWS, BLOCKS], -float("inf"), tl.float32)
        for step in range(at_least_one_step(0, steps)):
            first = (tl.program_id(1) + step // PARTS * tl.num_programs(1)) * BLOCKS
            inside = step % PARTS * PART + column % PART
            offset = (first + column // PART) * BLOCK + inside
            dots = tl.dot(q, tl.trans(load(key + (document + offset).to(tl.int64) * D, offset < longest, D, DP)))
            if (BLOCK % PART != 0) | ((first + BLOCKS) * BLOCK > shortest):
                visible = (offset[None, :] < length[:, None]) & (inside < BLOCK)[None, :]
                dots = tl.where(visible, dots, -float("inf"))
            pooled = tl.max(tl.reshape(dots, [ROWS, BLOCKS, PART]), 2)
            best = pooled if PARTS == 1 else tl.where(step % PARTS == 0, pooled, tl.maximum(best, pooled))
            block = first + tl.arange(0, BLOCKS)[None, :]
            score = tl.where(block >= blocks - local_blocks, float("nan"), tl.where(best == best, best, float("inf")))
            tl.store(scores + row[:, None] * width + block, score, (block < blocks) & (step % PARTS == PARTS - 1))
        document = tl.min(tl.where(start > document, start, _NO_START))
