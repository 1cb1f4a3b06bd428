import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from longshard.collectives.waiting import failing_together, waiting_for_all
from tests.support.ranks import on_ranks

TIMEOUT = 1


def beside_a_ready_rank(work):
    """This thread is the slow rank. Returns how the other has ended."""
    store = dist.HashStore()

    def ready():
        with waiting_for_all(store, 2, TIMEOUT):
            pass

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(ready)
        with waiting_for_all(store, 2, TIMEOUT):
            work(other)
        return other.exception()


def test_ranks_wait_past_the_timeout_while_another_works():
    def work(_):
        for _ in range(25):
            time.sleep(TIMEOUT / 10)

    assert beside_a_ready_rank(work) is None


def test_a_rank_that_does_nothing_has_stalled():
    with pytest.raises(TimeoutError, match="A rank stalled"):
        raise beside_a_ready_rank(lambda other: other.exception(60))


def impatient_group():
    group = dist.new_group(timeout=timedelta(seconds=2 * TIMEOUT))
    dist.barrier()
    return group


@on_ranks(3)
def test_ranks_learn_how_work_has_ended_that_took_longer_than_the_timeout():
    """Rank 0 has no work, rank 1 works, and rank 2 idles as if it waited for rank 1's download."""

    def work():
        if dist.get_rank() == 1:
            for _ in range(30):
                time.sleep(TIMEOUT / 10)
            raise OSError("The disk is full.")
        threading.Event().wait(1.5 * TIMEOUT * dist.get_rank())

    with pytest.raises(ValueError, match="On rank 1: The disk is full"), failing_together(impatient_group()):
        work()


@on_ranks(2)
def test_a_rank_that_hangs_in_its_work_runs_into_the_timeout():
    with pytest.raises(RuntimeError, match="timed out: rank 1 has made no"), failing_together(impatient_group()):
        threading.Event().wait(5 * TIMEOUT * dist.get_rank())
