"""The text model of Hy4-VL, which computes what Hy4 does. The release stores it under Hy4's keys."""

from dataclasses import replace

from ..layers.hyper_connections import hyper_head, independent_hyper_connection
from ..layers.parts import IndependentStreamParts
from ..multimodal import Multimodal, inside
from . import hy_v4

_TEXT = replace(
    hy_v4.SPEC,
    model_type="hy_v4_vl_text",
    layer_parts={"HYV4VLDecoderLayer": IndependentStreamParts},
    rms_norm_class="HYV4VLRMSNorm",
    forwards={"HYV4VLHyperConnection": independent_hyper_connection, "HYV4VLHyperHead": hyper_head},
)
SPEC = inside(_TEXT, Multimodal(model_type="hy_v4_vl", stored_name=_TEXT.stored_name, stores_experts_fused=True))
