"""`context_parallel_attention` with blocks, against their definition in one process."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from longshard.dsa import BlockQueries, BlockSelector, Refetcher, context_parallel_attention
from longshard.dtensor import SequenceLayout, UserError, init_mesh
from tests.support.compare import assert_near
from tests.support.ranks import on_ranks

BLOCK, BLOCKS, SCALE, INDEX_SCALE = 3, 3, 0.3, 0.5
SHAPES = {"query": (4, 6), "key": (2, 6), "value": (2, 5), "query_index": (2, 4), "key_index": (1, 4)}


def steps_of(x):
    return SimpleNamespace(
        index_key=lambda: x["key_index"],
        keys=lambda: [x["key"], x["value"]],
        queries=lambda: BlockQueries(x["query"], SCALE, BLOCK),
        index_query=lambda: (x["query_index"], torch.full_like(x["query_index"][..., 0], INDEX_SCALE)),
        output=lambda heads: heads,
    )


def one_document(query, key, value, query_index, key_index, dense):
    """Return the output, the loss and which blocks each query selects, `[G, S, blocks]`."""
    positions = torch.arange(len(query))
    visible, block = positions <= positions[:, None], positions // BLOCK
    scores = torch.einsum("sge,te->gst", query_index, key_index[:, 0]).masked_fill(~visible, -torch.inf)
    pooled = torch.stack([part.amax(2) for part in scores.detach().split(BLOCK, 2)], 2)
    pooled[:, positions, block] = torch.inf
    selected = (pooled.argsort(descending=True, stable=True).argsort() < BLOCKS) & (pooled > -torch.inf)
    seen = visible & (selected[..., block] | dense)
    logits = SCALE * torch.einsum("sgnd,tgd->gnst", query.unflatten(1, (2, 2)), key)
    probabilities = logits.masked_fill(~seen[:, None], -torch.inf).softmax(3)
    predicted = (INDEX_SCALE * scores).masked_fill(~seen, -torch.inf).log_softmax(2).masked_fill(~seen, 0)
    loss = torch.nn.functional.kl_div(predicted, probabilities.detach().mean(1), reduction="sum") / 2
    return torch.einsum("gnst,tgv->sgnv", probabilities, value).flatten(1, 2), loss, selected


def check(mesh, documents, dense, refetches):
    layout = SequenceLayout.balanced(sum(documents), mesh, documents)
    torch.manual_seed(0)
    whole = {name: torch.randn(1, sum(documents), *shape).double().requires_grad_() for name, shape in SHAPES.items()}
    own = {name: layout.shard(tensor.detach(), 1).requires_grad_() for name, tensor in whole.items()}
    parts = zip(*(tensor[0].split(documents) for tensor in whole.values()), strict=True)
    outputs, losses, selections = zip(*(one_document(*each, dense) for each in parts), strict=True)
    expected = torch.cat(outputs)[None]
    (expected.square().sum() + sum(losses)).backward()

    options = {"dense": dense, "indexer_loss": True, "refetcher": Refetcher(layout) if refetches else None}
    selector = partial(BlockSelector, block_size=BLOCK)
    found = context_parallel_attention(steps_of(own), layout, topk=BLOCK * BLOCKS, selector=selector, **options)
    (found.output.square().sum() + found.indexer_loss).backward()
    assert_near(found.output, layout.shard(expected, 1))
    for name, tensor in own.items():
        assert_near(tensor.grad, layout.shard(whole[name].grad, 1), name=name)

    counts = torch.cat([each.sum(2).T for each in selections])[None]
    assert torch.equal((found.topk_indices >= 0).sum(3), layout.shard(counts, 1))
    again = context_parallel_attention(steps_of(own), layout, topk_indices=found.topk_indices, dense=dense)
    assert torch.equal(again.output, found.output)


@on_ranks(3)
def test_gradients_match_the_definition():
    mesh = init_mesh(cp=3)["cp"]
    for documents in ([23, 2, 41, 7], [61], [2]):
        for dense, refetches in ((False, False), (False, True), (True, False)):
            check(mesh, documents, dense, refetches)


def test_top_k_must_be_whole_blocks():
    with pytest.raises(UserError, match="multiple of the block size 4"):
        BlockSelector(10, 4)
