"""The inner loop of the gated delta rule: one pass of a state, or of its gradient, over a block of tokens.

On a CPU, taking one token at a time needs fewer operations than matmuls on chunks do, and a decay for each channel
costs nothing more. The state's columns do not interact, so a strip of them stays in the first cache for a whole block.

A block's buffers have a row for each token, between two rows of a token that changes nothing.
"""

from typing import NamedTuple

from .compiling import LANES, compiled, inlined
from .pointers import Floats
from .vectors import Vector, broadcast, fma, load, store

STRIP = 2 * LANES
"""The number of a state's columns that a sweep works on at once."""
_NEGLIGIBLE = 1e-25
"""Smaller values of a state become 0. Left to decay, they would turn subnormal and slow, and never reach 0."""


class Block(NamedTuple):
    """What all sweeps over a block share. `stride` is the distance between two tokens in every buffer."""

    tokens: int
    stride: int
    decay: Floats
    beta: Floats
    strip: Floats


class StateView(NamedTuple):
    """A state as a sweep sees it. Swapping the sizes and the strides transposes it."""

    data: Floats
    rows: int
    columns: int
    row_stride: int
    column_stride: int


class Side(NamedTuple):
    """The tokens' vectors along a matrix's rows, or along its columns.

    Attributes:
        update: The key, or on the values' side what a token writes.
        output: The query, or on the values' side the output's gradient.
    """

    update: Floats
    output: Floats


class Reads(NamedTuple):
    """What a sweep reads from the matrix.

    Attributes:
        probe: The tokens' vectors along the rows.
        probed: Receives `probe @ matrix`.
        output: Receives `rows.output @ matrix`, in a sweep of a state.
        target: If the rows are the keys' channels, a token then writes `beta * (target - probed)`.
    """

    probe: Floats
    probed: Floats
    output: Floats
    target: Floats


@inlined
def sweep(
    block: Block, matrix: StateView, rows: Side, columns: Side, reads: Reads, transposed: bool, backward: bool
) -> None:
    """Advance a state from the block's first token to its last, or with `backward` take its gradient the other way.

    A token reads the state after decay and before writing, and the gradient of its own new state. The two flags must be
    constants, so that the innermost loop is compiled without them.
    """
    for first in range(0, matrix.columns, STRIP):
        _load_strip(matrix, first, block.strip)
        for step in range(block.tokens + 1):
            token = block.tokens - step if backward else step + 1
            # A step finishes the previous token's update, so that it passes over the strip only once.
            at, previous = token * block.stride, (token + 1 if backward else token - 1) * block.stride
            decay = block.decay + (previous if backward else at)
            update, output = _pair(columns.update + previous + first), _pair(columns.output + at + first)
            decays = _pair(decay + first)
            probed = read = (broadcast(0), broadcast(0))
            for row in range(matrix.rows):
                if not transposed:
                    decays = (broadcast(decay[row]), broadcast(decay[row]))
                values = _add_scaled(_pair(block.strip + row * STRIP), rows.update[previous + row], update)
                values = (values[0] * decays[0], values[1] * decays[1])
                if backward:
                    values = _add_scaled(values, rows.output[at + row], output)
                else:
                    read = _add_scaled(read, rows.output[at + row], values)
                probed = _add_scaled(probed, reads.probe[at + row], values)
                _store_pair(block.strip + row * STRIP, values)
            if step == block.tokens:
                break
            _store_pair(reads.probed + at + first, probed)
            if not backward:
                _store_pair(reads.output + at + first, read)
            if not transposed:
                target, beta = _pair(reads.target + at + first), broadcast(block.beta[token])
                written = (beta * (target[0] - probed[0]), beta * (target[1] - probed[1]))
                _store_pair(columns.update + at + first, written)
        _store_strip(matrix, first, block.strip)


@compiled
def _load_strip(matrix: StateView, first: int, strip: Floats) -> None:
    for row in range(matrix.rows):
        for column in range(STRIP):
            inside = first + column < matrix.columns
            value = matrix.data[row * matrix.row_stride + (first + column) * matrix.column_stride] if inside else 0
            strip[row * STRIP + column] = 0 if abs(value) < _NEGLIGIBLE else value


@compiled
def _store_strip(matrix: StateView, first: int, strip: Floats) -> None:
    for row in range(matrix.rows):
        for column in range(first, min(first + STRIP, matrix.columns)):
            matrix.data[row * matrix.row_stride + column * matrix.column_stride] = strip[row * STRIP + column - first]


@inlined
def _pair(source: Floats) -> tuple[Vector, Vector]:
    return load(source), load(source + LANES)


@inlined
def _store_pair(target: Floats, values: tuple[Vector, Vector]) -> None:
    store(target, values[0])
    store(target + LANES, values[1])


@inlined
def _add_scaled(total: tuple[Vector, Vector], factor: float, values: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
    return fma(broadcast(factor), values[0], total[0]), fma(broadcast(factor), values[1], total[1])
