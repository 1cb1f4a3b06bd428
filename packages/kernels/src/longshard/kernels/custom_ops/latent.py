"""Register latent attention as a custom operator."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..latent.problem import Form, LatentGradients, LatentProblem
from ..problems import ForwardResults
from .attention import NO_GRADIENTS, Context, incoming_gradients, restore, save
from .registration import register
from .replay import replayable

_Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
"""The output, and then the kernel's own `ForwardResults`."""


def register_latent(
    name: str,
    form: Form,
    fill: Callable[[LatentProblem, Tensor, ForwardResults], None],
    gradients: Callable[[LatentProblem, Tensor, Tensor | None, ForwardResults], LatentGradients],
    *,
    keeps_output: bool = False,
) -> Callable[[LatentProblem], ForwardResults]:
    """Make a differentiable custom operator of a form's two passes. `keeps_output` is that of the `Kernels`."""

    def allocate(problem: LatentProblem) -> _Results:
        output, saved = problem.allocate_results(form, keeps_output)
        return output, *saved

    @replayable
    def forward(problem: LatentProblem) -> _Results:
        output, saved = problem.allocate_results(form, keeps_output)
        fill(problem, output, saved)
        return output, *saved

    def backward(
        problem: LatentProblem, d_output: Tensor, d_lse: Tensor | None, saved: ForwardResults
    ) -> LatentGradients:
        return gradients(problem, d_output, d_lse, saved)

    forward_op = register(name, forward, allocate)
    backward_op = register(f"{name}_backward", backward, lambda problem, *_: problem.allocate_gradients())

    def setup(ctx: Context, inputs: tuple[Any, ...], output: _Results) -> None:
        saved = ForwardResults(*output[1:])
        ctx.mark_non_differentiable(saved.output, saved.row_max, saved.residual, saved.target)
        if form == "expanded":  # the kernel's output is the operator's
            saved = saved._replace(output=output[0])
        save(ctx, LatentProblem(*inputs), saved)

    def differentiate(
        ctx: Context, d_output: Tensor | None, _d_kernel_output: None, _d_max: None, d_sum: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        if d_output is None and d_sum is None:
            return (None,) * len(LatentProblem._fields)
        problem, saved = restore(ctx, LatentProblem)
        value_width = problem.value_expansion.shape[2]
        d_output, d_lse = incoming_gradients(d_output, d_sum, problem.query, value_width, saved.row_sum)
        return *backward_op(*problem, d_output, d_lse, *saved), *NO_GRADIENTS

    def attend(problem: LatentProblem) -> ForwardResults:
        output, _kernel_output, row_max, row_sum, residual, target = forward_op(*problem)
        return ForwardResults(output, row_max, row_sum, residual, target)

    forward_op.register_autograd(differentiate, setup_context=setup)
    return attend
