"""The whole library on one device: an accelerator if there is one, where the device's own backend must run."""

import os
from unittest import mock

import pytest
import torch

from longshard import fully_shard as fs
from longshard import kernels
from longshard.dtensor import devices, init_mesh, mesh_device
from longshard.train import parallelize, shard_batch
from tests.support import pretend
from tests.support.compare import assert_same_gradients, relative_error
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.networks import gradients, network
from tests.support.ranks import on_device

BF16 = fs.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def local_gradients(model):
    return {name: fs.local_part(gradient).cpu() for name, gradient in gradients(model).items()}


@pytest.mark.parametrize("stage", ["base", "dense", "sparse"])
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("deepseek_v32", {}),
        ("deepseek_v32", {"offload_policy": fs.CPUOffloadPolicy()}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"offload_activations": True}),
    ],
    ids=["latent", "offload", "grouped", "offloaded activations"],
)
@on_device
def test_a_bf16_step_on_the_devices_own_backend_is_as_exact_as_that_of_transformers(stage, model_type, options):
    mesh, model, documents = init_mesh(), tiny_model(model_type), random_documents([90, 120, 70, 110, 100])
    exact, hugging_face = (
        one_process(m, documents, stage).gradients for m in (model, tiny_model(model_type).bfloat16())
    )
    parallelize(model, mesh, stage=stage, mp_policy=BF16, activation_checkpointing=True, **options)
    model(**shard_batch(packed(documents), mesh)).loss.backward()
    ours, hugging_face, exact = (
        torch.cat([g.flatten() for g in each.values()]) for each in (local_gradients(model), hugging_face, exact)
    )
    assert relative_error(ours, exact) <= 1.5 * relative_error(hugging_face, exact)
    home = "cpu" if "offload_policy" in options else mesh.device_type
    assert {fs.local_part(p).device.type for p in model.parameters()} == {home}
    for each in kernels.backend_choices():
        on_cuda = "flash" if each.operator == "dense_attention" else "triton"
        assert each.backend == (on_cuda if mesh.device_type == "cuda" else "numba"), each
    assert fs.clip_grad_norm_(model.parameters(), 1.0).item() == pytest.approx(ours.norm().item(), rel=1e-4)
    torch.optim.AdamW(model.parameters(), fused=True).step()


@on_device
def test_replicated_gradients_come_through_the_side_stream():
    mesh = init_mesh()
    model, reference = network(), network().to(mesh_device(mesh))
    fusion = fs.CommFusionPolicy(enable_comm_fusion=True, comm_fusion_zero_copy=True)
    fs.fully_shard(model, mesh=mesh["dp_shard"], replicate_params=set(model[2].parameters()), comm_fusion_policy=fusion)
    for batch in torch.randn(20, 256, 3, device=mesh_device(mesh)):
        for each in (model, reference):
            each(batch).sin().sum().backward()
    assert_same_gradients(model, gradients(reference))


@on_device
def test_init_mesh_prefers_an_npu_to_a_gpu_and_starts_hccl_on_the_local_ranks_device():
    preferences = dict(devices.BACKENDS)
    pretend.install("npu")
    # `install` has moved its device to the front. longshard's own order must decide here.
    devices.BACKENDS.clear()
    devices.BACKENDS.update(preferences)
    selected = []
    os.environ["LOCAL_RANK"], torch.npu.set_device = "3", selected.append
    with mock.patch.object(torch.cuda, "is_available", return_value=True):
        mesh, handle = init_mesh(), devices.get_device_handle()
    assert (mesh.device_type, torch.distributed.get_backend(), selected[:1], handle) == ("npu", "hccl", [3], torch.npu)
