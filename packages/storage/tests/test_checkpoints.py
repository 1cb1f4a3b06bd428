"""The files of checkpoints: damage, later formats and the log."""

import errno
import json
import resource
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from longshard.storage import CheckpointSaver, CheckpointStore, StepLog
from tests.support.ranks import on_ranks


def save(store, *steps):
    saver = CheckpointSaver(store, dist.group.WORLD)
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
    store = CheckpointStore(tmp_path, keep=2)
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
    save(store := CheckpointStore(tmp_path, keep=2), 1)
    DAMAGE["no shard"](store.path(1))
    with pytest.raises(ValueError, match="Every checkpoint"):
        store.newest_intact(dist.group.WORLD, print)
    assert store.steps() == [1]


@on_ranks(1)
def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    save(store := CheckpointStore(tmp_path, keep=2), 1, 2)
    (store.path(2) / "checkpoint.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2"):
        store.newest_intact(dist.group.WORLD, print)
    assert store.steps() == [2, 1]


@on_ranks(1)
def test_an_error_in_reading_is_not_damage(tmp_path):
    save(store := CheckpointStore(tmp_path, keep=2), 1, 2)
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
