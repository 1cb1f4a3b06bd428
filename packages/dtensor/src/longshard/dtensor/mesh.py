"""Build the four-dimensional device mesh, and slice and join its dimensions."""

import os
from datetime import timedelta
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed import HashStore, Store  # type: ignore[attr-defined]
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .devices import BACKENDS, default_device_type, get_device_handle
from .errors import UserError
from .torch_private import flatten_mesh, set_default_timeout

_FLATTENED: WeakKeyDictionary[DeviceMesh, DeviceMesh] = WeakKeyDictionary()


def init_mesh(
    *,
    dp_replicate: int = 1,
    dp_shard: int | None = None,
    cp: int = 1,
    tp: int = 1,
    device_type: str | None = None,
    init_method: str | None = None,
    store: Store | None = None,
    timeout: timedelta | None = None,
) -> DeviceMesh:
    """Arrange all ranks in a mesh with the dimensions `(dp_replicate, dp_shard, cp, tp)`.

    It starts the default process group unless one exists. Without a launcher such as `torchrun`, there is one rank.
    Every rank must make this call.

    Args:
        dp_replicate: The number of data-parallel groups that each hold a full copy of the parameters.
        dp_shard: The number of data-parallel ranks that shard the parameters. By default it takes all ranks that the
            other dimensions leave.
        cp: The number of context-parallel ranks, which split one sequence.
        tp: The number of tensor-parallel ranks.
        device_type: `"npu"`, `"cuda"` or `"cpu"`. By default it is the first of these that is available.
        init_method: The rendezvous URL, as for `init_process_group`.
        store: A store for the rendezvous, as for `init_process_group`.
        timeout: The timeout of every process group that is made from now on.

    Returns:
        The mesh, whose dimensions have those four names.

    Raises:
        UserError: If the sizes do not multiply to the number of ranks, or an argument has an invalid value.
    """
    device_type = device_type or default_device_type()
    if device_type not in BACKENDS:
        raise UserError(f"device_type must be one of {', '.join(BACKENDS)}, not {device_type!r}.")
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    sizes = _mesh_sizes(ranks, dp_replicate, dp_shard, cp, tp)
    if timeout is not None:
        if not isinstance(timeout, timedelta):
            raise UserError(f"timeout must be a datetime.timedelta, not {timeout!r}.")
        set_default_timeout(timeout)
    if not dist.is_initialized():
        _start_process_group(device_type, ranks, init_method, store, timeout)
    shape, names = tuple(sizes.values()), tuple(sizes)
    return init_device_mesh(device_type, shape, mesh_dim_names=names, backend_override=own_process_group("cp"))


def own_process_group(dim: str) -> dict[str | int, Any]:
    """Return the `backend_override` that gives this dimension of a mesh a process group of its own.

    torch hands the default group to every dimension that spans all ranks. A group runs its collectives one after
    another, so keys or tokens would queue behind the parameters that FSDP is fetching for the next layer.
    """
    return {dim: dist.get_backend()}


def world_mesh() -> DeviceMesh:
    """Arrange all ranks in one dimension, and start the default process group unless one exists.

    Returns:
        A 1-D mesh. It is on the CPU if the process group uses gloo, and otherwise on the default device type.
    """
    if not dist.is_initialized():
        _start_process_group(default_device_type(), int(os.environ.get("WORLD_SIZE", "1")), None, None, None)
    device_type = "cpu" if dist.get_backend() == "gloo" else default_device_type()
    return DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), device_type, mesh_dim_names=("world",))


def join_dims(mesh: DeviceMesh, *names: str) -> DeviceMesh:
    """Flatten several dimensions of a mesh into one. Every rank of the mesh must make this call.

    Args:
        mesh: A mesh with named dimensions.
        *names: The dimensions to join, in the mesh's order. By default all are joined.

    Returns:
        A 1-D mesh. Later calls with the same names reuse its process group.
    """
    part = mesh[names] if names else mesh
    if part.ndim == 1:
        return part
    return flatten_mesh(part, "_".join(part.mesh_dim_names or ("all",)))


def context_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """Find the ranks of a mesh that share a sequence.

    Args:
        mesh: A mesh with any number of dimensions.

    Returns:
        Its `"cp"` dimension if it has one, and otherwise a 1-D mesh of all its ranks.
    """
    if mesh.ndim == 1:
        return mesh
    if mesh.mesh_dim_names:
        return mesh["cp"] if "cp" in mesh.mesh_dim_names else join_dims(mesh)
    if mesh not in _FLATTENED:
        _FLATTENED[mesh] = DeviceMesh(mesh.device_type, mesh.mesh.flatten(), mesh_dim_names=("cp",))
    return _FLATTENED[mesh]


def same_ranks(first: DeviceMesh, second: DeviceMesh) -> bool:
    """Compare two meshes.

    Args:
        first: A mesh.
        second: Another mesh.

    Returns:
        Whether they are equal, or are both 1-D with the same ranks in the same order.
    """
    if first.ndim != 1 or second.ndim != 1:
        return first == second
    return dist.get_process_group_ranks(first.get_group()) == dist.get_process_group_ranks(second.get_group())


def _mesh_sizes(ranks: int, dp_replicate: int, dp_shard: int | None, cp: int, tp: int) -> dict[str, int]:
    sizes = {"dp_replicate": dp_replicate, "dp_shard": 1 if dp_shard is None else dp_shard, "cp": cp, "tp": tp}
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise UserError(f"{name} must be a positive integer, not {size!r}.")
    required = dp_replicate * sizes["dp_shard"] * cp * tp
    if ranks % required or (dp_shard is not None and required != ranks):
        requested = " x ".join(f"{name}={size}" for name, size in sizes.items())
        raise UserError(
            f"A mesh of {requested} does not fit the {ranks} rank(s) that are running. "
            f"Change the sizes, or launch with `torchrun --nproc-per-node {required}`."
        )
    if dp_shard is None:
        sizes["dp_shard"] = ranks // required
    return sizes


def _start_process_group(
    device_type: str, ranks: int, init_method: str | None, store: Store | None, timeout: timedelta | None
) -> None:
    if device_type != "cpu":
        get_device_handle(device_type).set_device(int(os.environ.get("LOCAL_RANK", "0")))
    single_process = ranks == 1 and init_method is None and store is None
    dist.init_process_group(
        BACKENDS[device_type],
        init_method,
        timeout,
        world_size=ranks,
        rank=0 if single_process else int(os.environ["RANK"]),
        store=HashStore() if single_process else store,
    )
