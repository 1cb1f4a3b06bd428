"""The flags that several commands share, with their help."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .options import Device, Packing, Precision, StageName

INPUT_PANEL, RANKS_PANEL, LORA_PANEL = "Model and data", "Ranks and memory", "LoRA"
TIMEOUT = 600
DATA_HELP = (
    "A file, folder, quoted glob, or hf:NAME:CONFIG:SPLIT for a data set of the hub; repeat it for more. "
    "JSON, Parquet and CSV hold a document a row, and any other file is one document of UTF-8 text."
)

TokenizerFlag = Annotated[
    str | None,
    Option(help="A folder, a hub name, or 'bytes'.", show_default="the model's", rich_help_panel=INPUT_PANEL),
]
ChatTemplateFlag = Annotated[
    Path | None,
    Option(help="A Jinja file that renders chats.", show_default="the tokenizer's", rich_help_panel=INPUT_PANEL),
]
ChatTemplateKwargsFlag = Annotated[
    str | None,
    Option(
        help="The template's variables as JSON, such as '{\"enable_thinking\": false}'. A row's own override them.",
        rich_help_panel=INPUT_PANEL,
    ),
]
TextColumnFlag = Annotated[
    str | None,
    Option(
        help="The column that holds a row's text, chat or token ids.",
        show_default="text, messages, input_ids, or a dialect's usual columns",
        rich_help_panel=INPUT_PANEL,
    ),
]
PackingFlag = Annotated[
    Packing | None,
    Option(
        help="'whole' cuts only documents longer than --seq-len. 'cut' fills every sequence, and cuts text anywhere.",
        show_default="whole; a stored run keeps its own",
        rich_help_panel=INPUT_PANEL,
    ),
]
StageFlag = Annotated[
    StageName | None, Option(help="The attention, and what trains.", show_default="sparse; without indexers, base")
]
CpFlag = Annotated[int, Option(min=1, help="Ranks that share each sequence.", rich_help_panel=RANKS_PANEL)]
EpFlag = Annotated[
    int,
    Option(
        min=1,
        help="Ranks that the experts are split over. They are among the others, not extra ones.",
        rich_help_panel=RANKS_PANEL,
    ),
]
RanksFlag = Annotated[
    int | None,
    Option(
        min=1,
        help="Ranks to launch on this machine. Under torchrun, its ranks are joined instead.",
        show_default="every accelerator; on a CPU, as few as the mesh needs",
        rich_help_panel=RANKS_PANEL,
    ),
]
ReplicasFlag = Annotated[
    int,
    Option(
        min=1, help="Copies of the parameters, each sharded over its share of the ranks.", rich_help_panel=RANKS_PANEL
    ),
]
DeviceFlag = Annotated[
    Device | None,
    Option(help="What the ranks compute on.", show_default="an accelerator, if any", rich_help_panel=RANKS_PANEL),
]
PrecisionFlag = Annotated[
    Precision | None,
    Option(
        help="The dtype to compute in. Weights and optimizer stay in fp32.",
        show_default="bf16 on accelerators, fp32 on a CPU",
        rich_help_panel=RANKS_PANEL,
    ),
]
TimeoutFlag = Annotated[
    int,
    Option(min=1, max=10**6, help="Seconds that a rank waits for another, at most.", rich_help_panel=RANKS_PANEL),
]
OffloadFlag = Annotated[
    bool, Option(help="Keep weights, gradients and optimizer in host memory.", rich_help_panel=RANKS_PANEL)
]
CheckpointingFlag = Annotated[
    bool, Option(help="Compute each layer again in backward, to save memory.", rich_help_panel=RANKS_PANEL)
]
OffloadActivationsFlag = Annotated[
    bool, Option(help="Checkpoint each layer, and keep what it saves in host memory.", rich_help_panel=RANKS_PANEL)
]
RefetchFlag = Annotated[
    bool,
    Option(
        help="Without checkpointing: fetch the keys again for backward, to save memory.", rich_help_panel=RANKS_PANEL
    ),
]
LoraRankFlag = Annotated[
    int | None,
    Option(
        min=1, max=4096, help="Freeze the weights, and train LoRA adapters of this rank.", rich_help_panel=LORA_PANEL
    ),
]
LoraAlphaFlag = Annotated[
    float | None,
    Option(
        min=1e-6,
        help="LoRA's alpha. The adapters' output is scaled by alpha / rank.",
        show_default="twice the rank",
        rich_help_panel=LORA_PANEL,
    ),
]
LoraTargetsFlag = Annotated[
    str | None,
    Option(
        help="The projections that get an adapter, separated by commas.",
        show_default="attention's, and those of pretrained indexers",
        rich_help_panel=LORA_PANEL,
    ),
]
