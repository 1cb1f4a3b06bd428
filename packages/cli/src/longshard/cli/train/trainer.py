"""The model, its optimizer and its data: what one step does."""

import math
import resource
import sys
import time
from collections import Counter, defaultdict
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoModelForCausalLM, PreTrainedModel

from longshard.data import SequenceStream
from longshard.data.retrieval import WithLookups
from longshard.dtensor import UserError, get_device_handle, mesh_device
from longshard.models.internal import DECAY_PARAMETERS, WeightFiles, longest_document
from longshard.train import (
    Checkpoints,
    clip_gradients,
    indexer_recall,
    orthogonalize_indexer_gradients,
    parallel_state,
    parallelize,
    update_routing_bias,
)
from longshard.train.internal import Phase, allocate, build, read_adapter, read_weights, stored_packings
from longshard.train.stages import Stage

from ..batches import micro_batches
from ..inputs import ModelInputs, choose_stage
from ..lora import with_token_rows
from ..placement import compute_dtype, parallel_options
from .display import Sample, StepMetrics
from .inputs import Inputs
from .options import IndexerWarmup, TrainOptions
from .output import Output
from .schedule import kept_steps

_LOSSES = ("lm_loss", "indexer_loss", "aux_loss", "prediction_loss")
_RETRIEVAL_BETA1 = 0.7
"""Orthogonalized gradients move the indexers so fast that a longer momentum would be out of date."""


class Trainer:
    """Builds the model and its optimizer, and runs steps.

    If `checkpoints` has any, the weights are not read from the model's folder, so resume one before the first step.
    """

    def __init__(self, options: TrainOptions, inputs: Inputs, mesh: DeviceMesh, output: Output) -> None:
        self._options, self._mesh, self._batch_size = options, mesh, output.batch_size
        self._sequences, self._model_inputs = inputs.sequences, inputs.model
        torch.manual_seed(options.seed)
        self.model = _build_model(options, inputs.model, mesh, output.record["lora_tokens"])
        # Kimi stores its vector of decay rates with four dimensions.
        decays = {p: p.ndim > 1 and not name.endswith(DECAY_PARAMETERS) for name, p in self.model.named_parameters()}
        groups = [
            {"params": [p for p in decays if decays[p]], "weight_decay": options.weight_decay},
            {"params": [p for p in decays if not decays[p]], "weight_decay": 0.0},
        ]
        betas = options.adam_beta1, options.adam_beta2
        self._optimizer = torch.optim.AdamW(groups, betas=betas, eps=options.adam_epsilon, fused=True)
        kept = kept_steps(options, inputs.model.config)
        self.checkpoints = Checkpoints(
            output.checkpoints, self.model, self._optimizer, keep=options.keep, keep_steps=kept
        )
        # A checkpoint holds all the weights, except those that LoRA freezes.
        if inputs.model.weights and (options.lora_rank or not self.checkpoints.steps):
            read_weights(self.model, inputs.model.weights)

    def load_result(self, output: Output) -> None:
        """Load a finished run's export, which is there even if no checkpoint is."""
        if self._options.lora_rank:
            read_adapter(self.model, output.adapter)
        else:
            read_weights(self.model, WeightFiles(output.model))

    def step(self, phase: Phase, step: int, first_sequence: int) -> StepMetrics:
        """Train one optimizer step, on the sequences from number `first_sequence` on."""
        began, rate = time.perf_counter(), phase.rate(step)
        numbers = range(first_sequence, first_sequence + self._batch_size * self._options.accumulate)
        sums, loads = dict[str, torch.Tensor](), []
        for_retrieval = phase.stage is Stage.DENSE and self._options.indexer_warmup is IndexerWarmup.RETRIEVAL
        sequences = self._with_lookups if for_retrieval else self._sequences
        for micro in micro_batches(sequences, numbers, self._batch_size, self._mesh):
            out = self.model(**micro)
            out.loss.backward()
            sums = {name: sums.get(name, 0) + out[name].detach() for name in _LOSSES if name in out}
            loads.append(out.expert_load)
        norms = clip_gradients(self.model, self._options.clip or math.inf)
        norm, indexer_norm = float(norms.model), None if norms.indexers is None else float(norms.indexers)
        losses = {name: float(total) for name, total in sums.items()}
        if not all(map(math.isfinite, (*losses.values(), norm, indexer_norm or 0))):
            raise UserError(f"Step {step}'s loss or gradient is not finite. Try a lower rate, with another --output.")
        if for_retrieval:
            orthogonalize_indexer_gradients(self.model)
        beta1 = min(self._options.adam_beta1, _RETRIEVAL_BETA1 if for_retrieval else 1)
        for group in self._optimizer.param_groups:
            group["lr"], group["betas"] = rate, (beta1, self._options.adam_beta2)
        self._optimizer.step()
        self._optimizer.zero_grad()
        load = torch.stack(loads).sum(0)
        if self._options.routing_bias_rate and phase.stage.trains_model:
            update_routing_bias(self.model, load, self._options.routing_bias_rate)
        tokens, memory = micro["shard"].totals.tokens, self._peak_memory_gib()
        speed = tokens / (time.perf_counter() - began)
        overload, idle = _load_metrics(load)
        return StepMetrics(
            step=step,
            stage=phase.stage,
            learning_rate=rate,
            grad_norm=norm,
            tokens=tokens,
            tokens_per_second=speed,
            peak_memory_gib=memory,
            indexer_grad_norm=indexer_norm,
            expert_overload=overload,
            idle_experts=idle,
            **losses,
        )

    @cached_property
    def _with_lookups(self) -> SequenceStream:
        model = self._model_inputs
        sizes = {"vocabulary": model.sizes.vocabulary, "positions": longest_document(model.config)}
        return WithLookups(self._sequences, model.tokenizer, **sizes, seed=self._options.seed)

    @torch.no_grad()
    def sample(self, moment: str) -> Sample:
        """Measure the LM loss and the recall on the sequences that end the first epoch, which training reaches last."""
        first = max(0, self._sequences.per_epoch - self._batch_size)
        (micro,) = micro_batches(self._sequences, range(first, first + self._batch_size), self._batch_size, self._mesh)
        lm_loss, recall = float(self.model(**micro).lm_loss), indexer_recall(self.model, micro)
        return [moment, lm_loss, recall and list(recall)]

    @torch.no_grad()
    def evaluate(self, held_out: SequenceStream) -> dict[str, float]:
        """Return the means over all the held-out tokens, under their names in `StepMetrics`."""
        numbers = range(held_out.per_epoch)[: self._options.eval_sequences]
        sums, counts = defaultdict[str, float](float), Counter[str]()
        for first in numbers[:: self._batch_size]:
            (micro,) = micro_batches(held_out, numbers[first : first + self._batch_size], self._batch_size, self._mesh)
            out = self.model(**micro, output_statistics=self._options.prediction_loss_weight > 0)
            totals = micro["shard"].totals
            averaged = {"lm_loss": totals.labels, "indexer_loss": totals.tokens}
            averaged |= dict.fromkeys(("prediction_loss", "prediction_accuracy"), totals.second_labels)
            for name in averaged.keys() & out.keys():
                sums[name] += float(out[name]) * averaged[name]
                counts[name] += averaged[name]
        return {f"eval_{name}": sums[name] / max(1, counts[name]) for name in sorted(sums)}

    def _peak_memory_gib(self) -> float:
        """Return the highest peak memory of any rank."""
        device = mesh_device(self._mesh)
        if device.type == "cpu":
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        else:
            peak = get_device_handle(device.type).max_memory_allocated()
        largest = torch.tensor(peak / 2**30, device=device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return float(largest)


def _load_metrics(load: torch.Tensor) -> tuple[float | None, int | None]:
    """Return the busiest expert's tokens over its layer's mean, and the number of experts that got none."""
    if not load.any():
        return None, None
    return float(load.max() * load.shape[1] / load[0].sum()), int((load == 0).sum())


def _build_model(
    options: TrainOptions, inputs: ModelInputs, mesh: DeviceMesh, lora_tokens: list[int]
) -> PreTrainedModel:
    """Build the parallelized model. The preset gets random weights, and any other's are allocated but not read."""
    settings = parallel_options(options, mesh)
    settings.stage = choose_stage(None, inputs.config, options.model)  # until the run sets its own
    settings.indexer_loss_weight = options.indexer_loss_weight
    settings.router_loss_weight = options.router_loss_weight
    settings.router_loss_per_layer = options.router_loss_per_layer
    settings.prediction_loss_weight = options.prediction_loss_weight
    settings.lora = with_token_rows(settings.lora, inputs.config, lora_tokens)
    if inputs.weights is None:
        preset: PreTrainedModel = AutoModelForCausalLM.from_config(inputs.config)
        return parallelize(preset, mesh, **settings.keywords())
    # Weights under an adapter need no fp32 master, and are in no checkpoint.
    dtype = compute_dtype(settings) if options.lora_rank else torch.float32
    model = build(inputs.config, mesh, dtype, settings)
    allocate(model, mesh, settings, stored_packings(model, inputs.weights))
    parallel_state(model).snapshot = inputs.snapshot
    return model
