"""An optimizer's step, a save and an export on the pretend accelerator."""

import pytest
import torch
from peft import LoraConfig

from longshard.dtensor import init_mesh
from longshard.fully_shard import CPUOffloadPolicy, local_part
from longshard.train import Checkpoints, export_adapter, export_pretrained, parallelize, shard_batch
from tests.support import pretend
from tests.support.compare import whole
from tests.support.hf_models import packed, random_documents, stored_weights, tiny_model


@pytest.mark.slow
@pytest.mark.parametrize("offload", [False, True], ids=["on the device", "offloaded, with LoRA"])
@pretend.on_ranks(2)
def test_a_step_waits_for_no_host_and_its_result_is_saved_and_exported(tmp_path, offload):
    mesh, options = init_mesh(cp=2), {"offload_policy": CPUOffloadPolicy(), "lora": LoraConfig(r=2)} if offload else {}
    model = parallelize(tiny_model(), mesh, ep=2, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model(**shard_batch(packed(random_documents([40])), mesh)).loss.backward()
    optimizer.step()
    with pretend.recording() as log:
        optimizer.step()
    assert (log.waits, [each for each in log.collectives if each.on_host]) == ([], [])

    trained = [local_part(parameter).detach() for parameter in model.parameters() if parameter.requires_grad]
    before, checkpoints = [part.to("cpu", copy=True) for part in trained], Checkpoints(tmp_path, model, optimizer)
    checkpoints.save(1, wait=False)
    optimizer.step()
    checkpoints.resume()
    torch.testing.assert_close([part.cpu() for part in trained], before, rtol=0, atol=0)

    with pretend.recording() as log:
        export_pretrained(model, tmp_path / "model")
    pretend.assert_same_collectives(log)
    assert not {each.kind for each in log.collectives if not each.on_host} & {"send", "recv"}
    stored = stored_weights(tmp_path / "model")
    if offload:
        export_adapter(model, tmp_path / "adapter")
        key, adapter = "model.layers.0.self_attn.o_proj", stored_weights(tmp_path / "adapter")
        down, up = (adapter[f"base_model.model.{key}.lora_{half}.weight"] for half in "AB")
        assert up.any()
        torch.testing.assert_close(stored[f"{key}.weight"], tiny_model().get_submodule(key).weight + 4 * up @ down)
    else:
        assert torch.equal(stored["lm_head.weight"], whole(model.lm_head.weight).cpu())
