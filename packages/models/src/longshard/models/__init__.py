"""Descriptions of the supported model types, conversion of dense models to sparse attention, and sparse inference."""

from longshard.moe import MoE

from .attention.grouped import GroupedAttention, NormedGroupedAttention, grouped_sizes, grouped_spec
from .attention.latent import LatentAttention, QueryProjections, latent_sizes, latent_spec
from .attention.linear import LinearAttention
from .configs.reading import build_on_meta, read_config, read_config_as_saved
from .configs.yarn import extend_context
from .converting import convert
from .generation.inference import from_pretrained
from .generation.recording import ChoiceRecorder
from .layers.parts import LayerParts
from .layers.paths import ModulePaths
from .layers.prediction import PredictionLayout
from .registry import model_types, register, require_indexers, spec_of
from .rope import rotate_halves, rotate_pairs
from .sizes import LinearSizes, Sizes
from .spec import Layer, ModelSpec, is_indexer

__all__ = [
    "ChoiceRecorder",
    "GroupedAttention",
    "LatentAttention",
    "Layer",
    "LayerParts",
    "LinearAttention",
    "LinearSizes",
    "MoE",
    "ModelSpec",
    "ModulePaths",
    "NormedGroupedAttention",
    "PredictionLayout",
    "QueryProjections",
    "Sizes",
    "build_on_meta",
    "convert",
    "extend_context",
    "from_pretrained",
    "grouped_sizes",
    "grouped_spec",
    "is_indexer",
    "latent_sizes",
    "latent_spec",
    "model_types",
    "read_config",
    "read_config_as_saved",
    "register",
    "require_indexers",
    "rotate_halves",
    "rotate_pairs",
    "spec_of",
]
