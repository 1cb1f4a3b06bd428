"""The two passes of the gated delta rule. A task is one key head, with its value heads, in one sequence.

Forward saves the state before each block of tokens. Backward takes the blocks last to first, and sweeps each four
times: the state and its gradient, each as it is and transposed. So it never holds a state for each token.
"""

from typing import NamedTuple

from .compiling import LANES, compiled, inlined, kernel
from .delta_sweep import Block, Reads, Side, StateView, sweep
from .pointers import Floats, Longs, fill
from .rows import Rows, read_row, write_row
from .tasks import Tasks, claim
from .vectors import broadcast, exp, fma, lane, load, store, sum_of_lanes

BLOCK = 256


class Tensors(NamedTuple):
    """The operator's inputs and its output, or their gradients. `beta` is one wide."""

    query: Rows
    key: Rows
    value: Rows
    log_decay: Rows
    beta: Rows
    output: Rows


class States(NamedTuple):
    """A `DeltaStates`, and whether its first two have any states."""

    initial: Floats
    final: Floats
    saved: Floats
    has_initial: bool
    has_final: bool


class Sizes(NamedTuple):
    """A call's sequences and heads, and the distance between two tokens in the buffers of a `Workspace`."""

    bounds: Longs
    key_heads: int
    group: int
    stride: int


class Workspace(NamedTuple):
    """One thread's buffers for a block's tokens. They start as zeros, and their padding stays so."""

    query: Floats
    key: Floats
    value: Floats
    decay: Floats
    beta: Floats
    held: Floats
    """What the state holds for a token's key."""
    written: Floats
    """`beta * (value - held)`."""
    read: Floats
    strip: Floats
    state: Floats


class GradientWorkspace(NamedTuple):
    """The further buffers of backward."""

    d_output: Floats
    d_written: Floats
    d_held: Floats
    through_write: Floats
    through_read: Floats
    """The two parts of the key's gradient."""
    d_query: Floats
    d_key: Floats
    """These two are summed over the value heads."""
    zeros: Floats
    d_log_decay: Floats
    d_states: Floats
    """One for each value head of the group."""
    spare_state: Floats


@kernel
def forward(tasks: Tasks, sizes: Sizes, tensors: Tensors, states: States, work: Workspace) -> bool:
    """Run up to `tasks.quota` tasks. Return whether no task is left."""
    width, value_width, stride = tensors.key.width, tensors.value.width, sizes.stride
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        sequence, key_head = divmod(task, sizes.key_heads)
        start, end = sizes.bounds[sequence], sizes.bounds[sequence + 1]
        for head in range(key_head * sizes.group, (key_head + 1) * sizes.group):
            own = _place(sizes, tensors, sequence, head)
            _copy(work.state, states.initial + own, width * value_width, states.has_initial)
            for first in range(start, end, BLOCK):
                if first > start:
                    saved = states.saved + _place(sizes, tensors, first // BLOCK - 1, head)
                    _copy(saved, work.state, width * value_width, True)
                block = _advance(sizes, tensors, work, first, min(BLOCK, end - first), head)
                for token in range(block.tokens):
                    at = (token + 1) * stride
                    _add_scaled(work.read + at, _dot(work.query + at, work.key + at, width), work.written + at, stride)
                    write_row(tensors.output, first + token, head, work.read + at, 1.0)
            if states.has_final:
                _copy(states.final + own, work.state, width * value_width, True)
    return False


@kernel
def backward(
    tasks: Tasks,
    sizes: Sizes,
    tensors: Tensors,
    states: States,
    work: Workspace,
    gradients: Tensors,
    d_states: States,
    more: GradientWorkspace,
) -> bool:
    """Run up to `tasks.quota` tasks. Return whether no task is left."""
    count, stride = tensors.key.width * tensors.value.width, sizes.stride
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        sequence, key_head = divmod(task, sizes.key_heads)
        start, end, first_head = sizes.bounds[sequence], sizes.bounds[sequence + 1], key_head * sizes.group
        own = _place(sizes, tensors, sequence, first_head)
        _copy(more.d_states, d_states.final + own, sizes.group * count, d_states.has_final)
        for first in range(end - 1 - (end - 1 - start) % BLOCK, start - 1, -BLOCK):
            tokens = min(BLOCK, end - first)
            fill(more.d_query, (tokens + 1) * stride, 0)
            fill(more.d_key, (tokens + 1) * stride, 0)
            for member in range(sizes.group):
                head, before = first_head + member, states.initial + own + member * count
                if first > start:
                    before = states.saved + _place(sizes, tensors, first // BLOCK - 1, head)
                _copy(work.state, before, count, first > start or states.has_initial)
                _sweep_block(sizes, tensors, work, gradients, more, first, tokens, head)
                _write_gradients(work, gradients, more, stride, first, tokens, head)
            for token in range(tokens):
                write_row(gradients.query, first + token, key_head, more.d_query + (token + 1) * stride, 1.0)
                write_row(gradients.key, first + token, key_head, more.d_key + (token + 1) * stride, 1.0)
        if d_states.has_initial:
            _copy(d_states.initial + own, more.d_states, sizes.group * count, True)
    return False


@compiled
def _advance(sizes: Sizes, tensors: Tensors, work: Workspace, first: int, tokens: int, head: int) -> Block:
    """Read a block's inputs, and take `work.state` past it."""
    width, stride = tensors.key.width, sizes.stride
    for token in range(tokens):
        at = (token + 1) * stride
        read_row(tensors.query, first + token, head // sizes.group, work.query + at, 1.0)
        read_row(tensors.key, first + token, head // sizes.group, work.key + at, 1.0)
        read_row(tensors.value, first + token, head, work.value + at, 1.0)
        read_row(tensors.beta, first + token, head, work.beta + token + 1, 1.0)
        read_row(tensors.log_decay, first + token, head, work.decay + at, 1.0)
        if tensors.log_decay.width == 1:
            fill(work.decay + at, stride, lane(exp(broadcast(work.decay[at])), 0))
        else:
            fill(work.decay + at + width, stride - width, 0)
            for column in range(at, at + width, LANES):
                store(work.decay + column, exp(load(work.decay + column)))
    fill(work.decay + (tokens + 1) * stride, stride, 1)
    fill(work.key + (tokens + 1) * stride, stride, 0)
    block, reads = (
        Block(tokens, stride, work.decay, work.beta, work.strip),
        Reads(work.key, work.held, work.read, work.value),
    )
    keys, values = Side(work.key, work.query), Side(work.written, work.value)
    sweep(block, _matrix(tensors, work.state, False), keys, values, reads, transposed=False, backward=False)
    return block


@compiled
def _sweep_block(
    sizes: Sizes,
    tensors: Tensors,
    work: Workspace,
    gradients: Tensors,
    more: GradientWorkspace,
    first: int,
    tokens: int,
    head: int,
) -> None:
    """Take a head's gradient of the state back over a block, from `work.state` before it, and fill the buffers."""
    width, value_width, stride = tensors.key.width, tensors.value.width, sizes.stride
    count, spare, keys = width * value_width, more.spare_state, Side(work.key, work.query)
    d_state, errors = more.d_states + head % sizes.group * count, Side(more.d_held, more.d_output)
    for token in range(tokens):
        read_row(gradients.output, first + token, head, more.d_output + (token + 1) * stride, 1.0)
    fill(more.d_held + (tokens + 1) * stride, stride, 0)

    _copy(spare, work.state, count, True)
    block = _advance(sizes, tensors, work, first, tokens, head)
    _copy(work.state, spare, count, True)
    _copy(spare, d_state, count, True)
    reads = Reads(work.key, more.d_written, work.read, more.zeros)
    sweep(block, _matrix(tensors, d_state, False), keys, errors, reads, transposed=False, backward=True)
    reads = Reads(work.written, more.through_write, work.read, more.zeros)
    sweep(block, _matrix(tensors, spare, True), errors, keys, reads, transposed=True, backward=True)
    fill(more.d_log_decay, stride, 0)  # an earlier sequence may have left a NaN in the padding
    for row in range(width):  # the first token's gradient of the log decay, from which the others' follow
        total = 0.0
        for column in range(row * value_width, (row + 1) * value_width):
            total += d_state[column] * work.state[column]
        more.d_log_decay[row] = total
    reads = Reads(more.d_held, more.through_read, work.read, more.zeros)
    writes = Side(work.written, more.d_output)
    sweep(block, _matrix(tensors, work.state, True), writes, keys, reads, transposed=True, backward=False)


@compiled
def _write_gradients(
    work: Workspace, gradients: Tensors, more: GradientWorkspace, stride: int, first: int, tokens: int, head: int
) -> None:
    """Write a head's gradients for a block, and add its part of the query's and the key's."""
    width, value_width, scalar = gradients.key.width, gradients.value.width, work.strip
    for token in range(tokens):
        at = (token + 1) * stride
        write_row(gradients.value, first + token, head, more.d_held + at, -1.0)
        _add_scaled(work.held + at, -1.0, work.value + at, value_width)
        scalar[0] = _dot(more.d_written + at, work.held + at, value_width)
        write_row(gradients.beta, first + token, head, scalar, -1.0)

        if gradients.log_decay.width == 1:
            scalar[0] = _sum(more.d_log_decay, width)
        write_row(
            gradients.log_decay,
            first + token,
            head,
            scalar if gradients.log_decay.width == 1 else more.d_log_decay,
            1.0,
        )
        overlap = broadcast(_dot(more.d_output + at, work.written + at, value_width))
        for column in range(0, width, LANES):
            place = at + column
            key, writes, reads = (
                load(work.key + place),
                load(more.through_write + place),
                load(more.through_read + place),
            )
            d_query = fma(overlap, key, load(work.read + place))
            store(more.d_query + place, load(more.d_query + place) + d_query)
            store(more.d_key + place, load(more.d_key + place) + writes + reads)
            change = key * (writes - reads) - load(work.query + place) * d_query
            store(more.d_log_decay + column, load(more.d_log_decay + column) + change)


@inlined
def _place(sizes: Sizes, tensors: Tensors, number: int, head: int) -> int:
    """Return where a head's state begins in a tensor `[count, N, D, V]`."""
    return (number * sizes.key_heads * sizes.group + head) * tensors.key.width * tensors.value.width


@inlined
def _matrix(tensors: Tensors, state: Floats, transposed: bool) -> StateView:
    width, value_width = tensors.key.width, tensors.value.width
    if transposed:
        return StateView(state, value_width, width, 1, value_width)
    return StateView(state, width, value_width, value_width, 1)


@compiled
def _copy(target: Floats, source: Floats, count: int, exists: bool) -> None:
    """Copy a state, or write zeros in place of one that does not exist."""
    if not exists:
        fill(target, count, 0)
        return
    for position in range(count):
        target[position] = source[position]


@inlined
def _dot(left: Floats, right: Floats, width: int) -> float:
    total = broadcast(0)
    for column in range(0, width, LANES):
        total = fma(load(left + column), load(right + column), total)
    return float(lane(sum_of_lanes(total), 0))


@inlined
def _sum(values: Floats, width: int) -> float:
    total = broadcast(0)
    for column in range(0, width, LANES):
        total = total + load(values + column)
    return float(lane(sum_of_lanes(total), 0))


@inlined
def _add_scaled(target: Floats, factor: float, values: Floats, width: int) -> None:
    for column in range(0, width, LANES):
        store(target + column, fma(broadcast(factor), load(values + column), load(target + column)))
