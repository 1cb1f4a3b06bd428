import pytest
import torch
from torch.utils._pytree import tree_leaves

from longshard.dsa import merging
from longshard.models import spec_of
from tests.support.compare import assert_near
from tests.support.stock_models import tiny_model


@pytest.mark.parametrize("model_type", ["deepseek_v4", "hy_v4"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
@pytest.mark.parametrize("name", ["layers.0.attn_hc", "hc_head"])
def test_it_equals_stock_in_pieces_and_keeps_no_copy_of_the_streams(model_type, name, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(merging, "_CPU_VALUES", 300)
    model, kept = tiny_model(model_type, hc_mult=3, hc_sinkhorn_iters=20), []
    module = model.model.get_submodule(name)
    streams = torch.randn(2, 5, 3, 24, dtype=dtype, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        found = tree_leaves(spec_of(model.config).forwards[type(module).__name__](module, streams))
    assert {each.data_ptr() for each in kept if each.numel() == streams.numel()} == {streams.data_ptr()}
    expected = tree_leaves(module(streams))
    probes, inputs = [torch.randn_like(each) for each in expected], [streams, *module.parameters()]
    results = ([*each, *torch.autograd.grad(each, inputs, probes)] for each in (found, expected))
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, tolerance)
