"""Under an outer launcher, a fault ends even the ranks that no collective would tell."""

import multiprocessing
import os
import signal
import time
from datetime import timedelta
from functools import partial

import pytest
import torch.distributed as dist

import tests.support.ranks  # noqa: F401  (its fork server starts ranks in milliseconds)
from longshard.cli.errors import one_message
from longshard.cli.launch.rank import Job
from longshard.cli.launch.rendezvous import fresh_store
from longshard.cli.launch.start import launch
from longshard.cli.options import Device
from longshard.cli.placement import join_mesh
from longshard.cli.rank_options import RankOptions
from longshard.dtensor import UserError

RANKS, EACH_MACHINE = 6, 2


def work(fault, culprit, folder, options, _inputs, launcher):
    rank = int(os.environ["RANK"])
    join_mesh(options, launcher)
    if fault == "none":
        dist.barrier()
        # The first works on, as in `verify`, until the others are gone.
        while rank == 0 and not (folder / "gone").exists():
            time.sleep(0.05)
        return 0
    if fault == "stalls":
        group = dist.new_group(timeout=timedelta(seconds=2))
        if rank != culprit:
            dist.barrier(group)
    elif fault == "bad input":
        raise UserError("No file matches \udcff雪.")
    elif rank == culprit:
        if fault == "raises":
            raise ZeroDivisionError("planted" + "!" * 10**5)
        os.kill(os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGINT)
    time.sleep(600)
    return 1


def rank_main(rank, port, fault, culprit, folder):
    place = {"RANK": rank, "LOCAL_RANK": rank % EACH_MACHINE, "WORLD_SIZE": RANKS, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_USE_AGENT_STORE="True")
    os.dup2(os.open(folder / f"machine-{rank // EACH_MACHINE}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    options = RankOptions(cp=1, ep=1, ranks=None, replicas=1, device=Device.CPU, precision=None, timeout=60)
    with one_message():
        launch(Job(options, lambda *_: None, partial(work, fault, culprit, folder)))


@pytest.fixture
def store():
    """A store like the one that torchrun keeps."""
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def run(store, folder, fault, culprit=None):
    """Returns the exit codes, and what each machine printed."""
    start = multiprocessing.get_context("forkserver").Process
    ranks = [start(target=rank_main, args=(rank, store.port, fault, culprit, folder)) for rank in range(RANKS)]
    try:
        for process in ranks:
            process.start()
        for process in ranks[1:]:
            process.join(100)
            assert not process.is_alive()
        (folder / "gone").touch()
        ranks[0].join(100)
        return [process.exitcode for process in ranks], [log.read_text() for log in folder.glob("machine-*")]
    finally:
        for process in ranks:
            process.kill()


@pytest.mark.parametrize(
    ("fault", "culprit", "code", "message"),
    [
        ("killed", 4, -signal.SIGKILL, "Rank 4 was killed"),
        ("killed", 0, -signal.SIGKILL, "Rank 0 was killed"),
        ("raises", 5, 1, "Rank 5 failed: ZeroDivisionError: planted"),
        ("interrupted", 3, 130, "Rank 3 failed: It was interrupted."),
        ("stalls", 2, 1, "A rank stalled"),
        ("bad input", 0, 1, "failed: No file matches \\udcff雪.\n"),
    ],
)
def test_every_rank_ends_and_every_machine_says_why(store, tmp_path, fault, culprit, code, message):
    codes, logs = run(store, tmp_path, fault, culprit)
    assert codes == [code if rank == culprit else 1 for rank in range(RANKS)]
    assert [(log.count(message), log.count("Error: Rank") + log.count("Error: A")) for log in logs] == [(1, 1)] * 3, (
        logs
    )


def test_ranks_may_leave_before_the_others_and_start_again_on_the_same_store(store, tmp_path):
    for attempt in "12":
        (tmp_path / attempt).mkdir()
        assert run(store, tmp_path / attempt, "none") == ([0] * RANKS, [""] * 3)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_stays_alone_gives_up(store, monkeypatch, rank):
    place = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}
    for name, value in (place | {"TORCHELASTIC_USE_AGENT_STORE": True}).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ValueError, match="Not all ranks have started"):
        fresh_store(timedelta(seconds=0.5))
