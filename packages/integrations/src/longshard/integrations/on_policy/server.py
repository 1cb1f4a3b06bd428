"""TRL's client of a vLLM server, for a model whose weights are sharded."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor
from transformers import PreTrainedModel
from trl.generation.vllm_generation import VLLMGeneration
from typing_extensions import override

from longshard.collectives import failing_together
from longshard.models.internal import added_heads, check_served_config
from longshard.train import named_weights, parallel_state

from .leader import Leader
from .trl_private import generating_among

SEND_WEIGHTS = "send weights"


class ServerGeneration(VLLMGeneration):  # type: ignore[misc]
    """Sends the server the weights in its own form, and asks it once for each CP group.

    Args:
        leader: Has `send_weights` as its step `SEND_WEIGHTS`.
        data_group: The ranks that have this rank's place in their CP groups.
        **settings: TRL's arguments.

    Raises:
        UserError: If the server would attend otherwise than the model.
    """

    model: PreTrainedModel
    accelerator: Any

    def __init__(self, leader: Leader, data_group: dist.ProcessGroup, **settings: Any) -> None:
        self._leader, self._data_group = leader, data_group
        super().__init__(**settings)
        state = parallel_state(self.model)
        with failing_together(state.group):
            if state.sizes.topk and self.accelerator.is_main_process:
                served = self.vllm_client.get_server_info()["model_config"]
                overrides = served.get("hf_overrides")
                name = served.get("hf_config_path") or served["model"]
                check_served_config(self.model.config, name, overrides if isinstance(overrides, dict) else {})

    @override
    def sync_weights(self) -> None:
        self._leader.together(SEND_WEIGHTS)

    def send_weights(self) -> None:
        """Update the server's weights. Every rank makes this call."""
        # vLLM takes every rank of index 0 for the sender, and the trainer's accelerator gives that to a whole CP group.
        by_groups, self.accelerator = self.accelerator, PartialState()
        try:
            super().sync_weights()
        finally:
            self.accelerator = by_groups

    @override
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with generating_among(self._data_group):
            return super().generate(*args, **kwargs)

    @override
    def _iter_named_params(self) -> Iterator[tuple[str, Tensor]]:
        state, heads = parallel_state(self.model), added_heads(self.model.config)
        weights = named_weights(self.model, dtype=torch.bfloat16, serving="vllm" if state.sizes.topk else None)
        return ((key, tensor) for key, tensor in weights if key.partition(".")[0] not in heads)
