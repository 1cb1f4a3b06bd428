"""The npu backend, on a CPU stand-in for the vendor's kernels."""

import pytest
import torch

from longshard import kernels
from longshard.kernels.npu import segments
from tests.support import npu_stand_in
from tests.support.compare import assert_near
from tests.support.dsa_inputs import FULL_SIZES, SCALE, dsa_layer, latent_layer, leaves, sized_inputs, with_gradients

SIZE = FULL_SIZES["deepseek"]._replace(heads=32, index_heads=8, topk=1024)
# Two runs of a document with more than top-k keys, between two short documents.
RANGES = torch.tensor(
    [
        (start, end)
        for start, a, b in [(0, 1, 6), (5, 9, 14), (5, 1140, 1151), (1150, 1151, 1155)]
        for end in range(a, b)
    ]
)


@pytest.fixture(autouse=True)
def _stand_in():
    npu_stand_in.install()
    npu_stand_in.CALLS.clear()


def inputs(size=SIZE, dtype=torch.bfloat16, expanded=False):
    return leaves(sized_inputs(size, len(RANGES), 1160, dtype, expanded=expanded))


@pytest.mark.parametrize("topk", [1024, None], ids=["sparse", "dense"])
@pytest.mark.parametrize(
    ("limits", "dtype"),
    [
        ({}, torch.bfloat16),
        ({"MAX_SEGMENTS": 2}, torch.float16),
        ({"MAX_KEYS": 1150, "MAX_LOSS_QUERIES": 4}, torch.float16),
    ],
    ids=["one call", "few segments", "few keys and queries"],
)
def test_against_the_reference(topk, limits, dtype, monkeypatch):
    for name, limit in limits.items():
        monkeypatch.setattr(segments, name, limit)
    x = inputs(dtype=dtype, expanded=not topk)
    found, expected = (
        with_gradients(dsa_layer(kernels, x, topk=topk, key_ranges=RANGES, backend=b), x) for b in ("npu", "reference")
    )
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype
        assert_near(found[name], tensor, 0 if name == "indices" else 2 * torch.finfo(dtype).eps, name)
    assert (len(npu_stand_in.CALLS) > 3) == bool(limits)
    for name, query_ends, key_ends in npu_stand_in.CALLS:
        assert len(query_ends) <= segments.MAX_SEGMENTS
        assert key_ends[-1] <= segments.MAX_KEYS
        assert "sparse_lightning" not in name or query_ends[-1] <= segments.MAX_LOSS_QUERIES


def test_the_latent_operators_are_sparse_only():
    x = sized_inputs(SIZE, len(RANGES), 1160, torch.float16)
    x["query"] = x["query"][..., : SIZE.nope]
    x = leaves(x | {name: (torch.randn(SIZE.latent, SIZE.heads, 128) / 16).half() for name in ("to_key", "to_value")})
    found, expected = (
        with_gradients(latent_layer(kernels, x, topk=1024, key_ranges=RANGES, backend=b), x) for b in ("npu", "torch")
    )
    for name, tensor in expected.items():
        assert_near(found[name], tensor, 0 if name == "indices" else 2 * torch.finfo(torch.float16).eps, name)
    with pytest.raises(ValueError, match="as many key heads"):
        latent_layer(kernels, x, key_ranges=RANGES, backend="npu")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"dtype": torch.float32}, "all fp16 or all bf16"),
        ({"index_heads": 4}, {}, "indexer heads"),
        ({"topk": 512}, {}, "steps of 1024"),
        ({"heads": 16}, {}, "32, 64, 128 heads"),
        ({"latent": 256}, {}, r"512 \+ 64"),
        ({"topk": None}, {}, "as many key heads"),
    ],
    ids=str,
)
def test_shapes_outside_the_limits_are_refused_when_it_is_asked_for(changes, options, message):
    size = SIZE._replace(**changes)
    with pytest.raises(ValueError, match=message):
        dsa_layer(kernels, inputs(size, **options), topk=size.topk, key_ranges=RANGES, backend="npu")


def test_indices_that_the_vendor_would_misread_are_refused():
    x = inputs()
    indices = kernels.lightning_indexer(x["query_index"], x["key_index"], x["weights"], topk=1024, key_ranges=RANGES)
    for message, chosen, ranges in [
        ("needs key_ranges", indices, None),
        ("as lightning_indexer chose", indices, RANGES * torch.tensor([0, 1])),
        ("must see a key", torch.full_like(indices, -1), RANGES[:, [1, 1]]),
    ]:
        tensors = (x["query"], x["key"], x["key"], chosen, x["query_rope"], x["key_rope"])
        with pytest.raises(ValueError, match=message):
            kernels.sparse_attention(*tensors, scale=SCALE, key_ranges=ranges, backend="npu")


def test_ranges_that_are_no_runs_of_documents():
    ends = torch.arange(100, 2000)
    assert "not causal runs" in segments.objection(torch.stack([ends - 100, ends], 1))
    assert "131,072 keys" in segments.objection(torch.tensor([[0, 131_073]]))
