"""What `longshard plan` works out, and what it shows."""

from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from transformers import AutoConfig

from longshard.data import byte_tokenizer
from longshard.dtensor import UserError
from longshard.models import build_on_meta, model_types, read_config, spec_of
from longshard.models.converting import converted_config
from longshard.models.preset import preset_config
from longshard.planning import USABLE, Job, Weights, balance, fits, meshes, peak_memory, ranked, traffic

from ..inputs import choose_stage
from ..lora import check_lora, lora_config
from ..options import PRESET, Device, Precision
from .options import PlanOptions

_GIB = 2**30
_SUGGESTIONS = 6
_LONGEST_LAYOUT = 2**24
"""Laying out more tokens would take minutes."""


def job_of(options: PlanOptions) -> Job:
    """Return the job that the flags describe, before a mesh is chosen."""
    if options.topk:
        config = converted_config(options.model, options.topk)
    elif options.model in model_types() and not Path(options.model).exists():
        config = AutoConfig.for_model(options.model)
    else:
        config = preset_config(byte_tokenizer()) if options.model == PRESET else read_config(options.model)
    stage = choose_stage(options.stage, config, options.model)
    lora, on_cpu = lora_config(options.lora_rank, None, options.lora_targets), options.device == Device.CPU
    model = check_lora(lora, config, [stage]) if lora else build_on_meta(config)
    return Job(
        spec_of(config).sizes(config),
        Weights.of(model, stage),
        stage,
        options.seq_len,
        options.devices,
        itemsize=4 if options.precision == Precision.FP32 or (on_cpu and not options.precision) else 2,
        lora=lora is not None,
        checkpointed=options.activation_checkpointing,
        refetch_keys=options.refetch_keys,
        accumulates=options.accumulate > 1,
        on_cpu=on_cpu,
    )


def show_plan(options: PlanOptions) -> None:
    """Print the projection for the best mesh, and the other meshes that fit."""
    job, limit = job_of(options), options.memory * _GIB
    every = ranked(list(meshes(job)), limit)
    sizes = {name: size for name in ("cp", "ep", "replicas") if (size := getattr(options, name))}
    if not (jobs := [each for each in every if all(getattr(each, name) == size for name, size in sizes.items())]):
        experts = f"the {job.sizes.experts} experts too" if job.sizes.experts else "be 1, as the model has no experts"
        raise UserError(
            f"No mesh of {options.devices} devices has these sizes. --cp and --ep must each divide the devices of a "
            f"replica, and --ep {experts}."
        )
    best, console = jobs[0], Console(markup=False, highlight=False)
    memory, sent = peak_memory(best), traffic(best)
    console.print(f"Projection for {_flags(best)}: {best.tokens:,} tokens a rank, stage {job.stage}\n", soft_wrap=True)
    console.print(_amounts("Memory a rank, at its peak", memory._asdict()))
    console.print(_amounts("Sent by a rank, each micro-batch", sent._asdict()))
    if job.length <= _LONGEST_LAYOUT:
        tokens, pairs = balance(best)
        console.print(f"The fullest rank has {tokens:.3f} of the mean tokens, and {pairs:.3f} of the visible pairs.")
    if job.length > (positions := job.sizes.max_positions):
        console.print(f"A sequence past {positions:,} tokens needs a larger max_position_embeddings.")
    verdict = "fits" if fits(best, limit) else "does not fit"
    console.print(f"It {verdict} in {USABLE:.0%} of {options.memory:g} GiB.\n")

    others = [each for each in every if fits(each, limit)]
    if not others:
        helps = {"--activation-checkpointing": job.checkpointed, "--lora-rank": job.lora}
        advice = "".join(f"{flag}, " for flag, used in helps.items() if not used)
        console.print(f"No mesh fits. Try {advice}more --devices or a shorter --seq-len.", soft_wrap=True)
        return
    table = Table(
        "Meshes that fit, by their traffic", *map(_right, ("GiB", "Tokens a rank", "MiB sent a token")), box=None
    )
    for each in others[:_SUGGESTIONS]:
        gib, mib = peak_memory(each).total / _GIB, traffic(each).total / each.tokens / 2**20
        table.add_row(_flags(each), f"{gib:.1f}", f"{each.tokens:,}", f"{mib:.2f}")
    console.print(table)


def _flags(job: Job) -> str:
    return f"--cp {job.cp} --ep {job.ep} --replicas {job.replicas}"


def _right(title: str) -> Column:
    return Column(title, justify="right")


def _amounts(title: str, amounts: dict[str, float]) -> Table:
    table = Table(Column(title, width=34), Column("GiB", justify="right", width=9), box=None)
    for name, size in (amounts | {"total": sum(amounts.values())}).items():
        table.add_row(name.replace("_", " ").replace("fsdp", "FSDP"), f"{size / _GIB:,.2f}")
    table.add_row()
    return table
