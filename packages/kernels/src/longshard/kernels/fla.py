"""The `fla` backend: the gated delta rule on the Triton kernels of flash-linear-attention, for accelerators."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from types import SimpleNamespace

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.kda import chunk_kda
from torch import Tensor

from .backend import CallKind, DeltaInputs
from .ranges import to_device

MAX_WIDTH = 256


def unsupported_reason(kind: CallKind) -> str | None:
    """Check the call's device, dtype and width."""
    if kind.device.type == "cpu":
        return "it runs on an accelerator"
    if kind.dtype not in (torch.float16, torch.bfloat16):  # its matmuls would round fp32 inputs to TF32
        return "it takes fp16 and bf16"
    return f"it takes keys up to {MAX_WIDTH} wide" if kind.width > MAX_WIDTH else None


def unsupported_keys_reason(kind: CallKind, ranges: Tensor | None, indices: Tensor | None) -> None:
    """Accept any call, since the delta rule has neither key ranges nor indices."""


def delta_rule(
    inputs: DeltaInputs, initial: Tensor | None, lengths: Sequence[int], with_state: bool
) -> tuple[Tensor, Tensor | None]:
    """Run the kernels for a decay of each head, or those for a decay of each channel."""
    for_each_head = inputs.log_decay.shape[2] == 1
    if for_each_head:
        inputs = inputs._replace(log_decay=inputs.log_decay[..., 0])
    on_device, on_host = _bounds(tuple(lengths), inputs.value.device) if lengths[1:] else (None, None)
    output, final = (chunk_gated_delta_rule if for_each_head else chunk_kda)(
        *(each[None] for each in inputs),
        scale=1.0,
        initial_state=initial,
        output_final_state=with_state,
        cu_seqlens=on_device,
        cu_seqlens_cpu=on_host,  # without it, the host would wait to read them back
    )
    return output.squeeze(0), final  # the backward of indexing would copy


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # a later call may save them for backward
def _bounds(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """All layers share these, because fla makes the host wait to list the chunks of bounds that are new to it."""
    bounds = torch.tensor([0, *accumulate(lengths)], device="cpu")
    return to_device(bounds, device), bounds


OPERATORS = SimpleNamespace(delta_rule=delta_rule)
