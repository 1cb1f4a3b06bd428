"""Whatever interrupts a run, the same command ends with the weights of an unbroken one."""

import json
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
from tests.support.hf_models import one_process, stored_weights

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


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    texts = ["9 times 9 is 81.", "Nine times nine is eighty-one, and nine times ten is ninety."]
    return write_rows(tmp_path_factory.mktemp("held") / "out.jsonl", [{"text": text} for text in texts])


@pytest.fixture(scope="module")
def killed(tmp_path_factory, flags, held_out):
    """A run that was killed before, inside and after a save. It also evaluates, and writes to TensorBoard."""
    output = tmp_path_factory.mktemp("killed")
    flags = flags | {"eval_data": held_out, "eval_every": 5, "tensorboard": True}
    for moment in (
        lambda: logged(output) >= 1,
        lambda: any(output.glob("checkpoints/.step-*6.partial/*")) or logged(output) >= 8,
        lambda: logged(output) >= 11,
    ):
        assert interrupt(output, flags, moment, signal.SIGKILL)[0] == -signal.SIGKILL
    assert "Resuming after step" in train(output, **flags)
    return output


def evaluations_of(output):
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line for line in lines if "eval_lm_loss" in line}


def test_a_killed_run_ends_as_the_unbroken_one(killed, unbroken):
    assert_same_run(killed, unbroken)


def test_kills_leave_no_partial_checkpoint(killed):
    assert sorted(path.name for path in (killed / "checkpoints").iterdir()) == ["step-00000010", "step-00000012"]


def test_after_kills_tensorboard_shows_each_step_and_evaluation_once(killed):
    board = EventAccumulator(str(killed / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("lm_loss")] == list(range(1, STEPS + 1))
    expected = {step: evaluations_of(killed)[step]["eval_lm_loss"] for step in (5, 10, 12)}
    assert {event.step: event.value for event in board.Scalars("eval_lm_loss")} == pytest.approx(expected)


def test_the_last_evaluation_gives_the_losses_of_transformers_on_the_export(killed, held_out):
    documents = [
        {"input_ids": torch.tensor(ids), "labels": torch.tensor(ids)} for ids, _ in documents_of(corpus_of(held_out))
    ]
    expected = one_process(AutoModelForCausalLM.from_pretrained(killed / "model"), documents, "sparse")
    found = [evaluations_of(killed)[STEPS][name] for name in ("eval_lm_loss", "eval_indexer_loss")]
    assert found == pytest.approx([float(expected.lm_loss), float(expected.indexer_loss)], rel=1e-3)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, flags):
    """A run that got SIGTERM, its exit code, and what it printed."""
    output = tmp_path_factory.mktemp("stopped")
    return output, *interrupt(output, flags | {"save_every": 0}, lambda: logged(output) >= 3, signal.SIGTERM)


def test_sigterm_saves_and_stops_without_an_export(stopped):
    output, code, printed = stopped
    assert code == 143
    assert f"Saved step {logged(output)} and stopped" in printed
    assert not (output / "model").exists()


@pytest.mark.parametrize(
    "mesh",
    [{"cp": 1}, {"ranks": 4, "cp": 4, "ep": 2}, {"ranks": 4, "replicas": 2, "offload": True}],
    ids=["one rank", "cp and ep", "replicas"],
)
def test_another_mesh_resumes_to_the_same_end(tmp_path, flags, unbroken, stopped, mesh):
    output = shutil.copytree(stopped[0], tmp_path / "run")
    assert f"Resuming after step {logged(stopped[0])}" in train_forked(output, **(flags | mesh))
    assert_same_run(output, unbroken, 1e-3)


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
