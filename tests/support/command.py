"""Run `longshard train` as a user would."""

import io
import json
import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import datasets
import torch.distributed as dist

from longshard.cli import app
from tests.support.ranks import on_first_rank, on_ranks

os.environ["OMP_NUM_THREADS"] = "1"  # as in forked ranks, so that runs of both kinds agree bit for bit
LONGSHARD = str(Path(sys.executable).with_name("longshard"))


def torchrun(ranks):
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def command_line(output, **flags):
    words = ["train", "--output", str(output)]
    for name, value in flags.items():
        flag = name.replace("_", "-")
        for each in value if isinstance(value, list) else [value]:
            words += [f"--{flag}"] if each is True else [f"--no-{flag}"] if each is False else [f"--{flag}", str(each)]
    return words


def train(output, launcher=(), **flags):
    """Returns what the command printed."""
    words = [*launcher, LONGSHARD, *command_line(output, **flags)]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    assert done.returncode == 0, done.stdout
    return done.stdout


def train_on_these_ranks(output, **flags):
    """Inside `@on_ranks`, as under torchrun. Returns what this rank printed."""
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    datasets.config.HF_DATASETS_CACHE = output.parent / "datasets"
    with mock.patch.object(dist, "destroy_process_group"), redirect_stdout(io.StringIO()) as printed:
        assert not app(command_line(output, **flags), standalone_mode=False)
    dist.barrier()
    return printed.getvalue()


def train_forked(output, ranks=1, **flags):
    """As `train`, for a test that is not about the launch: forked ranks need no seconds of imports."""
    with tempfile.NamedTemporaryFile("r") as log:
        _train_forked(ranks=ranks, output=output, flags=flags, log=Path(log.name))
        return log.read()


@on_ranks()
def _train_forked(ranks, output, flags, log):
    on_first_rank(log.write_text, train_on_these_ranks(output, **flags))


def read_metrics(output, *names):
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return [line[name] for line in lines for name in names]


def logged(output):
    return (output / "metrics.jsonl").read_text().count("\n") if (output / "metrics.jsonl").exists() else 0
