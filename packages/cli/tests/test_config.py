"""`--config`, and the file that each run stores to repeat itself."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import yaml
from typer.testing import CliRunner

from longshard.cli import app
from longshard.cli.train.stored_config import store_config
from tests.support.command import Command, read_metrics


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    folder = tmp_path / "work [1]"  # as a glob, this name would not match itself
    folder.mkdir()
    monkeypatch.chdir(folder)
    for name in ("a.txt", "b.txt"):
        Path(name).write_text(f"This is {name}. " * 20)


def options_of(*words):
    """Return the options that a command line hands to the launcher."""
    with mock.patch("longshard.cli.launch.start.launch", return_value=0) as launch:
        result = CliRunner().invoke(app, [*map(str, words)])
    assert result.exit_code == 0, result.output or result.exception
    return launch.call_args.args[0].options


def train_options(content, *words):
    Path("run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return options_of("train", "--config", "run.yaml", *words)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("seq-len: 64\nbase_steps: 2\n--stage: frozen", "--seq-len 64 --base-steps 2 --stage frozen"),
        ("lr: 1e-5\nclip: 2\nseed: 010", "--lr 1e-5 --clip 2 --seed 010"),
        ("text-column: no", "--text-column no"),
        ("text-column: 1.10", "--text-column 1.10"),
        ("text-column: 'null'", "--text-column null"),
        ("data: a.txt", "--data a.txt"),
        ("data: [a.txt, b.txt]\ndata-weights: [3, 1]", "--data a.txt --data b.txt --data-weights 3,1"),
        ("data:\n  - '*.txt'\n  - hf:name::train", "--data *.txt --data hf:name::train"),
        ("profile: [2, 5-7]\ntracker: [tensorboard]", "--profile 2,5-7 --tracker tensorboard"),
        ("offload: true\nrecall: off\nnew_data: yes", "--offload --no-recall --new-data"),
        ("no-recall: true", "--no-recall"),
        ("lr:\nsteps: null\neval-data: []", ""),
        ("lr: &rate 0.5\nbase-lr: *rate", "--lr 0.5 --base-lr 0.5"),
        ("", ""),
        ("---\n# nothing yet\n", ""),
        (b"\xef\xbb\xbfsteps: 7\r\ntext-column: body\r\n", "--steps 7 --text-column body"),
        ("text-column: 雪".encode("utf-16"), "--text-column 雪"),
    ],
    ids=repr,
)
def test_a_file_means_what_its_flags_mean(content, flags):
    assert train_options(content, "--output", "run") == options_of("train", "--output", "run", *flags.split())


def test_a_mapping_gives_the_templates_variables():
    options = train_options("output: run\nchat-template-kwargs: {enable_thinking: false, date: 2026-01-02}")
    assert json.loads(options.chat_template_kwargs) == {"enable_thinking": False, "date": "2026-01-02"}


def test_only_jsons_numbers_are_numbers_in_a_mapping():
    options = train_options("output: run\nchat-template-kwargs: {a: [12:30, 010, '1', 'off', 1e-5, 7, True, null]}")
    assert json.loads(options.chat_template_kwargs) == {"a": ["12:30", "010", "1", "off", 1e-5, 7, True, None]}


@pytest.mark.parametrize("config_first", [True, False])
def test_flags_win_even_with_their_default_values(config_first):
    Path("run.yaml").write_text("output: run\nsteps: 7\nseed: 3\noffload: true\ndata: [a.txt, b.txt]")
    config, flags = ["--config", "run.yaml"], ["--steps", "100", "--no-offload", "--data", "b.txt"]
    options = options_of("train", *(config + flags if config_first else flags + config))
    assert (options.steps, options.seed, options.offload, options.data) == (100, 3, False, ["b.txt"])


def test_a_later_file_wins():
    Path("more.yaml").write_text("steps: 9\nlr: null")
    options = train_options("output: run\nsteps: 7\nseed: 3\nlr: 0.1", "--config", "more.yaml")
    assert (options.steps, options.seed, options.lr) == (9, 3, None)


def test_relative_paths_start_at_the_working_directory(tmp_path):
    (tmp_path / "elsewhere.yaml").write_text("output: run\ndata: a.txt")
    options = options_of("train", "--config", tmp_path / "elsewhere.yaml")
    assert (options.output, options.data) == (Path("run"), ["a.txt"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps: 5\nseq_length: 9", "line 2: seq_length is not a flag of longshard train. Did you mean seq-len?"),
        ("learning_rate: 1e-5", "Did you mean lr?"),
        ("max_steps: 5", "Did you mean steps?"),
        ("config: other.yaml", "cannot include another"),
        ("steps: 5\nsteps: 6", "line 2: steps is set a second time"),
        ("seq-len: 5\nseq_len: 6", "line 2: seq_len sets --seq-len a second time"),
        ("recall: true\nno-recall: true", "a second time"),
        ("chat-template-kwargs: {a: 1, a: 2}", "a is set a second time"),
        ("chat-template-kwargs: {thinking: no}", "Write true or false"),
        ("steps: 0", "line 1: steps cannot be 0"),
        ("steps: 2.5", "steps cannot be 2.5"),
        ("steps: true", "steps cannot be true"),
        ("stage: fast", "stage cannot be fast"),
        ("offload: 2", "must be true or false"),
        ("steps: [1, 2]", "steps takes one value"),
        ("data: [{path: a.txt}]", "data takes a value or a list of values"),
        ("data: *.txt", "in quotes"),
        ("model: !include other.yaml", "!include is not supported"),
        ("- steps: 5", "a line for each flag"),
        ("steps 5", "a line for each flag"),
        ("steps: 5\n---\nsteps: 6", "is not valid YAML: line 2"),
        ("steps: 5\n\tseed: 1", "is not valid YAML: line 2"),
        ("data: &loop [*loop]", "is not valid YAML"),
        ("text-column: \udcff", "is not valid YAML"),
    ],
    ids=ascii,
)
def test_a_bad_file_is_refused_with_its_name_and_the_mistake(content, message):
    Path("run.yaml").write_bytes(content.encode(errors="surrogateescape"))
    result = CliRunner().invoke(app, ["train", "--output", "run", "--config", "run.yaml"])
    assert (result.exit_code, "run.yaml" in result.stderr) == (2, True), result.exception
    assert message in result.stderr


def test_the_checks_across_flags_cover_the_file():
    Path("run.yaml").write_text("output: run\nsteps: 3\nbase-steps: 4")
    result = CliRunner().invoke(app, ["train", "--config", "run.yaml"])
    assert (result.exit_code, "--steps counts all steps" in result.stderr) == (1, True)


def test_other_commands_take_a_file():
    Path("plan.yaml").write_text("model: deepseek_v32\nseq_len: 99\ndevices: 1")
    assert "99 tokens a rank" in CliRunner().invoke(app, ["plan", "--config", "plan.yaml"]).stdout


def stored(*words):
    """Store the flags of a command line as a run would, and return its options."""
    options = options_of("train", "--output", "run", *words)
    options.output.mkdir(exist_ok=True)
    store_config(options, say=print)
    return options


@pytest.mark.parametrize(
    "text", ["no", "1e5", "010", "null", "~", "", " a: b # c\n", "雪\x85\u2028", "\udcff"], ids=ascii
)
def test_stored_text_stays_text(text):
    options = stored("--text-column", text, "--lr", "1e-5")
    assert options_of("train", "--config", "run/config.yaml") == replace(options, output=options.output.absolute())
    assert yaml.safe_load(Path("run/config.yaml").read_bytes())["text-column"] == text


def test_stored_paths_are_absolute_and_hub_names_are_not(tmp_path, monkeypatch):
    Path("my/model").mkdir(parents=True)
    Path("my/model/config.json").touch()
    here, data = Path.cwd(), ["../work [1]/a.txt", "b*.txt", "hf:my::train", "hf:org/name"]
    stored("--model", "my/model", "--tokenizer", "org/name", *(f"--data={name}" for name in data))
    monkeypatch.chdir(tmp_path)
    options = options_of("train", "--config", here / "run/config.yaml")
    assert (options.output, options.model, options.tokenizer) == (here / "run", f"{here}/my/model", "org/name")
    assert options.data == [f"{here}/a.txt", f"{tmp_path}/work [[]1]/b*.txt", f"hf:{here}/my::train", "hf:org/name"]


def test_the_file_of_a_moved_run_needs_an_output():
    stored()
    Path("run/run.json").touch()
    Path("run").rename("moved")
    result = CliRunner().invoke(app, ["train", "--config", "moved/config.yaml"])
    assert (result.exit_code, "pass --output moved" in result.stderr) == (1, True)
    assert options_of("train", "--config", "moved/config.yaml", "--output", "new").output == Path("new")


def test_permission_for_new_data_is_not_stored():
    stored("--new-data")
    assert not options_of("train", "--config", "run/config.yaml").new_data


@pytest.mark.parametrize("origin", ["written", "edited", "linked"])
def test_the_users_own_config_is_never_replaced(origin):
    stored()
    file = Path("run/config.yaml")
    if origin == "linked":
        file.symlink_to(file.rename("mine.yaml").absolute())
    else:
        file.write_text((file.read_text() if origin == "edited" else "") + "# my notes\n")
    before = file.read_bytes()
    stored("--config", file, "--steps", "200")
    assert (file.read_bytes(), file.is_symlink()) == (before, origin == "linked")
    assert options_of("train", "--config", "run/config.run-1.yaml").steps == 200


def test_each_earlier_version_of_the_stored_file_is_kept_once():
    for steps in (100, 100, 200, 300):
        stored("--steps", steps)
    kept = {file.name: yaml.safe_load(file.read_bytes())["steps"] for file in Path("run").iterdir()}
    assert kept == {"config.old-1.yaml": 100, "config.old-2.yaml": 200, "config.yaml": 300}


def test_the_stored_file_repeats_a_run_from_another_folder_on_fewer_ranks(tmp_path, monkeypatch):
    def train(*words):
        with Command(["train", *words]) as command:
            code, printed = command.finish()
        assert code == 0, printed

    first = Path("run").absolute()
    first.mkdir()
    (first / "mine.yaml").write_text("data: '*.txt'\nsteps: 2\nseq-len: 20\nranks: 2\nrecall: false\nsave-every: 0")
    train("--output", "run", "--config", "run/mine.yaml")
    monkeypatch.chdir(tmp_path)
    train("--config", first / "config.yaml", "--output", "again", "--ranks", 1)
    names = ("tokens", "lm_loss", "grad_norm")
    assert read_metrics(tmp_path / "again", *names) == pytest.approx(read_metrics(first, *names), rel=1e-4)
