"""Recall, LoRA and exports of a model that is converted with blocks. The conformance suite has its gradients."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from longshard.dtensor import init_mesh
from longshard.models import from_pretrained
from longshard.train import export_adapter, export_pretrained, indexer_recall, load_pretrained, shard_batch
from tests.support.compare import assert_near
from tests.support.dense_models import IDS, save_converted
from tests.support.ranks import on_ranks

BATCH = {"input_ids": IDS[:1], "labels": IDS[:1]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_converted(tmp_path_factory.mktemp("blocks"), topk=12, block_size=4)


@on_ranks(1)
def test_recall_is_each_heads_attention_on_the_blocks_of_its_key_head(folder):
    model, starts = load_pretrained(folder, mesh := init_mesh(), stage="dense"), []
    micro = shard_batch(BATCH, mesh)
    model(**micro, observer=lambda _queries, _keys, selection: starts.append(selection.positions()[0]))
    dense = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    attention = torch.cat(dense(IDS[:1], output_attentions=True).attentions).detach().unflatten(1, (2, 2))
    block = torch.arange(30) // 4
    selected = (torch.stack(starts)[..., None] == 4 * block).any(3).transpose(1, 2)[:, :, None]
    peaks = attention.square() * ((block > 0) & (block < block[:, None] - 1))

    recall = indexer_recall(model, micro)
    assert recall.indexer == pytest.approx(float((attention * selected).sum(4)[..., 12:].mean()), rel=1e-4)
    assert recall.distant == pytest.approx(float((peaks * selected).sum() / peaks.sum()), rel=1e-4)


@pytest.mark.parametrize("with_lora", [False, True])
@on_ranks(2)
def test_an_export_generates_as_the_model_was_trained(folder, tmp_path, with_lora):
    lora = peft.LoraConfig(r=2) if with_lora else None
    model = load_pretrained(folder, mesh := init_mesh(cp=2), lora=lora)
    micro = shard_batch(BATCH, mesh)
    (first := model(**micro)).loss.backward()
    indexers = {name: p for name, p in model.named_parameters() if "indexer" in name}
    assert len(indexers) == 8
    assert all(p.grad.full_tensor().any() for p in indexers.values())
    torch.optim.AdamW(model.parameters(), lr=0.03).step()
    expected = model(**micro).lm_loss
    assert abs(expected - first.lm_loss) > 0.01

    if with_lora:
        export_adapter(model, tmp_path / "out")
        loaded = peft.PeftModel.from_pretrained(from_pretrained(folder), tmp_path / "out")
    else:
        export_pretrained(model, tmp_path / "out")
        loaded = from_pretrained(tmp_path / "out")
    assert_near(loaded(**BATCH).loss, expected)
