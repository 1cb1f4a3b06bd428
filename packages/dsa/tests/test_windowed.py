"""`context_parallel_attention` with a `KeyPattern`, against one masked softmax."""

from itertools import product

import pytest
import torch
import torch.distributed as dist

from longshard.dsa import KeyPattern, Refetcher, WindowedQueries, context_parallel_attention, visible_keys
from longshard.dsa.attention import windowed
from longshard.dtensor import SequenceLayout, UserError, init_mesh
from tests.support.compare import assert_near
from tests.support.events import recorded_events
from tests.support.ranks import on_ranks

PATTERN, TOPK, SCALE = KeyPattern(window=3, rate=2, overlap=1), 3, 0.3
SHAPES = {"query": (4, 6), "key": (1, 6), "rows": (2, 6), "index_query": (8, 4), "index_rows": (2, 4), "weights": (8,)}


class Steps:
    """A layer whose projections are given tensors. An entry is the sum of its tokens' rows."""

    def __init__(self, tensors, sinks):
        self.tensors, self.sinks = tensors, sinks

    def index_key(self):
        return self._get("index_rows")

    def entry_rows(self):
        return self._get("rows")

    def keys(self):
        return [self._get("key")]

    def pool(self, groups, positions):
        with torch.profiler.record_function("step.pool"):
            return (groups * (positions[:, None] + torch.arange(-2, 2) >= 0)[..., None]).sum(2, keepdim=True)

    pool_index = pool

    def queries(self):
        return WindowedQueries(self._get("query"), self.sinks, SCALE)

    def index_query(self):
        return self._get("index_query"), self._get("weights")

    def output(self, heads):
        return heads

    def _get(self, name):
        with torch.profiler.record_function(f"step.{name}"):
            return self.tensors[name]


def make(layout, dtype=torch.float64):
    torch.manual_seed(0)
    whole = {name: torch.randn(2, layout.length, *shape).to(dtype) for name, shape in SHAPES.items()}
    sinks = (2 * torch.randn(4)).to(torch.promote_types(dtype, torch.float32))
    steps = Steps({n: layout.shard(t, 1).requires_grad_() for n, t in whole.items()}, sinks.clone().requires_grad_())
    return {name: tensor.double().requires_grad_() for name, tensor in (whole | {"sinks": sinks}).items()}, steps


def by_definition(x, documents, dense):
    positions = torch.cat([torch.arange(n) for n in documents])
    causal = torch.block_diag(*(torch.ones(n, n).tril() for n in documents)).bool()
    distance, last = torch.arange(len(causal))[:, None] - torch.arange(len(causal)), positions % 2 == 1
    # For each entry, the tokens of the group before its own, and those of its own.
    parts = torch.stack([causal & (distance // 2 == 1), causal & (distance // 2 == 0)], 2)[last].double()
    entries, index_keys = (torch.einsum("etp,btpd->bed", parts, x[name]) for name in ("rows", "index_rows"))
    scores = (x["weights"][..., None] * torch.einsum("bsid,bed->bsie", x["index_query"], index_keys).relu()).sum(2)
    seen = causal[:, last].expand_as(scores)
    if not dense:
        order = scores.masked_fill(~seen, -torch.inf).argsort(dim=2, descending=True, stable=True)
        seen = seen & (order.argsort(2) < TOPK)
    keys = torch.cat([entries, x["key"][:, :, 0]], 1)
    mask = torch.cat([seen, (causal & (distance < PATTERN.window)).expand(2, -1, -1)], 2)
    logits = (SCALE * torch.einsum("bsnd,btd->bsnt", x["query"], keys)).masked_fill(~mask[:, :, None], -torch.inf)
    probabilities = torch.cat([logits, x["sinks"].expand(logits.shape[:3])[..., None]], 3).softmax(3)[..., :-1]
    mass = probabilities.detach()[..., : seen.shape[2]].sum(2)
    target = mass / mass.sum(2, keepdim=True).clamp_min(1e-300)
    loss = (target.xlogy(target) - target * scores.masked_fill(~seen, -1e30).log_softmax(2)).sum()
    return probabilities @ keys[:, None], loss


def layout_of(documents):
    return SequenceLayout.balanced(sum(documents), init_mesh(cp=dist.get_world_size())["cp"], documents)


def summed(tensor):
    dist.all_reduce(total := tensor.detach().clone())
    return total


@on_ranks(3)
def test_outputs_and_gradients_equal_one_softmax():
    # Besides the first: an all-gather of the entries, no entries, and a rank without tokens.
    batches, forms = [[13, 1, 2, 9, 6], [31], [1, 1, 1], [2]], ["selected", "listed", "dense"]
    for documents, form, refetch in product(batches, forms, [False, True]):
        layout, dense = layout_of(documents), form != "selected"
        windowed._QUERY_BYTES_AN_INDEX = 10**6 if form == "dense" else 1
        whole, steps = make(layout)
        expected, expected_loss = by_definition(whole, documents, dense)
        (expected.square().sum() + expected_loss).backward()
        options = {"topk": None if dense else TOPK, "refetcher": Refetcher(layout) if refetch else None}
        output, loss, _ = context_parallel_attention(steps, layout, pattern=PATTERN, indexer_loss=True, **options)
        (output.square().sum() + loss).backward()
        assert_near(output, layout.shard(expected, 1), 1e-12)
        assert_near(summed(loss), expected_loss, 1e-12)
        assert_near(summed(steps.sinks.grad), whole["sinks"].grad, 1e-12)
        for name, tensor in steps.tensors.items():
            assert_near(tensor.grad, layout.shard(whole[name].grad, 1), 1e-12, f"{name} for {documents}")


@on_ranks(2)
def test_every_transfer_has_compute_between_its_start_and_its_wait():
    layout = layout_of([31])
    with recorded_events() as events:
        context_parallel_attention(make(layout)[1], layout, pattern=PATTERN, topk=TOPK)
    names = [name.rpartition(".")[2] for name in events if name.startswith(("step.", "longshard::gather."))]
    halos = "index_rows start rows start key wait pool start wait pool"
    assert " ".join(names) == f"{halos} start start query index_query weights wait wait wait"


@on_ranks(1)
def test_layers_with_equal_patterns_share_one_plan():
    layout = layout_of([31])
    assert visible_keys(layout, KeyPattern(3, 2, 1)) is visible_keys(layout, PATTERN)


@on_ranks(2)
def test_a_selection_can_be_given_again_and_is_checked():
    layout = layout_of([9, 22])
    steps = make(layout)[1]
    output, _, indices = context_parallel_attention(steps, layout, pattern=PATTERN, topk=TOPK)
    assert torch.equal(context_parallel_attention(steps, layout, pattern=PATTERN, topk_indices=indices).output, output)
    with pytest.raises(ValueError, match="an entry that its query does not see"):
        context_parallel_attention(steps, layout, pattern=PATTERN, topk_indices=indices + 15)


@on_ranks(1)
def test_rows_that_do_not_fit_the_overlap_are_refused():
    layout = layout_of([9])
    with pytest.raises(UserError, match="Rows to be pooled"):
        context_parallel_attention(make(layout)[1], layout, pattern=KeyPattern(3, 2))


@on_ranks(1)
def test_half_precision_does_not_round_the_sinks():
    layout = layout_of([3])
    whole, steps = make(layout, torch.bfloat16)
    with torch.no_grad():
        # In bf16 this sink would be off by 0.1, and beside it the outputs are proportional to its exponential.
        for sinks in (steps.sinks, whole["sinks"]):
            sinks.fill_(SCALE * 128.45)
        output = context_parallel_attention(steps, layout, pattern=PATTERN, topk=TOPK).output
        expected = by_definition(whole, [3], dense=False)[0]
    assert_near(output / expected.norm(), expected / expected.norm(), 0.02)
