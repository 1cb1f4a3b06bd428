"""Keep frozen weights in FP8 or FP4, and give their linear layers a `forward` that upcasts them while it runs."""

from collections import defaultdict
from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longshard.kernels.internal import Groups, Packing, grouped_linear, pack_parameter, packings_of
from longshard.models import spec_of
from longshard.models.internal import WeightFiles, plain_name, quantized_in_releases, stored_tensors
from longshard.moe.internal import gate_of_experts
from longshard.storage.internal import E4M3, FP4, FP4_BLOCK, Scaling


def stored_packings(model: PreTrainedModel, files: WeightFiles) -> dict[str, Packing]:
    """Find the parameters all of whose tensors the files hold in one format that can be packed, by their names."""
    found = defaultdict[str, set[Packing | None]](set)
    for stored in stored_tensors(model, files.entries) if files.scalings else ():
        scaling = files.scalings.get(stored.key)
        found[stored.name].add(scaling and _packing(scaling, stored.tensor.dtype))
    return {name: packing for name, (packing, *others) in found.items() if packing and not others}


def released_packings(model: PreTrainedModel, settings: Mapping[str, Any]) -> dict[str, Packing]:
    """Predict `stored_packings` from a config's `quantization_config` and `expert_dtype`, without the weights."""
    if not (quantization := settings.get("quantization_config")) or quantization.get("quant_method") != "fp8":
        return {}
    spec, block = spec_of(model.config), (quantization.get("weight_block_size") or [128, 128])[1]
    has_fp4 = settings.get("expert_dtype", spec.released_as) == "fp4"
    weights = {plain_name(name): weight for name, weight in model.named_parameters()}

    def packing(weight: Tensor) -> Packing:
        bits, width = (4, FP4_BLOCK[1]) if has_fp4 and weight.ndim == 3 else (8, block)
        return Packing(
            bits=bits, columns=weight.shape[-1], block=width, factor_size=1 if has_fp4 else 4, dtype=weight.dtype
        )

    return {name: packing(weights[name]) for name in quantized_in_releases(model)}


def _packing(scaling: Scaling, dtype: torch.dtype) -> Packing | None:
    if (bits := {E4M3: 8, FP4: 4}.get(scaling.dtype)) is None:
        return None
    size = 1 if scaling.has_exponents else 4
    return Packing(bits=bits, columns=scaling.shape[1], block=scaling.block[1], factor_size=size, dtype=dtype)


def pack_frozen(model: PreTrainedModel, packings: Mapping[str, Packing]) -> None:
    """Pack the frozen weights of a model on the meta device that `packings` names, where the matmul is known."""
    spec = spec_of(model.config)
    experts = {moe.experts for moe in spec.moes(model) if gate_of_experts(moe.experts)}
    for wrapped_path, module in model.named_modules():
        path, is_linear = plain_name(wrapped_path), type(module) is nn.Linear
        is_grouped = path.endswith(spec.block_diagonal_modules) and hasattr(module, "n_groups")
        if not (is_linear or is_grouped or module in experts) or not spec.is_in_layer(path) or spec.stays_fp32(path):
            continue
        for name, weight in list(module.named_parameters(recurse=False)):
            if (packing := packings.get(f"{path}.{name}")) and not weight.requires_grad:
                pack_parameter(module, name, packing)
        if "weight" in packings_of(module):
            vars(module)["forward"] = MethodType(_linear if is_linear else _block_diagonal, module)


def _linear(module: nn.Linear, input: Tensor) -> Tensor:  # noqa: A002
    output = _matmul(input, module.weight, module)
    return output if module.bias is None else output + module.bias.to(output.dtype)


def _block_diagonal(module: nn.Linear, hidden: Tensor) -> Tensor:
    """Multiply each group of `[..., groups, in]` by its own rows of the weight, as DeepSeek-V4's `o_a_proj` does."""
    pairs = zip(hidden.unbind(-2), module.weight.chunk(hidden.shape[-2]), strict=True)
    return torch.stack([_matmul(part, rows, module) for part, rows in pairs], -2)


def _matmul(hidden: Tensor, packed: Tensor, module: nn.Module) -> Tensor:
    if torch.is_autocast_enabled(device := hidden.device.type) and hidden.dtype != torch.float64:
        hidden = hidden.to(torch.get_autocast_dtype(device))
    rows = hidden.flatten(0, -2)
    one_group = Groups(rows.new_empty(1, dtype=torch.int32))  # its end is never read
    output: Tensor = grouped_linear(rows, packed[None], one_group, packing=packings_of(module)["weight"])
    return output.view(*hidden.shape[:-1], len(packed))
