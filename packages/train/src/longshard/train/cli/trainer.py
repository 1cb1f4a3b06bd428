"""The model, its optimizer and its data: what one step does."""

import math
import resource
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoModelForCausalLM, PreTrainedModel

from longshard.dtensor import get_device_handle, mesh_device
from longshard.fully_shard import CPUOffloadPolicy, MixedPrecisionPolicy, clip_grad_norm_

from ..checkpoints import state
from ..checkpoints.loading import ParallelOptions, allocate, read_weights
from ..data.packing import PackedSequences
from ..data.sharding import MicroBatch, shard_microbatches
from ..models.parallelize import parallelize
from ..models.recall import Recall, indexer_recall
from ..models.units import BF16
from .display import StepMetrics
from .inputs import Inputs
from .options import Options, Precision
from .schedule import Phase


class Trainer:
    def __init__(
        self, options: Options, inputs: Inputs, mesh: DeviceMesh, batch_size: int, checkpoint: Path | None
    ) -> None:
        self._options, self._mesh, self._batch_size = options, mesh, batch_size
        self._sequences = PackedSequences(inputs.corpus, options.seq_len, options.seed)
        torch.manual_seed(options.seed)
        self.model = _build_model(options, inputs, mesh, with_weights=checkpoint is None)
        groups = [
            {"params": [p for p in self.model.parameters() if p.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [p for p in self.model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        if checkpoint is not None:
            state.restore(checkpoint, self.model, self._optimizer, mesh.device_type)

    def tensors(self) -> dict[str, torch.Tensor]:
        return state.collect(self.model, self._optimizer, self._mesh.device_type)

    def step(self, phase: Phase, step: int, first_sequence: int) -> StepMetrics:
        began, rate = time.perf_counter(), phase.rate(step)
        losses = torch.zeros(2, device=mesh_device(self._mesh))
        for micro in self._micro_batches(first_sequence, self._options.accumulate):
            out = self.model(**micro)
            out.loss.backward()
            losses += torch.stack([out.lm_loss.detach(), out.indexer_loss.detach()])
        norm = float(clip_grad_norm_(self.model.parameters(), self._options.clip or math.inf))
        lm_loss, indexer_loss = losses.tolist()
        if not all(map(math.isfinite, (lm_loss, indexer_loss, norm))):
            raise ValueError(f"Step {step}'s loss or gradient is not finite. Try a lower rate, with another --output.")
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        tokens, memory = micro["shard"].totals.tokens, self._peak_memory_gib()
        speed = tokens / (time.perf_counter() - began)
        return StepMetrics(step, phase.stage, lm_loss, indexer_loss, rate, norm, tokens, speed, memory)

    @torch.no_grad()
    def sample(self) -> tuple[float, Recall | None]:
        """The LM loss and the recall on the sequences that end the first epoch, which training reaches last."""
        (micro,) = self._micro_batches(max(0, self._sequences.per_epoch - self._batch_size), 1)
        return float(self.model(**micro).lm_loss), indexer_recall(self.model, micro)

    def _micro_batches(self, first: int, count: int) -> list[MicroBatch]:
        """`count` of them, from sequence number `first` on. The data ranks take the sequences in turn."""
        size, data_ranks = self._batch_size, self._mesh.size() // self._options.cp
        starts, mine = range(first, first + count * size, size), dist.get_rank() // self._options.cp
        batches = [self._sequences.batch(range(start + mine, start + size, data_ranks)) for start in starts]
        return shard_microbatches(batches, self._mesh)

    def _peak_memory_gib(self) -> float:
        """Of the rank that has needed most."""
        device = mesh_device(self._mesh)
        if device.type == "cpu":
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        else:
            peak = get_device_handle(device.type).max_memory_allocated()
        largest = torch.tensor(peak / 2**30, device=device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return float(largest)


def _build_model(options: Options, inputs: Inputs, mesh: DeviceMesh, *, with_weights: bool) -> PreTrainedModel:
    settings = ParallelOptions(
        indexer_loss_weight=options.indexer_loss_weight,
        mp_policy={None: None, Precision.FP32: MixedPrecisionPolicy(), Precision.BF16: BF16}[options.precision],
        offload_policy=CPUOffloadPolicy() if options.offload else None,
        activation_checkpointing=options.activation_checkpointing,
    )
    if inputs.weights is None:
        preset: PreTrainedModel = AutoModelForCausalLM.from_config(inputs.config)
        return parallelize(preset, mesh, **settings)
    model = allocate(inputs.config, mesh, torch.float32, settings)
    if with_weights:
        read_weights(model, inputs.weights)
    return model
