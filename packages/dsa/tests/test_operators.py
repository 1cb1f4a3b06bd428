"""The operators' optional results and arguments, on DTensors that are split by tokens and by heads."""

import pytest
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from longshard import dsa
from tests.support.compare import assert_near
from tests.support.dsa_inputs import SCALE, leaves, random_inputs
from tests.support.ranks import on_ranks


def layer(x):
    query, key, index = x["query"], x["key"], (x["query_index"], x["key_index"], x["weights"])
    indices, options = dsa.lightning_indexer(*index, topk=4), {"scale": SCALE, "return_lse": True}
    _, *stats, lse, target = dsa.sparse_attention(query, key, key, indices, return_target=True, **options)
    dense_lse = dsa.dense_attention(query, key, key, **options)[3]
    losses = {
        name: dsa.sparse_indexer_loss(query, key, *index, indices, *stats, scale=SCALE, **{name: given})
        for name, given in (("target", target), ("head_weights", (lse - dense_lse).exp()))
    }
    return {"lse": lse, "dense_lse": dense_lse, "probabilities": target, **losses}


@pytest.mark.parametrize("key_heads", [1, 2])
@on_ranks(4)
def test_the_log_sum_exp_the_target_and_head_weights(key_heads):
    mesh, x = init_device_mesh("cpu", (2, 2)), leaves(random_inputs(11, rope=0, key_heads=key_heads))
    placements = {"query": [Shard(1), Shard(2)]}
    split = {
        name: distribute_tensor(tensor.detach(), mesh, placements.get(name, [Shard(1), Replicate()])).requires_grad_()
        for name, tensor in x.items()
    }
    found, expected = {name: result.full_tensor() for name, result in layer(split).items()}, layer(x)
    for results in (found, expected):
        sum(result.sin().sum() for result in results.values()).backward()
    for name in found:
        assert_near(found[name], expected[name], 1e-9, name)
    for name in x:
        assert_near(split[name].grad, x[name].grad, 1e-9, name)
