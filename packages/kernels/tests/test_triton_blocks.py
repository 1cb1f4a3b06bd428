"""What is particular to Triton's block kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
from triton.runtime.errors import OutOfResources

from longshard import kernels
from longshard.kernels.triton import block_indexer, block_lists, launching
from longshard.kernels.triton.block_lists import BlockSelection
from tests.support.backends import ON_GPU, TRITON, mostly_slow
from tests.support.block_inputs import block_inputs, block_layer
from tests.support.block_sizes import BLOCK_SIZES, sized_block_inputs
from tests.support.compare import BF16_TOLERANCE, assert_near
from tests.support.dsa_inputs import SCALE, leaves, runs

# The kernels compute on the unwritten ends of their buffers, and then mask the results.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

DEVICE = TRITON.device
HALF = torch.bfloat16


def selection_of(ranges, block_size, blocks=3, key_heads=2):
    keys = int(ranges.max())
    x = block_inputs(len(ranges), keys, key_heads=key_heads)
    budget = {"block_size": block_size, "blocks": blocks, "key_ranges": ranges, "backend": "torch"}
    indices = kernels.block_indexer(x["query_index"], x["key_index"], **budget)
    return BlockSelection.of(indices.to(DEVICE), ranges, block_size, keys, width=16)


@pytest.mark.parametrize("block_size", [5, 16, 200])
@pytest.mark.parametrize("layout", ["documents", "a window", "single tokens"])
def test_the_segments_list_each_selected_key_once_within_the_scratch(layout, block_size, monkeypatch):
    monkeypatch.setattr(block_lists, "SEGMENT_ROWS", 21)
    monkeypatch.setattr(block_lists, "SPARSE_SCRATCH", 20000)
    ends = torch.arange(450) + 1
    starts = {"documents": (ends > 19) * 19, "a window": (ends - 230).clamp_min(0), "single tokens": ends - 1}[layout]
    selection = selection_of(torch.stack([starts, ends], 1), block_size)
    listed = torch.zeros(450, 2, 450, dtype=torch.int64)
    for piece in selection.pieces(3, per_entry=40, per_key=8):
        key_heads, queries, slots = piece.seen.shape
        assert max(40 * piece.seen.numel(), 8 * piece.tile * len(piece.tiles)) <= 20000
        bounds, entries, counts = piece.bounds.tolist(), piece.entries.tolist(), piece.counts.tolist()
        for tile, begin, end in zip(piece.tiles.tolist(), bounds, bounds[1:], strict=False):
            head, first = divmod(tile, 450)
            assert end - begin <= 7
            for place in range(begin, end) if head < key_heads else ():
                query = piece.rows.start + entries[place] // slots - head * queries
                listed[query, piece.key_heads.start + head, first : first + counts[place]] += 1
    offsets = torch.arange(450) - selection.indices.cpu()[..., None]
    in_block = (offsets >= 0) & (offsets < block_size) & (selection.indices.cpu()[..., None] >= 0)
    assert torch.equal(listed, (in_block.any(2) & (torch.arange(450) < ends[:, None, None])).long())


def test_a_piece_takes_all_queries_before_it_takes_another_key_head(monkeypatch):
    monkeypatch.setattr(block_lists, "SPARSE_SCRATCH", 2 * 64 * 3 * 40)
    pieces = selection_of(runs((0, 1, 64)), 16, key_heads=3).pieces(1, per_entry=40)
    assert [piece.seen.shape[:2] for piece in pieces] == [(2, 64), (1, 64)]


@pytest.mark.parametrize("cut", mostly_slow(["segments", "pieces", "steps"], quick=["segments", "pieces"]))
def test_long_lists_add_up_over(cut, monkeypatch):
    limits = {"segments": {"SEGMENT_ROWS": 9}, "pieces": {"SPARSE_SCRATCH": 600}, "steps": {}}[cut]
    for name, limit in limits.items():
        monkeypatch.setattr(block_lists, name, limit)
    ranges = runs((0, 30, {"segments": 37, "pieces": 47, "steps": 170}[cut]))
    tensors = block_inputs(len(ranges), int(ranges.max()), dtype=torch.float16)
    indices = selection_of(ranges, 16, blocks=2).indices
    TRITON.assert_conforms(tensors, block_layer, indices=indices, block_size=16, blocks=2, key_ranges=ranges)


@pytest.mark.parametrize("block_size", mostly_slow([48, 16, 300, 2**31 - 1], quick=[48]))
def test_selection_is_exact_when_programs_split_the_blocks(block_size, monkeypatch):
    monkeypatch.setattr(block_indexer, "_KEYS_PER_PROGRAM", 1)
    monkeypatch.setattr(block_indexer, "PROGRAMS", 3)
    ranges = torch.tensor([[0, 1500], [0, 1403], [7, 7], [7, 1300], [900, 1500]])
    x = block_inputs(len(ranges), 1500, widths=(1, 1, 5), dtype=HALF)
    index = [(8 * x[name]).round().to(DEVICE) for name in ("query_index", "key_index")]  # so that sums are exact
    budget = {"block_size": block_size, "blocks": 3, "key_ranges": ranges}
    found, expected = (kernels.block_indexer(*index, **budget, backend=name) for name in ("triton", "torch"))
    assert torch.equal(found, expected)


@pytest.mark.parametrize("score", [torch.inf, torch.nan])
def test_the_latest_block_is_selected_whatever_the_others_score(score):
    query, key = torch.ones(1, 1, 1, dtype=HALF, device=DEVICE), torch.full((70, 1, 1), score, dtype=HALF)
    options = {"block_size": 16, "blocks": 2, "key_ranges": torch.tensor([[0, 70]]), "backend": "triton"}
    assert kernels.block_indexer(query, key.to(DEVICE), **options).flatten().tolist() == [0, 64]


def attention(x, backend, keys, dtype=None):
    """Return the output and the query's gradient, with every block of 128 selected."""
    x = leaves({name: x[name].to(DEVICE) for name in ("query", "key", "value")}, dtype)
    (queries, heads, _), (_, key_heads, width) = x["query"].shape, x["value"].shape
    indices = torch.arange(0, keys, 128, device=DEVICE).expand(queries, key_heads, -1)
    options = {"block_size": 128, "scale": SCALE, "key_ranges": torch.tensor([[0, keys]] * queries)}
    output = kernels.block_attention(*x.values(), indices, **options, backend=backend)[0]
    d_output = torch.randn(queries, heads, width, generator=torch.Generator().manual_seed(0)).bfloat16()
    return output, torch.autograd.grad(output, x["query"], d_output.to(output))[0]


def test_partial_outputs_are_fine_enough_for_keys_and_values_that_share_a_mean():
    torch.manual_seed(0)
    x = block_inputs(4, 512, key_heads=1, widths=(64, 64, 1), dtype=HALF)
    for name in ("key", "value"):
        x[name] += 3 * torch.randn_like(x[name][0])
    found, expected = attention(x, "triton", 512)[1], attention(x, "reference", 512, torch.float64)[1]
    assert_near(found, expected, BF16_TOLERANCE / 2)


@pytest.mark.parametrize("factor", mostly_slow([1e-25, 1e25, 0], quick=[1e25]))
def test_partial_outputs_take_the_whole_range_of_bf16(factor):
    x = block_inputs(2, 140, key_heads=1, dtype=HALF)
    x["value"] *= factor
    found, expected = attention(x, "triton", 140)[0], attention(x, "reference", 140, torch.float64)[0]
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=factor * BF16_TOLERANCE)


@pytest.mark.parametrize("value", mostly_slow([torch.inf, torch.nan], quick=[torch.nan]))
def test_partial_outputs_do_not_hide_an_overflow(value):
    x = block_inputs(2, 140, key_heads=1, dtype=HALF)
    x["value"][3, 0, 1] = value
    assert not attention(x, "triton", 140)[0][..., 1].isfinite().any()


@pytest.mark.parametrize("is_sparse", [True, False], ids=["sparse", "warm-up"])
def test_no_sum_uses_atomics_on_floats(is_sparse, monkeypatch):
    """The interpreter runs one program at a time, so it would repeat even those. On a GPU this also finds races."""
    run, added_to = launching.run, []

    def record(name, kernel, grid, arguments):
        added_to.extend([arguments["d_key"].dtype] if "d_key" in arguments else [])
        run(name, kernel, grid, arguments)

    monkeypatch.setattr(launching, "run", record)
    size = BLOCK_SIZES["minimax"]
    tensors = sized_block_inputs(size, 6000, 6000) if ON_GPU else block_inputs(3, key_heads=1, dtype=HALF)
    budget = {"block_size": size.block_size, "blocks": size.blocks if is_sparse else None}
    torch.testing.assert_close(*(TRITON.run(tensors, block_layer, **budget) for _ in range(2)), rtol=0, atol=0)
    assert set(added_to) == (set() if is_sparse else {torch.int64})


def test_block_kernels_that_do_not_fit_get_smaller_steps(monkeypatch):
    run = launching.run

    def run_if_it_fits(name, kernel, grid, arguments):
        if name.startswith("block_") and (step := arguments["KEYS" if "scores" in name else "ROWS"]) > 32:
            raise OutOfResources(step, 32, "shared memory")
        run(name, kernel, grid, arguments)

    monkeypatch.setattr(launching, "run", run_if_it_fits)
    monkeypatch.setattr(launching, "_TOO_LARGE", {})
    ranges = torch.tensor([[0, 9], [0, 140], [1, 150]])
    tensors = block_inputs(3, 150, key_heads=1, dtype=HALF)
    TRITON.assert_conforms(tensors, block_layer, block_size=64, blocks=2, key_ranges=ranges)
    refused = {name.split()[0] for name, _ in launching._TOO_LARGE}
    assert refused == {"block_scores", "block_forward", "block_backward", "block_target", "block_divergence"}
