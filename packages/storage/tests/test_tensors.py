"""The writers and the reader against the safetensors library, and digests that users have stored."""

import json
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from longshard.dtensor import UserError
from longshard.storage import Item, TensorFiles, model_files, stacked, write_model_weights, write_together
from longshard.storage.tensors import chunking, writing
from tests.support.ranks import on_ranks

TENSORS = {
    "odd": torch.arange(7.0).bfloat16(),
    "matrix": torch.arange(60.0).view(12, 5),
    "table": torch.arange(18).view(9, 2),
    "experts": torch.arange(48.0).view(2, 6, 4),
}


def item(key, tensor):
    return Item(key, tuple(tensor.shape), tensor.dtype, lambda rows: tensor[rows])


def items():
    plain = [item(key, tensor) for key, tensor in TENSORS.items() if key != "experts"]
    return [*plain, stacked([item("experts", expert) for expert in TENSORS["experts"]])]


def assert_holds(folder, expected):
    index = json.loads((folder / model_files.INDEX).read_text())
    found = {key: load_file(folder / name)[key] for key, name in index["weight_map"].items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())


def test_one_process_writes_in_chunks_beside_copied_files(tmp_path, monkeypatch):
    monkeypatch.setattr(chunking, "_CHUNK", 11)
    monkeypatch.setattr(writing, "_FILE_BYTES", 300)
    save_file(copied := {"copied": torch.ones(3)}, tmp_path / "source")
    write_model_weights(tmp_path, items(), [tmp_path / "source"])
    assert len(list(tmp_path.glob("model-*-of-*"))) == 4
    assert_holds(tmp_path, TENSORS | copied)


@on_ranks(2)
def test_ranks_write_sharded_tensors_and_those_that_any_can_read(tmp_path):
    chunking._CHUNK, halves = 11, {0: range(5), 1: range(5, 12)}
    own, held = torch.zeros(12, 5), list(halves[dist.get_rank()])
    own[held] = TENSORS["matrix"][held]
    written = [replace(item("matrix", own), replicas=[halves]), *(each for each in items() if each.key != "matrix")]
    write_together(dist.group.WORLD, torch.device("cpu"), tmp_path, written, {})
    assert_holds(tmp_path, TENSORS)


def test_a_models_digest_is_the_one_that_runs_have_stored(tmp_path):
    (tmp_path / "indexer").mkdir()
    (tmp_path / "config.json").write_text('{"b": 1, "a": 2}')
    (tmp_path / "indexer/config.json").write_text('{"format": 1}')
    save_file(TENSORS, tmp_path / "model.safetensors")
    save_file({"indexer": torch.ones(2, 2)}, tmp_path / "indexer/model.safetensors")
    assert TensorFiles(tmp_path).digest() == "4284a115c0018f52249ec23e651a8661a6e09f1e312832b6c5fc4c306954fb6d"


@pytest.mark.parametrize("index", ["{", "[]", "{}", '{"weight_map": []}', '{"weight_map": {"key": 1}}'])
def test_a_damaged_index_is_named(tmp_path, index):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / model_files.INDEX).write_text(index)
    assert not model_files.is_intact(tmp_path, [])
    with pytest.raises(UserError, match=r"index\.json is damaged"):
        TensorFiles(tmp_path)
