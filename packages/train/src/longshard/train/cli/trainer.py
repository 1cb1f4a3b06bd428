"""The training loop."""

import json
import math
import resource
import sys
import time
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from longshard.dtensor import get_device_handle, mesh_device

from ..data.packing import PackedSequences
from ..data.sharding import MicroBatch, shard_microbatches
from ..models.parallelize import parallelize, set_stage
from ..models.recall import Recall, indexer_recall
from .display import Display, StepMetrics
from .inputs import Inputs
from .options import PRESET, Options
from .schedule import Phase, phases


class Trainer:
    def __init__(self, options: Options, inputs: Inputs, mesh: DeviceMesh) -> None:
        self._options, self._inputs, self._mesh = options, inputs, mesh
        self._sequences = PackedSequences(inputs.corpus, options.seq_len, options.seed)
        self._batch_size = options.batch_size or mesh.size() // options.cp
        torch.manual_seed(options.seed)
        if options.model == PRESET:
            model = AutoModelForCausalLM.from_config(inputs.config)
        else:
            model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_safetensors=True)
        if options.activation_checkpointing:
            model.activation_checkpointing_enable()
        self._model = parallelize(model.train(), mesh, indexer_loss_weight=options.indexer_loss_weight)
        groups = [
            {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def run(self) -> None:
        options, leads = self._options, dist.get_rank() == 0
        options.output.mkdir(parents=True, exist_ok=True)
        samples: list[tuple[str, float, Recall | None]] = []
        with Display(options.steps, quiet=not leads) as display:
            for phase in phases(options):
                set_stage(self._model, phase.stage)
                if options.recall and not samples:
                    samples.append(("start", *self._sample()))
                for step in phase.steps:
                    metrics = self._step(phase, step)
                    display.step(metrics)
                    if leads:
                        with (options.output / "metrics.jsonl").open("a") as log:
                            print(json.dumps(metrics._asdict()), file=log)
                if options.recall:
                    samples.append((f"after {phase.stage}", *self._sample()))
        if samples:
            display.recall(samples, self._inputs.config.index_topk)
        weights = get_model_state_dict(self._model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if leads:
            self._model.save_pretrained(options.output / "model", state_dict=weights)
            self._inputs.tokenizer.save_pretrained(options.output / "model")
        display.say(f"The trained model is in {options.output / 'model'}")

    def _micro_batches(self, first: int, count: int) -> list[MicroBatch]:
        """`count` of them, from sequence number `first` on. The data ranks take the sequences in turn."""
        size, data_ranks = self._batch_size, self._mesh.size() // self._options.cp
        starts, mine = range(first, first + count * size, size), dist.get_rank() // self._options.cp
        batches = [self._sequences.batch(range(start + mine, start + size, data_ranks)) for start in starts]
        return shard_microbatches(batches, self._mesh)

    def _step(self, phase: Phase, step: int) -> StepMetrics:
        began, accumulate = time.perf_counter(), self._options.accumulate
        losses = torch.zeros(2, device=mesh_device(self._mesh))
        for micro in self._micro_batches((step - 1) * accumulate * self._batch_size, accumulate):
            out = self._model(**micro)
            out.loss.backward()
            losses += torch.stack([out.lm_loss.detach(), out.indexer_loss.detach()])
        norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._options.clip or math.inf)
        norm = cast(DTensor, norm).full_tensor()
        lm_loss, indexer_loss = losses.tolist()
        if not all(map(math.isfinite, (lm_loss, indexer_loss, float(norm)))):
            raise ValueError(f"Step {step} has a loss or gradient that is not finite. Try a lower learning rate.")
        for group in self._optimizer.param_groups:
            group["lr"] = phase.rate(step)
        self._optimizer.step()
        self._optimizer.zero_grad()
        tokens, memory = micro["shard"].totals.tokens, self._peak_memory_gib()
        speed = tokens / (time.perf_counter() - began)
        return StepMetrics(
            step, phase.stage, lm_loss, indexer_loss, phase.rate(step), float(norm), tokens, speed, memory
        )

    @torch.no_grad()
    def _sample(self) -> tuple[float, Recall | None]:
        """The LM loss and the recall on the sequences that end the first epoch, which training reaches last."""
        (micro,) = self._micro_batches(max(0, self._sequences.per_epoch - self._batch_size), 1)
        return float(self._model(**micro).lm_loss), indexer_recall(self._model, micro)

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
