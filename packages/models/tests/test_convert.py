import errno
import json
import multiprocessing
import os
import signal
import stat
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from longshard.dtensor import UserError
from longshard.models import (
    GroupedAttention,
    build_on_meta,
    convert,
    from_pretrained,
    grouped_sizes,
    grouped_spec,
    read_config,
    registry,
    spec_of,
)
from longshard.models.attention.indexer import has_added_indexers
from longshard.models.converting import conversion
from longshard.models.files.weight_files import WeightFiles
from tests.support.compare import assert_near
from tests.support.dense_models import IDS, SHAPES, TOPK, edit_json, quantize, save_converted, save_dense

YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        *((model_type, {}) for model_type in SHAPES),
        (
            "deepseek_v3",
            {"rope_scaling": YARN, "rope_theta": 500, "max_position_embeddings": 640, "shard_size": "20KB"},
        ),
        ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "first_k_dense_replace": 0}),
        ("glm4_moe_lite", {"rope_interleave": False, "mlp_layer_types": ["sparse", "dense"], "shard_size": "20KB"}),
    ],
)
@torch.no_grad()
def test_transformers_loads_the_result_and_computes_the_same(tmp_path, model_type, changes):
    sparse = save_converted(tmp_path, model_type, changes, topk=64)
    model, report = AutoModelForCausalLM.from_pretrained(sparse, output_loading_info=True)
    assert not any(report.values())
    assert_near(model(IDS).logits, AutoModelForCausalLM.from_pretrained(tmp_path / "dense")(IDS).logits, 1e-5)
    assert has_added_indexers(read_config(sparse))
    stated = json.loads((sparse / "config.json").read_text())
    assert "rope_parameters" not in stated or stated.keys().isdisjoint({"rope_scaling", "rope_theta"})


@torch.no_grad()
def test_kimi_k2_converts_without_its_remote_code(tmp_path):
    dense = save_dense(tmp_path / "dense", "deepseek_v3", n_group=1)
    expected = AutoModelForCausalLM.from_pretrained(dense)(IDS).logits
    edit_json(dense / "config.json", model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.Config"})
    convert(dense, tmp_path / "sparse")
    assert "auto_map" not in json.loads((tmp_path / "sparse/config.json").read_text())
    assert_near(from_pretrained(tmp_path / "sparse")(IDS).logits, expected, 1e-5)


def test_a_grouped_query_model_keeps_its_files_but_not_other_formats_of_its_weights(tmp_path):
    dense = save_dense(tmp_path / "dense", shard_size="20KB")
    (dense / "additional_chat_templates").mkdir()
    for name in ("LICENSE", "tokenizer.model", "additional_chat_templates/tools.jinja"):
        (dense / name).write_text(name)
    expected = contents(dense)
    for name in ("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"):
        (dense / name).write_text(name)
    convert(dense, tmp_path / "sparse")
    found = contents(tmp_path / "sparse")
    assert found.keys() - expected.keys() == {"indexer/config.json", "indexer/model.safetensors"}
    assert {name: found[name] for name in expected} == expected


def test_the_seed_decides_the_indexers(tmp_path):
    first, again, other = (save_converted(tmp_path / str(n), seed=seed) for n, seed in enumerate([0, 0, 1]))
    assert contents(first) == contents(again) != contents(other)


def test_it_converts_in_a_fork_of_a_process_that_has_used_threads(tmp_path):
    dense, threads = save_dense(tmp_path / "dense", hidden_size=512), torch.get_num_threads()
    torch.set_num_threads(2)
    torch.randn(512, 512) @ torch.randn(512, 512)
    child = multiprocessing.get_context("fork").Process(target=convert, args=(dense, tmp_path / "sparse"))
    child.start()
    torch.set_num_threads(threads)
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("model_type", ["qwen3", "deepseek_v3"])
def test_fp8_weights_stay_as_they_are(tmp_path, model_type):
    source = WeightFiles(quantize(save_dense(tmp_path / "dense", model_type)))
    convert(source.folder, tmp_path / "fp8")
    result = WeightFiles(tmp_path / "fp8")
    for key, entry in source.entries.items():
        assert result.entries[key].dtype == entry.dtype
        assert torch.equal(result.read(key, rows := slice(0, entry.shape[0])), source.read(key, rows))


@pytest.mark.parametrize("model_type", ["qwen3", "deepseek_v3"])
def test_fp8_weights_give_nearly_the_indexers_that_unquantized_ones_give(tmp_path, model_type):
    plain = save_converted(tmp_path, model_type, index_dim=32)
    convert(quantize(tmp_path / "dense"), tmp_path / "fp8", index_dim=32)
    key = "model.layers.0.self_attn.indexer.wk.weight"
    found, expected = (WeightFiles(folder).read(key, slice(0, 32)) for folder in (tmp_path / "fp8", plain))
    # The components' signs are arbitrary, so compare what does not depend on them.
    assert_near(found.T @ found, expected.T @ expected, 0.3)


def test_an_fp8_config_says_that_the_new_indexers_are_not_quantized(tmp_path):
    config = convert(quantize(save_dense(tmp_path / "dense", "deepseek_v3")), tmp_path / "fp8")
    assert "model.layers.1.self_attn.indexer" in config.quantization_config["modules_to_not_convert"]


@torch.no_grad()
def similarity_to_attention(folder):
    """The cosine between the first layer's index logits and its attention logits, after `save_converted(folder)`."""
    model = from_pretrained(folder / "sparse")
    spec, dense = spec_of(model.config), AutoModelForCausalLM.from_pretrained(folder / "dense")
    dense.set_attn_implementation("eager")
    norm = getattr(model.model.layers[0], "input_layernorm", torch.nn.Identity())
    hidden = norm(model.model.embed_tokens(IDS[:1]))
    angles = model.model.rotary_emb(hidden, torch.arange(30)[None])
    steps = spec.attention(model.model.layers[0].self_attn, hidden, angles)
    steps.queries()
    found = torch.einsum("snd,td->nst", steps.index_query()[0][0], steps.index_key()[0, :, 0])
    expected = dense.model.layers[0].self_attn(hidden, position_embeddings=angles, attention_mask=None)[1][0].log()
    found, expected = ((logits - logits.mean(2, keepdim=True)).flatten() for logits in (found, expected))
    return torch.cosine_similarity(found, expected, 0)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {}),
        ("qwen3", {}),
        *((name, {"rope_interleave": pairs}) for name in ("deepseek_v3", "youtu") for pairs in (True, False)),
    ],
)
def test_a_wide_enough_indexer_starts_with_the_logits_of_attention(tmp_path, model_type, changes):
    """It has a head for each of attention's, and room for all of the keys. Norms and noise leave a small error."""
    save_converted(tmp_path, model_type, changes, index_heads=4, index_dim=32)
    assert similarity_to_attention(tmp_path) > 0.9


def register_for_this_test(monkeypatch, model_type, sizes=grouped_sizes):
    monkeypatch.setitem(registry._SPECS, model_type, grouped_spec(model_type, GroupedAttention, sizes))
    monkeypatch.setitem(SHAPES, model_type, SHAPES["qwen2"] | {"pad_token_id": None})


@pytest.mark.parametrize("model_type", ["olmo2", "olmo"], ids=["norms over all heads", "norms without weights"])
def test_an_indexer_imitates_attention_in_a_registered_type_with_other_norms(tmp_path, monkeypatch, model_type):
    register_for_this_test(monkeypatch, model_type)
    save_converted(tmp_path, model_type, index_heads=4, index_dim=32)
    assert similarity_to_attention(tmp_path) > 0.9


def test_under_partial_rope_an_indexer_imitates_the_rotated_channels(tmp_path, monkeypatch):
    register_for_this_test(monkeypatch, "stablelm", lambda config: replace(grouped_sizes(config), rope=4))
    dense = save_dense(tmp_path / "dense", "stablelm", head_dim=8, partial_rotary_factor=0.5)
    weights = load_file(dense / "model.safetensors")
    weights["model.layers.0.self_attn.q_proj.weight"].view(4, 8, -1)[:, 4:] = 0  # only rotated channels count
    save_file(weights, dense / "model.safetensors", {"format": "pt"})
    convert(dense, tmp_path / "sparse", index_heads=4, index_dim=8)
    assert similarity_to_attention(tmp_path) > 0.9


@pytest.mark.parametrize(("heads", "dim"), [(1, 2), (3, 10), (9, 80)])
def test_an_indexer_of_any_size_is_written_whole(tmp_path, heads, dim):
    sparse = save_converted(tmp_path, index_heads=heads, index_dim=dim)
    expected = {name: p.shape for name, p in build_on_meta(read_config(sparse)).named_parameters() if "indexer" in name}
    found = load_file(sparse / "indexer/model.safetensors")
    assert {name: tensor.shape for name, tensor in found.items()} == expected
    assert all(tensor.isfinite().all() for tensor in found.values())


@pytest.mark.parametrize(
    ("model_type", "edits", "sizes", "message"),
    [
        ("deepseek_v3", {"q_lora_rank": None}, {}, "would not convert exactly: it has no query latent"),
        ("deepseek_v3", {"model_type": "deepseek_v2"}, {}, "would not convert exactly: its routers"),
        ("deepseek_v3", {"model_type": "deepseek_v32"}, {}, "has indexers already"),
        ("deepseek_v3", {}, {"index_dim": 4}, "at least qk_rope_head_dim"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}, "rope_interleave": False}, {}, "bf16 release"),
        ("deepseek_v3", {"scoring_func": "softmax"}, {}, "would not convert exactly: it has scoring_func='softmax'"),
        ("llama", {"model_type": "gemma"}, {}, "not 'gemma'"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, {}, "quantized with awq"),
        ("llama", {"num_hidden_layers": 3}, {}, r"Missing .*layers\.2\."),
        ("llama", {"num_hidden_layers": 1}, {}, r"Unexpected .*layers\.1\."),
        ("qwen3_moe", {"moe_intermediate_size": 16}, {}, r"Wrong shape .*experts\.0\."),
        ("qwen3", {"tie_word_embeddings": True}, {}, "tie_word_embeddings"),
        ("qwen3", {"rope_scaling": YARN, "partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ("qwen3", {"index_topk": 8}, {}, "Delete it"),
        ("llama", {"num_key_value_heads": 4}, {}, r"k_proj.weight is \[32, 32\], not \[64, 32\]"),
        ("llama", {}, {"index_dim": 7}, "must be even"),
        ("llama", {}, {"topk": 0}, "topk must be a positive integer"),
    ],
)
def test_a_refusal_gives_the_reason_and_writes_nothing(tmp_path, model_type, edits, sizes, message):
    edit_json(save_dense(tmp_path / "dense", model_type) / "config.json", **edits)
    with pytest.raises(UserError, match=message):
        convert(tmp_path / "dense", tmp_path / "sparse", **sizes)
    assert [path.name for path in tmp_path.iterdir()] == ["dense"]


def test_a_converted_model_is_not_converted_again(tmp_path):
    with pytest.raises(UserError, match="has indexers already"):
        convert(save_converted(tmp_path), tmp_path / "twice")


@pytest.mark.parametrize("output", ["dense", "dense/config.json", "."])
def test_nothing_is_overwritten(tmp_path, output):
    before = contents(save_dense(tmp_path / "dense"))
    with pytest.raises(UserError, match="not an empty folder"):
        convert(tmp_path / "dense", tmp_path / output)
    assert contents(tmp_path / "dense") == before


def test_a_file_that_appears_in_a_new_output_meanwhile_is_kept(tmp_path, monkeypatch):
    def interfere(*_):
        (tmp_path / "sparse").mkdir()
        (tmp_path / "sparse/notes.txt").write_text("mine")

    monkeypatch.setattr(conversion, "write_weights", interfere)
    with pytest.raises(OSError, match="not empty"):
        save_converted(tmp_path)
    assert contents(tmp_path / "sparse") == {"notes.txt": b"mine"}


def test_a_file_that_appears_in_an_existing_output_meanwhile_is_kept(tmp_path, monkeypatch):
    (output := tmp_path / "sparse").mkdir()
    monkeypatch.setattr(conversion, "write_weights", lambda *_: (output / "config.json").write_text("mine"))
    with pytest.raises(UserError, match="has appeared meanwhile"):
        save_converted(tmp_path)
    assert contents(output) == {"config.json": b"mine"}


def test_an_empty_folder_is_written_into(tmp_path, monkeypatch):
    expected = contents(save_converted(tmp_path))
    (output := tmp_path / "private").mkdir(mode=0o700)
    (output / "lost+found").mkdir()  # as on a mount point
    identity = output.stat().st_ino
    monkeypatch.chdir(output)
    convert(tmp_path / "dense", ".", topk=TOPK)
    assert (output.stat().st_ino, stat.S_IMODE(output.stat().st_mode)) == (identity, 0o700)
    assert (contents(Path()), (output / "lost+found").is_dir()) == (expected, True)


def killed_at_move(number, dense, output):
    """Convert in a process that is killed just before its move of this number. Returns whether it came that far."""

    def run():
        moves, move = count(), Path.replace
        Path.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL) if next(moves) == number else move(*paths)
        convert(dense, output, topk=TOPK)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(60)
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode != 0


def test_after_a_kill_at_any_move_the_same_conversion_works(tmp_path):
    expected = contents(save_converted(tmp_path))
    for number in range(len(expected)):
        (output := tmp_path / str(number)).mkdir()
        assert killed_at_move(number, tmp_path / "dense", output)
        assert not (output / "config.json").exists()
        convert(tmp_path / "dense", output, topk=TOPK)
        assert contents(output) == expected


def test_a_file_that_the_user_has_changed_since_a_kill_is_kept(tmp_path):
    (output := tmp_path / "sparse").mkdir()
    assert killed_at_move(1, save_dense(tmp_path / "dense"), output)
    (moved,) = (file for file in output.iterdir() if file.is_file())
    moved.write_text("mine")
    with pytest.raises(UserError, match="not an empty folder"):
        convert(tmp_path / "dense", output)
    assert moved.read_text() == "mine"


def test_the_model_that_a_killed_export_has_moved_aside_is_kept(tmp_path):
    before = contents(aside := save_dense(tmp_path / "sparse/.export.partial/old-0"))
    with pytest.raises(UserError, match="not an empty folder"):
        save_converted(tmp_path)
    assert contents(aside) == before


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_nothing(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(conversion, "grouped_indexer", fail)
    with pytest.raises(type(error)):
        save_converted(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["dense"]


@pytest.fixture
def unfinished_file(tmp_path):
    """A file in the staging folder of a conversion to `tmp_path / "sparse"`."""
    (staging := tmp_path / ".sparse.partial/files").mkdir(parents=True)
    (staging / "half.safetensors").touch()
    return staging / "half.safetensors"


def test_a_running_conversion_is_not_disturbed(tmp_path, unfinished_file):
    with FileLock(tmp_path / ".sparse.partial/lock"), pytest.raises(UserError, match="Another process"):
        save_converted(tmp_path)
    assert unfinished_file.exists()


def test_what_a_killed_conversion_left_is_deleted(tmp_path, unfinished_file):
    assert unfinished_file.name not in contents(save_converted(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dense", "sparse"]
