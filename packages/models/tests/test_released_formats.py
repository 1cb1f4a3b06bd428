"""DeepSeek-V4's released folders, the ones that transformers writes, and damaged ones."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from longshard.dtensor import UserError
from longshard.models import build_on_meta, convert, read_config
from longshard.models.exporting import write_config
from longshard.models.files.stored_tensors import check_weights, stored_tensors
from longshard.models.files.weight_files import WeightFiles
from tests.support.hf_models import tiny_model
from tests.support.released_models import FLASH, TINY, released_tensors, save_release

DENSE, EXPERT, TABLE = "layers.1.attn.wq_b", "layers.2.ffn.experts.3.w2", "layers.0.ffn.gate.tid2eid"


def read_state(folder):
    """The state dict that longshard makes of a folder. It is read in slices that cut through the blocks."""
    model, files = build_on_meta(read_config(folder)), WeightFiles(folder)
    check_weights(model, files)
    tensors = model.state_dict(keep_vars=True)
    blanks = {tensor: torch.zeros_like(tensor, device="cpu") for tensor in tensors.values()}
    state = {name: blanks[tensor] for name, tensor in tensors.items()}
    for stored in stored_tensors(model, files.entries):
        target = state[stored.name] if stored.expert is None else state[stored.name][stored.expert, stored.first_row :]
        for first in range(0, stored.shape[0], 23):
            rows = slice(first, min(first + 23, stored.shape[0]))
            target[rows] = files.read(stored.key, rows, stored.expert if stored.fused else None)
    return state


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"expert_dtype": "fp8", "factor_dtype": torch.float32},
        {"factor_dtype": torch.uint8, "quantization_config": FLASH["quantization_config"]},
    ],
    ids=["FP4 experts", "FP8 experts", "factors as bytes, and blocks that the config misstates"],
)
def test_a_release_reads_as_its_bits_define_it_and_as_transformers_does(tmp_path, options):
    values, files = save_release(tmp_path, **options), WeightFiles(tmp_path)
    read = {key: files.read(key, slice(0, entry.shape[0])) for key, entry in files.entries.items()}
    torch.testing.assert_close(read, values, rtol=0, atol=0)
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(read_state(tmp_path), theirs.cpu().state_dict(), rtol=0, atol=0)


def test_the_keys_and_shapes_are_those_of_the_full_release(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FLASH))
    released = list(released_tensors(FLASH))
    assert len(released) + sum(kind in ("fp8", "fp4") for *_, kind in released) == 69_187  # as in its index
    listed = {stored.key: stored.shape for stored in stored_tensors(build_on_meta(read_config(tmp_path)))}
    assert listed == {key: shape for key, shape, _ in released if not key.startswith("mtp.")}


@pytest.mark.parametrize(
    ("model_type", "tied"), [("deepseek_v4", False), ("deepseek_v4", True), ("hy_v4", False), ("axk2", False)]
)
def test_every_folder_that_transformers_writes_is_read(tmp_path, model_type, tied):
    model = tiny_model(model_type, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "new")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    for name in ("new", "fused"):  # a loaded model undoes only the renamings that its own folder needed
        AutoModelForCausalLM.from_pretrained(tmp_path / name).save_pretrained(tmp_path / f"{name} again")
    for name in ("new", "fused", "new again", "fused again"):
        torch.testing.assert_close(read_state(tmp_path / name), model.state_dict(), rtol=0, atol=0)


def edit(key, function):
    return lambda stored: stored.update({key: function(stored[key]).contiguous()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.pop(f"{DENSE}.scale"), f"{DENSE}.scale, and has neither"),
        (lambda stored: stored.pop(f"{EXPERT}.scale"), f"{EXPERT}.scale, and has neither"),
        (lambda stored: stored.update({f"{DENSE}.weight_scale_inv": torch.ones(4, 2)}), "has both"),
        (lambda stored: stored.pop("layers.1.hc_ffn_scale"), "Missing .*layers.1.hc_ffn_scale"),
        (lambda stored: stored.update({"model.norm.weight": torch.ones(64)}), "Unexpected .*model.norm.weight"),
        (edit(f"{DENSE}.scale", lambda factors: factors.T), rf"{DENSE}.scale has the shape \[2, 4\].* be \[4, 2\]"),
        (edit(f"{DENSE}.scale", lambda factors: factors[:2]), rf"{DENSE}.scale has the shape \[2, 2\]"),
        (edit(f"{EXPERT}.scale", torch.flatten), rf"{EXPERT}.scale has the shape \[64\]"),
        (edit(f"{DENSE}.scale", lambda factors: factors.view(torch.uint8).int()), "stored as I32, not as floats"),
        (edit(f"{DENSE}.scale", lambda factors: (factors.float() * torch.nan).to(factors.dtype)), "not finite"),
        (edit(f"{DENSE}.weight", lambda weight: weight.bfloat16()), f"{DENSE}.scale is stored as F8_E8M0"),
        (edit(f"{EXPERT}.weight", lambda weight: weight.view(torch.uint8)), f"{EXPERT}.* is stored as"),
        (edit(f"{EXPERT}.weight", lambda weight: weight.repeat(1, 2)), rf"{EXPERT}.scale has the shape \[64, 1\]"),
        (edit(TABLE, lambda table: table + 1), f"{TABLE} .* lists expert 4, and the model has 4"),
        (edit(TABLE, lambda table: table.bfloat16()), f"{TABLE} .* not as integers"),
    ],
)
def test_damage_is_named(tmp_path, change, message):
    save_release(tmp_path, change)
    with pytest.raises(UserError, match=message):
        read_state(tmp_path)


@pytest.mark.parametrize(
    ("change", "stays_in_older_keys"),
    [
        (lambda rope: rope["compress"].update(factor=32.0), True),
        (lambda rope: rope["main"].update(rope_type="linear", factor=2.0), False),
    ],
)
def test_a_change_of_rope_is_exported_in_the_releases_config(tmp_path, change, stays_in_older_keys):
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    model = build_on_meta(read_config(tmp_path))
    change(model.config.rope_parameters)
    (out := tmp_path / "out").mkdir()
    write_config(model, out, tmp_path, torch.bfloat16, has_prediction_layer=True)
    assert read_config(out).rope_parameters == model.config.rope_parameters
    written = json.loads((out / "config.json").read_text())
    assert written["compress_ratios"] == TINY["compress_ratios"]
    assert ("rope_parameters" not in written) == stays_in_older_keys


@pytest.mark.parametrize("key", ["rope_theta", "compress_rope_theta"])
def test_an_edit_of_rope_that_transformers_would_ignore_is_refused(tmp_path, key):
    (file := tmp_path / "config.json").write_text(json.dumps(TINY | {key: 5e5}))
    read_config(tmp_path).save_pretrained(tmp_path)
    assert 5e5 in [each["rope_theta"] for each in read_config(tmp_path).rope_parameters.values()]
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: 7e5}))
    with pytest.raises(UserError, match=f"{key}=700000.0, which transformers ignores"):
        read_config(tmp_path)


def test_convert_says_that_there_is_nothing_to_add(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FLASH))
    with pytest.raises(UserError, match=r"has indexers already\. Train it as it is"):
        convert(tmp_path, tmp_path / "out")
