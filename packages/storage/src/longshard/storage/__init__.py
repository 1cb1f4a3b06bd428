"""Files that appear whole or not at all: models' folders, safetensors and checkpoints."""

from .boxes import Box, Boxes, boxes_of
from .checkpoints.log import StepLog
from .checkpoints.reader import CheckpointReader, DamagedCheckpointError
from .checkpoints.saving import CheckpointSaver
from .checkpoints.shard_files import StoredShards
from .checkpoints.store import CheckpointStore
from .digests import short_digest
from .folders import durable, model_files
from .folders.sharing import check_shared
from .folders.staging import atomic_folder, export_folder, is_unused
from .tensors.chunking import row_chunks
from .tensors.parallel_writing import write_together
from .tensors.quantization import QUANTIZATION_KEYS
from .tensors.quantizing import Quantizer
from .tensors.reading import TensorFiles
from .tensors.rounding import QuantizationCost
from .tensors.writing import DTYPES, Item, stacked, write_model_weights, write_weights

__all__ = [
    "DTYPES",
    "QUANTIZATION_KEYS",
    "Box",
    "Boxes",
    "CheckpointReader",
    "CheckpointSaver",
    "CheckpointStore",
    "DamagedCheckpointError",
    "Item",
    "QuantizationCost",
    "Quantizer",
    "StepLog",
    "StoredShards",
    "TensorFiles",
    "atomic_folder",
    "boxes_of",
    "check_shared",
    "durable",
    "export_folder",
    "is_unused",
    "model_files",
    "row_chunks",
    "short_digest",
    "stacked",
    "write_model_weights",
    "write_together",
    "write_weights",
]
