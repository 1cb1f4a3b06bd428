"""The modules that train in full beside an adapter: peft's `modules_to_save`, and added indexers.

peft trains a copy of such a module inside a wrapper. Here the module itself trains, so its name stays the same.
"""

from collections.abc import Collection

import torch
from torch import nn
from transformers import PreTrainedModel

from longshard.dtensor import UserError
from longshard.models import is_indexer, spec_of
from longshard.models.internal import has_added_indexers, ties_head


def added_indexer_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Find the projections and norms of the indexers that `convert` has added, keyed by name."""
    modules = model.named_modules() if has_added_indexers(model.config) else ()
    return {name: module for name, module in modules if is_indexer(name) and list(module.parameters(recurse=False))}


def wrapped_copies(model: nn.Module) -> dict[str, nn.Module]:
    """Find the copies that peft has made for `modules_to_save`, by the full names of their modules."""
    wrappers = ((name, getattr(module, "modules_to_save", None)) for name, module in model.named_modules())
    return {name: next(iter(copies.values())) for name, copies in wrappers if isinstance(copies, nn.ModuleDict)}


def checked_saved_modules(model: PreTrainedModel) -> list[str]:
    """List the full names of the modules that peft has wrapped in this model, without the added indexers.

    Raises:
        UserError: If one cannot train in full, or a tied embedding and head would differ.
    """
    spec, copies = spec_of(model.config), wrapped_copies(model)
    routed = [name for name, module in model.named_modules() if any(module is moe.block for moe in spec.moes(model))]
    for name, module in copies.items():
        if list(module.children()) or name.rpartition(".")[0] in routed:
            raise UserError(
                f"modules_to_save names {name}. It takes the embedding, the head, norms and single projections, but no "
                "router, routed expert or module that holds others."
            )
    tied = [copies.get(name) for name in (spec.paths.embedding, spec.paths.head) if ties_head(model.config)]
    if any(each is not None for each in tied) and not _are_equal(tied):
        raise UserError(
            "This model's head is tied to its embedding, and longshard keeps it so. Name both in modules_to_save, and "
            "load no adapter in which they differ."
        )
    return [name for name in copies if not (has_added_indexers(model.config) and is_indexer(name))]


def _are_equal(modules: Collection[nn.Module | None]) -> bool:
    weights = [module.get_parameter("weight") for module in modules if module is not None]
    return len(weights) == 2 and (weights[0].is_meta or torch.equal(*weights))
