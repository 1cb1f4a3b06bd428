"""Run a module on one sample both sharded and whole, and bring all ranks to the same conclusion."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from longshard.collectives import gather_objects
from longshard.dtensor import SequenceLayout, UserError

from .comparison import default_tolerance, one_rank_layout, relative_error, selection_error
from .context import CallContext
from .heads import ALL_HEADS
from .masking import OWN_MASK_MESSAGE
from .operands import OperandKind
from .probe_inputs import CannotTruncate, OtherArguments, QueryDims, Sample, make_role_tensors
from .probe_run import ProbeRunner, RunOutput

if TYPE_CHECKING:
    from .boundary import Boundary

Value = TypeVar("Value")

_ROWS = 256
"""The number of output rows that each rank compares, if the module cannot run on the whole sequence."""


class Outcome(Enum):
    """Whether the sharded run agrees with the whole run."""

    SAME = auto()
    DIFFERENT = auto()
    FAILED = auto()
    """The module raised, or its arguments could not be built."""


@dataclass(frozen=True)
class ProbeResult:
    """The result of a probe. It is the same on every rank."""

    outcome: Outcome
    length: int
    detail: str = ""
    topk: int = 0
    """The width of the indices that the module returned, if it did."""
    rank_aware: bool = False
    """Whether the same whole input gave different results on different ranks."""
    averaged: bool = False
    """Whether the ranks' losses are means over their tokens, and not terms of a sum."""

    @property
    def passed(self) -> bool:
        """Whether the two runs agree."""
        return self.outcome is Outcome.SAME


class ProbeComparison:
    """Builds probes from one real call, and compares their runs. All ranks call each method together."""

    def __init__(
        self,
        boundary: "Boundary",
        module: nn.Module,
        context: CallContext,
        tensors: dict[str, Tensor],
        make_arguments: Callable[[SequenceLayout], Mapping[str, object]] | None,
    ) -> None:
        self._boundary, self._module, self._context, self._tensors = boundary, module, context, tensors
        self._real = boundary.layout_of(context, context.query)
        self._heads = context.tp_heads.subdivide(boundary.ulysses_heads)
        self._make_arguments = make_arguments
        taken = {*context.locations.values(), *(location for location, _ in context.arguments.layouts())}
        if make_arguments:
            taken |= {
                context.arguments.location_of(name) for name in make_arguments(boundary.module_layout(self._real))
            }
        values = {
            location: context.arguments[location] for location in context.arguments.locations() if location not in taken
        }
        self.others = OtherArguments(values, self._real, boundary.module_layout(self._real))
        one_rank_layout((), boundary.mesh)  # every rank makes the process group at the same point

    def check_arguments(self) -> None:
        """Raise for mistakes in the real arguments, which a probe would repeat on both sides or replace."""
        if self._boundary.needs_layout_for_masks(self._context) and any(self._all_gather(self.others.has_mask())):
            raise UserError(OWN_MASK_MESSAGE)
        for name, operand in self._context.operands.items():
            if operand.kind is OperandKind.PLAIN and operand.role.key_side and operand.tp:
                values = operand.argument.detach().flatten()[:4096].to("cpu", copy=True)
                first, *rest = gather_objects(operand.tp.mesh.get_group(), values)
                errors = (relative_error(other, first) if other.shape == first.shape else 1.0 for other in rest)
                if any(self._all_gather(max(errors, default=0.0) > default_tolerance(2))):
                    raise UserError(
                        f"{name} is a plain tensor that differs between the TP ranks, beside DTensors on their mesh. "
                        "Pass it as a DTensor on that mesh too."
                    )

    def compare(self, sample: Sample) -> ProbeResult:
        """Compare the two runs, and return the best result over the choices of the arguments' query dimensions."""
        results = []
        for query_dims in self.others.query_dim_choices():
            probe_result = self._compare_with(sample, query_dims, all_heads=True)
            if (
                not probe_result.passed
                and self._heads.count > 1
                and (probe_result.outcome is Outcome.FAILED or probe_result.rank_aware)
            ):
                # The module may be written for its share of the heads, with sizes or slopes of its own.
                probe_result = self._compare_with(sample, query_dims, all_heads=False)
            if probe_result.passed:
                return probe_result
            results.append(probe_result)
        return next((v for v in results if v.outcome is Outcome.DIFFERENT), results[0])

    def compare_shards(self, sample: Sample) -> ProbeResult:
        """Check a module that runs only on its shard. It is wrong if a query's row matters, but its rank does not.

        All queries get the same values, so only their positions can make their results differ.
        """
        length, boundary = sample.layout.length, self._boundary
        roles, problem = dict[str, Tensor](), None
        try:
            roles = make_role_tensors(self._context, self._tensors, self._real, sample, None)
        except (CannotTruncate, torch.OutOfMemoryError) as error:
            problem = str(error)
        if problem := next(filter(None, self._all_gather(problem)), None):
            return ProbeResult(Outcome.FAILED, length, problem)
        for name, tensor in roles.items():
            if tensor.is_floating_point() and not (operand := self._context.operands[name]).role.key_side:
                roles[name] = tensor.narrow(operand.seq_dim, 0, 1).expand_as(tensor)
        real_arguments = partial(self._arguments, lambda _: self.others.copied())
        runner = ProbeRunner(boundary, self._module, self._context, self._real, roles, False, real_arguments)
        result, queries = replace(runner, evaluating=True, masked=False).sharded(), boundary.module_layout(self._real)
        if problem := next(filter(None, self._all_gather(result.error)), None):
            return ProbeResult(Outcome.FAILED, length, problem)
        dim, tokens = self._context.query.seq_dim, len(queries.positions)
        outputs = [tensor for tensor in result.tensors if tensor.shape[dim:][:1] == (tokens,)]
        rows = RunOutput([tensor.narrow(dim, 0, min(*queries.sizes, _ROWS)) for tensor in outputs])
        flipped, tolerance = RunOutput([t.flip(dim) for t in rows.tensors]), default_tolerance(result.min_float_bytes)
        order_matters = _distance(flipped, rows) > tolerance
        rank_matters = _distance(rows, self._first_ranks_output(rows)) > 0
        orders, ranks = zip(*self._all_gather((order_matters, rank_matters)), strict=True)
        if queries.mesh.size() > 1 and any(orders) and not any(ranks):
            detail = "it tells its queries apart by their number, but gives them the same numbers on every rank"
            return ProbeResult(Outcome.DIFFERENT, length, detail)
        return ProbeResult(Outcome.SAME, length)

    def _arguments(
        self, truncated: Callable[[SequenceLayout], dict[Any, object]], layout: SequenceLayout
    ) -> dict[Any, object]:
        made = self._make_arguments(layout) if self._make_arguments else {}
        return truncated(layout) | {self._context.arguments.location_of(name): value for name, value in made.items()}

    def _compare_with(self, sample: Sample, query_dims: QueryDims, *, all_heads: bool) -> ProbeResult:
        length, problem = sample.layout.length, None
        head_parts = self._boundary.ulysses_heads.count if all_heads else None
        try:
            roles = make_role_tensors(self._context, self._tensors, self._real, sample, head_parts)
            truncated = self.others.truncate(query_dims, length)
        except (CannotTruncate, torch.OutOfMemoryError) as error:
            problem = str(error)
        if problem := next(filter(None, self._all_gather(problem)), None):
            return ProbeResult(Outcome.FAILED, length, problem)

        other_arguments = partial(self._arguments, truncated)
        runner = ProbeRunner(
            self._boundary, self._module, self._context, sample.layout, roles, all_heads, other_arguments
        )
        probe_result = self._compare_runs(runner)
        if probe_result.outcome is Outcome.DIFFERENT and self._run_to_run_noise(runner) > 0:
            # A kernel draws random numbers itself. Evaluation mode should stop that, and any remaining noise widens the
            # tolerance.
            runner = replace(runner, evaluating=True)
            probe_result = self._compare_runs(runner, allowance=2 * self._run_to_run_noise(runner))
        if probe_result.passed and not all_heads and self._repeats_heads(runner):
            detail = "it tells its heads apart by their number, but gives them the same numbers on every rank"
            return ProbeResult(Outcome.DIFFERENT, length, detail)
        return probe_result

    def _repeats_heads(self, runner: ProbeRunner) -> bool:
        """Return whether a module that is sized for its share of the heads numbers them alike on every rank."""
        if not self._boundary.returns_tokens:
            return False
        dims = {name: operand.role.head_dims[0] for name, operand in self._context.operands.items()}
        flipped = replace(runner, roles={name: tensor.flip(dims[name]) for name, tensor in runner.roles.items()})
        before, after = runner.whole(), flipped.whole()
        dim = dims["query"] % runner.roles["query"].ndim
        heads = runner.roles["query"].shape[dim]
        if all(tensor.ndim > dim and tensor.shape[dim] % heads == 0 for tensor in after.tensors):
            after.tensors = [t.unflatten(dim, (heads, -1)).flip(dim).flatten(dim, dim + 1) for t in after.tensors]
        tolerance = default_tolerance(before.min_float_bytes) + 2 * self._run_to_run_noise(runner)
        order_matters = _distance(after, before, failed=0.0) > tolerance
        rank_matters = _distance(before, self._first_ranks_output(before)) > tolerance
        orders, ranks = zip(*self._all_gather((order_matters, rank_matters)), strict=True)
        return any(orders) and not any(ranks)

    def _compare_runs(self, runner: ProbeRunner, allowance: float = 0.0) -> ProbeResult:
        length, part, whole = runner.layout.length, runner.sharded(), runner.whole()
        reports = self._all_gather((part.error, whole.error, min(part.min_float_bytes, whole.min_float_bytes)))
        if problem := next(filter(None, [*(report[0] for report in reports), reports[0][1]]), None):
            return ProbeResult(Outcome.FAILED, length, problem)
        tolerance = default_tolerance(min(report[2] for report in reports)) + allowance
        losses = gather_objects(runner.layout.mesh.get_group(), None if part.loss is None else float(part.loss))

        error, rank_aware = self._error(runner, part, losses, whole), False
        if max(self._all_gather(error)) > tolerance:
            # A module that offsets its queries by its rank gets the whole sequence right only on the first rank.
            first = self._first_ranks_output(whole)
            error = min(error, self._error(runner, part, losses, first))
            rank_aware = any(self._all_gather(_distance(whole, first) > tolerance))
            if (error := max(self._all_gather(error))) == float("inf"):
                return ProbeResult(
                    Outcome.FAILED, length, "its outputs for a shard are not a slice of those for the whole"
                )
            if error > tolerance:
                detail = f"its result differs by {error:.1%} from its result in one process"
                return ProbeResult(Outcome.DIFFERENT, length, detail, rank_aware=rank_aware)
        if (leak := self._document_leak(runner, whole)) > tolerance:
            detail = f"one document's result changes by {leak:.1%} with the values of another"
            return ProbeResult(Outcome.DIFFERENT, length, detail)
        widths = [tensor.shape[-1] for tensor in part.tensors if _is_selection(tensor)]
        as_sum, as_means = _loss_errors(losses, whole, self._boundary.module_layout(runner.layout))
        averaged = any(self._all_gather(as_means <= tolerance < as_sum))
        return ProbeResult(Outcome.SAME, length, topk=max(self._all_gather(max(widths, default=0))), averaged=averaged)

    def _error(self, runner: ProbeRunner, part: RunOutput, losses: list[float | None], whole: RunOutput) -> float:
        if whole.error or len(part.tensors) != len(whole.tensors):
            return float("inf")
        queries, errors = self._boundary.module_layout(runner.layout), [0.0]
        for actual, expected in zip(part.tensors, whole.tensors, strict=True):
            dim = self._token_dim(expected, queries.length, actual, len(queries.positions))
            if dim is not None:
                expected = queries.shard(expected.to(actual.device), dim)
                if self._heads != ALL_HEADS and (head_dim := _first_difference(actual, expected)) is not None:
                    expected = self._heads.shard(expected, head_dim)
            if dim is not None and actual.shape == expected.shape:
                errors.append(_tensor_error(actual, expected, queries.key_ranges, dim))
            elif self._boundary.returns_tokens:
                return float("inf")
        return max(*errors, min(_loss_errors(losses, whole, queries)))

    def _document_leak(self, runner: ProbeRunner, whole: RunOutput) -> float:
        """Measure how much the later documents' results depend on the first document."""
        documents = runner.layout.assignment.documents
        if len(documents) == 1:
            return 0.0
        layout, boundary, errors = one_rank_layout(documents, runner.layout.mesh), documents[0], [0.0]
        other = self._with_other_values(runner, 0, boundary)
        for before, after in zip(whole.tensors, other.tensors, strict=False):
            dim = self._token_dim(before, layout.length, after, layout.length)
            if dim is not None:
                later = (tensor.narrow(dim, boundary, layout.length - boundary) for tensor in (after, before))
                errors.append(_tensor_error(next(later), next(later), layout.key_ranges[boundary:], dim))
        if whole.loss is not None:
            # A scalar has no rows. Without a leak, changes to two documents change it independently.
            runs = [other, *(self._with_other_values(runner, start, layout.length) for start in (boundary, 0))]
            first, rest, both = (math.nan if run.loss is None else float(run.loss) for run in runs)
            scale = max(abs(loss) for loss in (first, rest, both, float(whole.loss)))
            interaction = abs(float(whole.loss) + both - first - rest) / (scale or 1.0)
            errors.append(interaction if math.isfinite(interaction) else 0.0)
        return max(self._all_gather(max(errors)))

    def _with_other_values(self, runner: ProbeRunner, start: int, end: int) -> RunOutput:
        """Run on the whole sequence, with other, smaller values for the tokens `[start, end)`."""
        changed = {id(tensor): tensor.clone() for tensor in runner.roles.values()}
        for name, tensor in runner.roles.items():
            operand = self._context.operands[name]
            if tensor.is_floating_point() and not operand.role.positive:
                tokens = (operand.seq_dim, start, end - start)
                changed[id(tensor)].narrow(*tokens).copy_(tensor.float().flip(operand.seq_dim).narrow(*tokens) / 4)
        return replace(runner, roles={name: changed[id(tensor)] for name, tensor in runner.roles.items()}).whole()

    def _run_to_run_noise(self, runner: ProbeRunner) -> float:
        return max(self._all_gather(_distance(runner.whole(), runner.whole(advance_random_state=True), failed=0.0)))

    def _token_dim(self, whole: Tensor, length: int, part: Tensor, tokens: int) -> int | None:
        seq_dim = self._context.query.seq_dim
        dims = [seq_dim] if self._boundary.returns_tokens else [seq_dim, seq_dim + 1, *range(whole.ndim)]
        fitting = (dim for dim in dims if dim < whole.ndim == part.ndim)
        return next((dim for dim in fitting if (whole.shape[dim], part.shape[dim]) == (length, tokens)), None)

    def _all_gather(self, value: Value) -> list[Value]:
        """Gather a value from the CP ranks, and from the TP ranks too if the call has some."""
        values = gather_objects(self._boundary.mesh.get_group(), value)
        if tp := self._context.query.tp:
            values = [value for remote in gather_objects(tp.mesh.get_group(), values) for value in remote]
        return values

    def _first_ranks_output(self, result: RunOutput) -> RunOutput:
        tp, local = self._context.query.tp, None
        if self._boundary.mesh.get_local_rank() == 0 and (tp is None or tp.mesh.get_local_rank() == 0):
            loss = None if result.loss is None else result.loss.cpu()
            local = RunOutput([tensor.to("cpu", copy=True) for tensor in result.tensors], loss)
        return self._all_gather(local)[0] or result


def _loss_errors(losses: list[float | None], whole: RunOutput, queries: SequenceLayout) -> tuple[float, float]:
    """Return the errors of the ranks' losses when they are taken as terms of a sum, and as means."""
    # Random statistics can make the loss overflow, or its parts cancel.
    if whole.loss is None or not whole.loss.isfinite() or None in losses:
        return 0.0, 0.0
    parts, shares = torch.tensor(losses, device="cpu"), torch.tensor(queries.sizes, device="cpu") / queries.length
    expected, floor = whole.loss.cpu(), float(parts.nan_to_num().abs().max())
    return relative_error(parts.sum(), expected, floor), relative_error(parts.nan_to_num() @ shares, expected, floor)


def _is_selection(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.ndim > 1


def _first_difference(actual: Tensor, expected: Tensor) -> int | None:
    return next((dim for dim in range(actual.ndim) if actual.shape[dim] != expected.shape[dim]), None)


def _tensor_error(actual: Tensor, expected: Tensor, key_ranges: Tensor, dim: int) -> float:
    if _is_selection(actual) and dim < actual.ndim - 1 and actual.numel():
        return selection_error(actual.movedim(dim, -2), expected.movedim(dim, -2), key_ranges)
    return relative_error(actual, expected)


def _distance(first: RunOutput, second: RunOutput, failed: float = float("inf")) -> float:
    """Return the largest relative error between two runs, or `failed` if they cannot be compared."""
    these, those = ([*result.tensors, *([] if result.loss is None else [result.loss])] for result in (first, second))
    if first.error or second.error or [t.shape for t in these] != [t.shape for t in those]:
        return failed
    return max((relative_error(a, b.to(a.device)) for a, b in zip(these, those, strict=True)), default=0.0)
