"""What is particular to the Triton backend's sparse attention: its chunks, its tiles and its inverted index."""

import pytest
import torch

from longshard import kernels
from longshard.kernels.triton import launching, sparse
from tests.support.backends import TRITON, mostly_slow
from tests.support.compare import BF16_TOLERANCE, assert_near
from tests.support.dsa_inputs import SCALE, SIZES, attention_layer, latent_inputs, leaves, random_inputs, sized_inputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

DEVICE = TRITON.device


def inputs(queries, keys, make=random_inputs, dtype=torch.bfloat16, **options):
    return {name: t.to(DEVICE) for name, t in make(queries, keys, batch=(), dtype=dtype, **options).items()}


def with_target(operators, x, topk_indices):
    """Attention, and a loss from its target."""
    results = attention_layer(operators, x, topk_indices=topk_indices[:, None])
    index = (x["query_index"], x["key_index"], x["weights"])
    given = (topk_indices[:, None].to(DEVICE), results["max"], results["sum"], x["query_rope"], x["key_rope"])
    loss = operators.sparse_indexer_loss(x["query"], x["key"], *index, *given, scale=SCALE, target=results["target"])
    return results | {"indexer loss": loss, "loss": results["loss"] + loss}


def check(tensors, indices):
    return TRITON.assert_conforms(tensors, with_target, topk_indices=indices)


def test_gaps_anywhere_in_several_tiles_keep_their_places_in_the_target():
    indices = torch.rand(5, 210).argsort()[:, :200]
    indices[0], indices[1, :130], indices[2, 70:], indices[3, 65::3] = -1, -1, -1, -1
    found = check(inputs(5, 210, heads=2), indices)
    assert not found["target"][:, 0][indices < 0].any()


def test_a_key_that_every_query_of_several_chunks_selects(monkeypatch):
    monkeypatch.setattr(sparse, "SPARSE_SCRATCH", 1)
    indices = torch.stack([torch.full((18,), 17), torch.arange(18) % 5], 1)
    found = check(inputs(18, 40, heads=2), indices)
    assert not found["d_key"][18:].any()


def test_more_heads_to_a_key_head_than_a_program_takes(monkeypatch):
    monkeypatch.setattr(sparse, "_MAX_HEADS", 16)
    check(inputs(2, 9, heads=40, key_heads=2, value=3), torch.rand(2, 9).argsort()[:, :6])


def selection(queries, keys, topk):
    """Random indices, of which the first query's last half are unused."""
    indices = torch.rand(queries, keys).argsort()[:, :topk]
    indices[0, topk // 2 :] = -1
    return indices


@pytest.mark.parametrize("size", mostly_slow(SIZES.values(), quick=[SIZES["deepseek"]]), ids=SIZES)
def test_the_target_and_the_log_sum_exp_at_real_widths_match_the_reference(size):
    queries, keys, topk = (77, 3000, size.topk) if DEVICE == "cuda" else (2, 70, 66)
    check(sized_inputs(size, queries, keys, torch.bfloat16, device=DEVICE), selection(queries, keys, topk))


@pytest.mark.parametrize("rope", [64, 0])
def test_gradients_repeat_bit_for_bit_without_deterministic_mode(rope):
    # With fewer than 64 heads, Hopper would run no asynchronous matmul, and so could show no race.
    size = SIZES["glm"]._replace(latent=512 if rope else 128, rope=rope)
    queries, keys, topk = (3000, 3000, size.topk) if DEVICE == "cuda" else (3, 40, 20)
    tensors, indices = sized_inputs(size, queries, keys, torch.bfloat16, device=DEVICE), selection(queries, keys, topk)
    first, second = (TRITON.run(tensors, with_target, topk_indices=indices) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in ("d_query", "d_query_rope", "d_key", "d_key_rope"))


def test_the_latent_backward_does_not_run_forward_again(monkeypatch):
    x, indices = leaves(inputs(2, 5, latent_inputs)), torch.arange(5, device=DEVICE).expand(2, 1, 5)
    arguments = (x["query"], x["key"], x["to_key"], x["to_value"])
    outputs = [
        kernels.latent_attention(*arguments, scale=SCALE, topk_indices=indices, backend=backend)[0]
        for backend in ("triton", "reference")
    ]
    monkeypatch.delattr(sparse.kernels, "sparse_forward")
    assert_near(*(torch.autograd.grad(output.sum(), x["to_value"])[0] for output in outputs), BF16_TOLERANCE)


def test_a_heavy_target_overflows_neither_fp16_nor_the_fixed_point_sums(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    tensors, indices = inputs(3, 9, rope=0, dtype=torch.float16), torch.arange(9, device=DEVICE).expand(3, 1, 9)
    stats, target = torch.ones(2, 1, 3, 6, device=DEVICE), 300.0 * (indices == 2)

    def gradients(x, backend):
        index = (x["query_index"], x["key_index"], x["weights"])
        options = {"scale": SCALE, "target": target, "backend": backend}
        return torch.autograd.grad(
            kernels.sparse_indexer_loss(x["query"], x["key"], *index, indices, *stats, **options), index
        )

    found, expected = gradients(leaves(tensors), "triton"), gradients(leaves(tensors, torch.float64), "reference")
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, 4e-3)


def test_no_table_of_blocks_lets_the_target_change_the_output(monkeypatch):
    sizes, chosen = [(16, 16, 4, 2), (16, 64, 4, 2)], {}
    monkeypatch.setattr(
        launching, "choose_blocks", lambda name, *_: launching.Blocks(*chosen.setdefault(name, sizes[len(chosen)]))
    )
    x, indices = inputs(2, 64), torch.arange(64, device=DEVICE).expand(2, 1, 64)
    plain, beside_target = (
        kernels.sparse_attention(
            x["query"], x["key"], x["key"], indices, scale=SCALE, return_target=wanted, backend="triton"
        )[0]
        for wanted in (False, True)
    )
    assert torch.equal(plain, beside_target)
