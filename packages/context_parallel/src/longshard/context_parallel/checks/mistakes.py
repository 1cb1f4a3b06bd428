"""The mistakes that a probe looks for. All ranks call each function together, and get the same answer."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from longshard.collectives import gather_objects

from .comparison import default_tolerance, one_rank_layout, relative_error, shard_error
from .trial import CannotRun, Outputs, RealCall, Trial

_ROWS = 256
"""The number of output rows that each rank compares, if the module cannot run on the whole sequence."""


@dataclass(frozen=True)
class Verdict:
    """What a trial has shown."""

    length: int
    mistake: str | None = None
    topk: int = 0
    """The width of the indices that the module returned, if it did."""
    rank_aware: bool = False
    """Whether the same whole input gave different results on different ranks."""
    averaged: bool = False
    """Whether the ranks' losses are means over their tokens, and not terms of a sum."""


def judge(trial: Trial) -> Verdict:
    """Compare a trial's sharded run with its whole run. Raise `CannotRun` if the module does not allow that."""
    verdict = _compare(trial)
    if verdict.mistake and _noise(trial) > 0:
        # A kernel draws random numbers itself. Evaluation mode should stop that, and the rest widens the tolerance.
        trial = replace(trial, evaluating=True)
        verdict = _compare(trial, allowance=2 * _noise(trial))
    if not verdict.mistake and not trial.all_heads and _numbers_heads_alike(trial):
        return Verdict(verdict.length, _numbered_alike("heads"))
    return verdict


def judge_shards(trial: Trial) -> Verdict:
    """Check a module that runs only on its real shard. It is wrong if a query's row matters, but its rank does not."""
    call, queries, roles = trial.call, trial.queries, dict(trial.roles)
    for name, operand in call.context.operands.items():
        if roles[name].is_floating_point() and not operand.role.key_side:
            roles[name] = _first_repeated(roles[name], operand.seq_dim)
    outputs = replace(trial, roles=roles, evaluating=True, masked=False).sharded()
    call.stop_if_any(outputs.error)
    dim, count = call.context.query.seq_dim, min(*queries.sizes, _ROWS)
    rows = [t.narrow(dim, 0, count) for t in outputs.tensors if t.shape[dim:][:1] == (len(queries.positions),)]
    wrong = queries.mesh.size() > 1 and _only_order_matters(call, replace(outputs, tensors=rows, loss=None), dim)
    return Verdict(trial.layout.length, _numbered_alike("queries") if wrong else None)


def _compare(trial: Trial, allowance: float = 0.0) -> Verdict:
    call, length, part, whole = trial.call, trial.layout.length, trial.sharded(), trial.whole()
    # A module that offsets its queries by its rank gets the whole sequence right only on the first rank.
    first_error = call.gather(whole.error)[0]
    call.stop_if_any(part.error or first_error)
    tolerance = default_tolerance(min(call.gather(min(part.min_float_bytes, whole.min_float_bytes)))) + allowance
    losses = gather_objects(trial.layout.mesh.get_group(), None if part.loss is None else float(part.loss))

    error = _error(trial, part, losses, whole)
    if max(call.gather(error)) > tolerance:
        first = _of_first_rank(call, whole)
        error = max(call.gather(min(error, _error(trial, part, losses, first))))
        if error == math.inf:
            raise CannotRun("its outputs for a shard are not a slice of those for the whole")
        if error > tolerance:
            rank_aware = any(call.gather(_distance(whole, first) > tolerance))
            mistake = f"its result differs by {error:.1%} from its result in one process"
            return Verdict(length, mistake, rank_aware=rank_aware)
    if (leak := _document_leak(trial, whole)) > tolerance:
        return Verdict(length, f"one document's result changes by {leak:.1%} with the values of another")
    topk = max((tensor.shape[-1] for tensor in part.tensors if _is_selection(tensor, 0)), default=0)
    as_sum, as_means = _loss_errors(trial, losses, whole)
    return Verdict(length, topk=max(call.gather(topk)), averaged=any(call.gather(as_means <= tolerance < as_sum)))


def _error(trial: Trial, part: Outputs, losses: list[float | None], whole: Outputs) -> float:
    """Return the largest error of this rank's outputs, or infinity if they are not a slice of the whole run's."""
    if whole.error or len(part.tensors) != len(whole.tensors):
        return math.inf
    call, queries, errors = trial.call, trial.queries, [min(_loss_errors(trial, losses, whole))]
    heads = call.context.tp_heads.subdivide(call.view.ulysses_heads)
    for actual, expected in zip(part.tensors, whole.tensors, strict=True):
        dim, error = _token_dim(call, expected, queries.length, actual, len(queries.positions)), math.inf
        if dim is not None:
            error = shard_error(actual, expected, queries, dim, heads=heads, is_selection=_is_selection(actual, dim))
        # Other outputs, such as a vendor kernel's gradient of the keys, need not have a row for each query.
        if error < math.inf or call.view.returns_tokens:
            errors.append(error)
    return max(errors)


def _loss_errors(trial: Trial, losses: list[float | None], whole: Outputs) -> tuple[float, float]:
    """Return the errors of the ranks' losses when they are taken as terms of a sum, and as means."""
    # Random statistics can make the loss overflow, or its parts cancel.
    if whole.loss is None or not whole.loss.isfinite() or None in losses:
        return 0.0, 0.0
    parts = torch.tensor(losses, device="cpu")
    shares = torch.tensor(trial.queries.sizes, device="cpu") / trial.layout.length
    expected, floor = whole.loss.cpu(), float(parts.nan_to_num().abs().max())
    return relative_error(parts.sum(), expected, floor), relative_error(parts.nan_to_num() @ shares, expected, floor)


def _document_leak(trial: Trial, whole: Outputs) -> float:
    """Measure how much the later documents' results depend on the first document."""
    documents, length = trial.layout.assignment.documents, trial.layout.length
    if len(documents) == 1:
        return 0.0
    start, errors = documents[0], [0.0]
    other, later = _with_other_values(trial, 0, start), one_rank_layout(documents[1:], trial.layout.mesh)
    for before, after in zip(whole.tensors, other.tensors, strict=False):
        if (dim := _token_dim(trial.call, before, length, after, length)) is not None:
            rows = [tensor.narrow(dim, start, later.length) for tensor in (after, before)]
            if is_selection := _is_selection(before, dim):
                # Number the keys from the second document. Those of the first then lie outside every range.
                rows = [torch.where(t < 0, t, (t - start) % length) for t in rows]
            errors.append(shard_error(rows[0], rows[1], later, dim, is_selection=is_selection))
    if whole.loss is not None:
        # A scalar has no rows. Without a leak, changes to two documents change it independently.
        runs = [other, _with_other_values(trial, start, length), _with_other_values(trial, 0, length)]
        first, rest, both = (math.nan if run.loss is None else float(run.loss) for run in runs)
        scale = max(abs(loss) for loss in (first, rest, both, float(whole.loss)))
        errors.append(abs(float(whole.loss) + both - first - rest) / (scale or 1.0))
    return max(trial.call.gather(max(filter(math.isfinite, errors))))


def _with_other_values(trial: Trial, start: int, end: int) -> Outputs:
    """Run on the whole sequence, with other, smaller values for the tokens `[start, end)`."""
    changed = {id(tensor): tensor.clone() for tensor in trial.roles.values()}
    for name, tensor in trial.roles.items():
        operand = trial.call.context.operands[name]
        if tensor.is_floating_point() and not operand.role.positive:
            tokens = (operand.seq_dim, start, end - start)
            changed[id(tensor)].narrow(*tokens).copy_(tensor.float().flip(operand.seq_dim).narrow(*tokens) / 4)
    return replace(trial, roles={name: changed[id(tensor)] for name, tensor in trial.roles.items()}).whole()


def _numbers_heads_alike(trial: Trial) -> bool:
    """Check a module that is sized for its share of the heads, as `judge_shards` does for the queries."""
    call = trial.call
    if not call.view.returns_tokens:
        return False
    head_dim, query = call.context.query.role.head_dims[0], trial.roles["query"]
    trial = replace(trial, roles={name: _first_repeated(tensor, head_dim) for name, tensor in trial.roles.items()})
    outputs, dim, heads = trial.whole(), head_dim % query.ndim, query.shape[head_dim]
    by_head = [t.unflatten(dim, (heads, -1)) for t in outputs.tensors if t.ndim > dim and t.shape[dim] % heads == 0]
    return _only_order_matters(call, replace(outputs, tensors=by_head), dim, allowance=2 * _noise(trial))


def _only_order_matters(call: RealCall, outputs: Outputs, dim: int, allowance: float = 0.0) -> bool:
    """Return whether the results of equal inputs differ along `dim`, and yet are the same on every rank."""
    flipped = replace(outputs, tensors=[tensor.flip(dim) for tensor in outputs.tensors])
    order_matters = _distance(flipped, outputs, failed=0.0) > default_tolerance(outputs.min_float_bytes) + allowance
    rank_matters = _distance(outputs, _of_first_rank(call, outputs)) > allowance
    return any(call.gather(order_matters)) and not any(call.gather(rank_matters))


def _numbered_alike(things: str) -> str:
    return f"it tells its {things} apart by their number, but gives them the same numbers on every rank"


def _first_repeated(tensor: Tensor, dim: int) -> Tensor:
    return tensor.narrow(dim, 0, 1).expand_as(tensor)


def _noise(trial: Trial) -> float:
    """Measure how much the module's result depends on the random state."""
    return max(trial.call.gather(_distance(trial.whole(), trial.whole(advance_random_state=True), failed=0.0)))


def _token_dim(call: RealCall, whole: Tensor, length: int, part: Tensor, tokens: int) -> int | None:
    seq_dim = call.context.query.seq_dim
    dims = [seq_dim] if call.view.returns_tokens else [seq_dim, seq_dim + 1, *range(whole.ndim)]
    fitting = (dim for dim in dims if dim < whole.ndim == part.ndim)
    return next((dim for dim in fitting if (whole.shape[dim], part.shape[dim]) == (length, tokens)), None)


def _is_selection(tensor: Tensor, token_dim: int) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and token_dim < tensor.ndim - 1


def _of_first_rank(call: RealCall, outputs: Outputs) -> Outputs:
    local = None
    if call.view.mesh.get_local_rank() == 0 and call.context.tp_ranks.index == 0:
        loss = None if outputs.loss is None else outputs.loss.cpu()
        local = Outputs([tensor.to("cpu", copy=True) for tensor in outputs.tensors], loss)
    return call.gather(local)[0] or outputs


def _distance(first: Outputs, second: Outputs, failed: float = math.inf) -> float:
    """Return the largest relative error between two runs, or `failed` if they cannot be compared."""
    these, those = ([*result.tensors, *([] if result.loss is None else [result.loss])] for result in (first, second))
    if first.error or second.error or [t.shape for t in these] != [t.shape for t in those]:
        return failed
    return max((relative_error(a, b.to(a.device)) for a, b in zip(these, those, strict=True)), default=0.0)
