"""Every backend's warm-up loss over pools against the reference. The tests of `longshard.dsa` have its definition."""

import random
from types import SimpleNamespace

import pytest
import torch

from tests.support.dsa_inputs import RANGES, SCALE, latent_inputs, random_inputs, runs

pytestmark = [
    pytest.mark.only(is_reference=False, has_blocks=True),
    # Triton's kernels compute on the unwritten ends of their buffers, and then mask the results.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"),
]


def pooled(tensors, size):
    return tensors | {"key_index": tensors["key_index"][..., size - 1 :: size, :, :]}


def warm_up(operators, tensors, *, pool_size, **options):
    x = SimpleNamespace(**({"value": tensors["key"], "query_rope": None, "key_rope": None, "to_key": None} | tensors))
    index, rope, options = (
        (x.query_index, x.key_index, x.weights),
        (x.query_rope, x.key_rope),
        options | {"scale": SCALE},
    )
    if x.to_key is None:
        output, *stats = operators.dense_attention(x.query, x.key, x.value, *rope, **options)
    else:
        output, *stats = operators.latent_attention(x.query, x.key, x.to_key, x.to_value, *rope, **options)
    options |= {"pool_size": pool_size, "key_expansion": x.to_key}
    loss = operators.pooled_indexer_loss(x.query, x.key, *index, *stats, *rope, **options)
    return {"output": output, "max": stats[0], "sum": stats[1], "loss": loss}


@pytest.mark.quick_in_interpreter(seed=[1])
def test_any_shape_and_key_ranges(backend, seed, monkeypatch):
    backend.use_small_pieces(monkeypatch)
    for name in ("_CPU_SCRATCH", "SCORE_SCRATCH", "_MIN_QUERIES"):
        monkeypatch.setattr(f"longshard.kernels.pooled_loss.{name}", 5)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size, batch = [1, 4, 16, 3][seed % 4], rng.choice([(), (1,), (3,)])
    queries, keys = rng.randint(2, 6 if backend.is_interpreted else 40), rng.randint(2, 9) * size + 11
    ranges = torch.randint(keys + 1, (*rng.choice([(), batch]), queries, 2)).sort().values
    ranges[..., 0, :], ranges[..., 1::5, 1] = torch.tensor([1, keys]), ranges[..., 1::5, 0]
    shapes = {"key_heads": rng.choice([1, 2, 3]), "rope": rng.choice([0, 4]), "value": rng.choice([None, 5])}
    tensors = random_inputs(queries, keys, batch=batch, dtype=backend.dtype, **shapes)
    backend.assert_conforms(pooled(tensors, size), warm_up, pool_size=size, key_ranges=ranges)


@pytest.mark.quick_in_interpreter(name=[])
@pytest.mark.parametrize("name", RANGES)
def test_documents_windows_and_a_ranks_segments(backend, name):
    ranges = RANGES[name][:: 4 if backend.is_interpreted and len(RANGES[name]) > 20 else 1]
    tensors = pooled(random_inputs(len(ranges), 70, batch=(), dtype=backend.dtype), 3)
    backend.assert_conforms(tensors, warm_up, pool_size=3, key_ranges=ranges)


@pytest.mark.quick_in_interpreter(rope=[0])
@pytest.mark.parametrize("rope", [0, 4])
def test_latent_attention_in_rows_with_their_own_documents(backend, rope):
    ranges = torch.stack([runs((0, 20, 22), (22, 23, 27), (22, 39, 40)), runs((3, 31, 40))])
    tensors = pooled(latent_inputs(10, 40, rope=rope, dtype=backend.dtype), 4)
    assert backend.assert_conforms(tensors, warm_up, pool_size=4, key_ranges=ranges)["loss"] > 0


@pytest.mark.only(is_interpreted=False)
def test_a_long_sequence_in_each_dtype(backend, dtype):
    tensors = pooled(random_inputs(523, batch=(1,), key_heads=2, dtype=dtype), 4)
    backend.assert_conforms(tensors, warm_up, pool_size=4, key_ranges=runs((0, 1, 523)))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (3, 3), (3, 9)])
def test_no_complete_pool_gives_no_loss(backend, queries, keys):
    tensors = pooled(random_inputs(queries, keys, dtype=backend.dtype), 4)
    results = backend.run(tensors, warm_up, pool_size=4, key_ranges=runs((0, 1, 3))[:queries])
    assert not any(results[name].any() for name in ("loss", "d_query_index", "d_key_index", "d_weights"))
