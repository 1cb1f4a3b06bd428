"""Run `longshard train` as a user would, and read data as it does."""

import json
import subprocess
import sys
from pathlib import Path

from longshard.train.data.corpus import Corpus
from longshard.train.data.sources import find_sources
from longshard.train.models.preset import byte_tokenizer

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


def logged(output):
    return (output / "metrics.jsonl").read_text().count("\n") if (output / "metrics.jsonl").exists() else 0


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def corpus_of(*paths, tokenizer=None):
    return Corpus(find_sources(list(map(str, paths)), paths[0] / "run"), None, tokenizer or byte_tokenizer())


def documents_of(corpus):
    """Each document's token ids and labels."""
    return [tuple(part.tolist() for part in corpus.read(n, 0, length)) for n, length in enumerate(corpus.lengths)]
