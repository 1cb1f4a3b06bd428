"""The modules that `parallelize` gives another `forward`, against their own."""

import copy

import pytest
import torch

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.kernels import cpu_matmuls
from longshard.models import spec_of
from longshard.models.layers.rms_norm import rms_norm
from longshard.train import parallelize, set_stage, shard_batch
from longshard.train.modules.upcast_matmuls import linear, upcast_slow_matmuls
from tests.support.compare import assert_near, relative_error, whole
from tests.support.compressed_models import tiny_compressed_model
from tests.support.events import dispatched
from tests.support.hf_models import GROUPED_TYPES, LATENT_TYPES, packed, random_documents, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import STAGES


def results(function, *tensors):
    output = function()
    return output, *torch.autograd.grad(output, tensors, torch.linspace(-1, 2, output.numel()).view_as(output))


@pytest.mark.parametrize("model_type", [*LATENT_TYPES, *GROUPED_TYPES, "deepseek_v4"])
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)], ids=str
)
def test_the_rms_norm_equals_each_types_own(model_type, dtype, weight_dtype):
    model = tiny_compressed_model() if model_type == "deepseek_v4" else tiny_model(model_type)
    norm, hidden = model.model.norm.to(weight_dtype), torch.randn(1, 9, 24).to(dtype).requires_grad_()
    spec = spec_of(model.config)
    cheaper = {spec.rms_norm_class: rms_norm, **spec.forwards}[type(norm).__name__]
    found, expected = (
        results(run, hidden, norm.weight) for run in (lambda: cheaper(norm, hidden), lambda: norm(hidden))
    )
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        assert_near(ours, theirs, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("autocast", [False, True])
def test_an_upcast_linear_equals_torchs(autocast, monkeypatch):
    monkeypatch.setattr(cpu_matmuls, "_native_dtypes", lambda: (False, False))
    dtype = torch.float32 if autocast else torch.bfloat16
    tensors = [torch.randn(shape).to(dtype).requires_grad_() for shape in [(2, 9, 24), (7, 24), (7,)]]
    with torch.autocast("cpu", enabled=autocast):
        found, expected = (results(lambda f=f: f(*tensors), *tensors) for f in (linear, torch.nn.functional.linear))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, 4e-3)


def test_a_block_diagonal_linear_is_upcast_too(monkeypatch):
    monkeypatch.setattr(cpu_matmuls, "_native_dtypes", lambda: (False, False))
    module = tiny_compressed_model().model.layers[0].self_attn.o_a_proj.bfloat16()
    hidden = torch.randn(1, 9, 2, 32).bfloat16().requires_grad_()
    expected = results(lambda: module(hidden), hidden, module.weight)
    upcast_slow_matmuls(module)
    with dispatched("aten") as calls:
        found = results(lambda: module(hidden), hidden, module.weight)
    assert {args[0].dtype for operator, args in calls if operator.name().endswith("mm")} == {torch.float32}
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, 4e-3)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
@on_ranks(1)
def test_a_cpu_without_bf16_instructions_multiplies_in_fp32(experts):
    mesh, model = init_mesh(), tiny_model(kv_lora_rank=32)  # wide enough for dense attention to expand it
    model.set_experts_implementation(experts)
    micro, exact = shard_batch(packed(random_documents([150, 60])), mesh), parallelize(copy.deepcopy(model), mesh)
    parallelize(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

    def gradient(model, stage, has_instructions):
        cpu_matmuls._native_dtypes = lambda: (has_instructions,) * 2
        set_stage(model, stage)
        model.zero_grad()
        with torch.profiler.profile(record_shapes=True) as profile:  # it sees inside the custom operators too
            model(**micro).loss.backward()
        dtypes = {
            event.dtypes()[0] for event in profile.profiler.kineto_results.events() if event.name().endswith("mm")
        }
        return torch.cat([whole(p.grad).flatten() for p in model.parameters() if p.grad is not None]), dtypes

    for stage in STAGES:
        (native, before), (upcast, after) = gradient(model, stage, True), gradient(model, stage, False)
        assert ("c10::BFloat16" in before, after) == (True, {"float"}), stage
        expected = gradient(exact, stage, True)[0]
        assert relative_error(upcast, expected) <= 1.5 * relative_error(native, expected), stage
