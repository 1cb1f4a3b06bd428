"""The options of `longshard plan`."""

import math
from dataclasses import asdict, dataclass

from ..errors import fail
from ..options import PRESET, Device, Precision, StageName, check_peft
from ..paths import check_model


@dataclass(frozen=True)
class PlanOptions:
    """The flags of `longshard plan`, whose help describes them."""

    model: str
    seq_len: int
    devices: int
    document_len: int | None
    cp: int | None
    ep: int | None
    replicas: int | None
    stage: StageName | None
    topk: int | None
    accumulate: int
    device: Device
    precision: Precision | None
    offload: bool
    activation_checkpointing: bool
    offload_activations: bool
    refetch_keys: bool
    lora_rank: int | None
    lora_targets: str | None
    memory: float
    host_memory: float | None
    devices_per_machine: int
    tflops: float
    link_speed: float
    network_speed: float
    host_link_speed: float

    def check(self) -> None:
        """Refuse flags that contradict each other, and a model or a library that is missing."""
        if self.lora_targets and not self.lora_rank:
            fail("--lora-targets needs --lora-rank.")
        if self.document_len and self.document_len > self.seq_len:
            fail(f"--document-len {self.document_len} is longer than --seq-len {self.seq_len}.")
        for name, value in asdict(self).items():
            if isinstance(value, float) and math.isnan(value):
                fail(f"--{name.replace('_', '-')} must be a number.")
        if self.model != PRESET:
            check_model(self.model)
        check_peft(self.lora_rank)
