"""The files of checkpoints: damage, saves in the background, older formats and the log."""

import errno
import json
import resource
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from longshard.dtensor import init_mesh
from longshard.storage.checkpoints import saving
from longshard.storage.checkpoints.log import StepLog
from longshard.storage.checkpoints.reader import CheckpointReader
from longshard.storage.checkpoints.store import Store
from longshard.train import Checkpoints, parallelize, set_stage, shard_batch
from longshard.train.checkpoints import state
from tests.support.compare import whole
from tests.support.hf_models import packed, random_documents, tiny_model
from tests.support.ranks import on_ranks


def save(store, *steps):
    saver = saving.Saver(store, dist.group.WORLD)
    for step in steps:
        saver.start(step, {"x": torch.full((500,), step)}, {}, {"step": step})
        saver.finish()


DAMAGE = {
    "no manifest": lambda path: (path / "checkpoint.json").unlink(),
    "edited manifest": lambda path: (file := path / "checkpoint.json").write_text(
        file.read_text().replace('p": 2', 'p": 3')
    ),
    "empty manifest": lambda path: (path / "checkpoint.json").write_text(""),
    "empty metadata": lambda path: (path / ".metadata").write_text(""),
    "no shard": lambda path: (path / "__0_0.distcp").unlink(),
}


@on_ranks(1)
def test_after_any_kind_of_damage_the_checkpoint_before_is_taken(tmp_path):
    store = Store(tmp_path, keep=2)
    save(store, 1)
    for damage in DAMAGE.values():
        save(store, 2)
        damage(store.path(2))
        said = []
        assert store.newest_intact(dist.group.WORLD, said.append) == (store.path(1), {"step": 1})
        assert "step-00000002 is damaged" in said[0]
    assert len(list(tmp_path.glob("damaged-*"))) == len(DAMAGE)


@on_ranks(1)
def test_the_last_checkpoint_is_never_set_aside(tmp_path):
    save(store := Store(tmp_path, keep=2), 1)
    DAMAGE["no shard"](store.path(1))
    with pytest.raises(ValueError, match="Every checkpoint"):
        store.newest_intact(dist.group.WORLD, print)
    assert store.steps() == [1]


@on_ranks(1)
def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    save(store := Store(tmp_path, keep=2), 1, 2)
    (store.path(2) / "checkpoint.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2"):
        store.newest_intact(dist.group.WORLD, print)
    assert store.steps() == [2, 1]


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

    saved, saver = build(), saving.Saver(Store(tmp_path, keep=1), dist.group.WORLD)
    tensors = {key: t.add_(1) for key, t in state.collect(*saved).items() if ".lora_" in key}
    saver.start(3, tensors, {}, {"step": 3, "sequences": 6})
    saver.finish()
    model, optimizer = build()
    assert Checkpoints(tmp_path, model, optimizer).resume() == (3, {"sequences": 6})
    found, expected = ({key: whole(t) for key, t in each.state_dict().items()} for each in (model, saved[0]))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@on_ranks(1)
def test_an_error_in_reading_is_not_damage(tmp_path):
    save(store := Store(tmp_path, keep=2), 1, 2)
    for method in ("open", "iterdir"):
        failing = mock.patch.object(Path, method, side_effect=OSError(errno.EIO, "Input/output error"))
        with failing, pytest.raises(ValueError, match="Input/output error"):
            store.newest_intact(dist.group.WORLD, pytest.fail)
    assert store.newest_intact(dist.group.WORLD, pytest.fail) == (store.path(2), {"step": 2})


@on_ranks(1)
def test_the_log_keeps_its_lines_while_the_disk_is_full(tmp_path):
    (file := tmp_path / "log").write_text('{"step": 1}\n{"step": 3}\n{"st')
    log, (_, most) = StepLog(file, steps_done=2), resource.getrlimit(resource.RLIMIT_FSIZE)
    log.add({"step": 1, "late": 0})
    log.flush()
    resource.setrlimit(resource.RLIMIT_FSIZE, (30, most))
    log.add({"step": 3})
    with pytest.raises(OSError, match="too large"):
        log.flush()
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    assert file.read_text() == '{"step": 1, "late": 0}\n'
    log.add({"step": 4})
    log.flush()
    assert [json.loads(line)["step"] for line in file.read_text().splitlines()] == [1, 3, 4]
