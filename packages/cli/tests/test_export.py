"""`longshard export` writes what the run's own export would have, and refuses what it cannot write."""

import json
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from typer.testing import CliRunner

from longshard.cli import app
from longshard.cli.export import run as exporting
from longshard.data import byte_tokenizer
from longshard.storage.tensors import chunking, parallel_writing
from tests.support.command import train_forked, train_on_these_ranks
from tests.support.corpora import write_rows
from tests.support.dense_models import edit_json, save_converted
from tests.support.hf_models import stored_weights, tiny_model
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.released_models import save_release

TEMPLATE = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
LORA = {"lora_rank": 2, "merge": True}
RUNS = {
    "preset": {"ep": 2, "routing_bias_rate": 0.01, "export_dtype": "bf16", "activation_checkpointing": True},
    "llama": {"extend_context": 4096},
    "qwen3_moe": LORA | {"ep": 2, "precision": "bf16", "extend_context": 65536},
    "glm_moe_dsa": LORA | {"lora_alpha": 3, "lora_targets": "o_proj,wk"},
    "hy_v4": {"ep": 2, "export_dtype": "bf16"},
    "axk2": {"cp": 1, "replicas": 2},
    "deepseek_v4": {"ep": 2, "routing_bias_rate": 0.01},
    "deepseek_v4-lora": LORA | {"precision": "bf16", "extend_context": 2**21},
}
"""The flags of runs on two ranks, by their model's type."""


def export(run, output, *flags):
    return CliRunner().invoke(app, ["export", "--run", str(run), "--output", str(output), *map(str, flags)])


def exported(run, output, *flags):
    result = export(run, output, *flags)
    assert result.exit_code == 0, (result.output, result.exception)
    return output


def refusal(run, output, *flags):
    result = export(run, output, *flags)
    assert (result.exit_code, type(result.exception)) == (1, SystemExit), result.output
    return result.stderr


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_same_export(found, expected):
    """The ranks of a run split the weights among more files. All else is the same, byte for byte."""

    def described(folder):
        files = {name: data for name, data in contents(folder).items() if ".safetensors" not in name}
        if data := files.get("adapter_config.json"):  # peft writes its targets in the order of a set
            files["adapter_config.json"] = (config := json.loads(data)) | {
                "target_modules": {*config["target_modules"]}
            }
        return files

    assert described(found) == described(expected)
    for part in (".", "indexer"):
        torch.testing.assert_close(stored_weights(found / part), stored_weights(expected / part), rtol=1e-6, atol=1e-7)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("runs")
    for name in RUNS.keys() - {"preset"}:
        if name.startswith("deepseek_v4"):
            save_release(folder / f"start-{name}")
        elif name in ("llama", "qwen3_moe"):
            save_converted(folder / f"dense-{name}", name, {"vocab_size": 257}).rename(folder / f"start-{name}")
        else:
            tiny_model(name, vocab_size=257).save_pretrained(folder / f"start-{name}")
    _train_all(folder=folder, text=text)
    return folder


@on_ranks(2)
def _train_all(folder, text):
    usual = {"tokenizer": "bytes", "data": text, "seq_len": 24, "cp": 2, "steps": 1, "lr": 0.01, "recall": False}
    for name, flags in RUNS.items():
        model = "preset" if name == "preset" else folder / f"start-{name}"
        train_on_these_ranks(folder / name, model=model, **usual | flags)


@pytest.mark.parametrize("name", RUNS)
def test_the_model_is_the_one_that_the_run_exported(tmp_path, runs, name, monkeypatch):
    monkeypatch.setattr(chunking, "_CHUNK", 500)  # so that reads begin inside shards, and span several
    flags = ["--merge"] if "lora_rank" in RUNS[name] else []
    assert_same_export(exported(runs / name, tmp_path / "out", *flags), runs / name / "model")


@pytest.mark.parametrize("name", [name for name in RUNS if "lora_rank" in RUNS[name]])
def test_the_adapter_is_the_one_that_the_run_exported(tmp_path, runs, name):
    assert_same_export(exported(runs / name, tmp_path / "out"), runs / name / "adapter")


def test_experts_that_were_split_by_rows_are_joined(tmp_path, text):
    """Two experts on three ranks are split by their rows."""
    tiny_model(vocab_size=257, n_routed_experts=2, moe_intermediate_size=12).save_pretrained(tmp_path / "start")
    flags = {"model": tmp_path / "start", "tokenizer": "bytes", "data": text, "seq_len": 24, "recall": False}
    train_forked(tmp_path / "run", ranks=3, cp=3, steps=1, **flags)
    assert_same_export(exported(tmp_path / "run", tmp_path / "out"), tmp_path / "run/model")


def test_the_dtype_can_be_chosen(tmp_path, runs):
    found = stored_weights(exported(runs / "llama", tmp_path / "out", "--dtype", "bf16"))
    expected = {key: tensor.bfloat16() for key, tensor in stored_weights(runs / "llama/model").items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def history(tmp_path_factory, text):
    """`run` took a step on text, and then two on chats with a template. `first` is its export after the first."""
    folder = tmp_path_factory.mktemp("history")
    save_converted(folder, "llama", {"vocab_size": 260, "eos_token_id": 256}).rename(folder / "start")
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>"]})
    tokenizer.save_pretrained(folder / "tokenizer")
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
    write_rows(folder / "chats.jsonl", [{"messages": chat}])
    (folder / "template.jinja").write_text(TEMPLATE)
    _train_history(folder=folder, text=text)
    (folder / "template.jinja").unlink()
    return folder


@on_ranks(1)
def _train_history(folder, text):
    flags = {"model": folder / "start", "tokenizer": folder / "tokenizer", "seq_len": 24, "lr": 0.01, "save_every": 1}
    train_on_these_ranks(folder / "run", data=text, steps=1, **flags)
    on_first_rank(shutil.copytree, folder / "run/model", folder / "first")
    chats = {"data": folder / "chats.jsonl", "chat_template": folder / "template.jinja", "new_data": True}
    train_on_these_ranks(folder / "run", steps=3, **flags, **chats)


@pytest.fixture
def run(tmp_path, history):
    return shutil.copytree(history / "run", tmp_path / "run")


def test_an_earlier_step_has_the_weights_and_the_tokenizer_of_its_time(tmp_path, history):
    assert_same_export(exported(history / "run", tmp_path / "out", "--step", 1), history / "first")


def test_the_latest_step_has_the_template_and_its_stop_token(tmp_path, history):
    output = exported(history / "run", tmp_path / "out")
    assert_same_export(output, history / "run/model")
    assert AutoTokenizer.from_pretrained(output).chat_template == TEMPLATE
    assert json.loads((output / "generation_config.json").read_text())["eos_token_id"] == [256, 257]


def test_the_run_is_only_read(tmp_path, run):
    before = contents(run)
    exported(run, tmp_path / "out")
    assert contents(run) == before


def test_a_checkpoint_that_the_run_deletes_meanwhile_is_still_exported(tmp_path, history, run):
    build = exporting.StoredModel

    def after_deleting(*arguments, **keywords):
        shutil.rmtree(run / "checkpoints")
        return build(*arguments, **keywords)

    with mock.patch.object(exporting, "StoredModel", after_deleting):
        assert_same_export(exported(run, tmp_path / "out", "--step", 1), history / "first")


@pytest.mark.parametrize(("flags", "said"), [([], "checkpoint of step 4."), (["--step", 3], "has just deleted")])
def test_a_checkpoint_that_is_replaced_before_it_is_opened_gives_way_only_by_default(tmp_path, run, flags, said):
    read = exporting.read_model

    def while_the_run_saves(*arguments, **options):
        (run / "checkpoints/step-00000003").rename(run / "checkpoints/step-00000004")
        return read(*arguments, **options)

    with mock.patch.object(exporting, "read_model", while_the_run_saves):
        assert said in export(run, tmp_path / "out", *flags).output


def test_a_missing_step_lists_the_kept_ones(tmp_path, run):
    assert "The steps that have a checkpoint are 1, 2, 3." in refusal(run, tmp_path / "out", "--step", 7)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "checkpoint.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-9])])
def test_a_damaged_checkpoint_is_refused_and_left_as_it_is(tmp_path, run, name, damage):
    damage(run / "checkpoints/step-00000003" / name)
    before, message = contents(run), refusal(run, tmp_path / "out")
    assert f"step-00000003 is damaged. {name} is" in message
    assert "The other steps that have a checkpoint are 1, 2." in message
    assert (contents(run), list(tmp_path.iterdir())) == (before, [run])


@pytest.mark.parametrize("flag", ["model", "tokenizer"])
def test_a_moved_folder_is_asked_for_and_then_taken(tmp_path, history, run, flag):
    record = json.loads((run / "run.json").read_text())
    entry = record if flag == "model" else record["texts"][-1]
    moved, entry[flag] = entry[flag], str(tmp_path / "gone")
    (run / "run.json").write_text(json.dumps(record))
    assert f"Name its new place with --{flag}" in refusal(run, tmp_path / "out")
    assert_same_export(exported(run, tmp_path / "out", f"--{flag}", moved), history / "run/model")


def test_another_model_is_refused(tmp_path, history, run):
    edit_json(shutil.copytree(history / "start", tmp_path / "other") / "config.json", rms_norm_eps=0.1)
    assert "differs, in its config or its weights" in refusal(run, tmp_path / "out", "--model", tmp_path / "other")


def test_a_whole_checkpoint_takes_a_named_model_with_the_same_config_and_other_weights(tmp_path, history):
    other = shutil.copytree(history / "start", tmp_path / "other")
    save_file({key: tensor + 1 for key, tensor in stored_weights(other).items()}, other / "model.safetensors")
    assert_same_export(exported(history / "run", tmp_path / "out", "--model", other), history / "run/model")


def test_a_changed_tokenizer_is_refused(tmp_path, history, run):
    changed = shutil.copytree(history / "tokenizer", tmp_path / "changed")
    edit_json(changed / "tokenizer_config.json", eos_token="<end>")
    (run / "run.json").write_text((run / "run.json").read_text().replace(str(history / "tokenizer"), str(changed)))
    assert "have changed since the run read them" in refusal(run, tmp_path / "out")


def test_merging_notices_a_change_in_any_row_of_the_base_model(tmp_path, runs):
    file = shutil.copytree(runs / "start-glm_moe_dsa", tmp_path / "base") / "model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    weights["lm_head.weight"][-1, -1] += 1
    save_file(weights, file, {"format": "pt"})
    message = refusal(runs / "glm_moe_dsa", tmp_path / "out", "--merge", "--model", tmp_path / "base")
    assert "adapter for another base model" in message


def test_an_output_that_holds_something_is_left_alone(tmp_path, run):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    assert "nothing is overwritten" in refusal(run, tmp_path / "out")
    assert contents(tmp_path / "out") == {"notes.txt": b"mine"}


def test_sigterm_leaves_nothing(tmp_path, run):
    terminate = mock.Mock(side_effect=lambda *_: signal.raise_signal(signal.SIGTERM))
    with mock.patch.object(parallel_writing, "write_index", terminate):
        assert export(run, tmp_path / "out").exit_code == 143
    assert list(tmp_path.iterdir()) == [run]


def test_a_failed_write_leaves_nothing(tmp_path, run):
    with mock.patch.object(parallel_writing, "write_index", side_effect=OSError("No space left on device")):
        assert "No space left" in refusal(run, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [run]


@pytest.mark.parametrize(
    ("given_run", "output", "flags", "message"),
    [
        ("nowhere", "out", "", "is not a folder"),
        (".", "out", "", "has no run.json"),
        ("run/checkpoints/step-00000001", "out", "", "choose the checkpoint with --step"),
        ("run", "run/adapter", "", "where the run itself writes"),
        ("run", "run/run.json/out", "", "cannot be a folder"),
        ("run", "out", "--merge", "needs a run with LoRA"),
        ("run", "out", "--model ./nowhere", "is not a folder"),
        ("run", "out", "--chat-template nowhere", "cannot be read"),
    ],
)
def test_a_wrong_flag_fails_before_torch_is_imported(run, given_run, output, flags, message):
    program = "import sys; sys.modules['torch'] = None; from longshard.cli import app; app()"
    words = [sys.executable, "-c", program, "export", "--run", given_run, "--output", output, *flags.split()]
    done = subprocess.run(words, cwd=run.parent, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:7], message in done.stderr) == (1, "Error: ", True), done.stderr


def test_a_dtype_for_an_adapter_is_refused(tmp_path, runs):
    assert "add --merge" in refusal(runs / "glm_moe_dsa", tmp_path / "out", "--dtype", "bf16")


def test_a_run_of_the_first_release_exports_once_its_model_is_named(tmp_path):
    with tarfile.open(Path(__file__).parent / "stored/format-1.tar.xz") as files:
        files.extractall(tmp_path, filter="data")
    assert "Name that with --model" in refusal(tmp_path / "run", tmp_path / "out")
    found = stored_weights(
        exported(tmp_path / "run", tmp_path / "out", "--model", tmp_path / "start", "--tokenizer", "bytes")
    )
    assert found.keys() == stored_weights(tmp_path / "finished/model").keys()
    expected = {f"model/{key}": torch.empty_like(tensor) for key, tensor in found.items() if ".experts." not in key}
    torch.distributed.checkpoint.load(expected, checkpoint_id=tmp_path / "run/checkpoints/step-00000003", no_dist=True)
    assert all(torch.equal(found[key.removeprefix("model/")], tensor) for key, tensor in expected.items())
