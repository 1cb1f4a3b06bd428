"""The options of the commands that run on a mesh, and the checks on them that need no torch."""

import math
from dataclasses import asdict, dataclass
from typing import Annotated, ClassVar

from typer import Option
from typing_extensions import override

from .errors import fail
from .flags import (
    LORA_PANEL,
    MEMORY_PANEL,
    RANKS_PANEL,
    CheckpointingFlag,
    LoraRankFlag,
    LoraTargetsFlag,
    OffloadActivationsFlag,
    OffloadFlag,
    PrecisionFlag,
    RefetchFlag,
)
from .options import Device, check_peft, is_under_torchrun


@dataclass(frozen=True, kw_only=True)
class RankOptions:
    """The options of every command that runs on a mesh."""

    cp: Annotated[
        int,
        Option(
            min=1,
            help="Context parallelism (CP): the number of ranks that share each sequence.",
            rich_help_panel=RANKS_PANEL,
        ),
    ] = 1
    ep: Annotated[
        int,
        Option(
            min=1,
            help="Expert parallelism: the number of ranks that the experts are split over. It needs no extra ranks.",
            rich_help_panel=RANKS_PANEL,
        ),
    ] = 1
    ranks: Annotated[
        int | None,
        Option(
            min=1,
            help="The number of ranks to start on this machine. Under torchrun, the command uses its ranks instead.",
            show_default="one for each accelerator, or on a CPU as few as --cp, --ep and --replicas need",
            rich_help_panel=RANKS_PANEL,
        ),
    ] = None
    replicas: Annotated[
        int,
        Option(
            min=1,
            help="The number of copies of the parameters. Each copy is sharded over its share of the ranks.",
            rich_help_panel=RANKS_PANEL,
        ),
    ] = 1
    device: Annotated[
        Device | None,
        Option(
            help="The kind of device that the ranks compute on.",
            show_default="an accelerator, if there is one",
            rich_help_panel=RANKS_PANEL,
        ),
    ] = None
    timeout: Annotated[
        int,
        Option(
            min=1,
            max=10**6,
            help="The longest time that a rank waits for another.",
            metavar="SECONDS",
            rich_help_panel=RANKS_PANEL,
        ),
    ] = 600
    precision: PrecisionFlag = None

    saves_on_sigterm: ClassVar[bool] = False

    def check(self) -> None:
        """Refuse flags that contradict each other, and paths that do not exist.

        Under torchrun, a path may be missing on one machine only. It is then refused after the rendezvous instead, when
        the other machines can be told.
        """
        self.check_flags()
        if not is_under_torchrun():
            if self.ranks and (problem := self.mesh_problem(self.ranks)):
                fail(problem)
            self.check_machine()

    def check_flags(self) -> None:
        """Refuse values that are wrong on any machine."""
        for name, value in asdict(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                fail(f"--{name.replace('_', '-')} must be a finite number, not {value}.")

    def check_machine(self) -> None:
        """Refuse paths and libraries that this machine does not have."""

    @property
    def min_ranks(self) -> int:
        """The smallest number of ranks that the mesh fits."""
        return math.lcm(self.cp, self.ep) * self.replicas

    def mesh_problem(self, ranks: int) -> str | None:
        """Return why the mesh does not fit this number of ranks, or `None` if it fits."""
        if ranks % self.min_ranks == 0:
            return None
        return f"--cp, --ep and --replicas need {self.min_ranks} ranks, which does not divide the {ranks} rank(s)."


@dataclass(frozen=True, kw_only=True)
class StepOptions(RankOptions):
    """The options that decide how a training step is computed, which `train` and `verify` share."""

    lora_rank: LoraRankFlag = None
    lora_alpha: Annotated[
        float | None,
        Option(
            min=1e-6,
            help="LoRA's alpha. The adapters' output is scaled by alpha / rank.",
            show_default="twice the rank",
            rich_help_panel=LORA_PANEL,
        ),
    ] = None
    lora_targets: LoraTargetsFlag = None
    offload: OffloadFlag = False
    activation_checkpointing: CheckpointingFlag = False
    offload_activations: OffloadActivationsFlag = False
    refetch_keys: RefetchFlag = False
    compile: Annotated[
        bool,
        Option(
            help="Compile the parts of each layer that treat every token alone. On a CPU it saves only memory.",
            rich_help_panel=MEMORY_PANEL,
        ),
    ] = False

    @override
    def check_flags(self) -> None:
        super().check_flags()
        if not self.lora_rank and (self.lora_alpha is not None or self.lora_targets):
            fail("--lora-alpha and --lora-targets need --lora-rank.")

    @override
    def check_machine(self) -> None:
        check_peft(self.lora_rank)
