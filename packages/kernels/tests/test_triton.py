"""The Triton kernels against the reference: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import random

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from longshard import kernels
from longshard.kernels.latent import absorbed, expanded
from longshard.kernels.triton import dense, dense_backward, indexer, launching, sparse
from longshard.kernels.triton.accumulator import Accumulator
from tests.support.compare import BF16_TOLERANCE, assert_near
from tests.support.dsa_inputs import (
    FULL_SIZES,
    PRESET_SIZE,
    SCALE,
    SIZES,
    dsa_layer,
    latent_inputs,
    latent_layer,
    leaves,
    random_inputs,
    sized_inputs,
    with_gradients,
)

# The kernels compute on the unwritten ends of their buffers, and then mask the results.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

ON_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if ON_GPU else "cpu"
TOLERANCES = {torch.bfloat16: BF16_TOLERANCE, torch.float16: 4e-3} | ({} if ON_GPU else {torch.float32: 1e-5})
DTYPES = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
HALF = torch.bfloat16
REAL_SIZES = SIZES | {"preset": PRESET_SIZE, "20 heads": FULL_SIZES["glm"]._replace(heads=20)}


@pytest.fixture
def deterministic():
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def run(tensors, backend, dtype=None, operators=kernels, layer=dsa_layer, **options):
    x = leaves({name: tensor.to(DEVICE) for name, tensor in tensors.items()}, dtype)
    return with_gradients(layer(operators, x, backend=backend, **options), x)


class WithGivenIndices:
    """Rounding may swap keys at a row's threshold, so the rest is compared on one choice of them."""

    def __init__(self, indices):
        self.lightning_indexer = lambda *_, **__: indices

    def __getattr__(self, name):
        return getattr(kernels, name)


def check(tensors, dtype, **options):
    found = run(tensors, "triton", **options)
    if "indices" in found:
        chosen = run(tensors, "reference", torch.float32, **options)["indices"]
        assert torch.equal(found["indices"] < 0, chosen < 0)
        assert (found["indices"] != chosen).any(-1).sum() <= 0.02 * chosen[..., 0].numel()
    expected = run(tensors, "reference", torch.float32, WithGivenIndices(found.get("indices")), **options)
    for name, tensor in found.items():
        # With one key a query, its gradient is exactly zero there, and here the difference of two rounded sums.
        if expected[name].any():
            assert_near(tensor, expected[name], TOLERANCES[dtype], name)
        else:
            assert (tensor.abs() <= 1e-5).all(), name


@DTYPES
@pytest.mark.parametrize("seed", range(12))
def test_any_shape_and_key_ranges_match_the_reference(seed, dtype, monkeypatch, deterministic):
    monkeypatch.setattr(indexer, "SCORE_SCRATCH", 100)
    monkeypatch.setattr(sparse, "SPARSE_SCRATCH", 100)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    deterministic(seed % 2 == 1)
    queries, keys, batch = rng.choice([1, 7, 19]), rng.randint(1, 150), rng.choice([(), (2,)])
    topk = [None, None, 1, 9, 70, 200][seed % 6]
    shapes = {
        "key_heads": rng.choice([1, 2, 6]),
        "rope": rng.choice([0, 4]),
        "value": rng.choice([0, 3]),
    }
    if not ON_GPU:  # the interpreter's time grows with the programs, which are the queries times the key heads
        queries = min(queries, 9 if batch else 17)  # still more than a chunk of 16
        shapes |= {"heads": 3, "key_heads": 3} if shapes["key_heads"] == 6 else {}
    ranges = torch.randint(keys + 1, (*batch, queries, 2)).sort().values
    ranges[..., 1::5, 1] = ranges[..., 1::5, 0]
    check(random_inputs(queries, keys, batch=batch, dtype=dtype, **shapes), dtype, topk=topk, key_ranges=ranges)


@pytest.mark.parametrize("dtype", [HALF, torch.float16] if ON_GPU else [HALF], ids=str)
@pytest.mark.parametrize("form", ["sparse", "dense", "expanded"])
@pytest.mark.parametrize("size", REAL_SIZES.values(), ids=REAL_SIZES)
def test_the_shapes_of_real_models_match_the_reference(size, form, dtype):
    queries, keys = (77, 3000) if ON_GPU else (2, 70)
    if form != "sparse" and not ON_GPU:  # each head is one more run of the same dense program
        size = size._replace(heads=4, key_heads=size.key_heads and 2)
    ranges = torch.stack([torch.arange(queries) % 2, torch.arange(keys - queries, keys) + 1], 1)
    tensors = sized_inputs(size, queries, keys, dtype, expanded=form == "expanded")
    check(tensors, dtype, topk=size.topk if form == "sparse" else None, key_ranges=ranges)


@pytest.mark.parametrize(("topk", "rank"), [(9, 40), (None, 5), (None, 40)], ids=["sparse", "dense", "expanded"])
def test_the_latent_operators_match_the_reference_in_pieces(topk, rank, monkeypatch, deterministic):
    deterministic(True)
    for form in (absorbed, expanded):
        monkeypatch.setattr(form, "_ACCELERATOR_VALUES" if ON_GPU else "_CPU_VALUES", 1)
    ranges = torch.stack([torch.arange(30) * 9, torch.arange(30) + 250], 1).sort().values
    tensors = latent_inputs(30, 280, batch=(), heads=2, rank=rank, dtype=HALF)
    check(tensors, HALF, layer=latent_layer, topk=topk, key_ranges=ranges)


@pytest.mark.parametrize("topk", [3, None])
@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (4, 0), (4, 5)])
def test_nothing_to_see_gives_zeros(topk, queries, keys):
    tensors = random_inputs(queries, keys, dtype=HALF)
    results = run(tensors, "triton", topk=topk, key_ranges=torch.zeros(queries, 2, dtype=torch.int32))
    assert (results.pop("indices", torch.tensor(-1)) == -1).all()
    assert not any(tensor.any() for tensor in results.values())


def test_ties_go_to_the_earlier_key():
    ends = torch.arange(1, 151, 1 if ON_GPU else 4)
    x = {n: t.round().to(DEVICE) for n, t in random_inputs(len(ends), 150, batch=(), dtype=HALF).items()}
    index, ranges = (x["query_index"], x["key_index"], x["weights"]), torch.stack([0 * ends, ends], 1)
    assert torch.equal(
        *(kernels.lightning_indexer(*index, topk=4, key_ranges=ranges, backend=b) for b in ("triton", "reference"))
    )


@pytest.mark.parametrize("topk", [1, 40, 64, 100, 130])
@pytest.mark.parametrize("kind", ["random", "tied", "constant", "rising", "one lane", "special"])
def test_top_k_is_exact_for_any_row(kind, topk, monkeypatch):
    monkeypatch.setattr(indexer, "MAX_LANES", 128)
    keys, position = 2500, torch.arange(2500.0)
    scores = {
        "random": torch.randn(keys),
        "tied": torch.randint(30, (keys,)).float(),
        "constant": torch.zeros(keys),
        "rising": position / 8,
        "one lane": torch.rand(keys) + 2 * (position % 128 < 9),
        "special": torch.tensor([0.0, 1e-4, 6e4, 1.0]).repeat(keys // 4),
    }[kind]
    # With a query of one, a key is its own score. The weights give both signs, and so both zeros.
    query, key = torch.ones(6, 1, 1, dtype=torch.float16), scores.half()[:, None, None]
    index = [tensor.to(DEVICE) for tensor in (query, key, torch.tensor([[1.0], [-1.0]]).repeat(3, 1))]
    ranges = torch.tensor([[0, keys], [3, keys], [17, 17 + topk], [5, 6 + topk], [1000, 1129], [9, 1100]])
    found, expected = (
        kernels.lightning_indexer(*index, topk=topk, key_ranges=ranges, backend=name)
        for name in ("triton", "reference")
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize("rope", [64, 0])
def test_indices_may_have_gaps_and_any_count(rope):
    counts = torch.arange(450) if ON_GPU else torch.tensor([0, 1, 70])
    order = torch.rand(len(counts), int(counts.max()) + 9).argsort()
    indices = torch.rand(len(counts), 600).argsort()[:, : order.shape[1]].where(order < counts[:, None], -1)
    tensors = sized_inputs(FULL_SIZES["glm"]._replace(rope=rope), len(counts), 600, HALF)
    options = {"operators": WithGivenIndices(indices[:, None].to(DEVICE)), "topk": 1}
    options["key_ranges"] = torch.tensor([0, 600]).expand(len(counts), 2)
    found, expected = run(tensors, "triton", **options), run(tensors, "torch", torch.float32, **options)
    for name, tensor in found.items():
        assert_near(tensor, expected[name], TOLERANCES[HALF], name)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("form", ["sparse", "dense", "expanded"])
def test_the_query_gradient_stays_accurate_if_the_keys_share_a_mean(form, backend):
    size = FULL_SIZES["glm"] if ON_GPU else PRESET_SIZE
    tensors = sized_inputs(size, 4, 1500, HALF, expanded=form == "expanded")
    for name in {"key", "key_rope", "value"} & set(tensors):
        tensors[name] += 3 * torch.randn_like(tensors[name][0])
    found, expected = (
        query_gradient({name: tensor.to(DEVICE) for name, tensor in tensors.items()}, form == "sparse", *each)
        for each in ((backend, None), ("torch", torch.float64))
    )
    assert_near(found, expected, TOLERANCES[HALF] / 2)


def query_gradient(tensors, is_sparse, backend, dtype):
    x, keys = leaves(tensors, dtype), len(tensors["key"])
    query, inputs = x["query"], (x["query"], x["key"], x.get("value", x["key"]))
    options = {"query_rope": x["query_rope"], "key_rope": x["key_rope"], "scale": SCALE, "backend": backend}
    if is_sparse:
        indices = torch.arange(keys, device=DEVICE).expand(len(query), 1, keys)
        output = kernels.sparse_attention(*inputs, indices, **options)[0]
    else:
        output = kernels.dense_attention(*inputs, key_ranges=torch.tensor([[0, keys]] * len(query)), **options)[0]
    d_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(HALF)
    return torch.autograd.grad(output, query, d_output.to(output))[0]


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["pointers", "descriptors"])
def test_dense_attention_matches_the_reference_over_many_tiles_of_packed_documents(capability, monkeypatch):
    shared_bytes = launching.gpu_of(torch.empty(0, device=DEVICE).device)[1]
    monkeypatch.setattr(launching, "gpu_of", lambda _: (capability, shared_bytes))
    monkeypatch.setattr(launching, "choose_blocks", launching.choose_blocks.__wrapped__)
    lengths = torch.tensor([700, 3, 1500, 129] if ON_GPU else [3, 270, 20])
    ends = torch.arange(int(lengths.sum())) + 1
    ranges = torch.stack([(lengths.cumsum(0) - lengths).repeat_interleave(lengths), ends], 1)
    size = SIZES["qwen3"] if ON_GPU else SIZES["qwen3"]._replace(heads=2, key_heads=1, index_heads=2)
    check(sized_inputs(size, len(ends), len(ends), HALF), HALF, key_ranges=ranges)


@pytest.mark.parametrize(("width", "groups"), [(16, 1), (256, 2)], ids=["narrow", "wide"])
def test_dense_gradients_add_up_over_chunks(width, groups, monkeypatch):
    monkeypatch.setattr(dense_backward, "DENSE_SCRATCH", 1)
    # The last tile of queries goes back to the first keys, and no query sees the third tile of keys.
    ends = torch.cat([torch.arange(128) + 100, torch.arange(128) + 385, torch.arange(9)])
    ranges = torch.stack([torch.where(ends > 384, 384, 0), ends], 1)
    tensors = sized_inputs(
        PRESET_SIZE._replace(heads=2, key_heads=groups, nope=width - 8, rope=8, value=width), len(ends), 520, HALF
    )
    found, expected = (
        run(
            {n: t for n, t in tensors.items() if "index" not in n and n != "weights"},
            *each,
            layer=attention,
            key_ranges=ranges,
        )
        for each in (("triton",), ("torch", torch.float32))
    )
    for name, tensor in found.items():
        assert_near(tensor, expected[name], TOLERANCES[HALF], name)


def test_the_dense_loss_takes_long_ranges_in_blocks(monkeypatch):
    monkeypatch.setattr(indexer, "_BLOCK_KEYS_PER_HEAD", 16)
    keys, original = [], dense.target
    monkeypatch.setattr(dense, "target", lambda part, slots: keys.append(len(part.kv)) or original(part, slots))
    tensors = sized_inputs(PRESET_SIZE._replace(heads=2, index_heads=8), 4, 300, HALF)
    check(tensors, HALF, key_ranges=torch.tensor([[0, 50], [7, 7], [3, 300], [200, 290]]))
    assert keys == [128, 128, 44]


def attention(operators, x, **options):
    output, *_, lse = operators.dense_attention(**x, scale=SCALE, return_lse=True, **options)
    return {"output": output, "loss": lse.sigmoid().sum()}


def test_the_log_sum_exp_without_values_has_a_gradient():
    x = random_inputs(9, dtype=HALF)
    x = {"query": x["query"], "key": x["key"], "value": x["key"][..., :0]}
    found, expected = (run(x, backend, layer=attention)["d_key"] for backend in ("triton", "reference"))
    assert_near(found, expected, TOLERANCES[HALF])


def test_a_query_past_two_to_the_31_elements_is_reached():
    # The queries lie 2**30 values apart, in memory that is otherwise never touched.
    x = {name: t.to(DEVICE) for name, t in random_inputs(3, batch=(), rope=0, dtype=HALF).items()}
    spread = torch.empty(2**31 + 60, dtype=HALF, device=DEVICE).as_strided((3, 6, 10), (2**30, 10, 1))
    found, expected = (
        kernels.dense_attention(query, x["key"], x["key"], scale=0.3, backend="triton")[0]
        for query in (spread.copy_(x["query"]), x["query"])
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize("topk", [512 if ON_GPU else 16, None])
def test_deterministic_gradients_repeat_bit_for_bit(topk, deterministic):
    deterministic(True)
    # With fewer than 64 heads, Hopper would run no asynchronous matmul, and so could show no race.
    size, length = (FULL_SIZES["glm"], 2000) if ON_GPU else (PRESET_SIZE, 12)
    tensors = sized_inputs(size, length, length, HALF)
    torch.testing.assert_close(run(tensors, "triton", topk=topk), run(tensors, "triton", topk=topk), rtol=0, atol=0)


@pytest.mark.parametrize("bound", [torch.inf, torch.nan])
def test_fixed_point_sums_do_not_hide_an_overflow(bound, deterministic):
    deterministic(True)
    assert Accumulator(torch.empty(3), lambda: torch.tensor(bound)).result().isnan().all()


@pytest.fixture
def largest_step(monkeypatch):
    """Stand in for a GPU that refuses each kernel whose loop reads more than so many keys or queries at a time."""
    run_kernel, limits = launching.run, []

    def run_if_it_fits(name, kernel, grid, arguments):
        step = arguments.get("QUERIES" if name.startswith("dense_backward") else "KEYS", arguments.get("INNER", 0))
        if "num_stages" in arguments and step > limits[0]:
            raise OutOfResources(step, limits[0], "shared memory")
        run_kernel(name, kernel, grid, arguments)

    monkeypatch.setattr(launching, "run", run_if_it_fits)
    monkeypatch.setattr(launching, "_TOO_LARGE", {})
    return limits.append


@pytest.mark.parametrize("topk", [40, None], ids=["sparse", "dense"])
def test_a_kernel_that_does_not_fit_gets_smaller_blocks(topk, largest_step):
    largest_step(32)
    check(sized_inputs(PRESET_SIZE, 3, 70, HALF), HALF, topk=topk, key_ranges=torch.tensor([[0, 9], [0, 69], [1, 70]]))
    refused = {name.split()[0] for name, _ in launching._TOO_LARGE}
    own = {"sparse_forward", "sparse_key_gradient"} if topk else {"dense_forward", "dense_backward", "dense_matmul"}
    assert refused >= {"index_scores", "index_gradients", *own}


def test_a_kernel_that_fits_with_no_blocks_raises(largest_step):
    largest_step(8)
    with pytest.raises(OutOfResources):
        run(sized_inputs(PRESET_SIZE, 3, 3, HALF), "triton")


@pytest.mark.skipif(ON_GPU, reason="It tests the interpreter.")
def test_the_interpreter_computes_in_bf16_as_torch_does():
    values, results = torch.randn(3, 16, 16), torch.empty(3, 16, 16)
    values[0, 0, :4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, torch.inf, -1e-30])  # the first two are ties
    bf16_operations[(1,)](values, results)
    first, second, third = values.bfloat16()
    torch.testing.assert_close(results[0], first.float(), rtol=0, atol=0)
    torch.testing.assert_close(results[1], (-(second * third) - second).maximum(third).float(), rtol=0, atol=0)
    torch.testing.assert_close(results[2], second.float() @ third.float())


@triton.jit
def bf16_operations(values, results):
    places = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :]
    second, third = tl.load(values + 256 + places).to(tl.bfloat16), tl.load(values + 512 + places).to(tl.bfloat16)
    tl.store(results + places, tl.load(values + places).to(tl.bfloat16))
    mixed = -(second * third) - second
    tl.store(results + 256 + places, tl.where(mixed > third, mixed, third))
    tl.store(results + 512 + places, tl.dot(second, third))
