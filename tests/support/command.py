"""Run `longshard train` as a user would."""

import json
import subprocess
import sys
from pathlib import Path

LONGSHARD = str(Path(sys.executable).with_name("longshard"))


def torchrun(ranks):
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def command_line(output, **flags):
    words = ["train", "--output", str(output)]
    for name, value in flags.items():
        flag = name.replace("_", "-")
        words += [f"--{flag}"] if value is True else [f"--no-{flag}"] if value is False else [f"--{flag}", str(value)]
    return words


def train(output, launcher=(), **flags):
    """Returns what the command printed."""
    words = [*launcher, LONGSHARD, *command_line(output, **flags)]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    assert done.returncode == 0, done.stdout
    return done.stdout


def read_metrics(output, *names):
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return [line[name] for line in lines for name in names]
