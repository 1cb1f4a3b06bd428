"""What the other layers use beyond the public names. It may change in any release."""

from .attention.indexer import has_added_indexers
from .attention.linear import DECAY_PARAMETERS
from .configs import yarn
from .configs.lengths import check_length, longest_document
from .configs.preset import preset_config
from .configs.routers import ROUTER_LOSS_SWITCH, configured_router_loss_weight, has_router_loss
from .configs.servers import stores_head_twice
from .configs.yarn import yarn_of
from .converting import converted_config
from .exporting import (
    BASE_CONFIG,
    QuantizedFormat,
    choose_quantization,
    copy_processor,
    copy_tokenizer,
    download_code,
    has_other_vocabulary,
    is_multimodal_folder,
    local_folder,
    quantized_format,
    quantized_in_releases,
    tokenizer_digest,
    write_base_config,
    write_config,
    write_generation_config,
    write_model_card,
    write_tokenizer,
)
from .exporting.quantization import Quantization
from .files import indexer_files
from .files.hub import find_snapshot
from .files.stored_tensors import (
    StoredTensor,
    check_weights,
    named_tensors,
    packings_in,
    stored_tensors,
    with_experts_apart,
)
from .files.weight_files import WeightFiles
from .generation.inference import prepare_to_generate
from .generation.prompts import generate_answers
from .generation.recording import ascending, choice_shapes
from .layers.added_heads import SCORE_HEAD, added_heads, note_added_heads, set_added_heads
from .layers.ngrams import NGrams
from .layers.prediction import PREDICTION, prediction_layer_of
from .layers.rms_norm import rms_norm
from .layers.token_blocks import in_token_blocks
from .multimodal import Multimodal, outer_name
from .reference import (
    Choices,
    Document,
    Outcome,
    ReferenceChoices,
    is_valid_selection,
    load_reference,
    random_reference,
    reference_step,
    shrink_config,
)
from .registry import check_loss_function, check_modules
from .rope import keep_frequencies_exact
from .serving.choice import check_served_config, target_of
from .serving.export import check_dtype, served_items
from .sizes import set_topk, ties_head
from .spec import EXPERT_WEIGHTS, is_adapter, is_head_weighting, plain_name
from .transformers_private import checkpoint_function, is_checkpointed, without_checkpoint

__all__ = [
    "BASE_CONFIG",
    "DECAY_PARAMETERS",
    "EXPERT_WEIGHTS",
    "PREDICTION",
    "ROUTER_LOSS_SWITCH",
    "SCORE_HEAD",
    "Choices",
    "Document",
    "Multimodal",
    "NGrams",
    "Outcome",
    "Quantization",
    "QuantizedFormat",
    "ReferenceChoices",
    "StoredTensor",
    "WeightFiles",
    "added_heads",
    "ascending",
    "check_dtype",
    "check_length",
    "check_loss_function",
    "check_modules",
    "check_served_config",
    "check_weights",
    "checkpoint_function",
    "choice_shapes",
    "choose_quantization",
    "configured_router_loss_weight",
    "converted_config",
    "copy_processor",
    "copy_tokenizer",
    "download_code",
    "find_snapshot",
    "generate_answers",
    "has_added_indexers",
    "has_other_vocabulary",
    "has_router_loss",
    "in_token_blocks",
    "indexer_files",
    "is_adapter",
    "is_checkpointed",
    "is_head_weighting",
    "is_multimodal_folder",
    "is_valid_selection",
    "keep_frequencies_exact",
    "load_reference",
    "local_folder",
    "longest_document",
    "named_tensors",
    "note_added_heads",
    "outer_name",
    "packings_in",
    "plain_name",
    "prediction_layer_of",
    "prepare_to_generate",
    "preset_config",
    "quantized_format",
    "quantized_in_releases",
    "random_reference",
    "reference_step",
    "rms_norm",
    "served_items",
    "set_added_heads",
    "set_topk",
    "shrink_config",
    "stored_tensors",
    "stores_head_twice",
    "target_of",
    "ties_head",
    "tokenizer_digest",
    "with_experts_apart",
    "without_checkpoint",
    "write_base_config",
    "write_config",
    "write_generation_config",
    "write_model_card",
    "write_tokenizer",
    "yarn",
    "yarn_of",
]
