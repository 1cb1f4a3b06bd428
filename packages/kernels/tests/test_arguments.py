"""The operators refuse wrong arguments with an error that names them."""

import pytest
import torch

from longshard import kernels
from tests.support.dsa_inputs import dsa_layer, random_inputs


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("key", lambda t: t[0], "query and key must both"),
        ("key", lambda t: t[..., :3], r"key must have the shape \[2, 8, 1, 10\]"),
        ("key", lambda t: t.float(), "key must be torch.float64"),
        ("key", lambda t: t.expand(-1, -1, 4, -1), "no multiple of the 4 key heads"),
        ("key_rope", lambda t: None, "both query_rope and key_rope"),
        ("key_rope", lambda t: t.to("meta"), "key_rope is on meta"),
        ("weights", lambda t: t[..., :1], "weights must have the shape"),
        ("query_index", lambda t: t.long(), "The index query must be"),
    ],
)
def test_a_wrong_tensor_is_named(name, spoil, message):
    x = random_inputs(8)
    with pytest.raises(ValueError, match=message):
        dsa_layer(kernels, x | {name: spoil(x[name])}, topk=3)


@pytest.mark.parametrize(
    "ranges", [None, [[0, 9]] * 4, [[-1, 2]] * 4, [[3, 2]] * 4, [[0, 2]] * 3, [[0.0, 2.0]] * 4], ids=str
)
def test_wrong_key_ranges_are_refused(ranges):
    with pytest.raises(ValueError, match="key_ranges"):
        dsa_layer(kernels, random_inputs(4, 8), key_ranges=ranges and torch.tensor(ranges))


@pytest.mark.parametrize("index", [8, -2])
def test_an_index_never_reads_another_batch_row(index):
    x = random_inputs(8)
    with pytest.raises(ValueError, match="topk_indices"):
        kernels.sparse_attention(x["query"], x["key"], x["key"], torch.full((2, 8, 1, 1), index), scale=1.0)


@pytest.mark.parametrize(
    ("row", "ranges", "message"),
    [
        ([1, 0, 0], None, "twice"),
        ([2, 0, 2], None, "twice"),
        ([2, -1, 2], None, "twice"),
        ([0, 3, -1], [0, 3], "outside key_ranges"),
        ([0, 2, -1], [1, 3], "outside key_ranges"),
    ],
)
def test_indices_that_backends_would_read_differently_are_refused(row, ranges, message):
    x, indices = random_inputs(8), torch.tensor(row).expand(2, 8, 1, 3)
    with pytest.raises(ValueError, match=message):
        kernels.sparse_attention(
            x["query"], x["key"], x["key"], indices, scale=1.0, key_ranges=ranges and torch.tensor([ranges] * 8)
        )


def test_indices_may_come_in_any_order():
    x = random_inputs(8)
    rows = (torch.tensor(row).expand(2, 8, 1, 4) for row in ([1, 5, -1, -1], [-1, 5, -1, 1]))
    first, second = (kernels.sparse_attention(x["query"], x["key"], x["key"], row, scale=1.0) for row in rows)
    torch.testing.assert_close(first, second)


WRONG_TYPES = {
    "key_ranges must be a tensor": lambda x: dsa_layer(kernels, x, key_ranges=[[0, 1]] * 4),
    "weights must be a tensor": lambda x: dsa_layer(kernels, x | {"weights": None}, topk=2),
    "topk must be an integer": lambda x: dsa_layer(kernels, x, topk=2.0),
    "scale gets no gradient": lambda x: kernels.dense_attention(*[x["key"]] * 3, scale=torch.ones(()).requires_grad_()),
}


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_an_argument_of_the_wrong_type_is_refused(message):
    with pytest.raises(ValueError, match=message):
        WRONG_TYPES[message](random_inputs(4))


def test_an_unknown_backend_is_refused_with_the_known_names():
    with pytest.raises(ValueError, match="reference, torch"):
        dsa_layer(kernels, random_inputs(4), backend="fast")
