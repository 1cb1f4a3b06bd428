"""Run the manual's commands. A repeated flag takes its last value, which is how the tests make them small."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from typer.testing import CliRunner

from longshard.cli import app
from longshard.data import byte_tokenizer
from tests.support.command import read_metrics
from tests.support.dense_models import save_dense
from tests.support.hf_models import tiny_model
from tests.support.manual import DOCS, PAGES, blocks, run_page, shell_lines
from tests.support.ranks import on_first_rank, on_ranks

ROOT = DOCS.parent
# The pages on the trainers, on serving and on adding a model type have tests of their own.
OTHER_PAGES = [page for page in PAGES if page not in ("trainers", "serving", "add-a-model")]
SMALL = "--cp 2 --seq-len 80 --steps 3 --base-steps 1 --dense-steps 1 --device cpu"
SMALLER = {"train": SMALL, "convert": "--topk 32", "eval": "--seq-len 80 --sequences 2 --device cpu"}
SMALLER["retrieval"] = "--seq-len 600 --device cpu"
ENDINGS = {
    "convert": "The converted model is in",
    "train": "The trained model is in",
    "eval": "perplexity",
    "retrieval": "exact matches",
    "export": "says how to run it",
    "plan": "It fits",
    "verify": "checks match",
}
VARIABLES = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}


def lines_of(program, pages=OTHER_PAGES):
    """The commands that start `program`, in order and without repeats."""
    return list(dict.fromkeys(line for page in pages for line in shell_lines(page) if line.split()[0] == program))


def write_inputs(model, data):
    tiny_model(vocab_size=257).save_pretrained(model)
    byte_tokenizer().save_pretrained(model)
    data.mkdir()
    (data / "counting.txt").write_text(" ".join(map(str, range(200))))


def run_on_ranks(words):
    """Run a `longshard` command on the ranks of this test, as if torchrun had started them."""
    dist.barrier()
    if words[0] in ("convert", "export") and dist.get_rank() > 0:  # they run in one process
        return
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    kind = "retrieval" if "--retrieval" in words else words[0]
    with mock.patch.object(dist, "destroy_process_group"), mock.patch("datasets.config.HF_DATASETS_CACHE", Path.cwd()):
        result = CliRunner().invoke(app, words + SMALLER.get(kind, "").split())
    assert result.exit_code == 0, result.output
    assert dist.get_rank() > 0 or ENDINGS[kind] in result.stdout


def test_every_program_in_the_manual_is_run_here():
    """The tools are not: they install the project, and then run these tests, MkDocs or `longshard train`."""
    programs = {line.split()[0] for page in OTHER_PAGES for line in shell_lines(page)}
    assert programs == {"longshard", "torchrun", "pip", "python", "tools/demo", "tools/docs", "tools/check"}


def prepare_the_tutorial():
    """A folder with the hub model's name is found first, so nothing is downloaded."""
    byte_tokenizer().save_pretrained(save_dense(Path("HuggingFaceTB/SmolLM2-135M"), vocab_size=257))
    (line,) = lines_of("python")
    subprocess.run([sys.executable, ROOT / line.split()[1]], check=True)


@on_ranks(2)
def test_the_tutorial_runs_from_a_dense_model_to_generated_text(tmp_path):
    os.chdir(tmp_path)
    on_first_rank(prepare_the_tutorial)
    for line in lines_of("longshard", ["tutorial"]):
        run_on_ranks(shlex.split(line)[1:])
    if dist.get_rank() == 0:
        page = run_page("tutorial")
        assert [len(axes.lines) for axes in page.figure.axes] == [1, 2]
        assert len(page.tokens) == 540


@pytest.mark.slow
@on_ranks(2)
def test_the_other_pages_longshard_commands_succeed(tmp_path):
    os.chdir(tmp_path)
    on_first_rank(write_inputs, Path("my-model"), Path("my-texts"))
    for line in lines_of("longshard"):
        if line not in shell_lines("tutorial"):
            run_on_ranks(shlex.split(line)[1:])


@pytest.mark.slow
@on_ranks(2)
def test_the_model_types_that_the_manual_adds_pass_its_checks(tmp_path):
    *parts, save_tiny_models, check_export = blocks("python", "add-a-model")
    os.chdir(tmp_path)
    on_first_rank(Path("my_types.py").write_text, "\n".join(parts))
    on_first_rank(exec, save_tiny_models, {})
    sys.path.insert(0, str(tmp_path))
    __import__("my_types")
    for line in shell_lines("add-a-model"):
        run_on_ranks(shlex.split(line.partition("my_types.py")[2]))
    dist.barrier()
    exec(check_export, {})


@pytest.mark.slow
def test_the_launch_on_two_machines(tmp_path):
    """Both launchers run on this machine."""
    write_inputs(tmp_path / "MODEL", tmp_path / "DATA")
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    (line,) = (line for line in lines_of("torchrun") if "--nnodes" in line)
    line = line.replace("HOST:PORT", endpoint).replace(
        "--no-python", "--nproc-per-node 1 --local-addr 127.0.0.1 --no-python"
    )
    variables = os.environ | VARIABLES | {"HF_DATASETS_CACHE": str(tmp_path / "cache")}
    with ExitStack() as stack:
        launchers = []
        for _ in range(2):
            launchers.append(subprocess.Popen(shlex.split(f"{line} {SMALL}"), cwd=tmp_path, env=variables))
            stack.callback(launchers[-1].terminate)
        assert [launcher.wait(300) for launcher in launchers] == [0, 0]
    assert read_metrics(tmp_path / "OUTPUT", "stage") == ["base", "dense", "sparse"]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "packages", folder / "packages", ignore=shutil.ignore_patterns("tests", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    commit = "git -c user.name=test -c user.email= -c commit.gpgsign=false commit --quiet --message All"
    subprocess.run(f"git init --quiet && git add . && {commit}", shell=True, cwd=folder, check=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("line", lines_of("pip"), ids=lambda line: line.split()[2])
def test_the_ways_to_install(clone, line):
    command = line.replace("URL", clone.as_uri()).replace("install", "install --dry-run --quiet --report -", 1)
    printed = subprocess.check_output(["bash", "-c", command], cwd=clone, env=os.environ | VARIABLES, timeout=300)
    ours = [each for each in json.loads(printed)["install"] if each["metadata"]["name"].startswith("longshard")]
    assert ours
    assert all(each["is_direct"] and each["metadata"]["version"].endswith("+src") for each in ours)
