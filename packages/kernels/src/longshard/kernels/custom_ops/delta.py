"""Register the gated delta rule as a custom operator, for kernels that save a state every so many tokens."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..backend import DeltaInputs, DeltaRule, state_shape
from .registration import register


class DeltaStates(NamedTuple):
    """States in fp32, each `[count, N, D, V]`, or their gradients. The first two have one a sequence, or none."""

    initial: Tensor
    final: Tensor
    saved: Tensor


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]


def register_delta_rule(
    name: str,
    forward: Callable[[DeltaInputs, Tensor, DeltaStates, Tensor], None],
    backward: Callable[[DeltaInputs, Tensor, DeltaStates, Tensor, DeltaInputs, DeltaStates], None],
    tokens_per_state: int,
) -> DeltaRule:
    """Make a differentiable custom operator of two passes.

    Args:
        name: The operator's name.
        forward: Takes the inputs, the sequences' bounds `[L + 1]`, the states and the output. It fills the output and
            the final and saved states.
        backward: Takes the same with the output's gradient, and then the inputs' and the states' gradients. It fills
            the inputs' and the initial states'.
        tokens_per_state: How many tokens lie between two saved states.
    """

    def allocate(
        inputs: DeltaInputs, bounds: Tensor, initial: Tensor, with_state: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        counts = bounds.shape[0] - 1 if with_state else 0, inputs.value.shape[0] // tokens_per_state
        final, saved = (initial.new_zeros(count, *state_shape(inputs)) for count in counts)
        return inputs.value.new_empty(inputs.value.shape), final, saved

    def compute(
        inputs: DeltaInputs, bounds: Tensor, initial: Tensor, with_state: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        output, final, saved = allocate(inputs, bounds, initial, with_state)
        forward(inputs, bounds, DeltaStates(initial.contiguous(), final, saved), output)
        return output, final, saved

    def allocate_gradients(inputs: DeltaInputs, _bounds: Tensor, initial: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.new_empty(each.shape) for each in (*inputs, initial))

    def gradients(
        inputs: DeltaInputs, bounds: Tensor, initial: Tensor, saved: Tensor, d_output: Tensor, d_final: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        *d_tensors, d_initial = allocate_gradients(inputs, bounds, initial)
        d_inputs, none = DeltaInputs(*d_tensors), saved[:0]
        states, d_states = (
            DeltaStates(initial.contiguous(), none, saved),
            DeltaStates(d_initial, d_final.contiguous(), none),
        )
        backward(inputs, bounds, states, d_output, d_inputs, d_states)
        return *d_inputs, d_initial

    forward_op = register(name, compute, allocate)
    backward_op = register(f"{name}_backward", gradients, allocate_gradients)

    def setup(ctx: _Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output[2])
        ctx.save_for_backward(*inputs[:-1], output[2])

    def differentiate(
        ctx: _Context, d_output: Tensor | None, d_final: Tensor | None, _d_saved: None
    ) -> tuple[Any, ...]:
        *tensors, bounds, initial, saved = ctx.saved_tensors
        d_output = torch.zeros_like(DeltaInputs(*tensors).value) if d_output is None else d_output
        d_final = initial[:0] if d_final is None else d_final
        *d_inputs, d_initial = backward_op(*tensors, bounds, initial, saved, d_output, d_final)
        return *d_inputs, None, d_initial, None

    forward_op.register_autograd(differentiate, setup_context=setup)

    def delta_rule(
        inputs: DeltaInputs, initial: Tensor | None, lengths: Sequence[int], with_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        bounds = torch.tensor([0, *accumulate(lengths)], device="cpu")
        initial = inputs.log_decay.new_empty(0, *state_shape(inputs)) if initial is None else initial
        output, final, _ = forward_op(*inputs, bounds, initial, with_state)
        return output, final if with_state else None

    return delta_rule
