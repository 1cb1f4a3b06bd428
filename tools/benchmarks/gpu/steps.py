"""One forward and backward of a model at its real widths, in every stage, beside transformers."""

from collections.abc import Mapping
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from longshard.dtensor import get_device_handle, init_mesh, mesh_device
from longshard.fully_shard import local_part
from longshard.kernels import choice
from longshard.models import build_on_meta, spec_of
from longshard.models.attention.indexer import add_indexers, has_added_indexers
from longshard.planning import Job, Weights, operations
from longshard.train import parallelize, set_stage, shard_batch
from longshard.train.stages import Stage

from .models import check_backends, config_of
from .tasks import Settings
from .timing import matmul_tflops, record_profile, seconds

_LOSS_TOLERANCE = 1e-2
_GRADIENT_TOLERANCE = 0.2
"""In bf16, two backends choose other keys and experts for some tokens. A wrong kernel is off by about 1."""


def time_steps(settings: Settings, model: str) -> None:
    lengths, report = [6] if settings.is_rehearsal else [4096, 16384], settings.report
    mesh, config, limit = init_mesh(), config_of(model, tiny=settings.is_rehearsal), matmul_tflops(settings)
    ids, device, stock_loss = torch.randint(config.vocab_size, (1, lengths[-1])), mesh_device(mesh), None
    with report.attempt(f"{model}, transformers"):
        batch = dict.fromkeys(["input_ids", "labels"], ids[:, : lengths[0]].to(device))
        stock_loss, stock_figures = _time(_in_bf16(_build(config, device)), batch, settings)
    network = parallelize(_build(config, device), mesh)
    for tokens in lengths:
        batch = shard_batch(dict.fromkeys(["input_ids", "labels"], ids[:, :tokens]), mesh)
        for stage in Stage:
            with report.attempt(name := f"{model}, {tokens:,} tokens, {stage}"):
                set_stage(network, stage)
                loss, figures = _time(network, batch, settings)
                job = Job(spec_of(config).sizes(config), Weights.of(build_on_meta(config), stage), stage, tokens, 1)
                rate = tokens * operations(job).total / figures["ms"] / 1e9
                report.compare(name, _error(network, batch), _GRADIENT_TOLERANCE, **figures, of_matmul=rate / limit)
                record_profile(name, lambda: _step(network, batch), settings)  # noqa: B023
                # transformers runs added indexers' models densely.
                if stock_loss and (tokens, stage) == (lengths[0], "base" if has_added_indexers(config) else "frozen"):
                    report.compare(
                        f"{name}, transformers", abs(stock_loss / loss - 1), _LOSS_TOLERANCE, **stock_figures
                    )
    check_backends(f"{model}, backends", report)
    torch.distributed.destroy_process_group()


def _build(config: PreTrainedConfig, device: torch.device) -> PreTrainedModel:
    torch.manual_seed(0)
    with device:
        network = AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    if has_added_indexers(config):
        add_indexers(network)
    return network


def _in_bf16(network: PreTrainedModel) -> PreTrainedModel:
    """Downcast a model's weights, but not RoPE's frequencies."""
    for parameter in network.parameters():
        parameter.data = parameter.data.bfloat16()
    return network


def _step(network: PreTrainedModel, batch: Mapping[str, object]) -> Tensor:
    network.zero_grad()
    out = network(**batch)
    out.loss.backward()
    return out.get("lm_loss", out.loss).detach()


def _time(network: PreTrainedModel, batch: Mapping[str, object], settings: Settings) -> tuple[float, dict[str, float]]:
    """Return the LM loss, and the step's time and the memory that it adds."""
    loss, device = float(_step(network, batch)), get_device_handle()
    network.zero_grad()
    device.reset_peak_memory_stats()
    idle, took = device.memory_allocated(), seconds(lambda: _step(network, batch), settings)
    return loss, {"ms": 1000 * took, "gib": (device.max_memory_allocated() - idle) / 2**30, "lm_loss": loss}


def _error(network: PreTrainedModel, batch: Mapping[str, object]) -> float:
    """Compare the gradients that the model holds with those of the same step on the torch backend."""
    found = {p: local_part(p.grad) for p in network.parameters() if p.grad is not None}
    with mock.patch.multiple(choice, _FOR_DEVICE={}, _CHOICES={}):
        _step(network, batch)
    squares = [[(own - local_part(p.grad)).norm() ** 2, local_part(p.grad).norm() ** 2] for p, own in found.items()]
    difference, size = map(sum, zip(*squares, strict=True))
    return float((difference / size).sqrt())
