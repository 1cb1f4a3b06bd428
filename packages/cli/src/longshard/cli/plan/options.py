"""The options of `longshard plan`."""

import math
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Option

from ..errors import fail
from ..flags import (
    DATA_PANEL,
    MODEL_PANEL,
    RANKS_PANEL,
    CheckpointingFlag,
    LoraRankFlag,
    LoraTargetsFlag,
    OffloadActivationsFlag,
    OffloadFlag,
    PrecisionFlag,
    RefetchFlag,
    StageFlag,
)
from ..options import LONGEST, PRESET, Device, check_peft
from ..paths import check_model

_HARDWARE = "Hardware"


def _hardware(text: str, show_default: bool | str = True) -> Any:
    return Option(min=0.001, max=2**20, help=text, show_default=show_default, rich_help_panel=_HARDWARE)


def _mesh_size(text: str) -> Any:
    return Option(min=1, help=text, show_default="that of the fastest mesh that fits", rich_help_panel=RANKS_PANEL)


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The flags of `longshard plan`."""

    model: Annotated[
        str,
        Option(
            help="The model's folder, hub name or config.json. A model type's name stands for its default config, "
            "such as 'deepseek_v32' for DeepSeek-V3.2 and 'glm_moe_dsa' for GLM-5. Only the config is read.",
            metavar="NAME",
            rich_help_panel=MODEL_PANEL,
        ),
    ]
    seq_len: Annotated[
        int,
        Option(
            min=2,
            max=LONGEST,
            help="The number of tokens that a group of --cp ranks takes in a micro-batch.",
            rich_help_panel=DATA_PANEL,
        ),
    ]
    devices: Annotated[
        int, Option(min=1, max=2**17, help="The number of devices on all machines together.", rich_help_panel=_HARDWARE)
    ]
    document_len: Annotated[
        int | None,
        Option(
            min=1,
            help="The number of tokens in each packed document.",
            show_default="--seq-len, which is the costliest case",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None
    cp: Annotated[int | None, _mesh_size("The number of ranks that share each sequence.")] = None
    ep: Annotated[int | None, _mesh_size("The number of ranks that the experts are split over.")] = None
    replicas: Annotated[int | None, _mesh_size("The number of copies of the parameters.")] = None
    stage: StageFlag = None
    topk: Annotated[
        int | None,
        Option(
            min=1,
            help="Plan for a dense model as 'longshard convert' would make it with this top-k.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None
    block_size: Annotated[
        int | None,
        Option(
            min=1,
            max=2**19,
            help="With --topk, plan for the selection of whole blocks of so many keys.",
            show_default="single keys",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None
    accumulate: Annotated[
        int, Option(min=1, help="The number of micro-batches in a step.", rich_help_panel=DATA_PANEL)
    ] = 1
    device: Annotated[
        Device, Option(help="The kind of device that the ranks will compute on.", rich_help_panel=_HARDWARE)
    ] = Device.CUDA
    precision: PrecisionFlag = None
    offload: OffloadFlag = False
    activation_checkpointing: CheckpointingFlag = False
    offload_activations: OffloadActivationsFlag = False
    refetch_keys: RefetchFlag = False
    lora_rank: LoraRankFlag = None
    lora_targets: LoraTargetsFlag = None
    memory: Annotated[float, _hardware("The memory of each device, in GiB.")] = 80
    host_memory: Annotated[float | None, _hardware("The memory of each machine's host, in GiB.", "enough")] = None
    devices_per_machine: Annotated[
        int,
        Option(
            min=1, max=2**17, help="The number of devices that share a host and fast links.", rich_help_panel=_HARDWARE
        ),
    ] = 8
    tflops: Annotated[float, _hardware("The rate that a device sustains in training, in TFLOP/s.")] = 400
    link_speed: Annotated[float, _hardware("The bandwidth from a device to the others of its machine, in GB/s.")] = 300
    network_speed: Annotated[float, _hardware("The bandwidth from a device to other machines, in GB/s.")] = 40
    host_link_speed: Annotated[float, _hardware("The bandwidth between a device and host memory, in GB/s.")] = 25

    def check(self) -> None:
        """Refuse flags that contradict each other, and a model or a library that is missing."""
        if self.lora_targets and not self.lora_rank:
            fail("--lora-targets needs --lora-rank.")
        if self.block_size and not self.topk:
            fail("--block-size needs --topk.")
        if self.document_len and self.document_len > self.seq_len:
            fail(f"--document-len {self.document_len} is longer than --seq-len {self.seq_len}.")
        for name, value in asdict(self).items():
            if isinstance(value, float) and math.isnan(value):
                fail(f"--{name.replace('_', '-')} must be a number.")
        if self.model != PRESET:
            check_model(self.model)
        check_peft(self.lora_rank)
