"""Every backend's operators against the reference. A backend's own limits and tricks are tested in its own file."""

import random

import pytest
import torch

from tests.support.backends import FLASH, ON_GPU, REFERENCE, Operators, mostly_slow, use_small_latent_pieces
from tests.support.compare import BF16_TOLERANCE, assert_near
from tests.support.dsa_inputs import (
    FULL_SIZES,
    PRESET_SIZE,
    RANGES,
    SCALE,
    SIZES,
    latent_inputs,
    latent_layer,
    leaves,
    random_inputs,
    sized_inputs,
)

pytestmark = [
    pytest.mark.only(is_reference=False),
    # Triton's kernels compute on the unwritten ends of their buffers, and then mask the results.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"),
]

REAL_SIZES = SIZES | {"preset": PRESET_SIZE, "20 heads": FULL_SIZES["glm"]._replace(heads=20)}
RANKS = pytest.mark.parametrize("rank", [5, 40], ids=["narrow latent", "wide latent"])
"""A dense call absorbs the narrow one, and expands the wide one."""


@pytest.mark.quick_in_interpreter(seed=[0, 1, 3])
def test_any_shape_and_key_ranges(backend, dtype, seed, monkeypatch, deterministic):
    backend.use_small_pieces(monkeypatch)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    deterministic(seed % 2 == 1 and backend is not FLASH)
    queries, keys, batch = rng.randint(1, 30), rng.randint(1, 150), rng.choice([(), (1,), (3,)])
    topk = [None, None, 1, 9, 70, 200, 2][seed % 7] if backend.is_general else None
    shapes = {"key_heads": rng.choice([1, 2, 6]), "rope": rng.choice([0, 4]), "value": rng.choice([0, 3])}
    if backend.is_interpreted:  # its time grows with the programs, which are the queries times the key heads
        queries = min(queries, 6 if batch == (3,) else 17)  # still more than a chunk of 16
        shapes |= {"heads": 3, "key_heads": 3} if shapes["key_heads"] == 6 else {}
    ranges = torch.randint(keys + 1, (*rng.choice([(), batch]), queries, 2)).sort().values
    ranges[..., 1::5, 1] = ranges[..., 1::5, 0]
    tensors = random_inputs(queries, keys, batch=batch, dtype=dtype, **shapes)
    backend.assert_conforms(tensors, topk=topk, key_ranges=ranges)


@pytest.mark.quick_in_interpreter(name=["some without keys"])
@pytest.mark.parametrize("name", RANGES)
def test_documents_windows_and_blocks(backend, is_sparse, name):
    ranges = RANGES[name][:: 4 if backend.is_interpreted and len(RANGES[name]) > 20 else 1]
    tensors = random_inputs(len(ranges), 70, batch=(), key_heads=2, value=3, dtype=backend.dtype)
    backend.assert_conforms(tensors, topk=9 if is_sparse else None, key_ranges=ranges)


@pytest.mark.slow
@pytest.mark.only(is_general=True)
@pytest.mark.quick_in_interpreter(model=["preset"])
@pytest.mark.parametrize("form", ["sparse", "dense", "expanded"])
@pytest.mark.parametrize("model", mostly_slow(REAL_SIZES, quick=["deepseek", "qwen3", "preset"]))
def test_the_shapes_of_real_models(backend, model, form):
    size, dtypes = REAL_SIZES[model], [torch.bfloat16]
    if backend.device == "cpu" and not backend.is_interpreted:
        size, ranges = size._replace(topk=min(size.topk, 200)), torch.tensor([[0, 300], [20, 299], [0, 131]])
    elif backend.is_interpreted:
        ranges = torch.tensor([[0, 69], [1, 70]])
        if form != "sparse":  # each head is one more run of the same dense program
            size = size._replace(heads=4, key_heads=size.key_heads and 2)
    else:
        dtypes, ranges = (
            [torch.bfloat16, torch.float16],
            torch.stack([torch.arange(77) % 2, torch.arange(2924, 3001)], 1),
        )
    for dtype in dtypes:
        tensors = sized_inputs(size, len(ranges), int(ranges.max()), dtype, expanded=form == "expanded")
        backend.assert_conforms(tensors, topk=size.topk if form == "sparse" else None, key_ranges=ranges)


@pytest.mark.only(is_interpreted=False)
def test_a_long_sequence_in_each_dtype(backend, dtype, is_sparse):
    backend.assert_conforms(random_inputs(523, batch=(1,), dtype=dtype), topk=9 if is_sparse else None)


@pytest.mark.only(is_interpreted=False, is_general=True)
@RANKS
def test_a_long_latent_in_each_dtype(backend, dtype, is_sparse, rank, monkeypatch):
    use_small_latent_pieces(monkeypatch)
    # An absorbed query and an expanded key are rounded, so not even the statistics have fp32's precision.
    options = {"topk": 9 if is_sparse else None, "tolerance": backend.tolerances[dtype]}
    backend.assert_conforms(latent_inputs(523, batch=(), rank=rank, dtype=dtype), latent_layer, **options)


@pytest.mark.quick_in_interpreter(rank=[40])
@RANKS
def test_the_latent_operators_in_pieces(backend, is_sparse, rank, monkeypatch, deterministic):
    use_small_latent_pieces(monkeypatch)
    deterministic(backend is not FLASH)
    ranges = torch.stack([torch.arange(30) * 9, torch.arange(30) + 250], 1).sort().values
    tensors = latent_inputs(30, 280, batch=(), heads=2, rank=rank, dtype=backend.dtype)
    backend.assert_conforms(tensors, latent_layer, topk=9 if is_sparse else None, key_ranges=ranges)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (4, 0), (4, 5)])
def test_nothing_to_see_gives_zeros(backend, is_sparse, queries, keys):
    ranges = torch.full((queries, 2), keys // 2, dtype=torch.int32)
    tensors = random_inputs(queries, keys, dtype=backend.dtype)
    results = backend.run(tensors, topk=3 if is_sparse else None, key_ranges=ranges)
    assert (results.pop("indices", torch.tensor(-1)) == -1).all()
    assert not any(tensor.any() for tensor in results.values())


@pytest.mark.only(is_general=True)
@pytest.mark.quick_in_interpreter(topk=[3])
@pytest.mark.parametrize("topk", [1, 3, 20])
def test_ties_go_to_the_earlier_key(backend, topk):
    ends = torch.arange(1, 151, 4) if backend.is_interpreted else torch.arange(1, 701)
    x = random_inputs(len(ends), int(ends.max()), batch=(), dtype=backend.dtype)
    index = [x[name].round().to(backend.device) for name in ("query_index", "key_index", "weights")]
    found, expected = (
        Operators(each).lightning_indexer(*index, topk=topk, key_ranges=torch.stack([0 * ends, ends], 1))
        for each in (backend, REFERENCE)
    )
    assert torch.equal(found, expected)


@pytest.mark.only(is_general=True)
def test_indices_may_have_gaps_and_any_order(backend):
    torch.manual_seed(0)
    indices = torch.rand(9, 1, 40).argsort()[..., :21].where(torch.rand(9, 1, 21) > 0.4, -1)
    tensors, ranges = random_inputs(9, 40, batch=(), dtype=backend.dtype), torch.tensor([[0, 40]] * 9)
    backend.assert_conforms(tensors, indices=indices, topk=21, key_ranges=ranges)


@pytest.mark.only(is_general=True)
@pytest.mark.quick_in_interpreter(form=["dense"])
@pytest.mark.parametrize("form", ["sparse", "dense", "expanded"])
def test_the_query_gradient_stays_accurate_if_the_keys_share_a_mean(backend, form):
    torch.manual_seed(0)
    size = FULL_SIZES["glm"] if ON_GPU else PRESET_SIZE
    tensors = sized_inputs(size, 4, 1500, torch.bfloat16, expanded=form == "expanded")
    for name in sorted({"key", "key_rope", "value"} & set(tensors)):
        tensors[name] += 3 * torch.randn_like(tensors[name][0])
    tensors = {name: tensor.to(backend.device) for name, tensor in tensors.items()}
    found = query_gradient(Operators(backend), leaves(tensors), form == "sparse")
    expected = query_gradient(Operators(REFERENCE), leaves(tensors, torch.float64), form == "sparse")
    assert_near(found, expected, BF16_TOLERANCE / 2)


def query_gradient(operators, x, is_sparse):
    query, keys = x["query"], len(x["key"])
    inputs = (query, x["key"], x.get("value", x["key"]))
    options = {"query_rope": x["query_rope"], "key_rope": x["key_rope"], "scale": SCALE}
    if is_sparse:
        indices = torch.arange(keys, device=query.device).expand(len(query), 1, keys)
        output = operators.sparse_attention(*inputs, indices, **options)[0]
    else:
        output = operators.dense_attention(*inputs, key_ranges=torch.tensor([[0, keys]] * len(query)), **options)[0]
    d_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return torch.autograd.grad(output, query, d_output.to(output))[0]
