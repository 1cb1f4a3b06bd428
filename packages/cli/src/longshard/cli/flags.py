"""Turn a class of options into a command's flags, and declare the flags that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from .config_file import COMMA_SEPARATED, JSON, read_config_files
from .errors import one_message
from .options import Packing, Precision, StageName
from .paths import expand_home

MODEL_PANEL, DATA_PANEL, RANKS_PANEL, MEMORY_PANEL, LORA_PANEL = "Model", "Data", "Ranks", "Memory and speed", "LoRA"
DATA_HELP = (
    "A file, a folder, a glob in quotes, or hf:NAME:CONFIG:SPLIT for a data set of the hub. Repeat the flag for more. "
    "JSON, Parquet and CSV files hold one document in each row, and any other file is one document of UTF-8 text."
)


def with_flags(kind: Any) -> Callable[[Callable[[Context, Any], None]], Callable[..., None]]:
    """Make `function(context, options)` a command, whose flags are `--config` and the fields of the dataclass `kind`.

    A class's own flags come before those that it inherits. A `~` in a path is expanded, as in a shell.
    """

    def decorate(function: Callable[[Context, Any], None]) -> Callable[..., None]:
        def command(context: Context, config: object, **values: Any) -> None:
            values |= {name: Path(expand_home(value)) for name, value in values.items() if isinstance(value, Path)}
            values |= {name: expand_home(values[name]) for name in ("model", "tokenizer") if values.get(name)}
            with one_message():
                function(context, kind(**values))

        flags = sorted(fields(kind), key=lambda field: field.name not in kind.__annotations__)
        declared = [("context", Context, MISSING), ("config", ConfigFlag, None)]
        declared += [(field.name, field.type, field.default) for field in flags]
        keyword, empty = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
        vars(command)["__signature__"] = inspect.Signature(
            [
                inspect.Parameter(name, keyword, default=empty if default is MISSING else default, annotation=hint)
                for name, hint, default in declared
            ]
        )
        command.__name__, command.__doc__ = function.__name__, function.__doc__
        command.__annotations__ = {name: hint for name, hint, _ in declared}
        return command

    return decorate


ConfigFlag = Annotated[
    list[Path] | None,
    Option(
        help="A YAML file with values for these flags, in lines such as 'seed: 1'. A flag on the command line wins "
        "over the file. If you repeat --config, a later file wins over an earlier one.",
        metavar="FILE",
        is_eager=True,
        callback=read_config_files,
    ),
]
TokenizerFlag = Annotated[
    str | None,
    Option(
        help="The tokenizer's folder or hub name, or 'bytes' for one token per byte.",
        metavar="NAME",
        show_default="the model's",
        rich_help_panel=MODEL_PANEL,
    ),
]
ChatTemplateFlag = Annotated[
    Path | None,
    Option(
        help="A Jinja file that turns chats into text.",
        metavar="FILE",
        show_default="the tokenizer's",
        rich_help_panel=DATA_PANEL,
    ),
]
ChatTemplateKwargsFlag = Annotated[
    str | None,
    Option(
        help="The chat template's variables, such as '{\"enable_thinking\": false}'. A row of the data can "
        "override them.",
        metavar=JSON,
        rich_help_panel=DATA_PANEL,
    ),
]
TextColumnFlag = Annotated[
    str | None,
    Option(
        help="The column that holds a row's text, chat or token ids.",
        metavar="NAME",
        show_default="text, messages, input_ids, or the columns of a common chat format",
        rich_help_panel=DATA_PANEL,
    ),
]
PackingFlag = Annotated[
    Packing | None,
    Option(
        help="How documents are packed into sequences. 'whole' cuts only documents that are longer than --seq-len. "
        "'cut' fills every sequence, and cuts text anywhere.",
        show_default="whole, but a resumed run keeps its own",
        rich_help_panel=DATA_PANEL,
    ),
]
StageFlag = Annotated[
    StageName | None,
    Option(
        help="The training stage, which decides whether attention is dense or sparse, and which weights train.",
        show_default="sparse, or base for a model without indexers",
        rich_help_panel=MODEL_PANEL,
    ),
]
PrecisionFlag = Annotated[
    Precision | None,
    Option(
        help="The dtype to compute in. Weights that train, and the optimizer's state, stay in fp32.",
        show_default="bf16 on accelerators, and fp32 on a CPU",
        rich_help_panel=MEMORY_PANEL,
    ),
]
OffloadFlag = Annotated[
    bool,
    Option(
        help="Keep the weights, the gradients and the optimizer's state in host memory.", rich_help_panel=MEMORY_PANEL
    ),
]
CheckpointingFlag = Annotated[
    bool,
    Option(
        help="Recompute each layer in the backward pass, instead of keeping its activations.",
        rich_help_panel=MEMORY_PANEL,
    ),
]
OffloadActivationsFlag = Annotated[
    bool,
    Option(
        help="Use activation checkpointing, and move the activations that it keeps to host memory.",
        rich_help_panel=MEMORY_PANEL,
    ),
]
RefetchFlag = Annotated[
    bool,
    Option(
        help="Fetch the other ranks' keys again in the backward pass, instead of keeping them. Activation "
        "checkpointing already does this.",
        rich_help_panel=MEMORY_PANEL,
    ),
]
LoraRankFlag = Annotated[
    int | None,
    Option(
        min=1, max=4096, help="Freeze the weights, and train LoRA adapters of this rank.", rich_help_panel=LORA_PANEL
    ),
]
EXPORT_DTYPE_HELP = (
    "The dtype of the exported model's weights. 'fp8' quantizes them in blocks, as FP8 releases are, and 'source' "
    "keeps the formats of the model that the run began with."
)
STOCHASTIC_HELP = "Quantize by rounding up or down at random. That keeps a small update on average, but adds noise."
LoraTargetsFlag = Annotated[
    str | None,
    Option(
        help="The projections that get an adapter, or all-linear as in peft. The routed experts' are "
        "experts.gate_up_proj and experts.down_proj.",
        metavar=f"NAME{COMMA_SEPARATED}",
        show_default="those of attention and of pretrained indexers",
        rich_help_panel=LORA_PANEL,
    ),
]
