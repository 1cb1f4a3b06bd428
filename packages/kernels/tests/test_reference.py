"""The reference backend against torch's attention, and against the formulas written out a query at a time."""

import pytest
import torch
from torch.nn import functional

from longshard import kernels
from tests.support.dsa_inputs import SCALE, dsa_layer, leaves, random_inputs, with_gradients


@pytest.mark.parametrize("key_heads", [1, 2, 6])
def test_dense_attention_equals_scaled_dot_product_attention(key_heads):
    x = random_inputs(17, key_heads=key_heads, rope=0, value=3)
    heads_first = [x[name].transpose(1, 2) for name in ("query", "key", "value")]
    expected = functional.scaled_dot_product_attention(*heads_first, is_causal=True, scale=SCALE, enable_gqa=True)
    torch.testing.assert_close(dsa_layer(kernels, x, backend="reference")["output"], expected.transpose(1, 2))


@pytest.mark.parametrize("topk", [4, None])
def test_each_query_follows_the_formulas(topk):
    x, loss = leaves(random_inputs(13, batch=())), 0
    found = dsa_layer(kernels, x, topk=topk, backend="reference")
    for row in range(13):
        scores = x["weights"][row] @ (x["query_index"][row] @ x["key_index"][: row + 1, 0].T).relu()
        keys = sorted(sorted(range(row + 1), key=lambda key: -scores[key].item())[:topk])
        logits = SCALE * (x["query"][row] @ x["key"][keys, 0].T + x["query_rope"][row] @ x["key_rope"][keys, 0].T)
        target = logits.detach().softmax(1).mean(0)
        loss = loss + functional.kl_div(scores[keys].log_softmax(0), target, reduction="sum")
        torch.testing.assert_close(found["output"][row], logits.softmax(1) @ x["key"][keys, 0])
        torch.testing.assert_close(found["max"][0, row], logits.amax(1))
        torch.testing.assert_close(found["max"][0, row] + found["sum"][0, row].log(), logits.logsumexp(1))
        if topk:
            assert found["indices"][row, 0].tolist() == keys + [-1] * (topk - len(keys))
        else:
            torch.testing.assert_close(
                found["index_max"][0, row] + found["index_sum"][0, row].log(), scores.logsumexp(0)
            )
    torch.testing.assert_close(found["loss"], loss)
    gradients = [torch.autograd.grad(y, list(x.values()), allow_unused=True) for y in (found["loss"], loss)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("topk", [4, None])
def test_queries_without_keys_give_zeros(topk):
    x = leaves(random_inputs(5))
    results = with_gradients(dsa_layer(kernels, x, topk=topk, key_ranges=torch.full((5, 2), 3), backend="reference"), x)
    assert (results.pop("indices", torch.tensor(-1)) == -1).all()
    assert not any(tensor.any() for tensor in results.values())
