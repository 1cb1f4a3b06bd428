"""What `longshard plan` works out, and what it shows."""

import math
from itertools import takewhile
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from transformers import AutoConfig

from longshard.data import byte_tokenizer
from longshard.dtensor import UserError
from longshard.models import build_on_meta, model_types, read_config_as_saved, spec_of
from longshard.models.internal import converted_config, preset_config
from longshard.planning import (
    USABLE,
    Capacity,
    Job,
    Speeds,
    Weights,
    balance,
    fits,
    host_memory,
    meshes,
    micro_batch_time,
    peak_memory,
    ranked,
    tokens_per_second,
    traffic,
)
from longshard.storage import QUANTIZATION_KEYS
from longshard.train.internal import released_packings

from ..inputs import choose_stage
from ..lora import check_lora, lora_config
from ..options import PRESET, Device, Precision
from .options import PlanOptions

_GIB = 2**30
_SUGGESTIONS = 6


def job_of(options: PlanOptions) -> Job:
    """Return the job that the flags describe, before a mesh is chosen."""
    if options.topk:
        config = converted_config(options.model, options.topk, options.block_size)
    elif options.model in model_types() and not Path(options.model).exists():
        config = AutoConfig.for_model(options.model)
        if spec_of(config).released_as != "bf16":
            config.quantization_config = {"quant_method": "fp8"}
    else:
        config = preset_config(byte_tokenizer()) if options.model == PRESET else read_config_as_saved(options.model)
    formats = {key: vars(config).pop(key) for key in QUANTIZATION_KEYS if key in vars(config)}
    stage = choose_stage(options.stage, config, options.model)
    lora, on_cpu = lora_config(options.lora_rank, None, options.lora_targets), options.device == Device.CPU
    model = check_lora(lora, config, [stage]) if lora else build_on_meta(config)
    return Job(
        spec_of(config).sizes(config),
        Weights.of(model, stage, released_packings(model, formats)),
        stage,
        options.seq_len,
        options.devices,
        itemsize=4 if options.precision == Precision.FP32 or (on_cpu and not options.precision) else 2,
        lora=lora is not None,
        checkpointed=options.activation_checkpointing or options.offload_activations,
        refetch_keys=options.refetch_keys,
        accumulates=options.accumulate > 1,
        device_type=options.device.value,
        offloads_activations=options.offload_activations,
        offloads_weights=options.offload,
        document_length=options.document_len,
        devices_per_machine=options.devices_per_machine,
    )


def show_plan(options: PlanOptions) -> None:
    """Print the projection for the best mesh, and the other meshes that fit."""
    job, capacity = job_of(options), Capacity(options.memory * _GIB, (options.host_memory or math.inf) * _GIB)
    links = (options.link_speed, options.network_speed, options.host_link_speed)
    speeds = Speeds(options.tflops * 1e12, *(speed * 1e9 for speed in links))
    every = ranked(list(meshes(job)), capacity, speeds)
    sizes = {name: size for name in ("cp", "ep", "replicas") if (size := getattr(options, name))}
    if not (jobs := [each for each in every if all(getattr(each, name) == size for name, size in sizes.items())]):
        experts = f"the {job.sizes.experts} experts too" if job.sizes.experts else "be 1, as the model has no experts"
        raise UserError(
            f"No mesh of {options.devices} devices has these sizes. --cp and --ep must each divide the devices of a "
            f"replica, and --ep {experts}."
        )
    best, console = jobs[0], Console(markup=False, highlight=False)
    console.print(f"Projection for {_flags(best)}: {best.tokens:,} tokens a rank, stage {job.stage}\n", soft_wrap=True)
    console.print(_amounts("Memory a rank, at its peak", "GiB", peak_memory(best)._asdict(), 1 / _GIB))
    console.print(_amounts("Host memory a machine", "GiB", host_memory(best)._asdict(), 1 / _GIB))
    console.print(_amounts("Sent by a rank, each micro-batch", "GiB", traffic(best)._asdict(), 1 / _GIB))
    time = micro_batch_time(best, speeds)._asdict()
    seconds = {name if name == "compute" else f"waiting for {name}": value for name, value in time.items()}
    console.print(_amounts("Estimated time of a step", "seconds", seconds, options.accumulate))
    console.print(
        f"The time is an estimate, not a measurement. It assumes {options.tflops:g} TFLOP/s a device, and GB/s of "
        "{:g} within a machine, {:g} between machines and {:g} to the host.".format(*links),
        soft_wrap=True,
    )
    if shares := balance(best.length, best.longest_document, best.cp):
        console.print(
            "The fullest rank has {:.3f} of the mean tokens, and {:.3f} of the visible pairs.".format(*shares)
        )
    if job.total(lambda unit: unit.packed):
        console.print("The frozen weights stay in FP8 or FP4, as the model stores them.")
    if job.longest_document > (positions := job.sizes.max_positions):
        console.print(f"A document past {positions:,} tokens needs a larger max_position_embeddings.")
    verdict = "fits" if fits(best, capacity) else "does not fit"
    host = f" a device and {options.host_memory:g} GiB a host" if options.host_memory else ""
    console.print(f"It {verdict} in {USABLE:.0%} of {options.memory:g} GiB{host}.\n")

    if fitting := list(takewhile(lambda each: fits(each, capacity), every[:_SUGGESTIONS])):
        console.print(_suggestions(fitting, speeds))
    else:
        console.print(f"No mesh fits. Try {_advice(every[0], capacity)}.", soft_wrap=True)


def _advice(job: Job, capacity: Capacity) -> str:
    if fits(job, Capacity(capacity.device)):
        return "more --host-memory or more --devices"
    unused = {
        "--activation-checkpointing": not job.checkpointed,
        "--offload-activations": job.checkpointed and not job.offloads_activations,
        "--lora-rank": not job.lora,
    }
    return "".join(f"{flag}, " for flag, helps in unused.items() if helps) + "more --devices or a shorter --seq-len"


def _suggestions(jobs: list[Job], speeds: Speeds) -> Table:
    titles = ("GiB", "Tokens a rank", "Estimated tokens/s")
    table = Table("Meshes that fit, the fastest first", *(Column(title, justify="right") for title in titles), box=None)
    for job in jobs:
        gib, rate = peak_memory(job).total / _GIB, tokens_per_second(job, speeds)
        table.add_row(_flags(job), f"{gib:.1f}", f"{job.tokens:,}", f"{rate:,.0f}")
    return table


def _flags(job: Job) -> str:
    return f"--cp {job.cp} --ep {job.ep} --replicas {job.replicas}"


def _amounts(title: str, unit: str, amounts: dict[str, float], factor: float) -> Table:
    table = Table(Column(title, width=34), Column(unit, justify="right", width=9), box=None)
    for name, size in (amounts | {"total": sum(amounts.values())}).items():
        table.add_row(name.replace("_", " ").replace("fsdp", "FSDP"), f"{size * factor:,.2f}")
    table.add_row()
    return table
