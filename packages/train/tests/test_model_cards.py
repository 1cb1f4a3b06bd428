"""The card and the licence of an export."""

import os
import re
from unittest import mock

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig

from longshard.dtensor import init_mesh
from longshard.models import read_config
from longshard.models.exporting import model_card, write_model_card
from longshard.storage import model_files
from longshard.train import export_adapter, export_pretrained, load_pretrained, shard_batch, unshard
from tests.support.compare import assert_near
from tests.support.dense_models import IDS, save_converted, save_dense
from tests.support.ranks import on_ranks

CARD = """---
license: other
license_name: "tide: v1\\n---\\nlibrary_name: peft"
base_model: /home/someone/older
model-index: [{name: stale, results: []}]
---
# Tide

It knows the tides.
"""


def with_card(folder):
    (folder / "README.md").write_text(CARD)
    (folder / "LICENSE").write_text("The tide licence")
    return folder


@on_ranks(1)
def test_the_cards_code_loads_what_was_trained(tmp_path):
    mesh, lora = init_mesh(), LoraConfig(r=2, init_lora_weights=False)
    sizes = {"max_position_embeddings": 32, "num_attention_heads": 16, "num_key_value_heads": 16}
    for model_type, context in [("llama", None), ("qwen3", 64), ("youtu", None)]:
        source = save_converted(tmp_path / model_type, model_type, sizes, index_heads=16)
        model = load_pretrained(source, mesh, lora=lora, extend_context=context)
        expected = unshard(model(**(micro := shard_batch({"input_ids": IDS}, mesh))).logits, micro)
        for export in (export_pretrained, export_adapter):
            export(model, out := tmp_path / model_type / export.__name__)
            card = (out / "README.md").read_text()
            assert ("Other programs run this model with dense attention" in card) == (model_type != "youtu")
            assert ("top 6 keys" in card, "rank 2" in card, "YaRN" in card) == (True, True, bool(context))
            code = re.search("```python\n(.*?)```", card, re.DOTALL)[1]
            exec(code.replace("FOLDER", str(out)).replace("BASE", str(source)), names := {})
            with torch.no_grad():
                assert_near(names["model"](IDS).logits, expected, 1e-4)


@on_ranks(1)
def test_the_sources_card_and_licence_are_kept_through_several_exports(tmp_path):
    source = with_card(save_dense(tmp_path / "secret: [a](b) <c>"))
    for name in ("first", "second"):
        export_pretrained(load_pretrained(source, init_mesh(), stage="base"), source := tmp_path / name)
        card = ModelCard.load(source / "README.md")
        expected = {"license": "other", "license_name": "tide: v1\n---\nlibrary_name: peft", "tags": ["longshard"]}
        assert card.data.to_dict() == expected
        assert [card.text.count(each) for each in ("It knows the tides.", "last stage was `base`")] == [1, 1]
        assert not re.search(f"secret|someone|{re.escape(str(tmp_path))}", str(card))
        assert (source / "LICENSE").read_text() == "The tide licence"
    assert "README.md" not in model_files.exported_files(
        source
    )  # or a finished run would miss a card that the user has deleted


@on_ranks(1)
def test_only_an_unedited_card_is_replaced(tmp_path):
    source, out = with_card(save_converted(tmp_path)), tmp_path / "out"
    export_pretrained(load_pretrained(source, init_mesh(), stage="dense"), out)
    export_pretrained(model := load_pretrained(source, init_mesh()), out, overwrite=True)
    card = (out / "README.md").read_text()
    assert "last stage was `sparse`" in card
    assert sorted(file.name for file in out.glob("[A-Z]*")) == ["LICENSE", "README.md"]

    for mine in ("Mine", card.replace("## Loading", "Mine"), f"{card}Mine"):
        for name in ("README.md", "LICENSE"):
            (out / name).write_text(mine)
        export_pretrained(model, out, overwrite=True)
        found = {file.name: file.read_text() for file in out.glob("[A-Z]*")}
        beside = {"README.longshard.md": card, "LICENSE.source": "The tide licence"}
        assert found == {"README.md": mine, "LICENSE": mine} | beside


def card_for(source, folder):
    folder.mkdir(exist_ok=True)
    write_model_card(read_config(source), folder, folder, source)
    return ModelCard.load(folder / "README.md")


@pytest.mark.parametrize("header", [b"", b"---\n: [\n---\n", b"---\n- a\n---\n", b"---\na: 2020-13-45\n---\n", b"\xff"])
def test_a_source_card_with_any_header_is_kept(tmp_path, header):
    (save_dense(tmp_path / "in") / "README.md").write_bytes(header + b"It knows the tides.")
    card = card_for(tmp_path / "in", tmp_path / "out")
    assert (card.data.to_dict(), "It knows the tides." in card.text) == ({"tags": ["longshard"]}, True)


def test_a_pipe_is_neither_read_nor_replaced(tmp_path):
    os.mkfifo(save_dense(tmp_path) / "README.md")
    write_model_card(read_config(tmp_path), tmp_path, tmp_path, tmp_path)
    assert ((tmp_path / "README.md").is_fifo(), (tmp_path / "README.longshard.md").is_file()) == (True, True)


def test_a_hub_models_card_is_fetched_at_its_commit_and_names_it(tmp_path):
    snapshot = save_dense(tmp_path / "models--org--tide/snapshots" / ("a" * 40))
    with mock.patch.object(model_card, "snapshot_download", side_effect=lambda *_, **__: with_card(snapshot)) as fetch:
        card = card_for(snapshot, tmp_path / "out")
    assert (fetch.call_args.args, fetch.call_args.kwargs["revision"]) == (("org/tide",), "a" * 40)
    assert (card.data.base_model, card.data.license) == ("org/tide", "other")
