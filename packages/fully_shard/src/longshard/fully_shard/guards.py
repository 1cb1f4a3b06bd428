"""Catch single-device habits that would silently go wrong on a sharded module."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from longshard.dtensor import UserError

from .optimizer_hook import before_optimizer_steps, parameters_of

_REPLACED = "longshard_replaced"


def mark_replaced(param: Tensor) -> None:
    """Mark a parameter that its module no longer uses, so that an optimizer that still holds it raises."""
    vars(param)[_REPLACED] = True
    before_optimizer_steps(_check_optimizer)


def _check_optimizer(optimizer: Optimizer) -> None:
    params = parameters_of(optimizer)
    if any(hasattr(param, _REPLACED) and param.grad is None for param in params):
        raise RuntimeError(
            "This optimizer was made before the model was sharded, so it would change nothing. Make it afterwards."
        )
    # Other libraries' optimizers may keep master weights or round stochastically.
    if type(optimizer).__module__.startswith("torch."):
        _refuse_half_precision(optimizer, params)


def _refuse_half_precision(optimizer: Optimizer, params: list[Tensor]) -> None:
    for param in params:
        if isinstance(param, DTensor) and param.grad is not None and param.dtype.itemsize < 4:
            raise UserError(
                f"{type(optimizer).__name__} would update {str(param.dtype).removeprefix('torch.')} weights directly, "
                "which rounds most updates away. Wrap it in MainGradOptimizer, or hold the weights in fp32 and compute "
                "with MixedPrecisionPolicy(param_dtype=torch.bfloat16). parallelize does that for the weights that "
                "are not frozen when you call it."
            )


def refuse_foreign_shards(module: nn.Module, state: Mapping[str, object], prefix: str, *_: object) -> None:
    """Refuse another rank's shards in `load_state_dict`. `torch.save` keeps one rank's, and any rank loads them."""
    for name, param in module.named_parameters(prefix.rstrip(".")):
        saved = state.get(name)
        if (
            isinstance(saved, DTensor)
            and isinstance(param, DTensor)
            and _shard_coordinate(saved) not in ([], _shard_coordinate(param))
        ):
            raise UserError(
                f"The state dict holds another rank's shard of {name}: torch.save keeps only the saving rank's part. "
                "Save and load with torch.distributed.checkpoint, on every rank."
            )


def _shard_coordinate(tensor: DTensor) -> list[int]:
    pairs = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
    return [index for index, placement in pairs if not placement.is_replicate()]
