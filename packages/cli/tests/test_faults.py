"""A fault ends the command soon, with its cause, and leaves neither a process nor a bad checkpoint behind."""

import json
import os
import pickle
import re
import signal
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from longshard.cli import app
from longshard.cli.launch.rank import Job, Launcher, Report
from longshard.cli.launch.supervisor import explain, run_ranks
from longshard.cli.placement import join_mesh
from longshard.cli.rank_options import RankOptions
from longshard.cli.train import trainer
from longshard.collectives import open_side_group
from longshard.data import byte_tokenizer
from longshard.storage import CheckpointStore
from longshard.train import parallelize
from tests.support import faulty_ranks
from tests.support.command import Command, command_line, logged
from tests.support.hf_models import tiny_model
from tests.support.ranks import on_ranks


def mesh_options(timeout, cp=1, replicas=1):
    return RankOptions(cp=cp, ep=1, ranks=None, replicas=replicas, device=None, precision=None, timeout=timeout)


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def listening_addresses(pid):
    """Return the addresses that a process listens on, in the hexadecimal form of /proc."""
    sockets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(str(link.readlink()))
    rows = [line.split() for table in Path(f"/proc/{pid}/net").glob("tcp*") for line in table.read_text().splitlines()]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def endless_run(output, text):
    return Command(command_line(output, data=text, cp=2, seq_len=50, steps=10**6, recall=False, save_every=2))


def is_running(pid):
    """A zombie has ended, although no process has collected its exit code yet."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.fixture(scope="module")
def killed_rank(tmp_path_factory, text):
    """A run whose rank 1 was killed: its processes, the addresses that they listened on, and how it ended."""
    output = tmp_path_factory.mktemp("killed")
    # A cluster's profile sets the interface for its jobs on several machines.
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="eth0"), endless_run(output, text) as command:
        command.wait_for(lambda: logged(output) >= 3)
        ranks = children(command.pid)
        addresses = set().union(*map(listening_addresses, [command.pid, *ranks]))
        os.kill(ranks[1], signal.SIGKILL)
        code, printed = command.finish()
    return SimpleNamespace(ranks=ranks, addresses=addresses, code=code, printed=printed)


def test_a_local_run_listens_on_loopback_only(killed_rank):
    assert killed_rank.addresses
    assert killed_rank.addresses <= {"0100007F", "00000000000000000000000001000000"}


def test_a_killed_rank_is_named_without_a_traceback(killed_rank):
    assert killed_rank.code == 1
    assert "Error: Rank 1 was killed" in killed_rank.printed
    assert "Traceback" not in killed_rank.printed


def test_no_rank_outlives_a_killed_one(killed_rank):
    assert not any(map(is_running, killed_rank.ranks))


def test_ctrl_c_ends_even_a_rank_that_hangs(tmp_path, text):
    with endless_run(tmp_path, text) as command:
        command.wait_for(lambda: len(children(command.pid)) == 2)
        ranks = children(command.pid)
        for rank in ranks:
            os.kill(rank, signal.SIGSTOP)
        os.killpg(command.pid, signal.SIGINT)
        code, printed = command.finish()
    assert (code, "Traceback" in printed) == (130, False)
    assert not any(map(is_running, ranks))


def test_the_ranks_exit_when_their_launcher_is_killed(tmp_path, text):
    with endless_run(tmp_path, text) as command:
        command.wait_for(lambda: len(children(command.pid)) == 2)
        command.send_signal(signal.SIGKILL)
        assert command.finish()[0] == -signal.SIGKILL  # it returns only when no rank holds the output open


@pytest.mark.parametrize(
    ("work", "ranks", "timeout", "message"),
    [
        (faulty_ranks.raises, 3, 600, "^Rank 1 failed: ZeroDivisionError: planted\n\nTraceback"),
        (faulty_ranks.stalls, 2, 2, "^Rank 1 stalled: the others waited for --timeout 2 seconds"),
    ],
    ids=["raises", "stalls"],
)
def test_the_rank_at_fault_is_named(monkeypatch, work, ranks, timeout, message):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    before, began = children(os.getpid()), time.monotonic()
    with pytest.raises(ValueError, match=message):
        run_ranks(Job(mesh_options(timeout), None, work), None, ranks)
    assert time.monotonic() - began < 100
    assert children(os.getpid()) == before


@pytest.mark.parametrize(
    ("codes", "reports", "message"),
    [
        ([1, 1], [Report(1, "Bad input.", 2.0), Report(1, "Bad input.", 1.0)], r"Bad input\."),
        ([-signal.SIGABRT, -signal.SIGSEGV], [None, None], "Rank 1 was killed by signal 11.*"),
        ([-signal.SIGABRT, None], [None, None], r".*--timeout 9 seconds, rank 1 stalled\."),
        ([1, 3], [Report(1, "Bad input.", 2.0), None], r"Rank 1 exited with code 3\."),
    ],
    ids=["the same error on all", "a crash beside an abort", "an abort beside a stall", "an exit without a report"],
)
def test_the_cause_is_told_from_its_effects(codes, reports, message):
    assert re.fullmatch(message, explain(codes, reports, timeout=9))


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
    clip, calls = trainer.clip_gradients, []

    def spoiling_clip(model, limit):
        calls.append(parameters := list(model.parameters()))
        spoiled = parameters[0].grad.to_local()[: (len(calls), dist.get_rank()) == (3, 1)]
        if where == "gradient":
            spoiled.fill_(torch.nan)
        norm = clip(model, limit)
        spoiled.fill_(torch.nan)
        return norm

    flags = {"data": text, "cp": 2, "seq_len": 20, "steps": 5, "save_every": 1, "recall": False}
    with (
        mock.patch.object(trainer, "clip_gradients", spoiling_clip),
        mock.patch("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache"),
    ):
        result = CliRunner().invoke(app, command_line(tmp_path / "run", **flags))
    assert (result.exit_code, "finite" in result.stderr) == (1, True), result.output
    assert CheckpointStore(tmp_path / "run/checkpoints", 3).steps() == [2, 1]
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
