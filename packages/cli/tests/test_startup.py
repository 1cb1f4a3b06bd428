"""What the command does before its work begins: help, early checks, and starting the ranks."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from importlib.metadata import version

import pytest
import torch
import typer
from typer.testing import CliRunner

from longshard.cli import app
from longshard.cli.paths import check_data, check_model, check_tokenizer
from longshard.cli.train.inputs import Inputs
from tests.support.command import read_metrics, train

COMMANDS = typer.main.get_command(app).commands
TRAIN, EVAL = "train --output run", "eval --model org/name --data texts"
MISTAKES = {
    f"{TRAIN} --data texts/trian.jsonl": "No file matches texts/trian.jsonl. Did you mean texts/train.jsonl?",
    f"{TRAIN} --data text/train.jsonl": "Did you mean texts/train.jsonl?",
    f"{TRAIN} --data texts --data texts/*.csv": "No file matches texts/*.csv",
    f"{TRAIN} --data org/name": "hf:NAME",
    f"{TRAIN} --eval-data absent": "--eval-data: No file matches absent",
    f"{TRAIN} --model ./absent": "not a folder with a config.json",
    f"{TRAIN} --model finished": "Its trained model is finished/model",
    f"{TRAIN} --tokenizer /absent": "--tokenizer /absent is not a folder",
    f"{TRAIN} --chat-template absent.jinja": "absent.jinja cannot be read",
    f"{TRAIN} --chat-template {'x' * 300}": "cannot be read",
    f"{TRAIN} --chat-template-kwargs [1]": "must be a JSON object",
    f"{TRAIN} --config absent.yaml": "absent.yaml cannot be read",
    f"{TRAIN} --cp 2 --ranks 3": "does not divide",
    f"{TRAIN} --seq-length 5": "--seq-len",
    f"{TRAIN} --tracker comet": "wandb",
    "train --output texts/train.jsonl/run": "is a file",
    f"{EVAL} --data absent": "No file matches absent",
    f"{EVAL} --model ~/absent/model": "not a folder with a config.json",
    f"{EVAL} --chat-template texts": "cannot be read",
    "export --run absent --output new": "is not a folder",
    "verify --model absent.json": "not a folder with a config.json",
    "plan --model ../absent --seq-len 9 --devices 1": "not a folder with a config.json",
    "convert --model ./absent --output new": "not a folder with a config.json",
    "convert --model org/name --output texts": "is not an empty folder",
}
WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = sys.modules["transformers"] = None  # importing them now fails
from typer.testing import CliRunner
from longshard.cli import app
results = {line: CliRunner().invoke(app, line.split()) for line in sys.argv[1:]}
print(json.dumps({line: [result.exit_code, result.output] for line, result in results.items()}))
"""


@pytest.fixture(scope="module")
def without_torch(tmp_path_factory):
    """The exit code and the output of command lines, in a process that cannot import torch."""
    folder = tmp_path_factory.mktemp("mistakes")
    for file in (folder / "texts/train.jsonl", folder / "finished/model/config.json"):
        file.parent.mkdir(parents=True)
        file.touch()
    lines = [*MISTAKES, "--version", *(f"{name} --help" for name in COMMANDS)]
    return json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, *lines], cwd=folder))


@pytest.mark.parametrize("line", MISTAKES, ids=lambda line: line[:70])
def test_a_mistake_is_refused_without_torch(without_torch, line):
    code, printed = without_torch[line]
    assert code in (1, 2)
    assert MISTAKES[line] in printed


@pytest.mark.parametrize("command", COMMANDS)
def test_help_needs_no_torch(without_torch, command):
    code, printed = without_torch[f"{command} --help"]
    assert (code, "--config FILE" in printed) == (0, True)


def test_the_version_names_longshard_and_its_libraries(without_torch):
    code, printed = without_torch["--version"]
    assert code == 0
    assert re.fullmatch(rf"longshard \d\S+ \(torch {re.escape(version('torch'))}, transformers \d\S+\)\n", printed)


def test_hub_names_and_globs_pass_the_early_checks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Qwen/[raw]").mkdir(parents=True)
    (tmp_path / "Qwen/[raw]/a.txt").touch()
    for name in ("gpt2", "Qwen/Qwen3-0.6B", "01-ai/Yi_1.5"):
        check_model(name)
        check_tokenizer(name, None)
    check_data("--data", ["hf:org/name::train", "Qwen/[raw]/a.txt", "**/*.txt", "Qwen"])


def test_under_torchrun_a_missing_path_is_left_to_the_ranks_that_can_tell_each_other(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("longshard.cli.launch.start.launch", lambda *_, **__: 77)
    assert CliRunner().invoke(app, ["train", "--output", "run", "--data", "absent"]).exit_code == 77


@pytest.mark.parametrize("columns", [40, 60, 80, 200])
@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_the_terminal_and_has_every_flag_under_its_topic(monkeypatch, command, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    printed = CliRunner().invoke(app, [command, "--help"]).stdout
    assert all(len(line) < columns or " " not in line.strip() for line in printed.splitlines())
    blocks = (block.split(":\n", 1) for block in printed.split("\n\n") if ":\n  -" in block)
    sections = {title.replace("\n", " "): rows for title, rows in blocks}
    for flag in COMMANDS[command].params:
        words = sections[flag.rich_help_panel or "Options"].replace(",", " ").split()
        assert {*flag.opts, *flag.secondary_opts} <= set(words)


def use_threads_and_note_each_reading(file):
    torch.set_num_threads(2)
    torch.ones(2**20).exp()  # this starts OpenMP's threads, which a fork does not inherit
    read = Inputs.read

    def noted(*arguments):
        with file.open("a") as notes:
            print(os.getpid(), file=notes)
        return read(*arguments)

    Inputs.read = noted


def test_two_ranks_go_on_with_the_inputs_of_a_launcher_that_has_used_threads(tmp_path, monkeypatch, text):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    flags = {"data": text, "cp": 2, "steps": 1, "seq_len": 20, "recall": False, "save_every": 0}
    train(tmp_path / "run", partial(use_threads_and_note_each_reading, tmp_path / "readers"), **flags)
    assert len((tmp_path / "readers").read_text().split()) == 1


def spoil_the_device():
    """Make this process and its forks fail as they do once CUDA has been initialized before a fork."""

    def refuse(*_, **__):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")

    torch.cpu.set_device = torch.distributed.init_process_group = refuse


@pytest.mark.slow
def test_ranks_that_cannot_use_their_device_after_the_fork_start_a_new_interpreter(tmp_path, text):
    train(tmp_path, spoil_the_device, data=text, cp=2, steps=1, seq_len=20, recall=False, save_every=0)
    assert read_metrics(tmp_path, "step") == [1]
