from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from longshard.collectives import gather_objects
from longshard.collectives.agreement import gather_on_first
from longshard.collectives.hosts import _bruck
from longshard.collectives.torch_private import lazy_gloo_group
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("ranks", [3, 6])
@on_ranks()
def test_two_threads_gather_values_of_unlike_sizes_at_once(ranks):
    def gather(channel):
        for turn in range(20):
            values = [(channel, turn, "x" * 500 * rank) for rank in range(ranks)]
            assert gather_objects(dist.group.WORLD, values[dist.get_rank()], channel) == values

    gather(0)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(gather, range(2)))


@pytest.mark.parametrize("ranks", [3, 6])
@on_ranks()
def test_gather_on_first_gives_the_other_ranks_nothing(ranks):
    values = ["x" * 500 * rank for rank in range(ranks)]
    assert gather_on_first(dist.group.WORLD, values[dist.get_rank()]) == ([] if dist.get_rank() else values)


@on_ranks(1)
def test_a_rank_connects_to_few_of_the_others():
    """The ranks are threads. Every pair's connection would be 992 descriptors."""
    ranks, store, descriptors = 32, dist.HashStore(), Path("/proc/self/fd")
    groups = [lazy_gloo_group(store, rank, ranks, timedelta(seconds=60)) for rank in range(ranks)]
    before = len(list(descriptors.iterdir()))
    with ThreadPoolExecutor(ranks) as pool:
        found = list(pool.map(lambda group: _bruck(group, bytes([group.rank()]), [1] * ranks, 0), groups))
    assert found == [[bytes([rank]) for rank in range(ranks)]] * ranks
    assert len(list(descriptors.iterdir())) - before == 9 * ranks
