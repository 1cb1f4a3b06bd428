"""The torch backend against the reference."""

import random

import pytest
import torch

from longshard import kernels
from longshard.kernels.tiled import tiles
from tests.support.compare import assert_near
from tests.support.dsa_inputs import dsa_layer, leaves, random_inputs, with_gradients
from tests.support.events import dispatched

STAGES = pytest.mark.parametrize("topk", [9, None], ids=["sparse", "dense"])
BACKENDS = pytest.mark.parametrize("backend", ["reference", "torch", "numba"])


def run(tensors, backend, dtype=None, **options):
    x = leaves(tensors, dtype)
    return with_gradients(dsa_layer(kernels, x, backend=backend, **options), x)


@pytest.mark.parametrize("seed", range(60))
def test_any_shape_and_key_ranges_match_the_reference(seed, monkeypatch):
    monkeypatch.setattr(tiles, "_CPU", tiles.TileSize(rows=20, keys=7, queries=5, gathered=700))
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys, batch = rng.randint(0, 30), rng.randint(0, 70), rng.choice([(), (1,), (3,)])
    topk = rng.choice([None, None, 1, 2, 9, 80])
    options = {
        "key_heads": rng.choice([1, 2, 6]),
        "rope": rng.choice([0, 4]),
        "value": rng.choice([0, 3]),
    }
    x = random_inputs(queries, keys, batch=batch, **options)
    ranges = torch.randint(keys + 1, (*rng.choice([(), batch]), queries, 2)).sort().values
    torch.testing.assert_close(*(run(x, backend, topk=topk, key_ranges=ranges) for backend in ("torch", "reference")))


@STAGES
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 1.6e-2)], ids=str
)
def test_each_dtype_is_kept_and_matches_the_reference(topk, dtype, tolerance):
    x = random_inputs(523, batch=(1,), dtype=dtype)
    found, expected = run(x, "torch", topk=topk), run(x, "reference", torch.float64, topk=topk)
    for name, tensor in found.items():
        rounded = name == "output" or name.startswith("d_")
        assert tensor.dtype == (torch.int32 if name == "indices" else dtype if rounded else torch.float32)
        assert_near(tensor, expected[name], 0 if name == "indices" else tolerance if rounded else 1e-5, name)


@STAGES
def test_autocast_changes_nothing(topk):
    x = random_inputs(40, dtype=torch.float32)
    with torch.autocast("cpu"):
        found = run(x, "torch", topk=topk)
    torch.testing.assert_close(found, run(x, "torch", topk=topk), rtol=0, atol=0)


@STAGES
def test_logits_and_scores_beyond_fp16s_range_do_not_overflow(topk):
    x = {name: 200 * tensor for name, tensor in random_inputs(40, dtype=torch.float16).items()}
    found, expected = (dsa_layer(kernels, x, topk=topk, backend=backend) for backend in ("torch", "reference"))
    assert_near(found["output"], expected["output"], 2e-3)
    assert_near(found["loss"], expected["loss"])


def test_loss_scaling_saves_small_fp16_gradients():
    x = random_inputs(40, dtype=torch.float16)
    x["weights"] *= 1e-4
    x["key_index"] *= 1e-3
    gradients = []
    for tensors in (leaves(x), leaves(x, torch.float64)):
        gradients += torch.autograd.grad(2.0**20 * dsa_layer(kernels, tensors, topk=9)["loss"], tensors["query_index"])
    assert_near(*gradients, 2e-3)


@pytest.mark.parametrize("topk", [1, 3, 20])
def test_ties_go_to_the_earlier_key_in_long_rows(topk):
    x = {name: tensor.round() for name, tensor in random_inputs(700, batch=(1,), dtype=torch.float32).items()}
    index = (x["query_index"], x["key_index"], x["weights"])
    assert torch.equal(*(kernels.lightning_indexer(*index, topk=topk, backend=b) for b in ("torch", "reference")))


@BACKENDS
@pytest.mark.parametrize(("length", "heads", "width"), [(257, 16, 12), (300, 64, 128), (523, 8, 64), (77, 4, 32)])
def test_equal_keys_tie(backend, length, heads, width):
    torch.manual_seed(0)
    query, key = torch.randn(length, heads, width), torch.randn(width).expand(length, 1, width)
    indices = kernels.lightning_indexer(query, key, torch.randn(length, heads), topk=4, backend=backend)
    assert (indices[3:] == torch.arange(4)).all()


@STAGES
@BACKENDS
def test_queries_without_keys_give_zeros(topk, backend):
    results = run(random_inputs(5, dtype=torch.float32), backend, topk=topk, key_ranges=torch.full((5, 2), 3))
    assert (results.pop("indices", torch.tensor(-1)) == -1).all()
    assert not any(tensor.any() for tensor in results.values())


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_an_unused_slot_reads_no_key(backend):
    x = random_inputs(4, batch=(), dtype=torch.float32)
    x["key"][[0, -1]] = torch.nan
    indices = torch.tensor([1, -1]).expand(4, 1, 2)
    output, *_ = kernels.sparse_attention(x["query"], x["key"], x["key"], indices, scale=1.0, backend=backend)
    torch.testing.assert_close(output, x["key"][1].expand_as(output))


@STAGES
def test_nothing_saved_grows_with_queries_times_keys(topk):
    sizes, x = [], leaves(random_inputs(600, batch=()))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: None):
        dsa_layer(kernels, x, topk=topk)
    assert max(sizes) == x["query"].numel()


@STAGES
def test_every_custom_operator_passes_opcheck(topk):
    with dispatched("longshard") as calls:
        run(random_inputs(12, dtype=torch.float32), "torch", topk=topk)
    assert len(calls) == 4
    for operator, args in calls:
        trained = 4 if str(operator).endswith("attention.default") else 3 if "loss" in str(operator) else 0
        for tensor in args[:trained]:
            tensor.requires_grad_()
        torch.library.opcheck(operator, args)


def test_a_second_derivative_of_the_loss_is_refused():
    x = leaves(random_inputs(8))
    with pytest.raises(NotImplementedError, match="reference"):
        torch.autograd.grad(dsa_layer(kernels, x)["loss"], x["weights"], create_graph=True)
