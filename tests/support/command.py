"""Run the `longshard` command as a user would."""

import io
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import datasets
import torch.distributed as dist

from longshard.cli import app
from tests.support.ranks import on_first_rank, on_ranks

os.environ["OMP_NUM_THREADS"] = "1"  # as in `@on_ranks`, so that runs of both kinds agree bit for bit
LONGSHARD = str(Path(sys.executable).with_name("longshard"))
_SECONDS = 300


class Command:
    """The command in a process and a session of its own, with its launcher and its ranks.

    The process is forked from the server of `@on_ranks`, so it does not spend seconds on imports. `prepare` is a
    picklable function that it calls first. On leaving a `with` block, the command is killed if it still runs.
    """

    def __init__(self, words, prepare=None):
        context = multiprocessing.get_context("forkserver")
        self._output, writer = context.Pipe(duplex=False)
        arguments = ([*map(str, words)], prepare, writer, dict(os.environ), Path.cwd())
        self._process = context.Process(target=_run_command, args=arguments)
        self._process.start()
        writer.close()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._output.close()

    def poll(self):
        return self._process.exitcode

    def wait_for(self, condition):
        """Wait until `condition()` is true. The command must not end before that."""
        deadline = time.monotonic() + _SECONDS
        while not condition():
            assert self.poll() is None, self.finish()
            assert time.monotonic() < deadline
            time.sleep(0.002)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def finish(self):
        """Wait until the command and its ranks are gone. Returns its exit code, and all that it printed."""
        printed = b""
        while True:
            assert self._output.poll(_SECONDS), printed.decode()
            if not (more := os.read(self._output.fileno(), 2**16)):
                break
            printed += more
        self._process.join()
        return self.poll(), printed.decode()


def _run_command(words, prepare, output, variables, folder):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    datasets.config.HF_DATASETS_CACHE = Path(variables.get("HF_DATASETS_CACHE", datasets.config.HF_DATASETS_CACHE))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` may have turned it off for the tests
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    if prepare:
        prepare()
    app(words, prog_name="longshard")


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


def train(output, prepare=None, **flags):
    """Run `longshard train` to its end, and return what it printed."""
    with Command(command_line(output, **flags), prepare) as command:
        code, printed = command.finish()
    assert code == 0, printed
    return printed


def train_on_these_ranks(output, **flags):
    """Run `longshard train` inside `@on_ranks`, as under torchrun, and return what this rank printed."""
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    datasets.config.HF_DATASETS_CACHE = output.parent / "datasets"
    with mock.patch.object(dist, "destroy_process_group"), redirect_stdout(io.StringIO()) as printed:
        assert not app(command_line(output, **flags), standalone_mode=False)
    dist.barrier()
    return printed.getvalue()


def train_forked(output, ranks=1, **flags):
    """As `train`, but on ranks that the test has started, as torchrun would have."""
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
