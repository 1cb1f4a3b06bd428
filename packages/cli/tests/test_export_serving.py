"""`longshard export --serving`, and the manual's page on it."""

import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from longshard.cli import app
from longshard.cli.export import run as exporting
from longshard.cli.export.options import Program
from longshard.data import byte_tokenizer
from longshard.models import from_pretrained
from longshard.models.serving.target import PROGRAMS
from tests.support.command import train_on_these_ranks
from tests.support.compare import assert_near
from tests.support.dense_models import IDS, save_converted
from tests.support.hf_models import stored_weights
from tests.support.manual import run_page, shell_lines
from tests.support.ranks import on_ranks


@pytest.fixture(scope="module")
def runs(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("runs")
    _train(folder=folder, start=save_converted(folder, "llama", {"vocab_size": 257}, topk=8, block_size=4), text=text)
    return folder


@on_ranks(1)
def _train(folder, start, text):
    flags = {"model": start, "tokenizer": "bytes", "data": text, "seq_len": 24, "steps": 1, "lr": 0.01, "recall": False}
    train_on_these_ranks(folder / "blocks", **flags)
    train_on_these_ranks(folder / "lora", lora_rank=2, merge=True, **flags)


def export(*words):
    return CliRunner().invoke(app, ["export", *map(str, words)])


def test_the_command_offers_every_program():
    assert list(Program) == list(PROGRAMS)


@torch.no_grad()
def test_the_manuals_page(tmp_path, runs, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").symlink_to(runs)
    for line in shell_lines("serving"):
        result = export(*shlex.split(line)[2:])
        assert result.exit_code == 0, result.output
    for name in ("transformers", "mlx"):
        assert {weight.dtype for weight in stored_weights(tmp_path / "served" / name).values()} == {torch.bfloat16}
        assert AutoTokenizer.from_pretrained(f"served/{name}")("Text") == byte_tokenizer()("Text")
    assert_near(run_page("serving").model(IDS).logits, from_pretrained(runs / "blocks/model")(IDS).logits)


@torch.no_grad()
def test_an_adapter_is_merged_and_an_existing_folder_gets_only_the_served_files(tmp_path, runs):
    flags = ["--serving", "transformers", "--dtype", "fp32", "--no-check"]
    result = export("--run", runs / "lora", "--output", tmp_path, *flags)
    assert result.exit_code == 0, result.output
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]
    expected = from_pretrained(runs / "lora/model")(IDS).logits
    assert_near(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--run RUN --serving vllm", "blocks of 128"),
        ("--model RUN/model --serving sglang", "It can be exported for transformers or mlx-lm"),
        ("--model RUN/model --serving mlx --step 0", "--step needs --run"),
        ("--model RUN/model", "Name a run with --run"),
        ("--run RUN --no-check", "--no-check needs --serving"),
    ],
)
def test_a_refusal_comes_before_the_checkpoint_is_read(tmp_path, runs, monkeypatch, flags, message):
    monkeypatch.delattr(exporting, "CheckpointReader")
    result = export("--output", tmp_path / "out", *flags.replace("RUN", str(runs / "blocks")).split())
    assert (result.exit_code, type(result.exception)) == (1, SystemExit), result.output
    assert message in result.stderr
    assert not list(tmp_path.iterdir())
