"""What crosses the network, and how much of the wait for it compute hides. It runs in its own network namespace."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import typer
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longshard.collectives import pending, start_gather
from longshard.dtensor import SequenceLayout, init_mesh
from longshard.models import spec_of
from longshard.train import parallelize, shard_batch
from longshard.train.parallel.experts import replace_experts

from .measure import check, distance, on_ranks
from .step import SHAPE, build_model
from .styled import styled_layer

Step = Callable[[], Tensor]
EXPERTS = {"first_k_dense_replace": 0, "n_routed_experts": 16, "num_experts_per_tok": 8}


def link(
    tokens: int = 8192,
    mbit: int = 200,
    keys: bool = True,
    experts: bool = True,
    overlap: bool = True,
    inside: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Measure the bytes sent, and the overlap on a slow link. It needs root, unshare and iproute2."""
    own_loopback(inside)
    for ranks in (2, 4) if keys else ():
        forward, backward = on_ranks(ranks, _bytes_over_minimum)[0]
        print(f"{ranks} ranks: a gather sends {forward:.3f}x the minimum, and its gradient exchange {backward:.3f}x")
    if experts:
        _report_experts_bytes(tokens)
    if not overlap:
        return
    subprocess.run(["ip", "link", "set", "lo", "mtu", "1500"], check=True)
    subprocess.run(f"tc qdisc add dev lo root tbf rate {mbit}mbit burst 64kb latency 200ms".split(), check=True)
    if keys:
        _report_keys_overlap(tokens)
    if experts:
        _report_experts_overlap(tokens)


def _report_keys_overlap(tokens: int) -> None:
    for name, build in (("styles", styled_layer), ("parallelize", _model)):
        (sync, expected), (overlapped, found) = (on_ranks(2, _time, build, tokens, each)[0] for each in (False, True))
        for direction, plain, ours in zip(("forward", "backward"), sync, overlapped, strict=True):
            share = (plain.waiting - ours.waiting) / min(plain.waiting, ours.computing)
            print(
                f"{name} {direction}: {plain.seconds:.2f} s sync, {ours.seconds:.2f} s async. Of a transfer of "
                f"{plain.waiting:.2f} s, {ours.computing:.2f} s of compute leave {ours.waiting:.2f} s: "
                f"{share:.0%} hidden"
            )
        check("the gradients differ by", distance(found, expected), 1e-5)


def _report_experts_bytes(tokens: int) -> None:
    (others, expected), (total, found) = (on_ranks(2, _bytes_of_a_step, tokens, ep)[0] for ep in (1, 2))
    hidden_states = 2 * SHAPE["num_hidden_layers"] * tokens * SHAPE["hidden_size"] * 4  # of both ranks, in fp32
    # Half of a token's experts are on the other rank. Forward, recomputation and backward each go there and back.
    naive = 6 * EXPERTS["num_experts_per_tok"] / 2
    print(
        f"A checkpointed step with 8 of 16 experts a token, 2 MoE layers and {tokens:,} tokens a rank sends "
        f"{total / 2**20:.1f} MiB with ep=2, parameters included, and {others / 2**20:.1f} MiB with ep=1. "
        f"That is {total / hidden_states:.2f} hidden states a token and layer, or {total / hidden_states / naive:.3f} "
        f"of the {naive:.0f} that six transfers with a row for each expert would send"
    )
    check("the gradients differ by", distance(found, expected), 1e-4)


def _report_experts_overlap(tokens: int) -> None:
    for name, checkpointed in (("experts", False), ("checkpointed experts", True)):
        build = partial(_moe_block, checkpointed=checkpointed)
        (sync, expected), (overlapped, found) = (on_ranks(2, _time, build, tokens, each)[0] for each in (False, True))
        for direction, plain, ours in zip(("forward", "backward"), sync, overlapped, strict=True):
            computing = plain.seconds - plain.waiting
            print(
                f"{name} {direction}: a transfer of {plain.waiting:.2f} s and {computing:.2f} s of compute take "
                f"{ours.seconds:.2f} s together: {(plain.seconds - ours.seconds) / min(plain.waiting, computing):.0%} "
                "of the lesser hidden"
            )
        check("the gradients differ by", distance(found, expected), 1e-5)


def own_loopback(inside: bool) -> None:
    """Start this command again in a network namespace, where nothing else sends and the link may be slowed."""
    if not inside:
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-m", __package__, *sys.argv[1:], "--inside"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def bytes_sent() -> int:
    """Return the bytes that all ranks have sent so far, including their packets' headers."""
    dist.barrier()
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    dist.barrier()
    return int(line.split()[9])


def _bytes_over_minimum() -> tuple[float, float]:
    ranks, length = dist.get_world_size(), 32771
    layout = SequenceLayout.balanced(length, init_mesh(cp=ranks, device_type="cpu")["cp"], [20000, length - 20000])
    shards = [layout.shard(torch.ones(1, length, width).bfloat16(), 1).requires_grad_() for width in (512, 64)]
    before, gathered = bytes_sent(), start_gather(shards, layout).wait()
    between = bytes_sent()
    sum(whole.sum() for whole in gathered).backward()
    assert all((shard.grad == ranks).all() for shard in shards)
    minimum = (ranks - 1) * sum(whole.nbytes for whole in gathered)
    return (between - before) / minimum, (bytes_sent() - between) / minimum


def _bytes_of_a_step(tokens: int, ep: int) -> tuple[int, np.ndarray]:
    """Return the bytes sent and the gradients. Each rank has documents of its own, so no keys travel."""
    mesh, model = init_mesh(device_type="cpu"), build_model(**EXPERTS)
    parallelize(model, mesh, ep=ep, activation_checkpointing=True)
    input_ids = torch.randint(256, (2, tokens // 128, 128))[dist.get_rank()]
    micro = shard_batch({"input_ids": input_ids, "labels": input_ids}, mesh)
    before = bytes_sent()
    model(**micro).loss.backward()
    return bytes_sent() - before, _gradients(model)


def _moe_block(tokens: int, overlapped: bool, checkpointed: bool) -> tuple[torch.nn.Module, Step]:
    """Build one MoE block without FSDP, with experts so wide that compute and transfer take about equally long."""
    _TimedWork.synchronous = not overlapped
    model = build_model(**EXPERTS, num_hidden_layers=1, moe_intermediate_size=1024)
    replace_experts(model, spec_of(model.config), "cpu", init_mesh(cp=2, device_type="cpu")["cp"])
    block, hidden = model.model.layers[0].mlp, torch.randn(2, 1, tokens // 2, SHAPE["hidden_size"])[dist.get_rank()]
    run = partial(checkpoint, block, use_reentrant=False) if checkpointed else block
    return block, lambda: run(hidden.requires_grad_()).square().mean()


def _model(tokens: int, overlapped: bool) -> tuple[torch.nn.Module, Step]:
    """Build a parallelized model. It has no synchronous mode, so for that each transfer is awaited at its start."""
    _TimedWork.synchronous = not overlapped
    mesh, input_ids = init_mesh(cp=2, device_type="cpu"), torch.arange(tokens)[None] * 7 % 251
    model, micro = parallelize(build_model(), mesh), shard_batch({"input_ids": input_ids, "labels": input_ids}, mesh)
    return model, lambda: model(**micro).loss


class _Phase(NamedTuple):
    seconds: float
    waiting: float
    computing: float
    """The seconds of compute while a transfer was in flight."""


class _TimedWork:
    """A proxy for a transfer's `Work`, which adds up the time spent waiting and the time in flight."""

    synchronous = False
    pending = 0
    since = waiting = in_flight = 0.0

    def __init__(self, work: dist.Work) -> None:
        self._work: dist.Work | None = work
        if not _TimedWork.pending:
            _TimedWork.since = time.perf_counter()
        _TimedWork.pending += 1
        if _TimedWork.synchronous:
            self.wait()

    def wait(self) -> None:
        if self._work is not None:
            began = time.perf_counter()
            self._work.wait()
            self._work, now = None, time.perf_counter()
            _TimedWork.waiting += now - began
            _TimedWork.in_flight += now - _TimedWork.since
            _TimedWork.since, _TimedWork.pending = now, _TimedWork.pending - 1


def _time(
    build: Callable[[int, bool], tuple[torch.nn.Module, Step]], tokens: int, overlapped: bool
) -> tuple[list[_Phase], np.ndarray]:
    """Return the times of forward and backward, as the ranks' mean and five steps' median, and the gradients."""
    plain = pending.Transfer.__init__
    pending.Transfer.__init__ = lambda self, work, unpack: plain(self, work and _TimedWork(work), unpack)
    (model, forward), steps, loss = build(tokens, overlapped), [], []

    def phase(work: Callable[[], object]) -> list[float]:
        dist.barrier()
        _TimedWork.waiting, _TimedWork.in_flight, began = 0.0, 0.0, time.perf_counter()
        work()
        return [time.perf_counter() - began, _TimedWork.waiting, _TimedWork.in_flight - _TimedWork.waiting]

    for _ in range(6):
        model.zero_grad()
        steps.append([phase(lambda: loss.append(forward())), phase(lambda: loss.pop().backward())])
    dist.all_reduce(times := torch.tensor(steps[1:]) / 2)
    return [_Phase(*each) for each in times.median(0).values.tolist()], _gradients(model)


def _gradients(model: torch.nn.Module) -> np.ndarray:
    gradients = [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()]
    return torch.cat([gradient.flatten() for gradient in gradients]).numpy()
