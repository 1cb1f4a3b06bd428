"""Context-parallel training of Hugging Face DSA models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .checkpoints.adapters import export_adapter
    from .checkpoints.export import export_pretrained
    from .checkpoints.loading import load_pretrained
    from .checkpoints.own_loop import Checkpoints
    from .data.sharding import shard_batch, shard_microbatches, unshard
    from .models.causal_lm import ParallelOutput
    from .models.parallelize import parallelize, set_stage
    from .models.recall import Recall, indexer_recall
    from .models.routing import update_routing_bias

__all__ = [
    "Checkpoints",
    "ParallelOutput",
    "Recall",
    "export_adapter",
    "export_pretrained",
    "indexer_recall",
    "load_pretrained",
    "parallelize",
    "set_stage",
    "shard_batch",
    "shard_microbatches",
    "unshard",
    "update_routing_bias",
]

# Loaded on first use, so that `longshard --help` does not wait seconds for torch and transformers.
_MODULES = {
    "Checkpoints": "checkpoints.own_loop",
    "ParallelOutput": "models.causal_lm",
    "Recall": "models.recall",
    "export_adapter": "checkpoints.adapters",
    "export_pretrained": "checkpoints.export",
    "indexer_recall": "models.recall",
    "load_pretrained": "checkpoints.loading",
    "parallelize": "models.parallelize",
    "set_stage": "models.parallelize",
    "shard_batch": "data.sharding",
    "shard_microbatches": "data.sharding",
    "unshard": "data.sharding",
    "update_routing_bias": "models.routing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)
