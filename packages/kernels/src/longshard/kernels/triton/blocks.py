"""The device functions that the kernels share.

Upper-case arguments are compile-time constants. `N` counts heads and `G` key heads. `D`, `R` and `V` are the widths of
a key, its rope part and a value, and `DP`, `RP` and `VP` are the same padded to powers of two. A row of `kv` is `ROW`
wide, with the value at column `VALUE`, which is 0 if the value is the key. Offsets are 64-bit wherever they count
tokens, because a full-size query passes 2**31 values at 29,128 tokens.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e38)
"""A running maximum starts here. It is finite, because -inf minus -inf is NaN for a row that has seen no key yet."""
GRADIENT_SCALE = tl.constexpr(16384.0)
"""A score's gradient is a difference of probabilities. This factor keeps the small ones within fp16's range."""
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def own_ranges(ranges: tl.tensor, query: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the range `[start, end)` of each query, and the span `[first, last)` of them all."""
    start = tl.load(ranges + 2 * query, exists, 0)
    end = tl.load(ranges + 2 * query + 1, exists, 0)
    last = tl.max(tl.where(start < end, end, 0))
    return start, end, tl.min(tl.where(start < end, start, last)), last


@triton.jit
def own_row(ranges: tl.tensor) -> tuple[tl.tensor, ...]:
    """In a kernel with a program for each query, return the query, its first slot, and the number of its slots."""
    token = tl.program_id(0).to(tl.int64)
    start = tl.load(ranges + 2 * token)
    return token, start, tl.load(ranges + 2 * token + 1) - start


@triton.jit
def at_least_one_step(first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Return a loop's end, so that it runs at least once. Otherwise the assembler stops overlapping its matmuls."""
    last = tl.maximum(last, first + 1)
    tl.assume(first < last)
    return last


@triton.jit
def awaited(product: tl.tensor) -> tl.tensor:
    """Return an fp32 matmul's result unchanged, once that matmul and all earlier ones have finished.

    On Hopper, a matmul whose result is only carried into a loop's next trip runs on into that trip. If its left operand
    is in registers, Triton 3.6 and 3.7 overwrite those meanwhile (triton-lang/triton#9433). Any other use of the result
    makes the compiler wait, and an empty piece of assembly is a use that costs no instruction.
    """
    if _INTERPRETED:
        return product
    return tl.inline_asm_elementwise("", "=r,0", [product], tl.float32, is_pure=True, pack=1)


@triton.jit
def _tile(rows: tl.tensor, exists: tl.tensor, width: tl.tensor, PADDED: tl.constexpr) -> tuple[tl.tensor, ...]:
    columns = tl.arange(0, PADDED)[None, :]
    return rows[:, None] + columns, exists[:, None] & (columns < width)


@triton.jit
def load(rows: tl.tensor, exists: tl.tensor, width: tl.tensor, PADDED: tl.constexpr) -> tl.tensor:
    """Load a tile, given a pointer to each of its rows. Missing rows, and columns from `width` on, are zero."""
    pointers, inside = _tile(rows, exists, width, PADDED)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store(rows: tl.tensor, exists: tl.tensor, values: tl.tensor, width: tl.tensor) -> None:
    """Store the first `width` columns of a tile's existing rows, given a pointer to each row."""
    pointers, inside = _tile(rows, exists, width, values.shape[1])
    tl.store(pointers, values, inside)


@triton.jit
def accumulate(rows: tl.tensor, exists: tl.tensor, values: tl.tensor, unit: tl.tensor, width: tl.tensor) -> None:
    """Add a tile into an `Accumulator`."""
    pointers, inside = _tile(rows, exists, width, values.shape[1])
    if rows.dtype.element_ty == tl.int64:
        values = (values * tl.load(unit)).to(tl.int64)
    tl.atomic_add(pointers, values, inside, sem="relaxed")


@triton.jit
def softmax_step(
    logits: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Run one step of an online softmax in base 2.

    It returns `exp2(logits - new_max)`, the factor that rescales earlier sums, and the new `row_max` and `row_sum`. The
    exponentials are downcast to `DTYPE` before they are summed.
    """
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    probs, rescale = tl.exp2(logits - new_max[:, None]).to(DTYPE), tl.exp2(row_max - new_max)
    return probs, rescale, new_max, row_sum * rescale + tl.sum(probs.to(tl.float32), 1)


@triton.jit
def store_stats(
    row_maxes: tl.tensor, row_sums: tl.tensor, exists: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> None:
    """Store the statistics in base e, as zeros for a row without keys."""
    tl.store(row_maxes, tl.where(row_sum == 0, 0.0, row_max / LOG2E), exists)
    tl.store(row_sums, row_sum, exists)


@triton.jit
def load_lse(row_maxes: tl.tensor, row_sums: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Load the statistics, and return the log-sum-exp in base 2."""
    return tl.load(row_maxes, exists, 0.0) * LOG2E + tl.log2(tl.maximum(tl.load(row_sums, exists, 1.0), 1.0))
