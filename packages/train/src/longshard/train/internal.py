"""What the other layers use beyond the public names. It may change in any release."""

from .batches.documents import IGNORED_LABEL
from .batches.sharding import MicroBatch
from .checkpoints.state import check_finite, check_restorable
from .checkpoints.stored_model import StoredModel
from .layers.forward import LayerForward
from .layers.forward_pass import ForwardPass
from .layers.policy import LayerTraits, Workload, layer_policy
from .lora.adding import adapted_layers, adapter_of, add_lora, trains_under_lora
from .lora.parameter_adapters import replace_parameter_adapters
from .lora.token_rows import reset_token_rows
from .meshes import check_ep, gathered
from .modules.logit_slices import vocabulary_slice_size
from .modules.logit_statistics import STATISTICS
from .modules.packed_weights import pack_frozen, released_packings, stored_packings
from .options import BF16, default_precision
from .parallel.parallelize import distribute
from .parallel.recall import RecallSums, recall_sums
from .parallel.routing import check_router_loss, router_loss_weight
from .parallel.units import expert_shard_dim
from .schedule import Growth, Phase, Shape
from .state import ATTRIBUTE
from .weights.adapters import read_adapter, write_adapter
from .weights.export import write_model
from .weights.gathering import check_generation_attends_alike
from .weights.loading import allocate, build, matching_pieces, read_weights

__all__ = [
    "ATTRIBUTE",
    "BF16",
    "IGNORED_LABEL",
    "STATISTICS",
    "ForwardPass",
    "Growth",
    "LayerForward",
    "LayerTraits",
    "MicroBatch",
    "Phase",
    "RecallSums",
    "Shape",
    "StoredModel",
    "Workload",
    "adapted_layers",
    "adapter_of",
    "add_lora",
    "allocate",
    "build",
    "check_ep",
    "check_finite",
    "check_generation_attends_alike",
    "check_restorable",
    "check_router_loss",
    "default_precision",
    "distribute",
    "expert_shard_dim",
    "gathered",
    "layer_policy",
    "matching_pieces",
    "pack_frozen",
    "read_adapter",
    "read_weights",
    "recall_sums",
    "released_packings",
    "replace_parameter_adapters",
    "reset_token_rows",
    "router_loss_weight",
    "stored_packings",
    "trains_under_lora",
    "vocabulary_slice_size",
    "write_adapter",
    "write_model",
]
