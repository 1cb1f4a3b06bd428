"""What is particular to the npu backend, on a CPU stand-in for the vendor's kernels."""

from itertools import pairwise

import pytest
import torch

from longshard import kernels
from longshard.kernels import choice, npu
from longshard.kernels.backend import CallKind
from longshard.kernels.latent import absorbed, expanded
from longshard.kernels.npu import limits
from tests.support import npu_stand_in
from tests.support.backends import NPU
from tests.support.compare import assert_near
from tests.support.dsa_inputs import (
    FULL_SIZES,
    GROUPED_SIZES,
    SCALE,
    dsa_layer,
    latent_layer,
    leaves,
    sized_inputs,
    with_gradients,
)

SIZE = FULL_SIZES["deepseek"]._replace(heads=32, index_heads=8, topk=1024)
# Two runs of a document with more than top-k keys, between two short documents.
RANGES = torch.tensor(
    [
        (start, end)
        for start, a, b in [(0, 1, 6), (5, 9, 14), (5, 1140, 1151), (1150, 1151, 1155)]
        for end in range(a, b)
    ]
)


ENDS = torch.arange(40, 70)
OTHER_RANGES = {
    "window": torch.stack([(ENDS - 48).clamp_min(0), ENDS], 1),
    "narrow window": torch.stack([ENDS - 7, ENDS], 1),
    "blocks": torch.tensor([[3, 50]] * 9 + [[0, 4]] * 11),
    "some without keys": torch.tensor([[0, 0], [0, 1], [0, 2], [9, 9], [9, 9], [5, 9], [5, 10], [2, 2]]),
}


@pytest.fixture(autouse=True)
def _stand_in():
    npu_stand_in.install()
    npu_stand_in.CALLS.clear()


def inputs(size=SIZE, dtype=torch.bfloat16, expanded=False, ranges=RANGES):
    return leaves(sized_inputs(size, len(ranges), int(ranges.max()) + 6, dtype, expanded=expanded))


def latent_inputs(size, ranges):
    x = sized_inputs(size, len(ranges), max(ranges[:, 1].tolist(), default=0), torch.float16)
    x["query"] = x["query"][..., : size.nope]
    generator, widths = torch.Generator().manual_seed(1), {"to_key": size.nope, "to_value": size.value}
    matrices = {name: torch.randn(size.latent, size.heads, n, generator=generator) / 16 for name, n in widths.items()}
    return leaves(x | matrices, torch.float16)


def called(kernel):
    return [(query_ends, key_ends) for name, query_ends, key_ends in npu_stand_in.CALLS if name == kernel]


def longest_segment(kernel):
    return max(end - start for _, key_ends in called(kernel) for start, end in pairwise([0, *key_ends]))


@pytest.mark.parametrize("topk", [1024, None], ids=["sparse", "dense"])
@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        ({}, torch.bfloat16),
        ({"MAX_SEGMENTS": 2}, torch.float16),
        ({"MAX_KEYS": 1150, "MAX_LOSS_QUERIES": 4}, torch.float16),
        ({"MAX_KEYS": 1140}, torch.float16),
    ],
    ids=["one call", "few segments", "few keys and queries", "some rows are too long"],
)
def test_calls_within_the_vendors_limits_match_the_reference(topk, changes, dtype, monkeypatch):
    for name, limit in changes.items():
        monkeypatch.setattr(limits, name, limit)
    NPU.assert_conforms(inputs(dtype=dtype, expanded=not topk), topk=topk, key_ranges=RANGES)
    assert (len(called("npu_sparse_flash_attention_grad" if topk else "npu_fusion_attention")) > 1) == bool(changes)
    for name, query_ends, key_ends in npu_stand_in.CALLS:
        assert len(query_ends) <= limits.MAX_SEGMENTS
        assert key_ends[-1] <= limits.MAX_KEYS or name == "npu_lightning_indexer"
        assert "sparse_lightning" not in name or query_ends[-1] <= limits.MAX_LOSS_QUERIES


def test_a_row_past_the_real_limit_takes_only_its_selected_keys_and_leaves_the_others_alone():
    ranges = torch.tensor([[0, 1], [0, 2], [0, 131_073], [0, 131_074]])
    x = sized_inputs(SIZE, 4, 1025, torch.float16)
    rows = torch.arange(131_074) % 1025  # drawing so many keys would be slow
    x |= {name: x[name][rows] for name in ("key", "key_rope")}
    x["key_index"] = torch.randn(131_074, 1, 128, generator=torch.Generator().manual_seed(0)).half()
    found, expected = (dsa_layer(kernels, x, topk=1024, key_ranges=ranges, backend=b) for b in ("npu", "torch"))
    for name, tensor in expected.items():
        assert_near(found[name], tensor, 0 if name == "indices" else 2 * torch.finfo(torch.float16).eps, name)
    assert called("npu_sparse_flash_attention") == [([2], [2]), ([1, 2], [1024, 2048])]
    assert called("npu_lightning_indexer") == [([2], [2]), ([2], [131_074])]


@pytest.mark.parametrize("name", OTHER_RANGES)
@pytest.mark.parametrize("max_keys", [16, 1000])
def test_dense_operators_match_the_reference_on_windows_and_blocks(name, max_keys, monkeypatch):
    monkeypatch.setattr(limits, "MAX_KEYS", max_keys)
    ranges = OTHER_RANGES[name]
    NPU.assert_conforms(inputs(SIZE._replace(heads=2), torch.float16, True, ranges), key_ranges=ranges)


@pytest.mark.parametrize("topk", [1024, None], ids=["sparse", "dense"])
@pytest.mark.parametrize("queries", [0, 2])
def test_a_rank_without_keys_calls_no_kernel(topk, queries):
    ranges = torch.zeros(queries, 2, dtype=torch.int64)
    NPU.assert_conforms(latent_inputs(SIZE, ranges), latent_layer, trusted="torch", topk=topk, key_ranges=ranges)
    assert not npu_stand_in.CALLS


def test_sparse_queries_without_keys_match_the_reference():
    ranges = OTHER_RANGES["some without keys"]
    NPU.assert_conforms(inputs(dtype=torch.float16, ranges=ranges), topk=1024, key_ranges=ranges)


@pytest.mark.parametrize(
    "size",
    [*GROUPED_SIZES.values(), GROUPED_SIZES["qwen3"]._replace(heads=40), SIZE._replace(heads=3, nope=16, value=96)],
    ids=[*GROUPED_SIZES, "40 heads", "values wider than keys"],
)
def test_dense_operators_match_the_reference_on_padded_shapes(size):
    NPU.assert_conforms(inputs(size, torch.float16, True, RANGES[:10]), key_ranges=RANGES[:10])


def test_sparse_latent_attention_absorbs_a_piece_of_the_queries_at_a_time(monkeypatch):
    monkeypatch.setattr(absorbed, "queries_per_piece", lambda *_, **__: 8)
    NPU.assert_conforms(latent_inputs(SIZE, RANGES), latent_layer, trusted="torch", topk=1024, key_ranges=RANGES)
    assert max(query_ends[-1] for name, query_ends, _ in npu_stand_in.CALLS if "sparse" in name) == 8


def test_sparse_latent_attention_saves_no_absorbed_queries():
    ranges, saved = RANGES[:10], []
    x = latent_inputs(SIZE, ranges)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        latent_layer(kernels, x, topk=1024, key_ranges=ranges, backend="npu")
    assert x["query"].shape in saved
    assert (len(ranges), SIZE.heads, SIZE.latent) not in saved


@pytest.mark.parametrize("queries", [9, 400], ids=["absorbed", "expanded"])
def test_dense_latent_attention_and_its_loss_take_a_block_of_keys_at_a_time(queries, monkeypatch):
    monkeypatch.setattr(expanded, "_CPU_VALUES", 1)  # blocks of 256 keys
    ends = torch.arange(600 - queries, 600)
    ranges = torch.stack([torch.zeros_like(ends), ends], 1)
    NPU.assert_conforms(latent_inputs(SIZE._replace(heads=2), ranges), latent_layer, trusted="torch", key_ranges=ranges)
    assert longest_segment("npu_dense_lightning_indexer_grad_kl_loss") == 256
    assert longest_segment("npu_fusion_attention") == (256 if queries > 9 else 599)


def test_at_glm_5s_widths_attention_runs_here_even_if_the_loss_cannot(monkeypatch):
    monkeypatch.setitem(choice._FOR_DEVICE, "cpu", ["npu"])
    monkeypatch.setattr(choice, "_CHOICES", {})
    ends = torch.arange(1, 801)
    ranges = torch.stack([torch.zeros_like(ends), ends], 1)
    x = latent_inputs(FULL_SIZES["glm"]._replace(heads=2, index_heads=2), ranges)
    found, expected = (with_gradients(latent_layer(kernels, x, backend=b), x) for b in (None, "torch"))
    for name, tensor in expected.items():
        assert_near(found[name], tensor, 2 * torch.finfo(torch.float16).eps, name)
    assert [each.backend for each in kernels.backend_choices()[:2]] == ["npu", "torch"]
    assert "up to 192 wide" in kernels.backend_choices()[1].reason


def test_at_glm_5s_widths_the_sparse_loss_takes_short_documents():
    x = latent_inputs(FULL_SIZES["glm"]._replace(heads=32, index_heads=8), RANGES)
    NPU.assert_conforms(x, latent_layer, trusted="torch", key_ranges=RANGES)
    assert called("npu_sparse_lightning_indexer_grad_kl_loss")


def test_statistics_alone_need_no_values():
    """As the recall sample asks for them, also over the last keys only."""
    ranges = OTHER_RANGES["window"]
    x = latent_inputs(SIZE._replace(heads=2, value=0), ranges.repeat(6, 1))
    tensors = [x[name] for name in ("query", "key", "to_key", "to_value", "query_rope", "key_rope")]
    found, expected = (
        kernels.latent_attention(*tensors, scale=SCALE, key_ranges=ranges.repeat(6, 1), backend=backend)
        for backend in ("npu", "torch")
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "results"), [(SIZE, 3), (SIZE._replace(latent=32), 4)], ids=["taken", "left to torch"]
)
def test_an_optional_target_never_costs_the_vendors_kernels(size, results, monkeypatch):
    monkeypatch.setitem(choice._FOR_DEVICE, "cpu", ["npu"])
    x, ranges = inputs(size, ranges=RANGES[:10]), RANGES[:10]
    indices = kernels.lightning_indexer(x["query_index"], x["key_index"], x["weights"], topk=1024, key_ranges=ranges)
    tensors = (x["query"], x["key"], x["key"], indices, x["query_rope"], x["key_rope"])
    assert len(kernels.sparse_attention(*tensors, scale=SCALE, key_ranges=ranges, return_target="auto")) == results
    assert bool(called("npu_sparse_flash_attention")) == (results == 3)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"dtype": torch.float32}, "all fp16 or all bf16"),
        ({"index_heads": 128}, {}, "indexer heads"),
        ({"topk": 512}, {}, "steps of 1024"),
        ({"heads": 16}, {}, "32, 64, 128 heads"),
        ({"latent": 256}, {}, r"512 \+ 64"),
        ({"topk": None}, {}, "up to 192 wide"),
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
        ("as lightning_indexer chose", indices.flip(2), RANGES),
        ("outside key_ranges", indices, RANGES + torch.tensor([1, 0])),
    ]:
        tensors = (x["query"], x["key"], x["key"], chosen, x["query_rope"], x["key_rope"])
        with pytest.raises(ValueError, match=message):
            kernels.sparse_attention(*tensors, scale=SCALE, key_ranges=ranges, backend="npu")


@pytest.mark.parametrize(
    ("operator", "topk", "ranges", "message"),
    [
        ("sparse_attention", 1024, [[end - 100, end] for end in range(100, 2000)], "not causal runs"),
        ("dense_attention", 0, [[0, 100 + 2 * (row % 2)] for row in range(100)], "nor windows"),
        ("lightning_indexer", 1024, [[0, 8 * 1024**2 + 1]], "8,388,608 keys"),
    ],
    ids=["a sparse window", "irregular", "too long"],
)
def test_ranges_that_the_vendor_cannot_take_are_refused(operator, topk, ranges, message):
    assert message in npu.unsupported_keys_reason(
        CallKind(operator, torch.device("cpu"), topk=topk), torch.tensor(ranges), None
    )
