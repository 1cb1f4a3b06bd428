"""Sparse attention under a mask: which queries take it, and that their results are the same."""

import gc

import pytest
import torch

from longshard import kernels
from longshard.kernels import self_check, short_documents, tiled, triton
from longshard.kernels.backend import CallKind
from longshard.kernels.latent import absorbed, expanded, hybrid
from longshard.kernels.short_documents import Costs, gathered_cost, masked_cost, runs
from longshard.kernels.triton import dense, dense_backward, sparse
from tests.support.backends import TRITON, mostly_slow
from tests.support.dsa_inputs import FULL_SIZES, attention_inputs, attention_layer, latent_inputs, random_inputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")


def packed(*lengths):
    lengths = torch.tensor(lengths)
    return torch.stack([(lengths.cumsum(0) - lengths).repeat_interleave(lengths), torch.arange(lengths.sum()) + 1], 1)


def cut(ranges, model="deepseek"):
    """The masked runs, as their first and last query and key."""
    if size := FULL_SIZES.get(model):
        costs = hybrid.costs(size.heads, size.latent, size.rope, size.nope, size.value)
    else:
        costs = Costs(gathered_cost(32, 8, 128, 128), masked_cost(32, 128, 128, keeps_output=False))
    found = runs(ranges, 2048, costs)
    assert [run.rows.start for run in found] == [0, *(run.rows.stop for run in found)][:-1]
    assert not found or found[-1].rows.stop == len(ranges)
    return [(run.rows.start, run.rows.stop, run.keys.start, run.keys.stop) for run in found if run.ranges is not None]


@pytest.mark.parametrize(("model", "queries"), [("deepseek", 5760), ("glm", 3840), ("qwen3", 22912)])
def test_the_start_of_a_long_document_is_masked(model, queries):
    assert cut(packed(2**16), model)[-1][1::2] == (queries, queries)


def test_short_documents_beside_a_long_one_are_masked():
    assert cut(packed(4096, 20480, 2048, 2048)) == [(0, 9856, 0, 9856), (24576, 28672, 24576, 28672)]


def test_a_run_that_gathers_gets_only_the_keys_that_it_sees():
    found = runs(packed(20480, 20480), 2048, hybrid.costs(128, 512, 64, 128, 128))
    assert [run.keys for run in found if run.ranges is None] == [slice(0, 20480), slice(20480, 40960)]


def test_a_run_has_a_bounded_number_of_queries_and_keys():
    ranges = packed(*[4096] * 64)
    assert cut(ranges[:20480]) == [(0, 16384, 0, 16384), (16384, 20480, 16384, 20480)]
    assert cut(torch.cat([ranges[:4096], ranges[-4096:]])) == [(0, 4096, 0, 4096), (4096, 8192, 258048, 262144)]


@pytest.mark.parametrize(
    "ranges",
    [packed(2**17)[-4096:], packed(4096)[-128:], packed(16), packed(4096).to("meta"), torch.zeros(4096, 2).int()],
    ids=["long", "few queries", "tiny", "on the device", "no keys"],
)
def test_nothing_is_masked_where_that_would_be_slower(ranges):
    assert cut(ranges) == []


def check(tensors, indices, ranges):
    options = {"trusted": "torch", "topk_indices": indices, "key_ranges": ranges}
    TRITON.assert_conforms(attention_inputs(tensors), attention_layer, **options)


@pytest.mark.parametrize("form", mostly_slow(["latent", "grouped", "value is key"], quick=["latent", "grouped"]))
@pytest.mark.parametrize("mixed_with_gathers", mostly_slow([False, True], quick=[True]), ids=["alone", "mixed"])
def test_masked_queries_get_the_same_results(form, mixed_with_gathers, monkeypatch):
    monkeypatch.setattr(short_documents, "MIN_SAVING", 0)
    monkeypatch.setattr(short_documents, "MAX_MASKED_QUERIES", 256)
    monkeypatch.setattr(dense_backward, "DENSE_SCRATCH", 1)
    monkeypatch.setattr(dense, "SCORE_SCRATCH", 2**14)
    monkeypatch.setattr(expanded, "values_per_piece", lambda _: 1)
    ranges = packed(3, 150, 110, 121) + 5
    ranges[::7, 1] = ranges[::7, 0]
    if mixed_with_gathers:
        ranges = torch.cat([ranges, torch.tensor([[2, 3000], [9, 9], [2, 3001]])])
    options = {"batch": (), "heads": 2, "dtype": torch.bfloat16} | (
        {"key_heads": 2, "value": 3} if form == "grouped" else {}
    )
    x = (latent_inputs if form == "latent" else random_inputs)(len(ranges), int(ranges.max()), **options)
    indices = kernels.lightning_indexer(
        x["query_index"], x["key_index"], x["weights"], topk=12, key_ranges=ranges, backend="torch"
    )
    indices = indices[..., torch.randperm(12, generator=torch.Generator().manual_seed(0))]

    rows, original = [], dense.attend
    monkeypatch.setattr(
        dense, "attend", lambda problem, *rest: rows.append(len(problem.query)) or original(problem, *rest)
    )
    check(x, indices, ranges)
    assert set(rows) == {256, 128}


@pytest.mark.parametrize("form", ["latent", "grouped"])
def test_a_run_that_gathers_may_see_no_key(form, monkeypatch):
    monkeypatch.setattr(short_documents, "MIN_SAVING", 0)
    monkeypatch.setattr(short_documents, "MAX_MASKED_QUERIES", 128)
    ranges = torch.cat([packed(128), torch.tensor([[9, 9]] * 2)])
    x = (latent_inputs if form == "latent" else random_inputs)(130, 128, batch=(), heads=2, dtype=torch.bfloat16)
    indices = (ranges[:, None, 1:] - 1).where(ranges.diff()[:, None] > 0, -1)
    indices = torch.cat([indices, (indices - 1).clamp_min(-1), torch.full((130, 1, 10), -1)], 2)
    gathered, original = [], sparse.Selection.of
    monkeypatch.setattr(sparse.Selection, "of", lambda own: gathered.append(len(own)) or original(own))
    check(x, indices, ranges)
    assert set(gathered) == {2}


def test_the_longest_run_of_a_latent_backward_has_no_sums_of_all_keys_beside_it(monkeypatch):
    monkeypatch.setattr(short_documents, "MIN_SAVING", 0)
    ranges, keys = torch.cat([packed(128), torch.tensor([[0, 2999]])]), 2999
    x = latent_inputs(len(ranges), keys, batch=(), heads=2, dtype=torch.bfloat16)
    held, original = [], absorbed.backward

    def backward(*arguments):
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        held.append(sum(each.dtype == torch.float32 and each.shape[:2] == (keys, 1) for each in tensors))
        return original(*arguments)

    monkeypatch.setattr(absorbed, "backward", backward)
    indices = torch.zeros(len(ranges), 1, 12, dtype=torch.int32).where(torch.arange(12) == 0, -1)
    TRITON.run(attention_inputs(x), attention_layer, topk_indices=indices, key_ranges=ranges)
    assert held == [0]


@pytest.mark.parametrize(
    "sizes",
    [{"key_heads": 2, "value": 8}, {"key_heads": 1, "head_width": 8, "head_value": 8}],
    ids=["grouped", "latent"],
)
def test_the_first_use_check_reaches_the_masked_kernels(sizes, monkeypatch):
    shape = CallKind(
        "sparse_attention",
        torch.empty(0, device=TRITON.device).device,
        torch.bfloat16,
        heads=2,
        width=16,
        topk=8,
        **sizes,
    )
    original, cases = dense.mask_arguments, self_check._cases
    monkeypatch.setattr(self_check, "_cases", lambda *arguments: cases(*arguments)[:1])
    monkeypatch.setattr(
        dense, "mask_arguments", lambda indices, *rest, **options: original(indices.flip(0), *rest, **options)
    )
    assert self_check.mismatch(triton.OPERATORS, tiled.OPERATORS, shape).startswith("under a mask, its output is off")
