"""What `longshard verify` does on each rank, and what it shows."""

import gc
import logging
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
import transformers
from rich.console import Console
from rich.table import Column, Table
from torch.distributed.device_mesh import DeviceMesh

from longshard.data import byte_tokenizer
from longshard.dtensor import mesh_device
from longshard.kernels import backend_choices
from longshard.models import ModulePaths, spec_of
from longshard.models.internal import preset_config
from longshard.train.stages import Stage

from ..inputs import choose_stage
from ..launch.rank import Launcher
from ..lora import check_lora, lora_config
from ..options import PRESET
from ..placement import compute_dtype, join_mesh, parallel_options
from .case import Case
from .comparison import Check, compare
from .options import VerifyOptions
from .parallel import parallel_step


def prepare(options: VerifyOptions, _ranks: int | None) -> tuple[Case, Stage]:
    """Read and check the model, and return the test case with the stage to run it in."""
    if options.model == PRESET:
        case = Case.of(preset_config(byte_tokenizer()), options.seq_len, options.seed, options.ep)
    else:
        case = Case.named(options.model, options.seq_len, options.seed, options.ep)
    stage = choose_stage(options.stage, case.config, options.model)
    if lora := lora_config(options.lora_rank, options.lora_alpha, options.lora_targets):
        check_lora(lora, case.config, [stage])
    return case, stage


def work(options: VerifyOptions, prepared: tuple[Case, Stage], launcher: Launcher) -> int:
    """Run the comparison on this rank. Returns 1 on a mismatch, and otherwise 0."""
    transformers.logging.disable_progress_bar()
    # This logger warns on every rank that the experts' gradients are gathered in two steps.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    (case, stage), mesh = prepared, join_mesh(options, launcher)
    settings, device = parallel_options(options, mesh), mesh_device(mesh)
    settings.stage = stage
    console = Console(quiet=dist.get_rank() != 0, markup=False, highlight=False)
    console.print(_describe(options, case, stage, mesh, bf16=compute_dtype(settings) == torch.bfloat16), soft_wrap=True)
    result = parallel_step(case, mesh, settings)
    # The other ranks exit now, because the reference may take longer than they would wait.
    dist.barrier()
    dist.destroy_process_group()
    if result is None:
        return 0
    gc.collect()  # this frees the sharded model, whose hooks form cycles
    checks = compare(case, settings, *result, device)
    console.print(_table(checks, spec_of(case.config).paths))
    for line in dict.fromkeys(f"{c.operator} ran on {c.backend}: {c.reason}" for c in backend_choices()):
        console.print(line, soft_wrap=True)
    if failed := sum(not check.passed for check in checks):
        console.print(f"MISMATCH: {failed} of {len(checks)} checks differ from transformers by more than rounding.")
        return 1
    console.print(f"All {len(checks)} checks match transformers {transformers.__version__}.")
    return 0


def _describe(options: VerifyOptions, case: Case, stage: Stage, mesh: DeviceMesh, *, bf16: bool) -> str:
    config, sizes = case.config, spec_of(case.config).sizes(case.config)
    size = f"{sizes.layers} layers, {sizes.experts or 'no'} experts and {sizes.vocabulary:,} token ids"
    shape = [*zip(mesh.mesh_dim_names or (), mesh.shape, strict=True), ("ep", options.ep)]
    dims = ", ".join(f"{name}={size}" for name, size in shape if size > 1)
    flags = ("offload", "activation_checkpointing", "offload_activations", "refetch_keys", "compile", "lora_rank")
    extras = "".join(f", --{flag.replace('_', '-')}" for flag in flags if getattr(options, flag))
    selection = sizes.selection
    return (
        f"{config.model_type} {'cut to' if case.is_cut else 'with'} {size}; "
        f"{'its own' if case.folder else 'random'} weights\n"
        f"Stage {stage}, {selection if sizes.topk else 'no indexers'}, "
        f"documents of up to {case.length:,} tokens; "
        f"{'bf16' if bf16 else 'fp32'} on {mesh.device_type}, {dims or 'one rank'}{extras}"
    )


def _table(checks: Sequence[Check], paths: ModulePaths) -> Table:
    """Make a row for each group, with the check that is closest to its limit, or farthest past it."""
    table = Table(Column("", no_wrap=True), "Error", "Limit", "", Column("Worst", overflow="fold"), box=None)
    for group in dict.fromkeys(check.group for check in checks):
        members = [check for check in checks if check.group == group]
        worst = max(members, key=lambda check: math.inf if math.isnan(check.error) else check.error / check.limit)
        verdict = "ok" if all(check.passed for check in members) else "FAILED"
        name = (
            ""
            if worst.name == group
            else worst.name.removeprefix(f"{paths.decoder}.").removesuffix(".weight").replace(f"{paths.attention}.", "")
        )
        table.add_row(group, f"{worst.error:.1e}", f"{worst.limit:.1e}", verdict, name)
    return table
