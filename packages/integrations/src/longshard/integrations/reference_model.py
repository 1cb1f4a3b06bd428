"""A reference or a teacher: a parallelized model of its own, or the trained model with its first weights."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from typing_extensions import override

from longshard.collectives import agree
from longshard.dtensor import get_device_handle
from longshard.fully_shard import local_part
from longshard.moe.internal import unwrapped
from longshard.train import Checkpoints, Teacher, parallel_state
from longshard.train.internal import MicroBatch, adapter_of, trains_under_lora
from longshard.train.stages import Stage

from .batch_model import BatchModel

_SUBFOLDER = "longshard-reference"


class ReferenceModel(BatchModel):
    """Runs a parallelized model without gradients or an indexer loss.

    Args:
        module: The parallelized model.
        keeps_weights: Whether to copy now what training will change. The copies take the place of the model's own for
            the length of each call. That needs no files, and gives the reference the model's mesh and precision.
    """

    def __init__(self, module: PreTrainedModel, *, keeps_weights: bool = False) -> None:
        super().__init__(module)
        self._copies = {each: each.detach().clone() for each in (_trained_parameters(module) if keeps_weights else ())}
        spec = parallel_state(module).spec
        routers = [unwrapped(moe.router) for moe in spec.moes(module)] if keeps_weights else []
        self._bias_name = spec.routing_bias or ""
        self._biases = {
            each: each.get_buffer(self._bias_name).clone() for each in routers if hasattr(each, self._bias_name)
        }

    @override
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().__call__(*args, **kwargs)

    def teach(self, micro: MicroBatch, beta: float) -> Teacher:
        """Run the model as a teacher."""
        with self._evaluating(), self.precision():
            return Teacher.of(self.module, micro, beta)

    def save(self, checkpoint: str, step: int) -> None:
        """Add the weights to a trainer's checkpoint, as is needed if `sync_ref_model` changes them."""
        with self.own_weights() as model:
            _weights_only(model, checkpoint).save(step)

    def resume(self, checkpoint: str) -> None:
        """Read what `save` has written."""
        with self.own_weights() as model:
            _weights_only(model, checkpoint).resume()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        state, was_training = parallel_state(self.module), self.module.training
        # The same attention, without the indexer loss. `set_stage` would also drop the gradients accumulated so far.
        stage, state.stage = state.stage, Stage.FROZEN if state.stage.attends_sparsely else Stage.BASE
        try:
            with torch.no_grad(), self.own_weights():
                self.module.eval()
                yield
        finally:
            state.stage = stage
            self.module.train(was_training)

    @contextmanager
    def own_weights(self) -> Iterator[PreTrainedModel]:
        """Yield the model while it holds the reference's weights. What is written to them is kept."""
        self._exchange_weights()
        try:
            yield self.module
        finally:
            self._exchange_weights()

    @override
    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """Yield the reference's own weights, which `sync_ref_model` moves toward the trained ones."""
        return iter(self._copies.values()) if self._copies else self.module.parameters(recurse)

    @override
    def state_dict(self, *_args: Any, **_kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """Return checksums in place of the sharded weights. TRL hashes this to name its cache of log-probabilities."""
        state = parallel_state(self.module)
        checksum = zlib.crc32(repr((state.stage.attends_sparsely, state.dtype, state.mp_policy, self.bf16)).encode())
        with self.own_weights() as model:
            for tensor in model.state_dict().values():
                checksum = zlib.crc32(local_part(tensor).cpu().reshape(-1).view(torch.uint8).numpy().data, checksum)
        return {"checksums": torch.tensor(agree(state.group, {}, [checksum])[0])}

    def _exchange_weights(self) -> None:
        if not self._copies:
            return
        self._wait_for_device()
        for parameter, copy in self._copies.items():
            present, other = local_part(parameter).detach(), local_part(copy)
            held = present.clone()
            present.copy_(other)
            other.copy_(held)
        for router, bias in self._biases.items():
            self._biases[router] = router.get_buffer(self._bias_name)
            setattr(router, self._bias_name, bias)
        self._wait_for_device()

    def _wait_for_device(self) -> None:
        """FSDP reads the shards on streams of its own, and expects only an optimizer step to change them."""
        if (device_type := parallel_state(self.module).mesh.device_type) != "cpu":
            get_device_handle(device_type).synchronize()


def _trained_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    whole = adapter_of(model) is None
    return [p for name, p in model.named_parameters() if whole or p.requires_grad or trains_under_lora(model, name)]


def _weights_only(model: PreTrainedModel, checkpoint: str) -> Checkpoints:
    return Checkpoints(Path(checkpoint, _SUBFOLDER), model, torch.optim.SGD(model.parameters()))  # SGD has no state
