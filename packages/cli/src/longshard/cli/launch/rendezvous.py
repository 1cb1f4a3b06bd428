"""The rendezvous of the ranks that torchrun has started."""

import secrets
import time
from datetime import timedelta

from torch.distributed import DistError, PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from longshard.dtensor import UserError


def fresh_store(timeout: timedelta) -> Store:
    """Return a part of torchrun's store that no earlier attempt has written to. Every rank calls this.

    When torchrun restarts the ranks, its store still holds their old addresses. Its count of restarts cannot serve as a
    prefix, because that differs between machines. So each rank asks under a random name, and rank 0 answers them all
    with one random prefix.

    Raises:
        UserError: If not all ranks arrive within `timeout`.
    """
    try:
        whole, rank, size = next(rendezvous("env://", timeout=timeout))
        store = PrefixStore("longshard", whole)
        return PrefixStore(_ask(store, rank) if rank else _answer(store, size, timeout), store)
    except DistError as error:
        raise UserError(f"Not all ranks have started within --timeout. {error}") from error


def _ask(store: Store, rank: int) -> str:
    store.set(f"question/{rank}", name := secrets.token_hex(8))
    prefix = store.get(f"answer/{name}").decode()
    store.add(f"answered/{prefix}", 1)
    return prefix


def _answer(store: Store, size: int, timeout: timedelta) -> str:
    prefix, deadline = secrets.token_hex(8), time.monotonic() + timeout.total_seconds()
    while (answered := store.add(f"answered/{prefix}", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise DistError(f"{answered + 1} of {size} have arrived.")
        # Some of the questions may still be those of an earlier attempt.
        names = store.multi_get([f"question/{rank}" for rank in range(1, size)])
        store.multi_set([f"answer/{name.decode()}" for name in names], [prefix] * len(names))  # type: ignore[attr-defined]
        time.sleep(0.05)
    return prefix
