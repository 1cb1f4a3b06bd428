from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from longshard.dsa.attention import merging
from longshard.models import spec_of
from tests.support.compare import assert_near
from tests.support.hf_models import tiny_model

pytestmark = [
    pytest.mark.parametrize("model_type", ["deepseek_v4", "hy_v4"]),
    pytest.mark.parametrize("name", ["layers.0.attn_hc", "hc_head"]),
]


def module_and_replacement(model_type, name):
    model = tiny_model(model_type, hc_mult=3, hc_sinkhorn_iters=20)
    module = model.model.get_submodule(name)
    return module, partial(spec_of(model.config).forwards[type(module).__name__], module)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
def test_outputs_and_gradients_equal_those_of_transformers(model_type, name, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(merging, "_CPU_VALUES", 300)  # so that the tokens are split into several pieces
    module, replacement = module_and_replacement(model_type, name)
    streams = torch.randn(2, 5, 3, 24, dtype=dtype, requires_grad=True)
    found, expected = tree_leaves(replacement(streams)), tree_leaves(module(streams))
    upstream, inputs = [torch.randn_like(each) for each in expected], [streams, *module.parameters()]
    results = ([*each, *torch.autograd.grad(each, inputs, upstream)] for each in (found, expected))
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, tolerance)


def test_backward_saves_no_upcast_copy_of_the_streams(model_type, name):
    _, replacement = module_and_replacement(model_type, name)
    streams, saved = torch.randn(2, 5, 3, 24, dtype=torch.bfloat16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        replacement(streams)
    assert {each.data_ptr() for each in saved if each.numel() == streams.numel()} == {streams.data_ptr()}
