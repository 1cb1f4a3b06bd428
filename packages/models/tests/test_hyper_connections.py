import pytest
import torch
from torch.utils._pytree import tree_leaves

from longshard.dsa import merging
from longshard.models.hyper_connections import hyper_connection, hyper_head
from tests.support.compare import assert_near
from tests.support.compressed_models import tiny_compressed_model


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
@pytest.mark.parametrize(("name", "forward"), [("layers.0.attn_hc", hyper_connection), ("hc_head", hyper_head)])
def test_it_equals_stock_in_any_pieces_and_keeps_no_copy_of_the_streams(name, forward, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(merging, "_CPU_VALUES", 300)
    module, kept = tiny_compressed_model(hc_mult=3, hc_sinkhorn_iters=20).model.get_submodule(name), []
    streams = torch.randn(2, 5, 3, 24, dtype=dtype, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        found = tree_leaves(forward(module, streams))
    assert {each.data_ptr() for each in kept if each.numel() == streams.numel()} == {streams.data_ptr()}
    expected = tree_leaves(module(streams))
    probes, inputs = [torch.randn_like(each) for each in expected], [streams, *module.parameters()]
    results = ([*each, *torch.autograd.grad(each, inputs, probes)] for each in (found, expected))
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, tolerance)
