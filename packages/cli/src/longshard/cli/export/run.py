"""What `longshard export` does once its flags are checked."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch.distributed import HashStore  # type: ignore[attr-defined]

from longshard.dtensor import UserError
from longshard.models.internal import BASE_CONFIG, WeightFiles, check_dtype, find_snapshot, target_of, tokenizer_digest
from longshard.models.serving import check_servable, export_for_serving, write_for_serving
from longshard.storage import CheckpointReader, DamagedCheckpointError, atomic_folder
from longshard.train.internal import StoredModel, write_adapter, write_model

from ..inputs import ModelInputs, read_model
from ..launch.loopback import loopback_interface
from ..lora import lora_config, with_token_rows
from ..notices import cost_line
from ..options import PRESET, ExportDtype
from ..placement import export_dtype
from ..train.record import MODEL_DIGEST, config_digest
from .options import ExportOptions, Program, describe_kept, kept_checkpoints


def export_model(
    model: str, output: Path, program: Program, dtype: ExportDtype, check: bool, say: Callable[[str], None]
) -> None:
    """Write a model's folder for a program that runs it sparsely."""
    if cost := export_for_serving(model, output, program=program.value, dtype=export_dtype(dtype), check=check):
        say(cost_line(cost))
    say(f"The model is in {output}. Its README.md says how to run it.")


def export_checkpoint(options: ExportOptions, say: Callable[[str], None]) -> None:
    """Write the checkpoint that the options name, as the run's own export would.

    Args:
        options: The checked flags.
        say: Prints a line for the user.

    Raises:
        UserError: If the checkpoint is damaged, the run's model or tokenizer has changed, the program of
            `--serving` would not run it, or the output cannot be written. Nothing is left in the output then.
    """
    for note in options.notes:
        say(note)
    settings, output, stops = options.settings, options.output, options.text.stops_at_end_of_turn
    rank, alpha, targets = (settings.get(f"--lora-{name}") for name in ("rank", "alpha", "targets"))
    inputs, dtype = _read_model(options), export_dtype(options.dtype)
    if options.serving:
        check_servable(inputs.config, options.serving.value)
        check_dtype(inputs.config, options.serving.value, dtype)
        # Weights that are rewritten for the program are quantized only afterwards.
        if options.dtype.may_quantize and target_of(inputs.config, options.serving.value).rewrites:
            if options.stochastic_rounding:
                raise UserError("This model's weights are rewritten for serving. Leave --stochastic-rounding out.")
            dtype = torch.float32
    lora = with_token_rows(lora_config(rank, alpha, ",".join(targets or ())), inputs.config, options.lora_tokens)
    with _open_checkpoint(options, say) as checkpoint, _one_rank() as group:
        predicts = bool(settings.get("--prediction-loss-weight"))
        stored = StoredModel(group, checkpoint, inputs.config, lora, inputs.weights, predicts=predicts)
        if options.writes_adapter:
            write_adapter(
                stored.model,
                stored,
                output,
                snapshot=inputs.snapshot,
                tokenizer=inputs.tokenizer,
                overwrite=False,
                add_stops=stops,
            )
        else:
            stored.check_base()
            with _for_serving(options, options.serving, say) if options.serving else nullcontext(output) as folder:
                cost = write_model(
                    stored.model,
                    stored,
                    folder,
                    tokenizer=inputs.tokenizer,
                    dtype=dtype,
                    source=inputs.weights.folder if inputs.weights else "",
                    overwrite=False,
                    add_stops=stops,
                    stage=checkpoint.progress.get("stages", [None])[-1],
                    stochastic=options.stochastic_rounding,
                )
                if cost:
                    say(cost_line(cost))
    say(f"The {'adapter' if options.writes_adapter else 'model'} of step {checkpoint.progress['step']} is in {output}")
    if (output / BASE_CONFIG).exists():
        say(f"It needs the extended context: load its base model with {output / BASE_CONFIG}, or export with --merge.")


@contextmanager
def _for_serving(options: ExportOptions, program: Program, say: Callable[[str], None]) -> Iterator[Path]:
    """Yield a temporary folder for the run's own export, and then write that for the program.

    It lies inside the staging folder, so that the next export deletes it if this one is killed.
    """
    output = options.output.resolve()
    with atomic_folder(output, in_place=output.exists()) as staging, TemporaryDirectory(dir=staging) as scratch:
        yield (model := Path(scratch, "model"))
        say(f"Writing it for {program.value}{', and running it beyond top-k' if options.check else ''}.")
        dtype = export_dtype(options.dtype)
        cost = write_for_serving(model, staging, program=program.value, dtype=dtype, check=options.check)
        if cost and cost.error:
            say(cost_line(cost))


def _read_model(options: ExportOptions) -> ModelInputs:
    """Read the config and the tokenizer that the run had, and refuse files that have changed since."""
    text, name = options.text, options.model
    if options.settings[MODEL_DIGEST] != PRESET:
        _check_same_model(name, options.revisions.get(name), options.settings[MODEL_DIGEST], options.sufficient_config)
    context, original = options.settings.get("--extend-context"), options.settings.get("--original-context")
    inputs = read_model(
        name, text.tokenizer, None, 1, 1, [], context=context, original_context=original, revisions=options.revisions
    )
    if text.tokenizer_digest not in (None, tokenizer_digest(inputs.tokenizer.name_or_path)):
        raise UserError(
            f"The tokenizer files in {text.tokenizer or name} have changed since the run read them. Name an unchanged "
            "copy with --tokenizer, or these files to export them as they are now."
        )
    if text.chat_template is not None:
        inputs.tokenizer.chat_template = text.chat_template
    return inputs


def _check_same_model(name: str, revision: str | None, digest: str, sufficient_config: str | None) -> None:
    advice = "Name an unchanged copy of that with --model."
    try:
        found = (files := WeightFiles(find_snapshot(name, revision, with_weights=True) or name)).digest()
    except (ValueError, OSError) as error:
        raise UserError(f"{name} cannot be read as the model that the run began with. {advice}\n{error}") from error
    # A whole checkpoint takes no weights from the folder, except those that exports copy from it.
    if config_digest(files.folder) == sufficient_config and not any(map(files.is_carried, files.entries)):
        return
    if not found.startswith(digest):
        raise UserError(
            f"{name} differs, in its config or its weights, from the model that the run began with. {advice}"
        )


def _open_checkpoint(options: ExportOptions, say: Callable[[str], None]) -> CheckpointReader:
    """Open and check the checkpoint. A run that is still going may have deleted it since the flags were checked."""
    run, step = options.run, options.step
    while True:
        kept = kept_checkpoints(run)
        if step not in kept:
            if not (options.follows_latest and kept):
                raise UserError(f"The run has just deleted its checkpoint of step {step}. {describe_kept(run)}")
            step = max(kept)
        say(f"Checking the checkpoint of step {step}.")
        try:
            return CheckpointReader(kept[step])
        except DamagedCheckpointError as error:
            if kept[step].exists():
                raise UserError(f"{error} {describe_kept(run, without=step)}") from error
        except FileNotFoundError:
            if kept[step].exists():
                raise


@contextmanager
def _one_rank() -> Iterator[dist.ProcessGroup]:
    """Yield a group of this process alone, for the writers. A scheduler's variables such as RANK are not read."""
    if dist.is_initialized():  # a program of the user's has called the command
        group = dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
    else:
        # gloo listens even when it is alone, and by default on the host's public address.
        os.environ["GLOO_SOCKET_IFNAME"] = loopback_interface()
        dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
        group = dist.group.WORLD
    try:
        yield group
    finally:
        dist.destroy_process_group(group)
