"""A fault ends the command soon, with its cause, and leaves neither a process nor a bad checkpoint behind."""

import json
import os
import pickle
import signal
import subprocess
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from longshard.cli import app
from longshard.cli.launch.rank import Launcher, Report
from longshard.cli.launch.supervisor import explain, run_ranks
from longshard.cli.options import RankOptions
from longshard.cli.placement import join_mesh
from longshard.cli.train import trainer
from longshard.collectives import open_side_group
from longshard.data import byte_tokenizer
from longshard.train import parallelize
from longshard.train.checkpoints.store import Store
from tests.support import faulty_ranks
from tests.support.command import LONGSHARD, command_line, logged
from tests.support.ranks import on_ranks
from tests.support.stock_models import tiny_model


def mesh_options(timeout, cp=1, replicas=1):
    return RankOptions(cp=cp, ep=1, ranks=None, replicas=replicas, device=None, precision=None, timeout=timeout)


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def listening_addresses(pid):
    """As the kernel writes them."""
    sockets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(str(link.readlink()))
    rows = [line.split() for table in Path(f"/proc/{pid}/net").glob("tcp*") for line in table.read_text().splitlines()]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def start(output, text, **environment):
    words = [LONGSHARD, *command_line(output, data=text, cp=2, seq_len=50, steps=10**6, recall=False, save_every=2)]
    hear = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "preexec_fn": hear}
    return subprocess.Popen(words, env=os.environ | environment, start_new_session=True, **options)


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def test_a_run_listens_on_loopback_and_names_a_killed_rank(tmp_path, text):
    # A cluster's profile sets the interface for its jobs on several machines.
    with start(tmp_path, text, GLOO_SOCKET_IFNAME="eth0") as process:
        try:
            wait_for(process, lambda: logged(tmp_path) >= 3)
            ranks = children(process.pid)
            addresses = set().union(*map(listening_addresses, [process.pid, *ranks]))
            os.kill(ranks[1], signal.SIGKILL)
            printed = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert addresses
    assert addresses <= {"0100007F", "00000000000000000000000001000000"}
    assert (process.returncode, "Error: Rank 1 was killed" in printed, "Traceback" in printed) == (1, True, False)
    assert not any(Path(f"/proc/{rank}").exists() for rank in ranks)


def test_ctrl_c_ends_even_a_rank_that_hangs(tmp_path, text):
    with start(tmp_path, text) as process:
        try:
            wait_for(process, lambda: len(children(process.pid)) == 2)
            ranks = children(process.pid)
            # Until a rank runs its own program, the launcher is held inside `vfork`, and stopping one stops both.
            wait_for(process, lambda: all(len(list(Path(f"/proc/{rank}/task").iterdir())) > 1 for rank in ranks))
            for rank in ranks:
                os.kill(rank, signal.SIGSTOP)
            os.killpg(process.pid, signal.SIGINT)
            printed = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in printed) == (130, False)
    assert not any(Path(f"/proc/{rank}").exists() for rank in ranks)


@pytest.mark.parametrize(
    ("work", "ranks", "timeout", "message"),
    [
        (faulty_ranks.raises, 3, 600, "^Rank 1 failed: ZeroDivisionError: planted\n\nTraceback"),
        (faulty_ranks.stalls, 2, 2, "^Rank 1 stalled: the others waited for --timeout 2 seconds"),
    ],
    ids=["raises", "stalls"],
)
def test_the_rank_at_fault_is_named(monkeypatch, pytestconfig, work, ranks, timeout, message):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    before, began = children(os.getpid()), time.monotonic()
    with pytest.raises(ValueError, match=message):
        run_ranks(mesh_options(timeout), work, ranks)
    assert time.monotonic() - began < 100
    assert children(os.getpid()) == before


def test_what_the_launcher_makes_of_other_ends():
    same = [Report(1, "Bad input.", moment) for moment in (2.0, 1.0)]
    assert explain([1, 1], same, 9) == "Bad input."
    assert explain([-signal.SIGABRT, -signal.SIGSEGV], [None, None], 9).startswith("Rank 1 was killed by signal 11")
    assert explain([-signal.SIGABRT, None], [None, None], 9).endswith("--timeout 9 seconds, rank 1 stalled.")
    assert explain([1, 3], [same[0], None], 9) == "Rank 1 exited with code 3."


@on_ranks(4)
def test_every_process_group_gets_the_timeout(tmp_path):
    options = mesh_options(77, cp=2, replicas=2)
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE="4")
    dist.barrier()
    dist.destroy_process_group()
    mesh = join_mesh(options, Launcher(options, tmp_path))
    parallelize(tiny_model(), mesh)
    groups = [group._get_backend(torch.device("cpu")) for group in dist.distributed_c10d._world.pg_map]
    groups.append(open_side_group(mesh["cp"].get_group()))
    assert len(groups) > 5
    assert {group.options._timeout for group in groups} == {timedelta(seconds=77)}


@pytest.mark.parametrize("where", ["gradient", "update"])
@on_ranks(2)
def test_what_is_not_finite_is_never_saved(tmp_path, text, where):
    """On one rank only, in step 3."""
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE="2")
    clip, calls = trainer.clip_grad_norm_, []

    def spoiling_clip(parameters, limit):
        calls.append(parameters := list(parameters))
        spoiled = parameters[0].grad.to_local()[: (len(calls), dist.get_rank()) == (3, 1)]
        if where == "gradient":
            spoiled.fill_(torch.nan)
        norm = clip(parameters, limit)
        spoiled.fill_(torch.nan)
        return norm

    flags = {"data": text, "cp": 2, "seq_len": 20, "steps": 5, "save_every": 1, "recall": False}
    with (
        mock.patch.object(trainer, "clip_grad_norm_", spoiling_clip),
        mock.patch("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache"),
    ):
        result = CliRunner().invoke(app, command_line(tmp_path / "run", **flags))
    assert (result.exit_code, "finite" in result.stderr) == (1, True), result.output
    assert Store(tmp_path / "run/checkpoints", 3).steps() == [2, 1]
    assert not (tmp_path / "run/model").exists()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@on_ranks(1)
def test_a_model_folders_code_and_pickles_never_run(tmp_path, text):
    folder, sprung = tmp_path / "model", tmp_path / "sprung"
    tiny_model(vocab_size=257).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "custom.py").write_text(f"open({str(sprung)!r}, 'w')\nThing = None")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(sprung)))
    classes = {
        "AutoConfig": "custom.Thing",
        "AutoModelForCausalLM": "custom.Thing",
        "AutoTokenizer": ["custom.Thing"] * 2,
    }
    for file in (folder / "config.json", folder / "tokenizer_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": classes}))
    train = command_line(tmp_path / "run", model=folder, data=text, steps=1, seq_len=20, save_every=0, recall=False)
    with (
        mock.patch("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache"),
        mock.patch.object(dist, "destroy_process_group"),
    ):
        for words in (train, ["verify", "--model", str(folder)]):
            assert CliRunner().invoke(app, words, input="y\n" * 9).exit_code == 0
        (folder / "model.safetensors").unlink()
        assert "Pickled weights are not read" in CliRunner().invoke(app, train).stderr
    assert not sprung.exists()


@pytest.mark.parametrize("option", ["attn_implementation", "experts_implementation"])
def test_a_config_cannot_name_code_on_the_hub(tmp_path, text, option):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v32", option: "./local/kernel"}))
    for words in (command_line(tmp_path / "run", data=text), ["verify"]):
        result = CliRunner().invoke(app, [*words, "--cp", "2", "--model", str(tmp_path)])
        assert (result.exit_code, "may run code from the hub" in result.stderr) == (1, True)
