"""Compare a whole context-parallel model, and its gradients, with the same model in one process."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from longshard.collectives import agree, gather_objects
from longshard.dtensor import SequenceLayout, UserError
from longshard.dtensor.internal import tree_leaves

from ..torch_private import run_backward
from .comparison import default_tolerance, one_rank_layout, relative_error, shard_error
from .isolation import WithoutDropout, isolated

Forward = Callable[..., object]


def check_model(
    model: nn.Module,
    reference: nn.Module,
    inputs: Tensor | Sequence[Tensor],
    layout: SequenceLayout,
    *,
    forward: Forward | None = None,
    seq_dim: int = 1,
    tolerance: float | None = None,
) -> dict[str, float]:
    """Check that a context-parallel model computes the outputs and gradients of one process.

    This finds mistakes outside the styled modules, such as positions that a parent module counts from zero, or
    gradients that are averaged where they should be summed. Every rank must call it with the same inputs. Dropout is
    off, and the models' gradients, buffers and random state are left as they were.

    Args:
        model: The model with its styles, and with tensor parallelism and `fully_shard` if it has them.
        reference: The same model with none of these, such as a `copy.deepcopy` from before they were applied. It runs
            on each document alone.
        inputs: The whole of a short sequence: tensors with `layout.length` tokens in `seq_dim`.
        layout: How the ranks split the tokens. Use the kind that you train with.
        forward: Called as `forward(model, layout, *shards)`. It returns tensors with this rank's tokens in `seq_dim`,
            and scalars that are sums over tokens: this rank's part or the total. By default the model is called on the
            shards, with `layout=` if it has that parameter.
        seq_dim: The dimension of the tokens.
        tolerance: The largest relative L2 error. The default is 0.003, or 0.06 if anything is computed in 16 bits.

    Returns:
        The relative error of each output and gradient, by name.

    Raises:
        UserError: On every rank, if an error is above the tolerance, or if the two models' weights differ.
    """
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if not inputs or not layout.length:
        raise UserError("check_model needs at least one input, with at least one token.")
    parameters = _paired_parameters(model, reference)
    run = partial(_Run, forward=forward or _default_forward(reference), seq_dim=seq_dim)
    mode, device, errors = WithoutDropout(), inputs[0].device, dict[str, float]()
    shards = [layout.shard(tensor.detach(), seq_dim) for tensor in inputs]
    with isolated(model, device), isolated(reference, device), _without_main_grads(model), torch.enable_grad(), mode:
        styled = run(model, layout, shards, layout.positions, layout.length)
        documents = [
            run(
                reference,
                one_rank_layout((len(positions),), layout.mesh),
                [tensor.detach().index_select(seq_dim, positions.to(tensor.device)) for tensor in inputs],
                positions,
                layout.length,
            )
            for positions in torch.arange(layout.length, device="cpu").split(layout.assignment.documents)
            if len(positions)
        ]
        errors |= _output_errors(styled, documents, layout, seq_dim)
        errors |= _gradient_errors(parameters, layout)

    reports = gather_objects(_world(), errors)
    errors = {name: max(report.get(name, 0.0) for report in reports) for name in errors}
    if tolerance is None:
        # In 16 bits, the rounding of many layers adds up.
        tolerance = default_tolerance(mode.min_float_bytes) * (2 if mode.min_float_bytes < 4 else 1)
    if wrong := [f"{name} by {error:.1%}" for name, error in errors.items() if error > tolerance]:
        advice = (
            "Look for positions, masks and reductions over tokens outside the styled modules, and use the layout"
            if wrong[0].startswith("output")
            else 'The outputs agree, so check that gradients are summed over the CP ranks: gradient_reduction="sum"'
        )
        more = f", and {len(wrong) - 6} more" if len(wrong) > 6 else ""
        raise UserError(f"The model differs from one process: {', '.join(wrong[:6])}{more}. {advice}.")
    return errors


class _Run:
    """One forward and backward pass over the tokens at `positions` of a sequence of `length`."""

    def __init__(
        self,
        model: nn.Module,
        layout: SequenceLayout,
        inputs: list[Tensor],
        positions: Tensor,
        length: int,
        *,
        forward: Forward,
        seq_dim: int,
    ) -> None:
        self.start = int(positions[0]) if len(positions) else 0
        leaves = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        returned = tree_leaves(forward(model, layout, *(leaf.clone() for leaf in leaves)))
        outputs = [_plain(output) for output in returned if isinstance(output, Tensor)]
        if not outputs or any(t.ndim and (t.ndim <= seq_dim or t.shape[seq_dim] != len(positions)) for t in outputs):
            raise UserError(
                f"The outputs must be scalars, or have the rank's {len(positions)} tokens in dimension {seq_dim}, and "
                f"their shapes are {[list(output.shape) for output in outputs]}. Select some with forward=."
            )
        if differentiable := [output for output in outputs if output.requires_grad]:
            weighted = (t * _weights(t, positions, length, seq_dim) if t.ndim else t for t in differentiable)
            run_backward(torch.stack([tensor.float().sum() for tensor in weighted]).sum())
        self.outputs = [output.detach() for output in outputs]
        self.input_gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]


def _default_forward(reference: nn.Module) -> Forward:
    if "layout" in inspect.signature(reference.forward).parameters:
        return lambda model, layout, *shards: model(*shards, layout=layout)
    return lambda model, _, *shards: model(*shards)


def _plain(output: Tensor) -> Tensor:
    """Return a DTensor's local tokens as a plain tensor, with its partial sums reduced."""
    if not isinstance(output, DTensor):
        return output
    return (
        output.full_tensor() if output.ndim == 0 or output.device_mesh.mesh_dim_names == ("tp",) else output.to_local()
    )


def _weights(output: Tensor, positions: Tensor, length: int, seq_dim: int) -> Tensor:
    """Return random loss weights that depend on a token's global position. A sum would hide misplaced gradients."""
    shape = [*output.shape[:seq_dim], length, *output.shape[seq_dim + 1 :]]
    noise = torch.empty(shape, device="cpu").exponential_(generator=torch.Generator().manual_seed(0)) - 1
    return noise.index_select(seq_dim, positions).to(output.device)


def _output_errors(styled: _Run, documents: list[_Run], layout: SequenceLayout, seq_dim: int) -> dict[str, float]:
    errors = {}
    for index, (actual, *parts) in enumerate(zip(styled.outputs, *(run.outputs for run in documents), strict=True)):
        if actual.ndim == 0:
            total = sum(gather_objects(layout.mesh.get_group(), float(actual)))
            expected = torch.stack(parts).float().sum()
            error = min(relative_error(value, expected) for value in (actual, expected.new_tensor(total)))
        elif actual.dtype in (torch.int32, torch.int64) and actual.ndim > seq_dim + 2:
            # Top-k indices, which the reference counts from its document's start.
            shifted = [torch.where(t < 0, t, t + run.start) for t, run in zip(parts, documents, strict=True)]
            error = shard_error(actual, torch.cat(shifted, seq_dim), layout, seq_dim, is_selection=True)
        else:
            error = shard_error(actual, torch.cat(parts, seq_dim), layout, seq_dim)
        errors[f"output {index}"] = error
    gradients = zip(styled.input_gradients, *(run.input_gradients for run in documents), strict=True)
    for index, (actual, *parts) in enumerate(gradients):
        if actual.is_floating_point():
            errors[f"the gradient of input {index}"] = shard_error(actual, torch.cat(parts, seq_dim), layout, seq_dim)
    return errors


def _paired_parameters(model: nn.Module, reference: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """Pair the two models' parameters by order, since wrappers change their names, and check that they are equal."""
    model_params, reference_params = list(model.parameters()), dict(reference.named_parameters())
    if reference is model or [p.shape for p in model_params] != [p.shape for p in reference_params.values()]:
        raise UserError("The reference must be a copy of the model, with the same parameters and without its styles.")
    pairs: dict[str, tuple[Tensor, Tensor]] = {
        name: (param, other) for param, (name, other) in zip(model_params, reference_params.items(), strict=True)
    }
    with torch.no_grad():
        errors = {
            name: relative_error((param.full_tensor() if isinstance(param, DTensor) else param).to(other.device), other)
            for name, (param, other) in pairs.items()
        }
    # One of the two may be the other's copy in bf16.
    differing = next((name for name, error in errors.items() if error > 0.01), None)
    problem = (
        differing and f"The model's {differing} is not the reference's. Give both the same weights, on every rank."
    )
    agree(_world(), {}, problem=problem)
    return pairs


def _world() -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.group.WORLD)


def _gradient_errors(parameters: dict[str, tuple[Tensor, Tensor]], layout: SequenceLayout) -> dict[str, float]:
    trained = {name: pair for name, pair in parameters.items() if pair[0].requires_grad}
    expected = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, (_, p) in trained.items()}
    # Some gradients, such as that of a key's bias, are zero except for rounding.
    floor = 0.01 * max((float(g.float().square().mean().sqrt()) for g in expected.values() if g.numel()), default=0.0)
    return {
        f"the gradient of {name}": relative_error(
            _total_gradient(parameter, layout).to(expected[name].device),
            expected[name],
            floor * parameter.numel() ** 0.5,
        )
        for name, (parameter, _) in trained.items()
    }


def _total_gradient(parameter: Tensor, layout: SequenceLayout) -> Tensor:
    """Return the gradient for one copy of the sequence, summed over the CP ranks."""
    gradient = getattr(parameter, "main_grad", None)
    gradient = parameter.grad if gradient is None else gradient
    gradient = torch.zeros_like(parameter) if gradient is None else gradient
    if isinstance(gradient, DTensor):
        mesh, gradient = gradient.device_mesh, gradient.full_tensor()
        if set(layout.mesh.mesh.tolist()) <= set(mesh.mesh.flatten().tolist()):
            # `fully_shard` has summed it, also over the data ranks, which all had these inputs.
            tp = mesh["tp"].size() if "tp" in (mesh.mesh_dim_names or ()) else 1
            return gradient.float() / (mesh.size() // tp // layout.mesh.size())
    total = gradient.to(layout.mesh.device_type, torch.float32, copy=True)
    dist.all_reduce(total, group=layout.mesh.get_group())
    return total


@contextmanager
def _without_main_grads(model: nn.Module) -> Iterator[None]:
    """Set aside the gradients that `fully_shard` has accumulated in `main_grad`, and restore them afterwards."""
    before = {parameter: vars(parameter).pop("main_grad", None) for parameter in model.parameters()}
    try:
        yield
    finally:
        for parameter, gradient in before.items():
            if gradient is not None or "main_grad" in vars(parameter):
                vars(parameter)["main_grad"] = gradient
