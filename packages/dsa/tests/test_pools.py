"""`context_parallel_attention` with pools, against their definition in one process."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from longshard.dsa import GroupedQueries, PooledQueries, Pools, PoolSelector, Refetcher, context_parallel_attention
from longshard.dtensor import SequenceLayout, UserError, init_mesh
from tests.support.compare import assert_near
from tests.support.ranks import on_ranks

POOL, POOLS, SCALE = 3, 2, 0.3
SHAPES = {"query": (4, 6), "key": (2, 6), "value": (2, 5), "query_index": (16, 4), "rows": (1, 4), "weights": (16,)}


def pool_keys(groups):
    """It depends on the order of a pool's tokens."""
    return (groups * torch.arange(1.0, POOL + 1)[:, None]).mean(-2, keepdim=True)


def steps_of(x):
    return SimpleNamespace(
        index_key=lambda: x["rows"],
        pool_index=lambda groups, _positions: pool_keys(groups),
        keys=lambda: [x["key"], x["value"]],
        queries=lambda: PooledQueries(GroupedQueries(x["query"], SCALE), POOL),
        index_query=lambda: (x["query_index"], x["weights"]),
        output=lambda heads: heads,
    )


def one_document(query, key, value, query_index, rows, weights, dense):
    """Return the output and the loss, a query at a time."""
    outputs, loss = [], 0 * (query_index.sum() + rows.sum() + weights.sum())
    for position in range(len(query)):
        complete = (position + 1) // POOL
        pools = torch.arange(complete * POOL).view(complete, POOL)
        scores = weights[position] @ (query_index[position] @ pool_keys(rows[pools, 0])[:, 0].T).relu()
        chosen = scores.argsort(descending=True, stable=True)[: None if dense else POOLS]
        seen = torch.cat([pools[chosen].flatten(), torch.arange(complete * POOL, position + 1)])
        probabilities = (SCALE * torch.einsum("gnd,tgd->gnt", query[position].view(2, 2, -1), key[seen])).softmax(2)
        outputs.append(torch.einsum("gnt,tgv->gnv", probabilities, value[seen]).flatten(0, 1))
        if complete:
            peaks = probabilities.detach().mean((0, 1))[: len(chosen) * POOL].view(-1, POOL).amax(1)
            loss += torch.nn.functional.kl_div(scores[chosen].log_softmax(0), peaks / peaks.sum(), reduction="sum")
    return torch.stack(outputs), loss


def check(mesh, documents, dense, refetches):
    layout = SequenceLayout.balanced(sum(documents), mesh, documents)
    torch.manual_seed(0)
    whole = {name: torch.randn(1, sum(documents), *shape).double().requires_grad_() for name, shape in SHAPES.items()}
    own = {name: layout.shard(tensor.detach(), 1).requires_grad_() for name, tensor in whole.items()}
    parts = zip(*(tensor[0].split(documents) for tensor in whole.values()), strict=True)
    outputs, losses = zip(*(one_document(*each, dense) for each in parts), strict=True)
    expected = torch.cat(outputs)[None]
    (expected.square().sum() + sum(losses)).backward()

    selecting = {"pattern": Pools(POOL), "selector": partial(PoolSelector, pool_size=POOL), "dense": dense}
    options = {"indexer_loss": True, "refetcher": Refetcher(layout) if refetches else None}
    found = context_parallel_attention(steps_of(own), layout, topk=POOL * POOLS, **selecting, **options)
    (found.output.square().sum() + found.indexer_loss).backward()
    assert_near(found.output, layout.shard(expected, 1))
    for name, tensor in own.items():
        assert_near(tensor.grad, layout.shard(whole[name].grad, 1), name=name)
    torch.distributed.all_reduce(loss := found.indexer_loss.detach())
    assert_near(loss, sum(losses))

    again = context_parallel_attention(steps_of(own), layout, topk_indices=found.topk_indices, **selecting)
    assert torch.equal(again.output, found.output)


@on_ranks(3)
def test_gradients_match_the_definition():
    mesh = init_mesh(cp=3)["cp"]
    for documents in ([23, 2, 41, 7], [61], [4, 5, 1, 8, 8], [2]):
        for dense, refetches in ((False, False), (False, True), (True, False)):
            check(mesh, documents, dense, refetches)


def test_top_k_must_be_whole_pools():
    with pytest.raises(UserError, match="multiple of the pool size 4"):
        PoolSelector(10, 4)
