"""Train some rows of the frozen embedding and head, as peft's `trainable_token_indices` does.

The rows are a small parameter of their module, and take the place of the weight's own. peft's wrapper is not used,
because it needs the weight's values when it is made, and hides the module from the head's loss.
"""

from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import functional
from transformers import PreTrainedModel

from longshard.dtensor import UserError, to_device
from longshard.fully_shard import load_into_param
from longshard.models import spec_of
from longshard.models.internal import ties_head

from ..meshes import gathered

ROWS = "lora_tokens"
"""The parameter's name, by which it counts as part of the adapter."""


class WithTokenRows(nn.Module):
    """The attributes of an embedding or a head that has such rows."""

    weight: nn.Parameter
    lora_tokens: nn.Parameter
    token_ids: list[int]


def token_ids_by_module(model: PreTrainedModel, indices: Sequence[int] | dict[str, list[int]]) -> dict[str, list[int]]:
    """Read peft's `trainable_token_indices`. A list is for the embedding, and a tied head follows that.

    Returns:
        The token ids, by the full name of the embedding or the head.

    Raises:
        UserError: If it names another module or a token that the model lacks, or would untie the head.
    """
    spec, found = spec_of(model.config), {}
    embedding, head, vocabulary = spec.paths.embedding, spec.paths.head, spec.sizes(model.config).vocabulary
    for target, ids in (indices if isinstance(indices, dict) else {embedding: indices}).items():
        if not (name := next((path for path in (embedding, head) if f".{path}".endswith(f".{target}")), None)):
            raise UserError(f"trainable_token_indices names {target}, and may name only {embedding} and {head}.")
        if len(set(ids)) < len(ids) or not all(0 <= each < vocabulary for each in ids):
            raise UserError(f"trainable_token_indices must be distinct ids below {vocabulary}.")
        found[name] = list(map(int, ids))
    if not ties_head(model.config):
        return found
    if found.setdefault(head, found.get(embedding, [])) != found.get(embedding):
        raise UserError("This model's head is tied to its embedding. Give trainable_token_indices as one list.")
    return found


def add_token_rows(model: PreTrainedModel, ids_by_module: dict[str, list[int]]) -> None:
    """Give these modules their rows. Those of a weight on the meta device get their values from `reset_token_rows`."""
    shared: dict[Tensor, nn.Parameter] = {}
    for name, ids in ids_by_module.items():
        module = cast(WithTokenRows, model.get_submodule(name))
        weight = module.weight.detach()
        rows = torch.zeros(len(ids), weight.shape[1], device="cpu") if weight.is_meta else weight[ids]
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        module.lora_tokens, module.token_ids = shared.setdefault(module.weight, nn.Parameter(rows)), ids
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(_look_up_rows)  # before FSDP's hook, which frees the parameters


def reset_token_rows(model: nn.Module) -> None:
    """Start the rows of a parallelized model from the weights that have just been loaded. Every rank calls this."""
    for _, module in modules_with_token_rows(model):
        rows = cast(DTensor, module.lora_tokens)
        values = gathered(module.weight)[module.token_ids].to(rows.dtype)
        load_into_param(rows, distribute_tensor(values, rows.device_mesh, rows.placements))


def modules_with_token_rows(model: nn.Module) -> Iterator[tuple[str, WithTokenRows]]:
    """Yield the name and the module of the embedding and the head, as far as they have such rows."""
    return ((name, cast(WithTokenRows, each)) for name, each in model.named_modules() if hasattr(each, ROWS))


def effective_weight(module: nn.Module) -> Tensor:
    """Return a module's weight, with its trained rows in place if it has any."""
    own = cast(WithTokenRows, module)
    if not hasattr(module, ROWS):
        return own.weight
    ids = to_device(torch.tensor(own.token_ids, device="cpu"), own.weight.device)
    return own.weight.index_copy(0, ids, own.lora_tokens.to(own.weight.dtype))


def whole_weight(module: nn.Module, dtype: torch.dtype) -> Tensor:
    """Gather the `effective_weight` of a sharded module outside its `forward`. It may share memory with the shard."""
    own = cast(WithTokenRows, module)
    weight = gathered(own.weight.detach().to(dtype))
    if not hasattr(module, ROWS):
        return weight
    ids = to_device(torch.tensor(own.token_ids, device="cpu"), weight.device)
    return weight.index_copy(0, ids, gathered(own.lora_tokens).to(dtype))


def _look_up_rows(module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    """Replace the embeddings of the trained tokens. A changed copy of the weight would get a gradient of its size."""
    own = cast(WithTokenRows, module)
    row_of_token = torch.full((len(own.weight),), -1, device="cpu")
    row_of_token[own.token_ids] = torch.arange(len(own.token_ids), device="cpu")
    rows = to_device(row_of_token, output.device)[args[0]]
    # In fp32, because a CPU would add up a token's gradients in bf16.
    trained = functional.embedding(
        rows.clamp_min(0), own.lora_tokens.to(torch.promote_types(output.dtype, torch.float32))
    )
    return torch.where(rows[..., None] >= 0, trained.to(output.dtype), output)
