"""Run a layer as its policy says.

    _whole          before, mixer and after on all tokens, with ordinary autograd
    _checkpointed   the same under torch's checkpoint, whose recomputation reuses the mixer's choices
    _in_chunks      without a graph: `before` of all chunks, the mixer's exchange, then each chunk's mixer and `after`
    _backward       the same again, but each chunk is differentiated at once; then the exchange, and last `before`

So backward in chunks holds only one chunk's activations at a time. A layer that backward does not go through runs
without a graph in any of these ways, except for the mixer's loss.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial, reduce
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from longshard.kernels.internal import Kept

from .layer import LayerCall, LayerPolicy, Mixer
from .recomputing import capture_recompute_context, own_graph, uncached_autocast
from .tape import ChunkTape, LossTape, Tape, joined


def run_layer(layer: LayerCall, mixer: Mixer, policy: LayerPolicy, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
    """Run a layer on this rank's tokens, `[B, S, ...]`. Every rank must make this call, with the same policy.

    Returns:
        The layer's output, and the mixer's loss summed over this rank's tokens, if it has one.
    """
    has_graph = torch.is_grad_enabled()
    loss_in_forward = has_graph and mixer.has_loss and policy.loss_in_forward
    tape = LossTape(layer.parameters, layer.loss_factor, retain=not layer.is_compiled) if loss_in_forward else Tape()
    if policy.chunk_tokens is not None:
        output = _in_chunks(layer, mixer, policy, hidden, tape)
    elif has_graph and policy.recomputes:
        output = _checkpointed(layer, mixer, policy, hidden, tape)
    else:
        output = _whole(layer, mixer, policy, hidden, tape)
    if has_graph and not policy.differentiates:
        output = _Bypass.apply(hidden, output)  # type: ignore[no-untyped-call]
    return output, tape.loss()


def _whole(layer: LayerCall, mixer: Mixer, policy: LayerPolicy, hidden: Tensor, tape: Tape) -> Tensor:
    def mix(make_steps: Callable[[], Any]) -> Tensor:
        (mixed,) = mixer.mix([_steps(make_steps, tape)], [slice(0, hidden.shape[1])], tape)
        return mixed

    with nullcontext() if policy.differentiates else torch.no_grad():
        return layer.whole(hidden, mix)


def _checkpointed(layer: LayerCall, mixer: Mixer, policy: LayerPolicy, hidden: Tensor, tape: Tape) -> Tensor:
    """Use torch's checkpoint, which ends its recomputation early and so skips the MLP's last matmul."""
    first = [tape]  # backward must not keep it, since its loss refers to the checkpoint

    def run(hidden: Tensor) -> Tensor:
        if first:
            return _whole(layer, mixer, policy, hidden, first.pop())
        again = mixer.again(mixer.choices, with_loss=not policy.loss_in_forward)
        return _whole(layer, again, policy, hidden, Tape())

    return cast(Tensor, layer.checkpoint(run, hidden))


def _steps(make: Callable[[], Any], tape: Tape) -> Any:
    # The steps' constructor may already use the weights that the mixer's loss trains.
    with nullcontext() if torch.is_grad_enabled() else tape.loss_graph():
        return make()


def _in_chunks(layer: LayerCall, mixer: Mixer, policy: LayerPolicy, hidden: Tensor, tape: Tape) -> Tensor:
    tokens, size = hidden.shape[1], cast(int, policy.chunk_tokens)
    chunks = [slice(first, min(first + size, tokens)) for first in range(0, tokens, size)]
    chunked = layer if policy.chunks_after else replace(layer, after=lambda _hidden, mixed, _carried, _rows: mixed)
    recomputes = policy.differentiates and torch.is_grad_enabled()
    tape.kept = kept = Kept() if recomputes and policy.keeps_kernel_results else None
    context = capture_recompute_context(hidden)
    with torch.no_grad(), uncached_autocast(hidden.device):
        inputs = hidden.detach().split(size, 1)
        entered = [layer.before(each) for each in inputs]
        carries = len(entered[0]) > 1
        output = joined(list(_chunk_outputs(chunked, mixer, chunks, inputs, entered, tape)))
    if recomputes:
        backward = partial(_backward, chunked, mixer.again(None, with_loss=False), chunks, context)
        saved = [mixer.choices, *(kept or ())]
        output = _Recomputed.apply(backward, [output, *saved], hidden, *layer.parameters)  # type: ignore[no-untyped-call]
    if policy.chunks_after:
        return output

    def after(hidden: Tensor, mixed: Tensor) -> Tensor:
        # What `before` carries has no graph yet, and must not be saved. So it is computed again, if there is any.
        return layer.after(hidden, mixed, layer.before(hidden)[1:] if carries else (), slice(0, tokens))

    with torch.set_grad_enabled(recomputes):
        return cast(Tensor, layer.checkpoint(after, hidden, output)) if recomputes else after(hidden, output)


def _chunk_outputs(
    layer: LayerCall,
    mixer: Mixer,
    chunks: Sequence[slice],
    inputs: Sequence[Tensor],
    entered: list[Sequence[Tensor]],
    tape: Tape,
) -> Generator[Tensor, None, None]:
    """Yield each chunk's output. `entered` holds the results of `before`, and is emptied to free them."""
    steps = [_steps(partial(layer.steps, each[0], rows), tape) for each, rows in zip(entered, chunks, strict=True)]
    mixed = mixer.mix(steps, chunks, tape)
    for hidden, rows in zip(inputs, chunks, strict=True):
        yield layer.after(hidden, next(mixed), entered.pop(0)[1:], rows)


def _backward(
    layer: LayerCall,
    mixer: Mixer,
    chunks: Sequence[slice],
    as_in_forward: Callable[[], AbstractContextManager[None]],
    d_output: Tensor,
    hidden: Tensor,
    choices: Tensor | None,
    *kept: Tensor | None,
) -> list[Tensor | None]:
    """Return the gradients of the input and of the parameters."""
    inputs, d_hidden = [_leaf(hidden[:, rows]) for rows in chunks], torch.zeros_like(hidden)
    with as_in_forward(), own_graph():
        tape = ChunkTape(layer.parameters)
        tape.kept = iter(kept) if kept else None
        with torch.no_grad():  # the graph of `before` may be several times the size of the layer's input
            entered = [[*map(_leaf, layer.before(each))] for each in inputs]
        outputs = _chunk_outputs(layer, mixer.again(choices, with_loss=False), chunks, inputs, [*entered], tape)
        d_entered = []
        for rows, chunk_input, leaves in zip(chunks, inputs, entered, strict=True):
            d_input, *d_leaves = tape.backward(next(outputs), d_output[:, rows], [chunk_input, *leaves])
            d_entered.append(d_leaves)
            if d_input is not None:
                d_hidden[:, rows] = d_input
        outputs.close()  # which frees the fetched keys

    with as_in_forward(), own_graph():  # a second time, so that `before` draws the same random numbers again
        for rows, chunk_input, (parts, d_parts) in zip(chunks, inputs, tape.part_gradients(), strict=True):
            pairs = zip(d_entered.pop(0), tape.sums.backward(parts, d_parts, entered.pop(0)), strict=True)
            totals = [_sum(pair) for pair in pairs]
            (d_input,) = tape.sums.backward(layer.before(chunk_input), totals, [chunk_input])
            if d_input is not None:
                d_hidden[:, rows] += d_input
    return [d_hidden, *tape.sums.take()]


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _sum(terms: Sequence[Tensor | None]) -> Tensor | None:
    given = [term for term in terms if term is not None]
    return reduce(torch.add, given) if given else None


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor | None, ...]
    differentiate: Callable[..., list[Tensor | None]]


class _Recomputed(torch.autograd.Function):
    """Connects an output that was computed without a graph to the layer's input and parameters."""

    @staticmethod
    def forward(
        ctx: _Context, backward: Callable[..., list[Tensor | None]], results: list[Tensor], hidden: Tensor, *_: Tensor
    ) -> Tensor:
        output, *saved = results
        ctx.differentiate = backward
        ctx.save_for_backward(hidden, *saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.differentiate(d_output, *ctx.saved_tensors)


class _Bypass(torch.autograd.Function):
    """Leads backward past a layer that it does not differentiate, so that it reaches the earlier layers' losses."""

    @staticmethod
    def forward(_ctx: FunctionCtx, _hidden: Tensor, output: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(_ctx: FunctionCtx, d_output: Tensor) -> tuple[Tensor, None]:
        return d_output, None
