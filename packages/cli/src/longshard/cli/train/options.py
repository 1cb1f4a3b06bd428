"""The options of `longshard train`, and the checks on them that need no torch."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, ClassVar

from typer import Option
from typing_extensions import override

from ..config_file import COMMA_SEPARATED
from ..errors import fail
from ..flags import (
    DATA_HELP,
    DATA_PANEL,
    EXPORT_DTYPE_HELP,
    LORA_PANEL,
    MODEL_PANEL,
    STOCHASTIC_HELP,
    ChatTemplateFlag,
    ChatTemplateKwargsFlag,
    PackingFlag,
    TextColumnFlag,
    TokenizerFlag,
)
from ..options import LONGEST, PRESET, ExportDtype, StageName, check_template_variables
from ..paths import check_data, check_model, check_output, check_tokenizer
from .optimizer_options import OptimizerOptions

SEQ_LEN = 512
"""The default of `--seq-len`."""
EVAL_EVERY = 100
"""The default of `--eval-every`."""
PROJECT = "longshard"
"""The default of `--tracker-project`."""


class TrackerName(StrEnum):
    """A tracker. Its name is also that of its Python package, and of the extra that installs it."""

    TENSORBOARD = "tensorboard"
    WANDB = "wandb"
    MLFLOW = "mlflow"


class IndexerWarmup(StrEnum):
    """How stage `dense` trains the indexers."""

    RETRIEVAL = "retrieval"
    """On text with planted lookups, and with orthogonalized gradients."""
    PLAIN = "plain"
    """On the data as it is, with plain AdamW."""


_STAGES, _EVALUATION = "Steps and stages", "Evaluation"
_LOGGING, _SAVING = "Trackers and profiling", "Checkpoints and export"


@dataclass(frozen=True, kw_only=True)
class TrainOptions(OptimizerOptions):
    """The flags of `longshard train`."""

    output: Annotated[
        Path,
        Option(
            help="The folder for the metrics, the checkpoints and the trained model. If it holds an unfinished run, "
            "the command resumes it.",
            metavar="FOLDER",
        ),
    ]
    model: Annotated[
        str,
        Option(
            help=f"The model's folder or hub name, or '{PRESET}' for a small, untrained model.",
            metavar="NAME",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = PRESET
    tokenizer: TokenizerFlag = None
    extend_context: Annotated[
        int | None,
        Option(
            min=2,
            max=LONGEST,
            help="Extend the model's context to this many positions with YaRN. The export keeps the setting.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None
    original_context: Annotated[
        int | None,
        Option(
            min=1,
            max=LONGEST,
            help="The length that --extend-context counts from. Qwen3's makers count from 32768.",
            show_default="what the model's config states",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None
    data: Annotated[
        list[str] | None,
        Option(
            help=DATA_HELP,
            metavar="SOURCE",
            show_default="the source code of Python's standard library",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None
    data_weights: Annotated[
        str | None,
        Option(
            help="Each --data's share of the training tokens, such as 3,1. A source that runs out is repeated.",
            metavar=f"NUMBER{COMMA_SEPARATED}",
            show_default="in proportion to their sizes",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None
    text_column: TextColumnFlag = None
    chat_template: ChatTemplateFlag = None
    chat_template_kwargs: ChatTemplateKwargsFlag = None
    seq_len: Annotated[
        int | None,
        Option(
            min=2,
            max=LONGEST,
            help="The number of tokens in a packed sequence.",
            show_default=f"{SEQ_LEN}, or the model's positions if it has fewer",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None
    packing: PackingFlag = None
    seed: Annotated[
        int,
        Option(
            min=0, max=2**32 - 1, help="The seed of the data's order and of new weights.", rich_help_panel=DATA_PANEL
        ),
    ] = 0
    steps: Annotated[
        int, Option(min=1, help="The number of optimizer steps, in all stages together.", rich_help_panel=_STAGES)
    ] = 100
    base_steps: Annotated[
        int,
        Option(
            min=0,
            help="The number of steps in the first stage, 'base'. It trains everything but the indexers, with dense "
            "attention.",
            rich_help_panel=_STAGES,
        ),
    ] = 0
    dense_steps: Annotated[
        int,
        Option(
            min=0,
            help="The number of steps in the next stage, 'dense'. It trains only the indexers, to imitate dense "
            "attention.",
            rich_help_panel=_STAGES,
        ),
    ] = 0
    indexer_warmup: Annotated[
        IndexerWarmup | None,
        Option(
            help="How stage 'dense' trains. 'retrieval' plants lookups in the text and orthogonalizes the gradients, "
            "so that the model still finds facts in its context. 'plain' does neither.",
            show_default="retrieval for indexers from convert, or else plain, but a resumed run keeps its own",
            rich_help_panel=_STAGES,
        ),
    ] = None
    stage: Annotated[
        StageName,
        Option(
            help="The stage of the remaining steps. 'sparse' trains everything with top-k attention, and 'frozen' "
            "everything but the indexers. A model without indexers needs 'base'.",
            rich_help_panel=_STAGES,
        ),
    ] = StageName.SPARSE
    batch_size: Annotated[
        int | None,
        Option(
            min=1,
            help="The number of sequences in a micro-batch, on all ranks together.",
            show_default="one for each group of --cp ranks",
            rich_help_panel=_STAGES,
        ),
    ] = None
    accumulate: Annotated[
        int, Option(min=1, help="The number of micro-batches in a step.", rich_help_panel=_STAGES)
    ] = 1
    merge: Annotated[
        bool, Option(help="Also export the model with the adapter merged into it.", rich_help_panel=LORA_PANEL)
    ] = False
    eval_data: Annotated[
        list[str] | None,
        Option(
            help="Held-out data, named in the same ways as --data. Its documents are never trained on.",
            metavar="SOURCE",
            rich_help_panel=_EVALUATION,
        ),
    ] = None
    eval_every: Annotated[
        int | None,
        Option(
            min=1,
            help="Evaluate every N steps, and after the last step.",
            show_default=str(EVAL_EVERY),
            rich_help_panel=_EVALUATION,
        ),
    ] = None
    eval_sequences: Annotated[
        int | None,
        Option(
            min=1, help="Evaluate on a fixed sample of N sequences.", show_default="all", rich_help_panel=_EVALUATION
        ),
    ] = None
    recall: Annotated[
        bool,
        Option(
            help="Measure the indexers' recall, which is the share of dense attention that their top-k keys get, at "
            "the start and after each stage.",
            rich_help_panel=_EVALUATION,
        ),
    ] = True
    retrieval: Annotated[
        bool,
        Option(
            help="End a run that has warmed up indexers from convert with a short test of retrieval.",
            rich_help_panel=_EVALUATION,
        ),
    ] = True
    tracker: Annotated[
        list[TrackerName] | None,
        Option(
            help="Also send the metrics to TensorBoard, Weights & Biases or MLflow. Repeat the flag for several.",
            rich_help_panel=_LOGGING,
        ),
    ] = None
    tracker_project: Annotated[
        str | None,
        Option(
            help="The project in Weights & Biases, or the experiment in MLflow.",
            metavar="NAME",
            show_default=f"WANDB_PROJECT or MLFLOW_EXPERIMENT_NAME if it is set, or else '{PROJECT}'",
            rich_help_panel=_LOGGING,
        ),
    ] = None
    tensorboard: Annotated[bool, Option(help="This is short for --tracker tensorboard.", rich_help_panel=_LOGGING)] = (
        False
    )
    profile: Annotated[
        str | None,
        Option(
            help="Write a torch.profiler trace of these steps on each rank to OUTPUT/profile, as in 5 or 5-7,100.",
            metavar=f"STEPS{COMMA_SEPARATED}",
            rich_help_panel=_LOGGING,
        ),
    ] = None
    save_every: Annotated[
        int,
        Option(
            min=0,
            help="Save a checkpoint every N steps, and after the last step. With 0, the run saves only on SIGTERM.",
            rich_help_panel=_SAVING,
        ),
    ] = 100
    keep: Annotated[
        int,
        Option(
            min=1,
            help="The number of checkpoints to keep. A run that warms up indexers from convert also saves and keeps "
            "the end of each stage.",
            rich_help_panel=_SAVING,
        ),
    ] = 3
    new_data: Annotated[
        bool,
        Option(
            "--new-data",
            help="Resume the weights and the optimizer although the data has changed. The new data starts from its "
            "beginning.",
            rich_help_panel=_SAVING,
        ),
    ] = False
    export_dtype: Annotated[ExportDtype, Option(help=EXPORT_DTYPE_HELP, rich_help_panel=_SAVING)] = ExportDtype.FP32
    stochastic_rounding: Annotated[bool, Option(help=STOCHASTIC_HELP, rich_help_panel=_SAVING)] = False

    saves_on_sigterm: ClassVar[bool] = True

    @override
    def check_flags(self) -> None:
        super().check_flags()
        check_template_variables(self.chat_template_kwargs)
        if (self.eval_every or self.eval_sequences) and not self.eval_data:
            fail("--eval-every and --eval-sequences need --eval-data.")
        if self.merge and not self.lora_rank:
            fail("--merge needs --lora-rank.")
        if self.lora_rank and self.model == PRESET:
            fail("--lora-rank needs a --model: the preset has no trained weights to adapt.")
        if self.model == PRESET and (self.prediction_loss_weight or self.export_dtype is ExportDtype.SOURCE):
            fail("--prediction-loss-weight and --export-dtype source need a --model.")
        if self.stochastic_rounding and not self.export_dtype.may_quantize:
            fail("--stochastic-rounding needs --export-dtype fp8 or source.")
        if self.base_steps + self.dense_steps > self.steps:
            fail(
                f"--steps counts all steps, so it must be at least --base-steps plus --dense-steps "
                f"({self.base_steps + self.dense_steps}), not {self.steps}."
            )
        if self.data_weights is not None and len(self.source_weights) != len(self.data or ()):
            fail(
                f"--data-weights needs one weight for each --data, but it has {len(self.source_weights)} "
                f"and there are {len(self.data or ())}."
            )
        if self.extend_context and self.seq_len and self.seq_len > self.extend_context:
            fail(f"--seq-len {self.seq_len} is past --extend-context {self.extend_context}. Raise --extend-context.")
        if self.original_context and not self.extend_context:
            fail("--original-context needs --extend-context.")
        if self.tracker_project and not set(self.trackers) - {TrackerName.TENSORBOARD}:
            fail("--tracker-project needs --tracker wandb or --tracker mlflow.")
        if any(steps[-1] > self.steps for steps in self.profiled_steps):
            fail(f"--profile {self.profile} is past the last step, which is --steps {self.steps}.")

    @override
    def check_machine(self) -> None:
        super().check_machine()
        check_output(self.output)
        if self.model != PRESET:
            check_model(self.model)
        check_tokenizer(self.tokenizer, self.chat_template)
        check_data("--data", self.data)
        check_data("--eval-data", self.eval_data)
        if problem := self.tracker_problem():
            fail(problem)

    @property
    def trackers(self) -> list[TrackerName]:
        """The trackers of `--tracker` and `--tensorboard`, each once."""
        return list(dict.fromkeys([*(self.tracker or ()), *([TrackerName.TENSORBOARD] if self.tensorboard else ())]))

    def tracker_problem(self) -> str | None:
        """Return how to install the trackers that are missing, or `None` if all are there."""
        if not (missing := [name for name in self.trackers if find_spec(name) is None]):
            return None
        return f"Logging to {' and '.join(missing)} needs the extra of that name, or `pip install {' '.join(missing)}`."

    @property
    def profiled_steps(self) -> list[range]:
        """The steps in `--profile`, as one range for each of its entries."""
        ranges = []
        for entry in [] if self.profile is None else self.profile.split(","):
            bounds = re.fullmatch(r"\s*(\d{1,18})(?:\s*-\s*(\d{1,18}))?\s*", entry)
            steps = range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1) if bounds else range(0)
            if not steps or steps[0] < 1:
                fail(f"--profile takes steps from 1 on, or ranges of them, as in 5 or 5-7,100, not {self.profile!r}.")
            ranges.append(steps)
        return ranges

    @property
    def source_weights(self) -> list[float]:
        """The numbers in `--data-weights`. The list is empty without that flag."""
        if self.data_weights is None:
            return []
        try:
            weights = [float(weight) for weight in self.data_weights.split(",")]
        except ValueError:
            fail(f"--data-weights takes numbers separated by commas, such as 3,1, not {self.data_weights!r}.")
        if not all(0 < weight < math.inf for weight in weights):
            fail(f"--data-weights must be positive and finite, not {self.data_weights}. Leave out a source to drop it.")
        return weights

    def evaluates_after(self, step: int) -> bool:
        """Return whether the held-out data is evaluated after this step."""
        return bool(self.eval_data) and (step % (self.eval_every or EVAL_EVERY) == 0 or step == self.steps)
