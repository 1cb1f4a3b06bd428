"""Collectives on the device, and a log of those between the hosts.

With real numbers, gloo moves the backing tensors. On shapes alone there is one process, and each of its peers is taken
to hold the same values as it does.
"""

import itertools
import pickle
import warnings
from functools import cache, partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, FakeProcessGroup, FakeWork
from torch.utils._pytree import tree_leaves, tree_map_only

from . import log, memory
from .memory import backing, on_device

_HOST_METHODS = ("allgather", "allreduce", "alltoall_base", "barrier", "broadcast", "gather", "scatter", "send", "recv")
_HOST_METHODS += ("_allgather_base", "all_gather_single", "all_to_all_single", "monitored_barrier", "reduce")
_CHECKS = itertools.count()
_UNAWAITED = {}


def register(backend, device_type, shapes_only):
    """Add a process-group backend for the device. Its kernels last as long as the result."""
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # about overriding kernels
        for qualified in torch._C._dispatch_get_all_op_names():
            if qualified.startswith("c10d::") and "monitored" not in qualified:
                op = getattr(torch.ops.c10d, qualified.removeprefix("c10d::")).default
                library.impl(op, partial(_run, shapes_only, op), "PrivateUse1", allow_override=True)
    dist.Backend.register_backend(
        backend, _lone_backend if shapes_only else dist.ProcessGroupGloo, devices=[device_type]
    )
    for owner, name in itertools.product((dist.ProcessGroup, Backend, _LoneHosts), _HOST_METHODS):
        if hasattr(owner, name):
            setattr(owner, name, _logged_on_host(name, getattr(owner, name)))
    if shapes_only:
        dist.ProcessGroupGloo = _LoneHosts
    return library


def assert_same_collectives(record):
    """Check that any two ranks issued the collectives of the groups that they share in one order. All ranks call this.

    gloo forgives another order between groups, where NCCL hangs.
    """
    store = dist.PrefixStore(f"pretend/{next(_CHECKS)}", dist.group.WORLD.get_group_store())
    calls = [(each.kind, each.ranks, each.dtype) for each in record.collectives if each.kind not in ("send", "recv")]
    store.set(str(rank := dist.get_rank()), pickle.dumps(calls))
    for peer in range(dist.get_world_size()):
        mine, theirs = (
            [call for call in each if {rank, peer} <= set(call[1])]
            for each in (calls, pickle.loads(store.get(str(peer))))
        )
        for number, (own, other) in enumerate(itertools.zip_longest(mine, theirs)):
            assert own == other, f"Collective {number} is {own} on rank {rank}, but {other} on rank {peer}."


def _run(shapes_only, op, /, *args):
    names = [each.name for each in op._schema.arguments]
    named = dict(zip(names, args, strict=False))
    group, kind = dist.ProcessGroup.unbox(named["process_group"]), op._opname.strip("_")
    tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
    if not all(map(on_device, tensors)):
        raise RuntimeError(f"Expected all tensors to be on the device, but {op} got one on the host.")
    sent, ranks = _bytes_sent(kind, named, tensors, group), _members(group)
    log.current().collectives.append(log.Collective(*log.here(kind), ranks, tensors[0].dtype, sent, False))
    if shapes_only:
        _answer_as_peers(kind, named, tensors, group)
        work = _Work(tensors).boxed()
    else:
        named = tree_map_only(torch.Tensor, backing, named) | {
            "process_group": _on_host(group, tensors[0].device).boxed()
        }
        work = tree_leaves(op(*named.values()))[-1]
    return (args[0], work) if len(op._schema.returns) == 2 else work


class _Work(dist.Work):
    """As NCCL's, it keeps its tensors until it has been waited for."""

    def __init__(self, tensors):
        super().__init__()
        _UNAWAITED[self] = tensors

    def wait(self, timeout=None):
        _UNAWAITED.pop(self, None)
        return True


@cache
def _members(group):
    return tuple(dist.get_process_group_ranks(group))


@cache
def _on_host(group, device):
    """Return a group that hands host tensors to the gloo backend of a device group."""
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    twin._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, group._get_backend(device))
    return twin


def _own_rows(named, group):
    """Return the part of an all-to-all's input that stays on this rank."""
    splits = named["input_split_sizes"] or [len(named["input"]) // group.size()] * group.size()
    first = sum(splits[: group.rank()])
    return slice(first, first + splits[group.rank()])


def _bytes_sent(kind, named, tensors, group):
    others = group.size() - 1
    if kind == "alltoall_base":
        return named["input"].nbytes - named["input"][_own_rows(named, group)].nbytes
    if kind.startswith("allgather"):
        return others * tensors[-1].nbytes
    if kind.startswith("reduce_scatter"):
        return others * tensors[0].nbytes
    if kind.startswith("allreduce"):
        return 2 * others / group.size() * sum(tensor.nbytes for tensor in tensors)
    return 0 if kind in ("recv", "barrier") else tensors[-1].nbytes


def _answer_as_peers(kind, named, tensors, group):
    if kind in ("broadcast", "barrier", "send"):
        return
    *outputs, source = map(backing, tensors)
    if kind == "alltoall_base":
        source = source[_own_rows(named, group)]
    if not any(each.is_meta for each in (*outputs, source)):
        if kind == "allreduce":
            source.mul_(group.size() if named["reduce_op"].op() == int(dist.ReduceOp.SUM) else 1)
            return
        repeats = kind.startswith("allgather") or kind == "alltoall_base"
        if repeats and sum(each.numel() for each in outputs) == group.size() * source.numel():
            for output in outputs if source.numel() else ():
                output.view(-1, source.numel()).copy_(source.flatten())
            return
    for tensor in tensors[:-1] or tensors:
        memory.block_of(tensor).forget_values()


def _logged_on_host(kind, method):
    def call(group, *args, **kwargs):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_device_barrier = (
            not tensors and isinstance(group, dist.ProcessGroup) and group._device_types[0].type != "cpu"
        )
        if not any(map(on_device, tensors)) and not is_device_barrier:
            sent = tensors[-1].nbytes if tensors else 0
            log.current().collectives.append(log.Collective(*log.here(kind), (), None, sent, True))
        return method(group, *args, **kwargs)

    return call


def _lone_backend(_store, rank, size, timeout=None):
    return FakeProcessGroup._create_internal(rank, size, FakeProcessGroup.Options())


class _LoneHosts:
    """Stands in for a gloo group between the hosts, which would wait for its peers."""

    _Options = SimpleNamespace
    create_device = create_default_device = staticmethod(lambda **_: None)

    def __init__(self, _store, rank, size, _options):
        self.rank, self.size, self._receiving = lambda: rank, lambda: size, []

    def allgather(self, outputs, tensors):
        for output in outputs[0]:
            output.copy_(tensors[0])
        return FakeWork()

    def recv(self, tensors, _peer, _tag):
        self._receiving.append(tensors[0])
        return FakeWork()

    def send(self, tensors, _peer, _tag):
        """A peer sends what this rank does, so this answers the receive that was posted before."""
        self._receiving.pop(0).copy_(tensors[0])
        return FakeWork()
