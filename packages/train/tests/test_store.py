"""A model's checkpoints: saves in the background, other readers, and older formats."""

import threading

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from longshard.dtensor import init_mesh
from longshard.storage import CheckpointReader, CheckpointSaver, CheckpointStore
from longshard.storage.checkpoints import saving
from longshard.train import Checkpoints, parallelize, set_stage, shard_batch
from longshard.train.checkpoints import state
from tests.support.compare import whole
from tests.support.hf_models import packed, random_documents, tiny_model
from tests.support.ranks import on_ranks


@on_ranks(2)
def test_training_goes_on_during_a_save_without_changing_it(tmp_path):
    mesh, may_write = init_mesh(cp=2), threading.Event()
    micro = shard_batch(packed(random_documents([20])), mesh)

    def build():
        model = parallelize(tiny_model(), mesh, stage="dense")
        return model, torch.optim.AdamW(model.parameters(), fused=True)

    def step(stage):
        set_stage(model, stage)
        model(**micro).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.rand(1 + dist.get_rank())
        return {
            key: whole(t).clone()
            for key, t in sorted((state.collect(model, optimizer) | state.generators("cpu")).items())
        }

    write = saving.StagedShards.write
    saving.StagedShards.write = lambda *args: may_write.wait() and write(*args)
    model, optimizer = build()
    checkpoints = Checkpoints(tmp_path, model, optimizer)
    step("dense")
    checkpoints.save(1, wait=False)
    expected = step("sparse")
    assert (checkpoints.saving, checkpoints.steps) == (True, [])
    may_write.set()
    checkpoints.wait()

    model, optimizer = build()
    assert Checkpoints(tmp_path, model, optimizer).resume() == (1, {})
    torch.testing.assert_close(step("sparse"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("sizes", "ep"), [({"dp_replicate": 2}, 2), ({}, 2), ({}, 1)], ids=["replicas", "ep", "rows"])
@on_ranks(4)
def test_the_ranks_share_a_save_that_torch_itself_reads(tmp_path, sizes, ep):
    model = parallelize(tiny_model(n_routed_experts=6), init_mesh(**sizes), ep=ep)
    Checkpoints(tmp_path, model, torch.optim.SGD(model.parameters())).save(1)
    dcp_to_torch_save(tmp_path / "step-00000001", file := tmp_path / f"read-{dist.get_rank()}")
    read, expected = torch.load(file), {f"model/{key}": whole(t) for key, t in model.state_dict().items()}
    assert read.keys() - expected.keys() == {f"random/{rank}/cpu" for rank in range(4)}
    torch.testing.assert_close({key: read[key] for key in expected}, expected, rtol=0, atol=0)
    sizes = [file.stat().st_size for file in tmp_path.glob("step-*/*.distcp")]
    assert max(sizes) <= 0.35 * sum(sizes)


@pytest.mark.parametrize("ep", [1, 2], ids=["replicas", "replicas and ep"])
@on_ranks(4)
def test_one_process_reads_any_rows_of_a_sharded_checkpoint(tmp_path, ep):
    model = tiny_model(num_hidden_layers=2).bfloat16().requires_grad_(False)  # frozen, so that it stays in bf16
    parallelize(model, init_mesh(dp_replicate=2), ep=ep)
    Checkpoints(tmp_path, model, torch.optim.SGD(model.parameters())).save(1)
    with CheckpointReader(tmp_path / "step-00000001") as checkpoint:
        for name, tensor in model.state_dict().items():
            inner = tuple(range(1, size - 1) for size in tensor.shape[:2])
            expected = whole(tensor)[tuple(slice(1, -1) for _ in inner)]
            torch.testing.assert_close(checkpoint.read(f"model/{name}", inner), expected, rtol=0, atol=0)


@on_ranks(1)
def test_a_lora_checkpoint_without_routing_biases_and_with_flat_notes_resumes(tmp_path):
    """As release 0.1.0 of the command wrote it."""

    def build():
        model = parallelize(tiny_model(), init_mesh(), lora=LoraConfig(r=2))
        return model, torch.optim.AdamW(model.parameters())

    saved, saver = build(), CheckpointSaver(CheckpointStore(tmp_path, keep=1), dist.group.WORLD)
    tensors = {key: t.add_(1) for key, t in state.collect(*saved).items() if ".lora_" in key}
    saver.start(3, tensors, {}, {"step": 3, "sequences": 6})
    saver.finish()
    model, optimizer = build()
    assert Checkpoints(tmp_path, model, optimizer).resume() == (3, {"sequences": 6})
    found, expected = ({key: whole(t) for key, t in each.state_dict().items()} for each in (model, saved[0]))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
