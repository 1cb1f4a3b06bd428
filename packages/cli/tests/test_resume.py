"""Whatever interrupts a run, the same command ends with the weights of an unbroken one."""

import json
import os
import resource
import shutil
import signal
from functools import partial

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from longshard.cli import app
from tests.support.command import (
    Command,
    command_line,
    logged,
    read_metrics,
    train,
    train_forked,
)
from tests.support.compare import assert_near
from tests.support.corpora import corpus_of, documents_of, write_rows
from tests.support.stock_models import one_process, stored_weights

STEPS = 12


@pytest.fixture(scope="module")
def flags(text):
    stages = {"steps": STEPS, "base_steps": 3, "dense_steps": 4, "save_every": 2, "keep": 2}
    return {"data": text, "seq_len": 100, "batch_size": 2, "cp": 2, "recall": False, **stages}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, flags):
    output = tmp_path_factory.mktemp("unbroken")
    train(output, **flags)
    return output


def assert_same_run(output, unbroken, tolerance=0):
    assert read_metrics(output, "step") == list(range(1, STEPS + 1))
    measured = ("lm_loss", "indexer_loss", "learning_rate", "tokens")
    assert read_metrics(output, *measured) == pytest.approx(read_metrics(unbroken, *measured), rel=tolerance, abs=0)
    found, expected = (stored_weights(folder / "model") for folder in (output, unbroken))
    for key, tensor in expected.items():
        assert_near(found[key], tensor, tolerance, key)


def interrupt(output, flags, moment, number):
    """Send the launcher a signal once `moment()` is true. Returns its exit code, and what it printed."""
    with Command(command_line(output, **flags)) as command:
        command.wait_for(moment)
        command.send_signal(number)
        return command.finish()


def in_process(output, **flags):
    return CliRunner().invoke(app, command_line(output, **flags))


def test_killed_before_inside_and_after_a_save(tmp_path, tmp_path_factory, flags, unbroken):
    """With evaluation and TensorBoard, which the unbroken run had not."""
    texts = ["9 times 9 is 81.", "Nine times nine is eighty-one, and nine times ten is ninety."]
    held_out = write_rows(tmp_path_factory.mktemp("held") / "out.jsonl", [{"text": text} for text in texts])
    flags = flags | {"eval_data": held_out, "eval_every": 5, "tensorboard": True}
    for moment in (
        lambda: logged(tmp_path) >= 1,
        lambda: any(tmp_path.glob("checkpoints/.step-*6.partial/*")) or logged(tmp_path) >= 8,
        lambda: logged(tmp_path) >= 11,
    ):
        assert interrupt(tmp_path, flags, moment, signal.SIGKILL)[0] == -signal.SIGKILL
    assert "Resuming after step" in train(tmp_path, **flags)
    assert_same_run(tmp_path, unbroken)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-00000010", "step-00000012"]  # noqa: PTH208

    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    evaluations = {line["step"]: line["eval_lm_loss"] for line in lines if "eval_lm_loss" in line}
    assert list(evaluations) == [5, 10, 12]
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("lm_loss")] == list(range(1, STEPS + 1))
    assert {event.step: event.value for event in board.Scalars("eval_lm_loss")} == pytest.approx(evaluations)
    documents = [
        {"input_ids": torch.tensor(ids), "labels": torch.tensor(ids)} for ids, _ in documents_of(corpus_of(held_out))
    ]
    expected = one_process(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), documents, "sparse")
    found = (lines[-1]["eval_lm_loss"], lines[-1]["eval_indexer_loss"])
    assert found == pytest.approx((float(expected.lm_loss), float(expected.indexer_loss)), rel=1e-3)


def test_sigterm_saves_and_other_meshes_resume(tmp_path, flags, unbroken):
    first = tmp_path / "first"
    code, printed = interrupt(first, flags | {"save_every": 0}, lambda: logged(first) >= 3, signal.SIGTERM)
    assert code == 143
    assert f"Saved step {logged(first)} and stopped" in printed
    assert not (first / "model").exists()
    meshes = {
        "one": {"cp": 1},
        "four": {"ranks": 4, "cp": 4, "ep": 2},
        "copies": {"ranks": 4, "replicas": 2, "offload": True},
    }
    for name, mesh in meshes.items():
        shutil.copytree(first, tmp_path / name)
        assert f"Resuming after step {logged(first)}" in train_forked(tmp_path / name, **(flags | mesh))
        assert_same_run(tmp_path / name, unbroken, 1e-3)


def unfinished_copy(unbroken, output):
    shutil.copytree(unbroken, output, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model"))
    return sorted((output / "checkpoints").iterdir())


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def test_a_damaged_newest_checkpoint_is_set_aside(tmp_path, flags, unbroken):
    flip_a_bit(unfinished_copy(unbroken, tmp_path)[-1] / "__1_0.distcp")
    printed = train_forked(tmp_path, ranks=2, **flags)
    assert "step-00000012 is damaged. On rank" in printed
    assert "__1_0.distcp is not as it was written" in printed
    assert "Resuming after step 10" in printed
    assert (tmp_path / "checkpoints/damaged-step-00000012-1/__1_0.distcp").exists()
    assert_same_run(tmp_path, unbroken)


def test_a_full_disk_loses_nothing_older(tmp_path, flags, unbroken):
    older, newest = unfinished_copy(unbroken, tmp_path)
    shutil.rmtree(newest)
    before = {file.name: file.read_bytes() for file in older.iterdir()}
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (300_000, 300_000))
    with Command(command_line(tmp_path, **(flags | {"keep": 1})), limit) as command:
        code, printed = command.finish()
    assert code == 1
    assert "checkpoint of step 12 could not be saved (On rank 0: [Errno 27] File too large)" in printed
    assert "model could not be written" in printed
    assert list((tmp_path / "checkpoints").iterdir()) == [older]
    assert {file.name: file.read_bytes() for file in older.iterdir()} == before


def test_a_run_goes_on_in_bf16_with_more_steps(tmp_path, flags, unbroken):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    longer = flags | {"cp": 1, "steps": STEPS + 2, "precision": "bf16", "export_dtype": "bf16"}
    train_forked(tmp_path, **longer)
    assert read_metrics(tmp_path, "step") == list(range(1, STEPS + 3))
    assert stored_weights(tmp_path / "model")["lm_head.weight"].dtype == torch.bfloat16
    assert "This run is finished" in train_forked(tmp_path, **longer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "--seed was 0, now 1"),
        ({"accumulate": 2}, "--batch-size times --accumulate was 2, now 4"),
        ({"steps": 10}, "may only grow"),
        ({"packing": "cut"}, "--packing was whole, now cut"),
        ({"data": __file__}, "--data's tokens was"),
    ],
    ids=["seed", "batch", "steps", "packing", "data"],
)
def test_another_runs_folder_is_refused(flags, unbroken, change, message):
    before = {path: path.stat().st_mtime_ns for path in unbroken.rglob("*")}
    result = in_process(unbroken, **(flags | change))
    assert (result.exit_code, "holds a different run" in result.stderr, message in result.stderr) == (1, True, True)
    assert {path: path.stat().st_mtime_ns for path in unbroken.rglob("*")} == before


def test_the_format_is_recorded(unbroken):
    manifest = json.loads((unbroken / "checkpoints/step-00000012/checkpoint.json").read_text())
    assert (manifest["format"], manifest["progress"]["step"]) == (1, 12)
    assert manifest["progress"]["notes"] == {"stage": "sparse", "sequences": 24, "samples": []}
