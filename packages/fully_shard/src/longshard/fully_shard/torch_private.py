"""The private names of torch that this layer uses, besides FSDP2's in `fsdp2.py`. A test fails when one moves."""

import dataclasses
from collections.abc import Callable
from typing import cast

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import TensorMeta


def registered_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's own dict of parameters. Unlike `setattr`, it accepts tensors that are not `Parameter`s."""
    return cast(dict[str, Tensor], module._parameters)


def forward_hook_tables(module: nn.Module) -> list[dict[int, Callable[..., object]]]:
    """Return the dicts of the hooks that run before and after a module's forward: its own, and those for all."""
    for_all = (nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks)
    return [module._forward_pre_hooks, module._forward_hooks, *for_all]


def sharded_like(param: DTensor, local: Tensor) -> DTensor:
    """Wrap `local` with `param`'s placements. `from_local` would move an offloaded shard to the mesh's device."""
    meta = TensorMeta(param.shape, param.stride(), local.dtype)
    return DTensor(local, dataclasses.replace(param._spec, tensor_meta=meta), requires_grad=False)
