"""The whole library on one device: an accelerator if there is one, where the device's own backend must run."""

import pytest
import torch

from longshard import fully_shard as fs
from longshard import kernels
from longshard.dtensor import devices, init_mesh, mesh_device
from longshard.train import parallelize, shard_batch
from tests.support.compare import assert_same_gradients, relative_error
from tests.support.networks import gradients, network
from tests.support.ranks import on_device
from tests.support.stock_models import one_process, packed, random_documents, tiny_model

BF16 = fs.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def local_gradients(model):
    return {name: fs.local_part(gradient).cpu() for name, gradient in gradients(model).items()}


@pytest.mark.parametrize("stage", ["base", "dense", "sparse"])
@pytest.mark.parametrize(
    ("model_type", "offload"),
    [("deepseek_v32", None), ("deepseek_v32", fs.CPUOffloadPolicy()), ("qwen3_moe", None)],
    ids=["latent", "offload", "grouped"],
)
@on_device
def test_the_whole_model_in_bf16(stage, model_type, offload):
    mesh, model, documents = init_mesh(), tiny_model(model_type), random_documents([90, 120, 70, 110, 100])
    exact, stock = (one_process(m, documents, stage).gradients for m in (model, tiny_model(model_type).bfloat16()))
    parallelize(model, mesh, stage=stage, mp_policy=BF16, offload_policy=offload, activation_checkpointing=True)
    model(**shard_batch(packed(documents), mesh)).loss.backward()
    ours, stock, exact = (
        torch.cat([g.flatten() for g in each.values()]) for each in (local_gradients(model), stock, exact)
    )
    assert relative_error(ours, exact) <= 1.5 * relative_error(stock, exact)
    assert {fs.local_part(p).device.type for p in model.parameters()} == {"cpu" if offload else mesh.device_type}
    assert {each.backend for each in kernels.backend_choices()} == {"triton" if mesh.device_type == "cuda" else "numba"}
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


def test_an_npu_is_preferred_and_gets_hccl(monkeypatch):
    started, npu = [], type("NPU", (), {"is_available": lambda: True, "set_device": lambda index: None})
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setattr(torch, "get_device_module", lambda name: getattr(torch, name))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, *_, **__: started.append(backend))
    monkeypatch.setattr("longshard.dtensor.mesh.init_device_mesh", lambda device_type, *_, **__: device_type)
    assert (init_mesh(), started, devices.get_device_handle()) == ("npu", ["hccl"], npu)
