"""Context-parallel training of Hugging Face models with sparse attention."""

from longshard.dtensor import UserError
from longshard.storage import QuantizationCost

from .batches.sharding import shard_batch, shard_microbatches, unshard
from .checkpoints.manager import Checkpoints
from .clipping import GradientNorms, clip_gradients
from .layers.attention_kinds import Attention
from .options import ParallelOptions
from .orthogonalizing import orthogonalize_indexer_gradients
from .parallel.output import ParallelOutput
from .parallel.parallelize import parallelize, set_stage
from .parallel.recall import Recall, indexer_recall
from .parallel.routing import update_routing_bias
from .parallel.teacher import Teacher
from .state import ParallelState, parallel_state
from .weights.adapters import export_adapter
from .weights.export import export_pretrained
from .weights.gathering import gather_model, named_weights
from .weights.loading import load_pretrained

__all__ = [
    "Attention",
    "Checkpoints",
    "GradientNorms",
    "ParallelOptions",
    "ParallelOutput",
    "ParallelState",
    "QuantizationCost",
    "Recall",
    "Teacher",
    "UserError",
    "clip_gradients",
    "export_adapter",
    "export_pretrained",
    "gather_model",
    "indexer_recall",
    "load_pretrained",
    "named_weights",
    "orthogonalize_indexer_gradients",
    "parallel_state",
    "parallelize",
    "set_stage",
    "shard_batch",
    "shard_microbatches",
    "unshard",
    "update_routing_bias",
]
