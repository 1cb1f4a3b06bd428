"""What fetching only the visible keys saves, and what planning for it costs."""

import random
import time
from contextlib import nullcontext
from typing import Annotated, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import typer

from longshard.collectives import FetchPlan
from longshard.collectives.fetch_maps import FetchMaps
from longshard.dtensor import Assignment, init_mesh
from longshard.train import parallelize, shard_batch

from .link import bytes_sent, own_loopback
from .measure import check, distance, on_ranks
from .step import SHAPE, build_model

# DeepSeek-V3.2's keys in a model with so few parameters that the keys are most of what travels.
_KEYS_DOMINATE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "moe_intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 64,
    "v_head_dim": 16,
    "index_head_dim": 128,
    "index_topk": 32,
}


class _Step(NamedTuple):
    sent: int
    """The bytes that all ranks sent, including the parameters and the packets' headers."""
    held: int
    """The bytes of all layers' fetched keys on this rank."""
    gradient: np.ndarray


def keys(
    tokens: int = 16384, documents: int = 48, ranks: int = 4, inside: Annotated[bool, typer.Option(hidden=True)] = False
) -> None:
    """Compare fetching only the visible keys with gathering all keys. It needs root, unshare and iproute2."""
    own_loopback(inside)
    lengths = random_lengths(tokens, documents)
    everything, visible = (on_ranks(ranks, _step, lengths, gathers_all) for gathers_all in (True, False))
    for what, before, after in (
        ("A step sends", everything[0].sent, visible[0].sent),
        ("The fullest rank's keys take", max(step.held for step in everything), max(step.held for step in visible)),
    ):
        print(f"{what} {after / 2**20:.1f} MiB, and {before / 2**20:.1f} MiB with all keys: {after / before:.3f}")
    check("the gradients differ by", distance(visible[0].gradient, everything[0].gradient), 1e-4)

    print("Planned for 1,048,576 tokens on 64 ranks, 8 a machine. Rows are shares of all keys.")
    torch.set_num_threads(1)
    for count in (1, 4, 32, 1000):
        lengths, began = random_lengths(2**20, count), time.process_time()
        assignment, laid_out = Assignment.balanced(2**20, 64, lengths), time.process_time()
        plan = FetchPlan.visible(assignment)
        maps = FetchMaps(plan, plan.sizes.index(max(plan.sizes)), 8, torch.device("cpu"))
        for name in ("gathered", "by_local_rank") if maps.takes_all_gather else ("by_target", "by_source", "arrived"):
            getattr(maps, name)
        planned, traffic = time.process_time(), plan.traffic(8)
        held, forward, backward = (rows / 2**20 for rows in (max(plan.sizes), *traffic[2:]))
        print(
            f"{count:5} documents: layout {laid_out - began:.3f} s, plan {planned - laid_out:.3f} s, "
            f"{'all-gather' if maps.takes_all_gather else 'all-to-all'}. A rank holds {held:.3f}. "
            f"A machine sends {forward:.3f} forward and {backward:.3f} backward"
        )


def random_lengths(tokens: int, documents: int) -> list[int]:
    """Return the lengths of documents between random cuts, which differ widely."""
    return np.diff([0, *sorted(random.Random(0).sample(range(1, tokens), documents - 1)), tokens]).tolist()


def _everything(assignment: Assignment) -> FetchPlan:
    return FetchPlan(assignment.runs, [[(0, len(assignment.order))]] * len(assignment.sizes))


def _step(lengths: list[int], gathers_all: bool) -> _Step:
    mesh, held = init_mesh(cp=dist.get_world_size(), device_type="cpu"), list[int]()
    model = parallelize(build_model(**_KEYS_DOMINATE), mesh, stage="sparse")
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(SHAPE["vocab_size"], (1, sum(lengths))))
    before = bytes_sent()
    with mock.patch.object(FetchPlan, "visible", _everything) if gathers_all else nullcontext():
        micro = shard_batch(batch | {"cu_seq_lens_q": torch.tensor([0, *lengths]).cumsum(0)}, mesh)
        out = model(**micro, observer=lambda _, fetched, __: held.extend(t.untyped_storage().nbytes() for t in fetched))
        out.loss.backward()
    sent = bytes_sent() - before
    return _Step(sent, sum(held), torch.cat([p.grad.full_tensor().flatten() for p in model.parameters()]).numpy())
