"""What is particular to the torch backend, and to the other backends of a CPU."""

import pytest
import torch

from longshard import kernels
from tests.support.backends import TORCH
from tests.support.compare import assert_near
from tests.support.dsa_inputs import dsa_layer, leaves, random_inputs
from tests.support.events import dispatched

STAGES = pytest.mark.parametrize("topk", [9, None], ids=["sparse", "dense"])


@STAGES
def test_autocast_changes_nothing(topk):
    x = random_inputs(40, dtype=torch.float32)
    with torch.autocast("cpu"):
        found = TORCH.run(x, topk=topk)
    torch.testing.assert_close(found, TORCH.run(x, topk=topk), rtol=0, atol=0)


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


@pytest.mark.parametrize("backend", ["reference", "torch", "numba"])
@pytest.mark.parametrize(("length", "heads", "width"), [(257, 16, 12), (300, 64, 128), (523, 8, 64), (77, 4, 32)])
def test_equal_keys_tie(backend, length, heads, width):
    torch.manual_seed(0)
    query, key = torch.randn(length, heads, width), torch.randn(width).expand(length, 1, width)
    indices = kernels.lightning_indexer(query, key, torch.randn(length, heads), topk=4, backend=backend)
    assert (indices[3:] == torch.arange(4)).all()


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
        TORCH.run(random_inputs(12, dtype=torch.float32), topk=topk)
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
