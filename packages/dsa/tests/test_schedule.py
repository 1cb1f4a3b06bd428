"""`context_parallel_attention`, against the reference operators in one process."""

from itertools import product

import pytest
import torch
import torch.distributed as dist

from longshard import kernels
from longshard.dsa import GroupedQueries, LatentQueries, Refetcher, context_parallel_attention, visible_keys
from longshard.dtensor import SequenceLayout, UserError, init_mesh
from tests.support.compare import assert_near
from tests.support.events import recorded_events
from tests.support.ranks import on_ranks

DOCUMENTS, TOPK, SCALE = [6, 7, 1, 9, 3, 8], 5, 0.3
# Besides those: one document, which takes an all-gather; none that is cut; and a rank without tokens.
BATCHES = [DOCUMENTS, [31], [7, 7, 7], [2]]
SHAPES = {"query": (4, 6), "query_index": (8, 4), "key_index": (1, 4), "weights": (8,)}
FORMS = {
    "grouped": {"key": (2, 6), "value": (2, 3)},
    "latent": {"key": (1, 7), "key_rope": (1, 2), "query_rope": (4, 2)},
}


class Steps:
    """A layer whose projections are given tensors. It records which steps ran."""

    def __init__(self, tensors, expansions):
        self.tensors, self.expansions, self.calls = tensors, expansions, []

    def index_key(self):
        self.calls.append("index_key")
        return self.tensors["key_index"]

    def keys(self):
        self.calls.append("keys")
        return [self.tensors["key"], self.tensors["key_rope" if self.expansions else "value"]]

    def queries(self):
        self.calls.append("queries")
        if self.expansions:
            return LatentQueries(self.tensors["query"], self.tensors["query_rope"], *self.expansions, SCALE)
        return GroupedQueries(self.tensors["query"], SCALE)

    def index_query(self):
        self.calls.append("index_query")
        return self.tensors["query_index"], self.tensors["weights"]

    def output(self, heads):
        self.calls.append("output")
        return heads.flatten(2)


def make(form, layout):
    """The whole sequence's leaves, and steps on this rank's."""
    torch.manual_seed(0)
    whole = {name: torch.randn(1, layout.length, *shape).double() for name, shape in (SHAPES | FORMS[form]).items()}
    expansions = [torch.randn(7, 4, width).double() for width in (6, 3)] if form == "latent" else None
    local = {name: layout.shard(tensor, 1).requires_grad_() for name, tensor in whole.items()}
    return {name: tensor.requires_grad_() for name, tensor in whole.items()}, Steps(local, expansions)


def by_definition(x, expansions, dense, documents):
    """The output and the indexer loss, with a key and a value for each head and a square mask."""
    query, key = x["query"][0], x["key"][0]
    if expansions:
        key, value = (torch.einsum("tc,cnd->tnd", key[:, 0], matrix) for matrix in expansions)
        query, key = torch.cat([query, x["query_rope"][0]], 2), torch.cat([key, x["key_rope"][0].expand(-1, 4, -1)], 2)
    else:
        key, value = (tensor.repeat_interleave(2, 1) for tensor in (key, x["value"][0]))
    products = torch.einsum("sid,td->sit", x["query_index"][0], x["key_index"][0, :, 0])
    scores = (x["weights"][0, :, :, None] * products.relu()).sum(1)
    seen = torch.block_diag(*(torch.ones(n, n).tril() for n in documents)).bool()
    if not dense:
        seen &= scores.masked_fill(~seen, -torch.inf).argsort(dim=1, descending=True, stable=True).argsort(1) < TOPK
    probabilities = (SCALE * torch.einsum("snd,tnd->nst", query, key)).masked_fill(~seen, -torch.inf).softmax(2)
    target = probabilities.detach().mean(0)
    predicted = scores.masked_fill(~seen, -torch.inf).log_softmax(1).masked_fill(~seen, 0)
    loss = (torch.xlogy(target, target) - target * predicted).sum()
    return torch.einsum("nst,tnv->snv", probabilities, value).flatten(1)[None], loss


def balanced_layout():
    return SequenceLayout.balanced(sum(DOCUMENTS), init_mesh(cp=dist.get_world_size())["cp"], DOCUMENTS)


@pytest.mark.parametrize("form", FORMS)
@on_ranks(3)
def test_outputs_and_gradients_equal_one_process(form):
    mesh = init_mesh(cp=3)["cp"]
    for documents, dense, refetch in product(BATCHES, [False, True], [False, True]):
        layout = SequenceLayout.balanced(sum(documents), mesh, documents)
        whole, steps = make(form, layout)
        output, loss = by_definition(whole, steps.expansions, dense, documents)
        (output.sin().sum() + 0.7 * loss).backward()
        options = {"topk": TOPK, "dense": dense, "refetcher": Refetcher(layout) if refetch else None}
        with recorded_events() as events:
            result = context_parallel_attention(steps, layout, indexer_loss=True, **options)
            (result.output.sin().sum() + 0.7 * result.indexer_loss).backward()
        assert events.count("longshard::gather.start") == 2 + refetch
        assert_near(result.output, layout.shard(output, 1), 1e-9)
        total = result.indexer_loss.detach()
        dist.all_reduce(total)
        assert_near(total, loss, 1e-9)
        for name, leaf in steps.tensors.items():
            assert_near(leaf.grad, layout.shard(whole[name].grad, 1), 1e-9, name)


@on_ranks(2)
def test_the_indexer_runs_only_when_it_is_needed():
    layout = balanced_layout()

    def run(**options):
        steps = make("grouped", layout)[1]
        return context_parallel_attention(steps, layout, **options), steps.calls

    selected, calls = run(topk=TOPK)
    assert calls == ["index_key", "keys", "queries", "index_query", "output"]
    reused, calls = run(topk=TOPK, topk_indices=selected.topk_indices)
    assert calls == ["keys", "queries", "output"]
    assert torch.equal(reused.output, selected.output)
    dense, calls = run()
    assert (calls, dense.indexer_loss, dense.topk_indices) == (["keys", "queries", "output"], None, None)


@on_ranks(2)
def test_the_observer_sees_the_fetched_keys_and_the_result_names_positions():
    layout, seen = balanced_layout(), []
    whole, steps = make("grouped", layout)
    result = context_parallel_attention(steps, layout, topk=TOPK, observer=lambda *given: seen.extend(given))
    _, keys, indices = seen
    rows = visible_keys(layout).plan.rows(dist.get_rank())
    index = (steps.tensors["query_index"], whole["key_index"], steps.tensors["weights"])
    expected = kernels.lightning_indexer(*index, topk=TOPK, key_ranges=layout.key_ranges)
    assert len(rows) < layout.length
    assert torch.equal(keys[1], whole["value"][:, rows])
    assert torch.equal(result.topk_indices, expected)
    assert torch.equal(rows[indices].where(indices >= 0, -1), expected)
    reused = context_parallel_attention(steps, layout, topk_indices=indices, local_indices=True)
    assert torch.equal(reused.output, result.output)
    assert reused.topk_indices is indices


@on_ranks(2)
def test_a_given_key_of_another_document_is_refused():
    layout = SequenceLayout.contiguous(16, init_mesh(cp=2)["cp"], [8, 8])
    other = torch.full((1, 8, 1, 1), [8, 7][dist.get_rank()], dtype=torch.int32)  # on rank 1, the row before its first
    with pytest.raises(ValueError, match="topk_indices must be key rows"):
        context_parallel_attention(make("grouped", layout)[1], layout, topk_indices=other)


class CopyingQueries(GroupedQueries):
    def attend(self, keys, *others, **options):
        return super().attend([tensor.clone() for tensor in keys], *others, **options)


@on_ranks(2)
def test_a_rank_whose_kernel_saves_copies_still_joins_the_second_fetch():
    layout = SequenceLayout.balanced(31, init_mesh(cp=2)["cp"])
    whole, steps = make("grouped", layout)
    by_definition(whole, steps.expansions, False, [31])[0].sin().sum().backward()
    if dist.get_rank() == 0:
        steps.queries = lambda: CopyingQueries(steps.tensors["query"], SCALE)
    context_parallel_attention(steps, layout, topk=TOPK, refetcher=Refetcher(layout)).output.sin().sum().backward()
    assert_near(steps.tensors["key"].grad, layout.shard(whole["key"].grad, 1))


@on_ranks(1)
def test_the_refetcher_of_another_batch_is_refused():
    layout = balanced_layout()
    with pytest.raises(UserError, match="another layout"):
        context_parallel_attention(make("grouped", layout)[1], layout, refetcher=Refetcher(balanced_layout()))
