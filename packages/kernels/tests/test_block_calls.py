"""The block operators' definitions, their arguments, their dispatch and their registration."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from longshard import kernels
from longshard.kernels import choice, reference, tiled
from longshard.kernels.custom_ops import operators, registration
from longshard.kernels.internal import keeping
from longshard.kernels.problems import Kernels
from tests.support.block_inputs import block_inputs, block_layer
from tests.support.dsa_inputs import SCALE, leaves, with_gradients

pytestmark = pytest.mark.filterwarnings("error:The .* backend failed")
STAGES = pytest.mark.parametrize("blocks", [3, None], ids=["sparse", "warm-up"])
OPERATORS = ["block_indexer", "block_attention", "block_indexer_loss"]


@pytest.fixture(autouse=True)
def _nothing_registered(monkeypatch):
    for name in ("_CHOICES", "_REGISTERED", "_REGISTERED_FOR_DEVICE"):
        monkeypatch.setattr(choice, name, {})


def run(tensors, layer=block_layer, **options):
    x = leaves(tensors)
    return with_gradients(layer(kernels, x, **options), x)


def choices():
    return {each.operator: (each.backend, each.reason) for each in kernels.backend_choices()}


@pytest.mark.parametrize("local_blocks", [0, 1, 2])
def test_the_reference_selects_the_blocks_of_transformers_indexer(local_blocks):
    minimax = pytest.importorskip("transformers.models.minimax_m3_vl.modeling_minimax_m3_vl")
    torch.manual_seed(0)
    sizes = {"index_n_heads": 2, "index_head_dim": 8, "index_block_size": 4, "index_topk_blocks": 3}
    config = minimax.MiniMaxM3VLTextConfig(hidden_size=16, index_local_blocks=local_blocks, **sizes)
    indexer, hidden = minimax.MiniMaxM3VLIndexer(config, 0), torch.randn(2, 37, 16)
    no_rotation, counts = (torch.ones(2, 37, 8), torch.zeros(2, 37, 8)), torch.arange(38).expand(2, 38)
    stock = indexer(hidden, no_rotation, counts)[0].transpose(1, 2)

    query, key = indexer.q_norm(indexer.q_proj(hidden).view(2, 37, 2, 8)), indexer.k_norm(indexer.k_proj(hidden))
    found = kernels.block_indexer(
        query, key[:, :, None], block_size=4, blocks=3, local_blocks=local_blocks, backend="reference"
    )
    assert torch.equal((found // 4).sort().values.long(), stock.sort().values.long())


@STAGES
def test_each_query_follows_the_formulas(blocks):
    x, loss, starts = leaves(block_inputs(30)), 0, [0] * 7 + [7] * 23
    ranges = torch.tensor([[start, row + 1] for row, start in enumerate(starts)])
    found = block_layer(kernels, x, blocks=blocks, key_ranges=ranges, backend="reference")
    for row, start in enumerate(starts):
        for key_head, heads in enumerate([slice(0, 3), slice(3, 6)]):
            scores = x["key_index"][:, 0] @ x["query_index"][row, key_head]
            chosen = list(torch.arange(start, row + 1).split(4))
            if blocks:
                best = sorted(chosen[:-1], key=lambda block: -scores[block].max().item())[: blocks - 1]
                chosen = sorted([*best, chosen[-1]], key=min)
                firsts = [int(block[0]) for block in chosen]
                assert found["indices"][row, key_head].tolist() == firsts + [-1] * (blocks - len(firsts))
            keys = torch.cat(chosen)
            probabilities = (SCALE * x["query"][row, heads] @ x["key"][keys, key_head].T).softmax(1)
            torch.testing.assert_close(found["output"][row, heads], probabilities @ x["value"][keys, key_head])
            target = probabilities.detach().mean(0)
            loss = loss + functional.kl_div(scores[keys].log_softmax(0), target, reduction="sum") / 2
    torch.testing.assert_close(found["loss"], loss)
    gradients = [torch.autograd.grad(y, list(x.values()), allow_unused=True) for y in (found["loss"], loss)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 0}, "block_size must be an integer of at least 1"),
        ({"block_size": 4.0}, "block_size must be an integer"),
        ({"blocks": -1}, "blocks must be an integer of at least 1"),
        ({"local_blocks": -1}, "local_blocks must be an integer of at least 0"),
        ({"local_blocks": 4}, "The 4 local_blocks count among the blocks, of which there are only 3"),
    ],
)
def test_a_wrong_budget_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        block_layer(kernels, block_inputs(8), **{"blocks": 3} | options)


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([[2, 5]], "a block's first key row"),
        ([[-2, 2]], "a block's first key row"),
        ([[2, 10]], "a block's first key row"),
        ([[6, 2]], "ascending"),
        ([[2, 2]], "distinct"),
        ([[-1, 2]], "any -1 last"),
        ([[]], "at least one slot"),
        ([[2], [2]], r"block_indices must have the shape \[2, 1, 1, any\]"),
    ],
    ids=str,
)
def test_wrong_indices_are_refused(indices, message):
    x, indices = block_inputs(1, 12, batch=(2,), key_heads=1), torch.tensor([[indices]] * 2, dtype=torch.int32)
    options = {"block_size": 4, "scale": SCALE, "key_ranges": torch.tensor([[2, 10]])}
    with pytest.raises(ValueError, match=message):
        kernels.block_attention(x["query"], x["key"], x["value"], indices, **options)


def test_the_loss_needs_an_index_head_for_each_key_head():
    x = block_inputs(8)
    with pytest.raises(ValueError, match=r"The index query must have the shape \[8, 2, any\]"):
        block_layer(kernels, x | {"query_index": x["query_index"][:, :1]})


@STAGES
def test_numba_passes_its_first_use_check(blocks):
    run(block_inputs(9, dtype=torch.bfloat16), blocks=blocks)
    assert set(choices().values()) == {("numba", "the fastest on cpu")}


@pytest.mark.parametrize("lacking", ["npu", "mine"])
def test_a_backend_without_blocks_gives_way(lacking, monkeypatch):
    monkeypatch.setitem(choice._FOR_DEVICE, "cpu", ["npu"] if lacking == "npu" else [])
    if lacking == "mine":
        kernels.register_backend("mine", SimpleNamespace(dense_attention=reference.dense_attention), default_for="cpu")
    run(block_inputs(9), blocks=2)
    assert choices() == {name: ("torch", f"not {lacking}: it has no {name}") for name in OPERATORS}
    with pytest.raises(ValueError, match="it has no block_indexer"):
        run(block_inputs(9), blocks=2, backend=lacking)


def test_a_users_backend_may_have_blocks():
    kernels.register_backend("mine", reference, default_for="cpu")
    run(block_inputs(9), blocks=2)
    assert choices() == dict.fromkeys(OPERATORS, ("mine", "registered for cpu"))


FAULTS = {
    "no local block": ("block_indexer", lambda x, ranges, budget: (x, ranges, budget._replace(local_blocks=0))),
    "the worst blocks": ("block_indexer", lambda x, *others: (x._replace(key=-x.key), *others)),
    "no documents": ("block_indexer", lambda x, ranges, budget: (x, ranges * torch.tensor([0, 1]), budget)),
    "another head's blocks": ("block_attention", lambda x, v, indices, *others: (x, v, indices.flip(1), *others)),
    "future keys": ("block_attention", lambda x, v, i, ranges, size: (x, v, i, ranges + torch.tensor([0, 1]), size)),
    "all keys": ("block_indexer_loss", lambda x, stats, index, _, *others: (x, stats, index, None, *others)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_use_check_finds_a_fault(fault):
    operator, spoil = FAULTS[fault]
    faulty = SimpleNamespace(**{operator: lambda *inputs: getattr(reference, operator)(*spoil(*inputs))})
    kernels.register_backend("mine", faulty, default_for="cpu")
    with pytest.warns(RuntimeWarning, match=f"The mine backend failed its check of {operator} .* is off by"):
        found = run(block_inputs(30), blocks=3)
    torch.testing.assert_close(found, run(block_inputs(30), blocks=3, backend="reference"))


def test_a_recomputation_replays_attention(monkeypatch):
    kept, x = [], block_inputs(20)
    with keeping(kept):
        expected = run(x, blocks=3)
    monkeypatch.setattr(tiled.sparse, "forward", None)
    with keeping(iter(kept)):
        torch.testing.assert_close(run(x, blocks=3), expected, rtol=0, atol=0)


@STAGES
def test_a_layer_compiles_into_one_graph(blocks):
    compiled, x = torch.compile(block_layer, fullgraph=True, backend="aot_eager"), block_inputs(20, batch=(2,))
    torch.testing.assert_close(run(x, compiled, blocks=blocks), run(x, blocks=blocks))


@STAGES
def test_off_a_cpu_the_host_reads_no_value(blocks, monkeypatch):
    """Meta tensors hold none, so whatever would wait for an accelerator raises. Here they run the real code."""

    def register(name, compute, _blank):
        return registration.register(f"{name}_with_blocks_on_meta_{blocks}", compute, compute)

    for module in ("attention", "blocks", "latent", "losses", "selection"):
        monkeypatch.setattr(f"longshard.kernels.custom_ops.{module}.register", register)
    dense = Kernels(tiled.dense.forward, tiled.dense.backward, tiled.losses.dense_loss)
    backend = operators.CustomOperators("", None, None, dense, dense, blocks=tiled.BLOCK_KERNELS)
    monkeypatch.setitem(choice._PORTABLE, "torch", backend)
    x = {name: tensor.to("meta") for name, tensor in block_inputs(200, batch=(2,)).items()}
    assert run(x, blocks=blocks)["d_key_index"].shape == x["key_index"].shape
