"""The flags of `longshard plan`, and their help."""

import os
from typing import Annotated, Any

from typer import Option

from ..errors import one_message
from ..flags import (
    CheckpointingFlag,
    LoraRankFlag,
    LoraTargetsFlag,
    OffloadActivationsFlag,
    OffloadFlag,
    RefetchFlag,
    StageFlag,
)
from ..options import LONGEST, Device, Precision
from .options import PlanOptions

EXAMPLE = "Example: longshard plan --model deepseek_v32 --seq-len 131072 --devices 256 --activation-checkpointing"

_BEST = "the best that fits"


def _hardware(text: str, show_default: bool | str = True) -> Any:
    return Option(min=0.001, max=2**20, help=text, show_default=show_default, rich_help_panel="Hardware")


def plan(
    model: Annotated[
        str,
        Option(
            help="A model's folder, hub name or config.json; or a type's name for its default config, such as "
            "'deepseek_v32' for DeepSeek-V3.2 and 'glm_moe_dsa' for GLM-5. Only the config is read."
        ),
    ],
    seq_len: Annotated[int, Option(min=2, max=LONGEST, help="Tokens in a CP group's micro-batch.")],
    devices: Annotated[int, Option(min=1, max=2**17, help="Devices on all machines together.")],
    document_len: Annotated[
        int | None, Option(min=1, help="Tokens in each packed document.", show_default="--seq-len, the costliest case")
    ] = None,
    cp: Annotated[int | None, Option(min=1, help="Ranks that share each sequence.", show_default=_BEST)] = None,
    ep: Annotated[int | None, Option(min=1, help="Ranks that the experts are split over.", show_default=_BEST)] = None,
    replicas: Annotated[int | None, Option(min=1, help="Copies of the parameters.", show_default=_BEST)] = None,
    stage: StageFlag = None,
    topk: Annotated[
        int | None, Option(min=1, help="Plan a dense model's config as `convert` would make it with this top-k.")
    ] = None,
    accumulate: Annotated[int, Option(min=1, help="Micro-batches in a step.")] = 1,
    device: Annotated[Device, Option(help="What the ranks will compute on.")] = Device.CUDA,
    precision: Annotated[
        Precision | None, Option(help="The dtype to compute in.", show_default="bf16 on accelerators, fp32 on a CPU")
    ] = None,
    offload: OffloadFlag = False,
    activation_checkpointing: CheckpointingFlag = False,
    offload_activations: OffloadActivationsFlag = False,
    refetch_keys: RefetchFlag = False,
    lora_rank: LoraRankFlag = None,
    lora_targets: LoraTargetsFlag = None,
    memory: Annotated[float, _hardware("The memory of each device, in GiB.")] = 80,
    host_memory: Annotated[float | None, _hardware("The memory of each machine's host, in GiB.", "enough")] = None,
    devices_per_machine: Annotated[
        int, Option(min=1, max=2**17, help="Devices that share a host and fast links.", rich_help_panel="Hardware")
    ] = 8,
    tflops: Annotated[float, _hardware("The rate that a device sustains in training, in TFLOP/s.")] = 400,
    link_speed: Annotated[float, _hardware("GB/s from a device to the others of its machine.")] = 300,
    network_speed: Annotated[float, _hardware("GB/s from a device to other machines.")] = 40,
    host_link_speed: Annotated[float, _hardware("GB/s between a device and its host's memory.")] = 25,
) -> None:
    """Project a step's memory, traffic and time, and suggest meshes. It starts no rank and loads no weight."""
    flags = dict(locals())
    flags["model"] = os.path.expanduser(model)  # noqa: PTH111
    with one_message():
        options = PlanOptions(**flags)
        from .report import show_plan

        show_plan(options)
