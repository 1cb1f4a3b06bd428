"""The options of `longshard verify`."""

from dataclasses import dataclass

from typing_extensions import override

from ..options import PRESET, StageName, StepOptions
from ..paths import check_model


@dataclass(frozen=True)
class VerifyOptions(StepOptions):
    """The flags of `longshard verify`, whose help describes them."""

    model: str
    stage: StageName | None
    seq_len: int | None
    seed: int

    @override
    def check_machine(self) -> None:
        super().check_machine()
        if self.model != PRESET:
            check_model(self.model)
