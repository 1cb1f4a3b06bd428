"""`longshard train` on a folder in the format of DeepSeek-V4's releases."""

import shutil

import pytest
import torch
import torch.distributed as dist

from tests.support.command import read_metrics, train_on_these_ranks
from tests.support.compare import assert_near
from tests.support.hf_models import stored_weights
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.released_models import save_release

TABLE = "layers.0.ffn.gate.tid2eid"


def train_and_resume(folder, flags, **resumed):
    """Run to the end in `whole`, and from its second step to the end in a folder for each keyword."""
    train_on_these_ranks(folder / "whole", **flags)
    unfinished = shutil.ignore_patterns("*03", "adapter", "model")
    for name, changes in resumed.items():
        on_first_rank(shutil.copytree, folder / "whole", folder / name, ignore=unfinished)
        printed = train_on_these_ranks(folder / name, **flags | changes)
        assert dist.get_rank() or "Resuming after step 2" in printed
    return [stored_weights(folder / name / "model") for name in ("whole", *resumed)]


@pytest.fixture
def flags(tmp_path, text):
    torch.save(save_release(tmp_path / "release"), tmp_path / "values")
    flags = {"model": tmp_path / "release", "tokenizer": "bytes", "data": text, "seq_len": 140, "cp": 2, "ep": 2}
    return flags | {"steps": 3, "recall": False, "save_every": 2, "batch_size": 1, "routing_bias_rate": 0.01}


@on_ranks(2)
def test_a_run_goes_through_its_stages_and_resumes_on_any_mesh(tmp_path, flags):
    flags |= {"base_steps": 1, "dense_steps": 1}
    whole, same, other = train_and_resume(tmp_path, flags, same={}, other={"ep": 1})
    assert read_metrics(tmp_path / "same", "stage") == ["base", "dense", "sparse"]
    torch.testing.assert_close(same, whole, rtol=0, atol=0)
    values = torch.load(tmp_path / "values")
    assert whole.keys() == values.keys()
    unchanged = {key for key in whole if torch.equal(whole[key], values[key])}
    assert unchanged == {TABLE} | {key for key in values if key.startswith("mtp.")}
    assert torch.equal(other.pop(TABLE), values[TABLE])
    for key, tensor in other.items():
        assert_near(tensor, whole[key], 1e-3, key)


@on_ranks(1)
def test_a_run_with_lora_in_bf16_resumes(tmp_path, flags):
    flags |= {"lora_rank": 2, "merge": True, "precision": "bf16", "cp": 1, "ep": 1, "routing_bias_rate": 0}
    whole, same = train_and_resume(tmp_path, flags, same={})
    torch.testing.assert_close(same, whole, rtol=0, atol=0)
    values, adapted = torch.load(tmp_path / "values"), "layers.1.attn.indexer.wq_b.weight"
    assert torch.equal(whole[TABLE], values[TABLE])
    assert not torch.equal(whole[adapted], values[adapted])
