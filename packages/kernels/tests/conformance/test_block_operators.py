"""Every backend's block operators against the reference."""

import random

import pytest
import torch

from tests.support.backends import REFERENCE, Operators, mostly_slow
from tests.support.block_inputs import block_inputs, block_layer
from tests.support.compare import BF16_TOLERANCE, assert_near
from tests.support.dsa_inputs import RANGES, SCALE, leaves, runs

pytestmark = [
    pytest.mark.only(is_reference=False, has_blocks=True),
    # Triton's kernels compute on the unwritten ends of their buffers, and then mask the results.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"),
]

MODELS = {
    # The heads for each key head, the width and the block size.
    "smollm2": (3, 64, 16),
    "qwen3": (4, 128, 128),
    "minimax": (16, 128, 128),
}


@pytest.mark.quick_in_interpreter(seed=[1, 2])
def test_any_shape_and_key_ranges(backend, dtype, seed, monkeypatch):
    backend.use_small_pieces(monkeypatch)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    block_size, group = [1, 4, 16, 128, 5, 200][seed % 6], [3, 4, 16, 1][seed % 4]
    queries, keys = rng.randint(1, 6 if backend.is_interpreted else 40), rng.randint(2, 6) * block_size + 11
    batch, blocks = rng.choice([(), (1,), (3,)]), rng.choice([1, 2, 3, 9])
    ranges = torch.randint(keys + 1, (*rng.choice([(), batch]), queries, 2)).sort().values
    ranges[..., ::2, 0] = 0
    ranges[..., 1::5, 1] = ranges[..., 1::5, 0]
    shapes = {"key_heads": rng.choice([1, 2, 3]), "group": group, "widths": rng.sample([3, 7, 10, 16, 33], 3)}
    tensors = block_inputs(queries, keys, batch=batch, dtype=dtype, **shapes)
    budget = {"block_size": block_size, "blocks": blocks, "local_blocks": rng.randint(0, min(2, blocks))}
    backend.assert_conforms(tensors, block_layer, key_ranges=ranges, **budget)


@pytest.mark.quick_in_interpreter(name=["some without keys"])
@pytest.mark.parametrize("name", RANGES)
def test_documents_windows_and_a_ranks_segments(backend, is_sparse, name):
    ranges = RANGES[name][:: 4 if backend.is_interpreted and len(RANGES[name]) > 20 else 1]
    tensors = block_inputs(len(ranges), 70, dtype=backend.dtype)
    backend.assert_conforms(tensors, block_layer, blocks=3 if is_sparse else None, key_ranges=ranges)


@pytest.mark.quick_in_interpreter(is_sparse=[True])
def test_each_row_of_a_batch_has_its_own_documents(backend, is_sparse):
    ranges = torch.stack([runs((0, 20, 22), (22, 23, 27), (22, 39, 40)), runs((3, 31, 40))])
    tensors = block_inputs(10, 40, batch=(2,), dtype=backend.dtype)
    backend.assert_conforms(tensors, block_layer, blocks=2 if is_sparse else None, key_ranges=ranges)


@pytest.mark.quick_in_interpreter(model=[])
@pytest.mark.parametrize("model", mostly_slow(MODELS, quick=["smollm2", "qwen3"]))
def test_the_shapes_of_real_models(backend, is_sparse, model):
    group, width, size = MODELS[model]
    ranges = runs((0, 1, 2), (5, 4 * size + 3, 4 * size + 8))
    tensors = block_inputs(8, int(ranges.max()), group=group, widths=[width] * 3, dtype=torch.bfloat16)
    backend.assert_conforms(tensors, block_layer, block_size=size, blocks=3 if is_sparse else None, key_ranges=ranges)


@pytest.mark.only(is_interpreted=False)
def test_a_long_sequence_in_each_dtype(backend, dtype, is_sparse):
    tensors = block_inputs(523, batch=(1,), dtype=dtype)
    backend.assert_conforms(tensors, block_layer, block_size=16, blocks=4 if is_sparse else None)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (4, 0), (4, 5)])
def test_nothing_to_see_gives_zeros(backend, is_sparse, queries, keys):
    ranges = torch.full((queries, 2), keys // 2, dtype=torch.int32)
    tensors = block_inputs(queries, keys, batch=(2,), dtype=backend.dtype)
    results = backend.run(tensors, block_layer, blocks=3 if is_sparse else None, key_ranges=ranges)
    assert (results.pop("indices", torch.tensor(-1)) == -1).all()
    assert not any(tensor.any() for tensor in results.values())


@pytest.mark.quick_in_interpreter(block_size=[4])
@pytest.mark.parametrize(("block_size", "blocks", "local_blocks"), [(1, 20, 0), (4, 3, 1), (16, 4, 2), (128, 2, 0)])
def test_ties_go_to_the_earlier_block(backend, block_size, blocks, local_blocks):
    ends = torch.arange(4, 701, 67 if backend.is_interpreted else 1)
    x = block_inputs(len(ends), 700, widths=(1, 1, 2), dtype=backend.dtype)
    index = [x[name].round().to(backend.device) for name in ("query_index", "key_index")]
    budget = {"block_size": block_size, "blocks": blocks, "local_blocks": local_blocks}
    found, expected = (
        Operators(each).block_indexer(*index, key_ranges=torch.stack([0 * ends + 3, ends], 1), **budget)
        for each in (backend, REFERENCE)
    )
    assert torch.equal(found, expected)


def test_the_indices_may_be_int64_and_leave_out_any_block(backend):
    indices = torch.tensor([[[0, 8, 16], [-1, -1, -1]], [[6, -1, -1], [2, 14, -1]]])
    tensors, ranges = block_inputs(2, 20, dtype=backend.dtype), torch.tensor([[0, 18], [2, 20]])
    backend.assert_conforms(tensors, block_layer, indices=indices, blocks=3, key_ranges=ranges)


def test_an_index_query_of_zeros_gets_a_gradient(backend, is_sparse):
    """A ReLU that was left on would pass none."""
    tensors = block_inputs(9, dtype=backend.dtype)
    tensors["query_index"].zero_()
    assert backend.assert_conforms(tensors, block_layer, blocks=2 if is_sparse else None)["d_query_index"].any()


@pytest.mark.quick_in_interpreter(is_sparse=[True])
def test_a_second_call_gives_the_same_bits(backend, is_sparse, deterministic):
    deterministic(not is_sparse)  # the dense loss may use atomics otherwise
    tensors = block_inputs(12 if backend.is_interpreted else 400, dtype=backend.dtype)
    first, second = (backend.run(tensors, block_layer, blocks=2 if is_sparse else None) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.only(is_interpreted=False)
def test_the_query_gradient_stays_accurate_if_the_keys_share_a_mean(backend):
    torch.manual_seed(0)
    tensors = block_inputs(4, 1536, widths=(64, 64, 1), dtype=torch.bfloat16)
    for name in ("key", "value"):
        tensors[name] += 3 * torch.randn_like(tensors[name][0])
    indices, ranges = torch.arange(0, 1536, 128).expand(4, 2, 12).to(backend.device), torch.tensor([[0, 1536]] * 4)
    d_output = torch.randn(4, 6, 64).bfloat16()

    def query_gradient(chosen, dtype):
        x = leaves({name: tensor.to(backend.device) for name, tensor in tensors.items()}, dtype)
        options = {"block_size": 128, "scale": SCALE, "key_ranges": ranges}
        output = Operators(chosen).block_attention(x["query"], x["key"], x["value"], indices, **options)[0]
        return torch.autograd.grad(output, x["query"], d_output.to(output))[0]

    assert_near(query_gradient(backend, None), query_gradient(REFERENCE, torch.float64), BF16_TOLERANCE / 2)
