"""Differentiable collectives that overlap with compute, in forward and in backward."""

from .agreement import agree, describe, gather_objects
from .all_to_all import start_all_to_all
from .allocating import all_gather_single, all_to_all_single, reduce_scatter_single
from .differentiable import (
    differentiable_all_gather_concat,
    differentiable_all_to_all_single,
    differentiable_reduce_scatter,
    p2p_exchange,
)
from .exchange import incoming_splits, start_exchange
from .fetch import start_fetch, sum_fetched
from .fetch_plan import FetchPlan
from .gather import start_gather, sum_to_shard
from .hosts import open_side_group
from .pending import Pending
from .torch_private import in_backward
from .waiting import failing_together

__all__ = [
    "FetchPlan",
    "Pending",
    "agree",
    "all_gather_single",
    "all_to_all_single",
    "describe",
    "differentiable_all_gather_concat",
    "differentiable_all_to_all_single",
    "differentiable_reduce_scatter",
    "failing_together",
    "gather_objects",
    "in_backward",
    "incoming_splits",
    "open_side_group",
    "p2p_exchange",
    "reduce_scatter_single",
    "start_all_to_all",
    "start_exchange",
    "start_fetch",
    "start_gather",
    "sum_fetched",
    "sum_to_shard",
]
