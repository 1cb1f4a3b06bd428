"""Launch the kernels of the gated delta rule."""

from typing import Any

from torch import Tensor

from ..backend import DeltaInputs, state_shape
from ..custom_ops.delta import DeltaStates
from . import delta_kernels
from .delta_kernels import BLOCK, GradientWorkspace, Sizes, States, Tensors, Workspace
from .delta_sweep import STRIP
from .layout import odd_lines
from .pointers import address, zeros
from .rows import rows_of
from .tasks import run_tasks, thread_count


def forward(inputs: DeltaInputs, bounds: Tensor, states: DeltaStates, output: Tensor) -> None:
    """Fill the output, and the final and saved states."""
    launch = _Launch(inputs, bounds)
    shared = launch.sizes, _tensors(inputs, output), _states(states)
    run_tasks(delta_kernels.forward, launch.tasks, launch.threads, lambda: (*shared, launch.workspace()))


def backward(
    inputs: DeltaInputs,
    bounds: Tensor,
    states: DeltaStates,
    d_output: Tensor,
    d_inputs: DeltaInputs,
    d_states: DeltaStates,
) -> None:
    """Fill the gradients of the inputs and of the initial states."""
    launch = _Launch(inputs, bounds)
    shared = launch.sizes, _tensors(inputs, inputs.value), _states(states)
    gradients = _tensors(d_inputs, d_output), _states(d_states)

    def arguments() -> tuple[object, ...]:
        return *shared, launch.workspace(), *gradients, launch.gradient_workspace()

    run_tasks(delta_kernels.backward, launch.tasks, launch.threads, arguments)


class _Launch:
    def __init__(self, inputs: DeltaInputs, bounds: Tensor) -> None:
        (tokens, key_heads, _), (heads, width, value_width) = inputs.key.shape, state_shape(inputs)
        widest = max(width, value_width)
        self.sizes = Sizes(address(bounds), key_heads, heads // key_heads, odd_lines(widest + -widest % STRIP))
        self.tasks, self.threads = (len(bounds) - 1) * key_heads, thread_count(4 * tokens * heads * width * value_width)
        self._rows, self._state = min(tokens, BLOCK) + 2, width * value_width

    def workspace(self) -> Workspace:
        others = {"beta": self._rows, "strip": self.sizes.stride * STRIP, "state": self._state}
        return Workspace(**self._buffers(Workspace._fields, others))

    def gradient_workspace(self) -> GradientWorkspace:
        states = {"d_states": self.sizes.group * self._state, "spare_state": self._state}
        return GradientWorkspace(
            **self._buffers(GradientWorkspace._fields, {"d_log_decay": self.sizes.stride, **states})
        )

    def _buffers(self, names: tuple[str, ...], sizes: dict[str, int]) -> dict[str, Any]:
        """Allocate a row for each of a block's tokens, unless `sizes` says otherwise."""
        return {name: zeros(sizes.get(name, self._rows * self.sizes.stride)) for name in names}


def _tensors(inputs: DeltaInputs, output: Tensor) -> Tensors:
    return Tensors(*map(rows_of, (*inputs._replace(beta=inputs.beta[..., None]), output)))


def _states(states: DeltaStates) -> States:
    return States(*map(address, states), has_initial=len(states.initial) > 0, has_final=len(states.final) > 0)  # type: ignore[misc]
