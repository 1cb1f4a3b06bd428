"""An export is its source, changed only where the model has changed, in a folder that is otherwise left alone."""

import json
import os
import shutil
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from longshard.dtensor import init_mesh
from longshard.fully_shard import local_part
from longshard.storage import model_files
from longshard.storage.tensors import writing
from longshard.train import (
    Checkpoints,
    export_adapter,
    export_pretrained,
    load_pretrained,
    parallelize,
    set_stage,
    update_routing_bias,
)
from tests.support.compare import assert_near, whole
from tests.support.dense_models import IDS, SHAPES, edit_json, save_converted, save_dense
from tests.support.hf_models import stored_weights, tiny_dense_model, tiny_model
from tests.support.ranks import on_first_rank, on_ranks

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
OLD_KEYS = {"rope_scaling": YARN, "rope_theta": 5000, "max_position_embeddings": 256}
EOS, END, USER, TOOL = 2, 3, 4, 5
TURNS = "{% for m in messages %}{{ m.content }}<end>\n{% endfor %}"
MARKERS = "{% for m in messages %}{{ {'user': '<u>', 'tool': '<o>'}.get(m.role, '') }}{{ m.content }}{% endfor %}"


def read_json(file):
    return json.loads(file.read_text())


def add_tokenizer(folder, **settings):
    """As transformers 4 wrote one."""
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "?": 1}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<eos>", "<end>", "<u>", "<o>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "add_bos_token": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(about | settings))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<eos>"}))
    return AutoTokenizer.from_pretrained(folder)


def contents(folder, *names):
    return {name: (folder / name).read_bytes() for name in names or model_files.exported_files(folder)}


@on_ranks(1)
def test_every_type_keeps_its_config_and_tokenizer_files(tmp_path):
    for model_type in SHAPES:
        source, out = save_converted(tmp_path / model_type, model_type, OLD_KEYS), tmp_path / model_type / "out"
        edit_json(source / "config.json", torch_dtype="bfloat16", architectures=["Given"], for_servers=1)
        tokenizer = add_tokenizer(source)
        tokenizer("a a", truncation=True, max_length=1)
        model = load_pretrained(source, init_mesh())
        export_pretrained(model, out, tokenizer=None if model_type == "qwen3" else tokenizer)
        assert read_json(out / "config.json") == read_json(source / "config.json") | {"torch_dtype": "float32"}
        copied = [
            name for name in model_files.exported_files(source) if "safetensors" not in name and name != "config.json"
        ]
        assert contents(out, *copied) == contents(source, *copied)


@on_ranks(1)
def test_auto_map_comes_along_with_its_code(tmp_path):
    source, out = save_dense(tmp_path / "in", "llama"), tmp_path / "out"
    kept = {"AutoModelForCausalLM": "modeling.Model", "AutoConfig": "owner/name--configuration.Config"}
    edit_json(source / "config.json", auto_map=kept | {"AutoModel": "gone.Model"})
    add_tokenizer(source, auto_map={"AutoTokenizer": ["words.Words", None]})
    code = {"modeling.py": "from .layers import Layer", "layers.py": "raise SystemExit", "words.py": "", "mine.py": ""}
    for name, text in code.items():
        (source / name).write_text(text)
    out.mkdir()
    (out / "old-1.safetensors").write_text("stale")
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "old-1.safetensors"}}))
    export_pretrained(load_pretrained(source, init_mesh(), stage="base"), out, overwrite=True)
    assert read_json(out / "config.json")["auto_map"] == kept
    assert {file.name for file in out.glob("*.py")} == code.keys() - {"mine.py"}
    assert [file.name for file in out.glob("*.safetensors")] == ["model.safetensors"]


@on_ranks(1)
def test_changes_in_memory_reach_the_config_under_the_sources_keys(tmp_path):
    source = save_dense(tmp_path / "in", "qwen3_moe", **OLD_KEYS)
    config = AutoConfig.from_pretrained(source)
    config.rope_parameters["factor"], config.max_position_embeddings = 8.0, 512
    model = AutoModelForCausalLM.from_pretrained(source, config=config)
    model.resize_token_embeddings(70, mean_resizing=False)
    export_pretrained(parallelize(model, init_mesh(), stage="base"), tmp_path / "out", source="")
    written = read_json(tmp_path / "out/config.json")
    assert written.keys() - read_json(source / "config.json").keys() == {"dtype", "architectures"}
    assert (written["rope_scaling"]["factor"], written["max_position_embeddings"]) == (8, 512)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").lm_head.out_features == 70


@on_ranks(1)
def test_a_config_without_a_source_leaves_out_the_layer_types_that_can_be_derived(tmp_path):
    export_pretrained(parallelize(tiny_model(), init_mesh()), tmp_path / "anew")
    assert "layer_types" not in read_json(tmp_path / "anew/config.json")


@on_ranks(1)
def test_changes_in_memory_reach_the_tokenizer_files(tmp_path):
    tokenizer = add_tokenizer(source := save_dense(tmp_path / "in"), chat_template=MARKERS)
    tokenizer.chat_template, tokenizer.pad_token, tokenizer.eos_token = TURNS, "<eos>", "<end>"
    tokenizer.add_special_tokens({"extra_special_tokens": ["<new>"]})
    export_pretrained(load_pretrained(source, init_mesh(), stage="base"), tmp_path / "out", tokenizer=tokenizer)
    exported, written = AutoTokenizer.from_pretrained(tmp_path / "out"), tmp_path / "out/tokenizer_config.json"
    for name in ("chat_template", "pad_token", "eos_token", "all_special_ids", "vocab"):
        assert getattr(exported, name) == getattr(tokenizer, name)
    assert read_json(written).items() >= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TURNS}.items()
    assert read_json(tmp_path / "out/special_tokens_map.json") == {"eos_token": "<end>"}


@on_ranks(1)
def test_generation_stops_where_the_template_ends_an_answer(tmp_path):
    tokenizer, out = add_tokenizer(source := save_dense(tmp_path / "in")), tmp_path / "out"
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": 0, "max_new_tokens": 9}))
    model = load_pretrained(source, init_mesh(), stage="base", lora=LoraConfig(r=2))
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    calls = TURNS.replace("<end>", "{{ m.tool_calls[0].function.name + '<o>' if m.tool_calls else '<end>' }}")
    for template, stops in [
        (TURNS, [0, END]),
        (calls, [0, END, TOOL]),
        (MARKERS, [0, USER, TOOL]),
        (plain, [0, EOS]),
        (None, 0),
    ]:
        tokenizer.chat_template = template
        for export in (export_adapter, export_pretrained):
            export(model, folder := out / export.__name__, tokenizer=tokenizer, overwrite=True)
            settings = GenerationConfig.from_pretrained(folder)
            assert (settings.eos_token_id, settings.max_new_tokens) == (stops, 9)
            assert AutoTokenizer.from_pretrained(folder).chat_template == template


@on_ranks(1)
def test_only_the_models_files_change(tmp_path):
    os.environ["HOME"], out = str(tmp_path), tmp_path / "out"
    model = parallelize(tiny_model("llama"), init_mesh())
    export_pretrained(model, "~/out")
    (out / "link").symlink_to(tmp_path)
    (out / "indexer/notes.txt").write_text("mine")
    (out / "config.json").replace(tmp_path / "shared.json")
    (out / "config.json").symlink_to(tmp_path / "shared.json")
    shared, identity = contents(tmp_path, "shared.json"), out.stat().st_ino
    os.chdir(out)
    with (out / "train.log").open("w") as log:
        export_pretrained(model, ".", dtype=torch.bfloat16, overwrite=True)
        log.write("afterwards")
    assert (out.stat().st_ino, (out / "link").is_symlink(), contents(tmp_path, "shared.json")) == (
        identity,
        True,
        shared,
    )
    assert contents(out, "train.log", "indexer/notes.txt") == {"train.log": b"afterwards", "indexer/notes.txt": b"mine"}
    assert (read_json(out / "config.json")["dtype"], list(out.glob(".*"))) == ("bfloat16", [])


@on_ranks(1)
def test_a_kill_leaves_the_old_model_or_the_new_or_no_config(tmp_path):
    writing._FILE_BYTES = 30_000
    old, new = parallelize(tiny_model("llama"), init_mesh()), tiny_dense_model("llama", initializer_range=0.1)
    export_pretrained(old, tmp_path / "old")
    export_pretrained(parallelize(new, init_mesh(), stage="base"), tmp_path / "new")
    out, moments = shutil.copytree(tmp_path / "old", tmp_path / "out"), []

    def watched(change):
        return lambda *args, **kwargs: moments.append(contents(out)) or change(*args, **kwargs)

    with mock.patch.object(Path, "replace", watched(Path.replace)):
        export_pretrained(new, out, overwrite=True)
    before, after = contents(tmp_path / "old"), contents(tmp_path / "new")
    # Each of the two models also has a card.
    assert (len(moments), moments[0], contents(out)) == (len(before) + len(after) + 2, before, after)
    for files in moments[1:]:
        assert "config.json" not in files
        assert files.items() <= before.items() or files.items() <= after.items()


@on_ranks(1)
def test_a_replacement_that_fails_brings_the_old_model_back(tmp_path):
    model, out, replace = parallelize(tiny_model("llama"), init_mesh()), tmp_path / "out", Path.replace
    export_pretrained(model, out)
    before = contents(out)

    def fail_in(moves):
        numbers = count()

        def move(*paths):
            if next(numbers) in moves:
                raise OSError("The disk is gone.")
            return replace(*paths)

        with mock.patch.object(Path, "replace", move), pytest.raises(ValueError, match="The disk is gone"):
            export_pretrained(model, out, dtype=torch.bfloat16, overwrite=True)

    for number in range(2 * (len(before) + 1)):  # the card moves too
        fail_in([number])
        assert (contents(out), list(out.glob(".*"))) == (before, [])

    fail_in(range(len(before) + 1, 99))  # nothing can move back, as after a kill
    fail_in([0])
    (aside,) = out.glob(".export.partial/old-*")
    assert (contents(out), contents(aside)) == ({}, before)
    with pytest.raises(ValueError, match="not empty"):  # the old model has no other copy
        export_pretrained(model, out)
    export_pretrained(model, out, overwrite=True)
    assert (contents(out), list(out.glob(".*"))) == (before, [])


@on_ranks(1)
def test_a_file_that_is_cut_short_or_gone_is_noticed(tmp_path):
    writing._FILE_BYTES = 30_000
    tokenizer = add_tokenizer(source := save_converted(tmp_path))
    export_pretrained(load_pretrained(source, init_mesh()), out := tmp_path / "out", tokenizer=tokenizer)
    names = model_files.exported_files(out)
    for name, content in contents(out).items():
        (out / name).write_bytes(content[:-9])
        assert not model_files.is_intact(out, []), name
        (out / name).unlink()
        assert not model_files.is_intact(out, names), name
        (out / name).write_bytes(content)
    assert model_files.is_intact(out, names)


@on_ranks(1)
def test_an_adapter_is_refused_once_more_than_it_has_changed(tmp_path):
    def build():
        model = parallelize(tiny_model(), init_mesh(), lora=LoraConfig(r=2))
        return model, Checkpoints(tmp_path / "saved", model, torch.optim.AdamW(model.parameters()))

    (model, checkpoints), (resumed, again), (unfrozen, _) = build(), build(), build()
    update_routing_bias(model, torch.arange(8).view(2, 4))
    checkpoints.save(1)
    again.resume()
    unfrozen.model.norm.requires_grad_()
    set_stage(unfrozen, "frozen")
    for each, changed in [(model, "the routing bias"), (resumed, "the routing bias"), (unfrozen, "model.norm.weight")]:
        with pytest.raises(ValueError, match=f"changed {changed}.*export_pretrained"):
            export_adapter(each, tmp_path / "out")


@on_ranks(1)
def test_a_checkpoint_is_refused_if_base_weights_train_beside_an_adapter(tmp_path):
    model = parallelize(tiny_model(), init_mesh(), lora=LoraConfig(r=2))
    model.model.norm.requires_grad_()
    set_stage(model, "frozen")
    with pytest.raises(ValueError, match="would not be saved"):
        Checkpoints(tmp_path, model, torch.optim.AdamW(model.parameters())).save(1)


@on_ranks(1)
def test_wrapped_layers_export_under_their_own_names(tmp_path):
    lora = LoraConfig(r=2, init_lora_weights=False)
    model = load_pretrained(source := save_dense(tmp_path / "in"), init_mesh(), stage="base", lora=lora)
    export_pretrained(model, tmp_path / "plain")
    layers = model.model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1])
    export_adapter(model, tmp_path / "adapter")
    export_pretrained(model, tmp_path / "wrapped")
    assert contents(tmp_path / "wrapped") == contents(tmp_path / "plain")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), tmp_path / "adapter")
    assert_near(adapted(IDS).logits, AutoModelForCausalLM.from_pretrained(tmp_path / "plain")(IDS).logits, 1e-5)


def save_with_prediction_layer(folder, tied):
    (model := tiny_model(tie_word_embeddings=tied)).save_pretrained(folder)
    layer = {"eh_proj": torch.ones(2, 2), "embed_tokens": model.model.embed_tokens.weight}
    layer |= {"shared_head.head": model.lm_head.weight}
    extra = {f"model.layers.3.{name}.weight": tensor.detach().clone() for name, tensor in layer.items()}
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("tied", [False, True])
@on_ranks(2)
def test_the_prediction_layer_gets_the_trained_embedding_and_head(tmp_path, tied):
    on_first_rank(save_with_prediction_layer, tmp_path / "in", tied)
    model = load_pretrained(tmp_path / "in", init_mesh(cp=2))
    for parameter in model.parameters():
        local_part(parameter).detach().add_(1)
    export_pretrained(model, tmp_path / "out")
    stored = stored_weights(tmp_path / "out")
    assert torch.equal(stored["model.layers.3.embed_tokens.weight"], whole(model.model.embed_tokens.weight))
    assert torch.equal(stored["model.layers.3.shared_head.head.weight"], whole(model.lm_head.weight))
    assert torch.equal(stored["model.layers.3.eh_proj.weight"], torch.ones(2, 2))


@on_ranks(1)
def test_a_config_with_two_counts_of_experts_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", num_experts=16)
    with pytest.raises(ValueError, match="num_experts=16 and n_routed_experts=4"):
        load_pretrained(tmp_path, init_mesh())
