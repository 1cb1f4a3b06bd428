"""What is particular to the Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from longshard import kernels
from longshard.kernels.triton import dense, dense_backward, indexer, launching
from longshard.kernels.triton.accumulator import Accumulator
from tests.support.backends import ON_GPU, TRITON, mostly_slow
from tests.support.dsa_inputs import (
    FULL_SIZES,
    PRESET_SIZE,
    SIZES,
    attention_inputs,
    attention_layer,
    random_inputs,
    sized_inputs,
)

# The kernels compute on the unwritten ends of their buffers, and then mask the results.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

DEVICE = TRITON.device
HALF = torch.bfloat16


@pytest.mark.parametrize("topk", mostly_slow([1, 40, 64, 100, 130], quick=[40]))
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


@pytest.mark.slow
@pytest.mark.parametrize("rope", [64, 0])
def test_indices_may_have_gaps_and_any_count(rope):
    counts = torch.arange(450) if ON_GPU else torch.tensor([0, 1, 70])
    order = torch.rand(len(counts), int(counts.max()) + 9).argsort()
    indices = torch.rand(len(counts), 600).argsort()[:, : order.shape[1]].where(order < counts[:, None], -1)
    tensors = sized_inputs(FULL_SIZES["glm"]._replace(rope=rope), len(counts), 600, HALF)
    ranges = torch.tensor([0, 600]).expand(len(counts), 2)
    TRITON.assert_conforms(tensors, trusted="torch", indices=indices[:, None], topk=1, key_ranges=ranges)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["pointers", "descriptors"])
def test_dense_attention_matches_the_reference_over_many_tiles_of_packed_documents(capability, monkeypatch):
    shared_bytes = launching.gpu_of(torch.empty(0, device=DEVICE).device)[1]
    monkeypatch.setattr(launching, "gpu_of", lambda _: (capability, shared_bytes))
    monkeypatch.setattr(launching, "choose_blocks", launching.choose_blocks.__wrapped__)
    lengths = torch.tensor([700, 3, 1500, 129] if ON_GPU else [3, 270, 20])
    ends = torch.arange(int(lengths.sum())) + 1
    ranges = torch.stack([(lengths.cumsum(0) - lengths).repeat_interleave(lengths), ends], 1)
    size = SIZES["qwen3"] if ON_GPU else SIZES["qwen3"]._replace(heads=2, key_heads=1, index_heads=2)
    TRITON.assert_conforms(sized_inputs(size, len(ends), len(ends), HALF), key_ranges=ranges)


@pytest.mark.parametrize(("width", "groups"), [(16, 1), (256, 2)], ids=["narrow", "wide"])
def test_dense_gradients_add_up_over_chunks(width, groups, monkeypatch):
    monkeypatch.setattr(dense_backward, "DENSE_SCRATCH", 1)
    # The last tile of queries goes back to the first keys, and no query sees the third tile of keys.
    ends = torch.cat([torch.arange(128) + 100, torch.arange(128) + 385, torch.arange(9)])
    ranges = torch.stack([torch.where(ends > 384, 384, 0), ends], 1)
    tensors = sized_inputs(
        PRESET_SIZE._replace(heads=2, key_heads=groups, nope=width - 8, rope=8, value=width), len(ends), 520, HALF
    )
    TRITON.assert_conforms(attention_inputs(tensors), attention_layer, trusted="torch", key_ranges=ranges)


def test_the_dense_loss_takes_long_ranges_in_blocks(monkeypatch):
    monkeypatch.setattr(indexer, "_BLOCK_KEYS_PER_HEAD", 16)
    keys, original = [], dense.target
    monkeypatch.setattr(dense, "target", lambda part, slots: keys.append(len(part.kv)) or original(part, slots))
    tensors = sized_inputs(PRESET_SIZE._replace(heads=2, index_heads=8), 4, 300, HALF)
    TRITON.assert_conforms(tensors, key_ranges=torch.tensor([[0, 50], [7, 7], [3, 300], [200, 290]]))
    assert keys == [128, 128, 44]


def test_the_log_sum_exp_without_values_has_a_gradient():
    x = random_inputs(9, dtype=HALF)
    x = {"query": x["query"], "key": x["key"], "value": x["key"][..., :0]}
    TRITON.assert_conforms(x, attention_layer)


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
    torch.testing.assert_close(TRITON.run(tensors, topk=topk), TRITON.run(tensors, topk=topk), rtol=0, atol=0)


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
    TRITON.assert_conforms(
        sized_inputs(PRESET_SIZE, 3, 70, HALF), topk=topk, key_ranges=torch.tensor([[0, 9], [0, 69], [1, 70]])
    )
    refused = {name.split()[0] for name, _ in launching._TOO_LARGE}
    own = {"sparse_forward", "sparse_key_gradient"} if topk else {"dense_forward", "dense_backward", "dense_matmul"}
    assert refused >= {"index_scores", "index_gradients", *own}


def test_a_kernel_that_fits_with_no_blocks_raises(largest_step):
    largest_step(8)
    with pytest.raises(OutOfResources):
        TRITON.run(sized_inputs(PRESET_SIZE, 3, 3, HALF))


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
