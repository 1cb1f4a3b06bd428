"""Combine the flags of `longshard export` with the run's record, and refuse wrong ones before torch is imported."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from ..errors import fail
from ..options import PRESET, ExportDtype
from ..paths import check_empty_output, check_model, check_tokenizer, expand_home
from ..train.record import MODEL_DIGEST, RECORD, TextSettings, parse_record


class Program(StrEnum):
    """The programs that `--serving` writes for."""

    TRANSFORMERS = "transformers"
    VLLM = "vllm"
    SGLANG = "sglang"
    MLX = "mlx"


@dataclass(frozen=True)
class ExportOptions:
    """What to export, with the run's own choices in place of the flags that were not given."""

    run: Path
    output: Path
    step: int
    follows_latest: bool
    """Whether a later checkpoint may be taken instead, should the run delete this one before it is opened."""
    dtype: ExportDtype
    stochastic_rounding: bool
    writes_adapter: bool
    serving: Program | None
    check: bool
    """Whether a folder for `serving` is run before it appears."""
    model: str
    sufficient_config: str | None
    """The digest of a config with which `model` may have other weights: `--model` was given, and there is no LoRA."""
    text: TextSettings
    settings: dict[str, Any]
    """The `settings` of the run's record."""
    lora_tokens: list[int]
    """The tokens whose rows the run trains beside its adapter."""
    revisions: dict[str, str]
    """The commits that the run has read from the hub, by the names of their models."""
    notes: list[str]
    """Lines for the user on what had to be assumed."""

    @classmethod
    def resolve(
        cls,
        run: Path,
        output: Path,
        *,
        step: int | None,
        dtype: ExportDtype | None,
        stochastic_rounding: bool,
        merge: bool,
        serving: Program | None,
        check: bool,
        model: str | None,
        tokenizer: str | None,
        chat_template: Path | None,
        stop_at_end_of_turn: bool | None,
    ) -> Self:
        """Check the command's flags, which the arguments are named after, and end it if one is wrong."""
        record = _read_record(run)
        chosen, has_lora = _choose_step(run, step), bool(record["settings"].get("--lora-rank"))
        _check_output(output, run)
        if merge and not has_lora:
            fail(f"--merge needs a run with LoRA, and {run} trains the whole model. Leave it out.")
        writes_adapter = has_lora and not merge and not serving
        if dtype and writes_adapter:
            fail("An adapter is always stored in fp32. Leave --dtype out, or add --merge.")
        dtype = dtype or (ExportDtype.BF16 if serving else ExportDtype(record.get("export_dtype", ExportDtype.FP32)))
        if stochastic_rounding and (writes_adapter or not dtype.may_quantize):
            fail("--stochastic-rounding needs a model with --dtype fp8 or source.")

        notes, recorded = [], [TextSettings(**entry) for entry in record["texts"] if entry["since"] < chosen]
        text = recorded[-1] if recorded else TextSettings(0, None, None, None, stops_at_end_of_turn=True)
        if not recorded:
            notes.append(
                "The run has not recorded its tokenizer or its chat template, so the model's own are used unless "
                "--tokenizer or --chat-template names others."
            )
        if tokenizer:
            check_tokenizer(expand_home(tokenizer), None)
            text = text._replace(tokenizer=expand_home(tokenizer), tokenizer_digest=None)
        elif text.tokenizer and _has_moved(text.tokenizer):
            fail(f"The run's tokenizer is no longer in {text.tokenizer}. Name its new place with --tokenizer.")
        if chat_template:
            text = text._replace(chat_template=_read_template(chat_template.expanduser()))
        if stop_at_end_of_turn is not None:
            text = text._replace(stops_at_end_of_turn=stop_at_end_of_turn)
        return cls(
            run=run,
            output=output,
            step=chosen,
            follows_latest=step is None,
            dtype=dtype,
            stochastic_rounding=stochastic_rounding,
            writes_adapter=writes_adapter,
            serving=serving,
            check=check,
            model=_choose_model(run, record, model),
            sufficient_config=record.get("config_digest") if model and not has_lora else None,
            text=text,
            settings=record["settings"],
            lora_tokens=record.get("lora_tokens", []),
            revisions=record.get("revisions", {}),
            notes=notes,
        )


def check_without_run(model: str, output: Path, flags_of_runs: Mapping[str, object]) -> None:
    """Check the flags that export a model's folder for serving, and end the command if one is wrong."""
    for flag, value in flags_of_runs.items():
        if value is not None:
            fail(f"{flag} needs --run. Leave it out, or name the run instead of its model.")
    check_model(model)
    _check_writable(output)


def kept_checkpoints(run: Path) -> dict[int, Path]:
    """Map the steps of a run's checkpoints, in ascending order, to their folders."""
    paths = (run / "checkpoints").iterdir() if (run / "checkpoints").exists() else ()
    return dict(sorted((int(name[1]), path) for path in paths if (name := re.fullmatch(r"step-(\d+)", path.name))))


def describe_kept(run: Path, *, without: int | None = None) -> str:
    """Return a sentence that lists the steps that have a checkpoint, except `without`."""
    steps = ", ".join(str(step) for step in kept_checkpoints(run) if step != without)
    other = "" if without is None else " other"
    return f"The{other} steps that have a checkpoint are {steps}." if steps else f"The run has no{other} checkpoint."


def _read_record(run: Path) -> dict[str, Any]:
    if not (run / RECORD).is_file():
        enclosing = next((folder for folder in run.absolute().parents[:2] if (folder / RECORD).is_file()), None)
        if enclosing and run.is_dir():
            fail(f"{run} is a part of a run. Pass --run {enclosing}, and choose the checkpoint with --step.")
        problem = f"has no {RECORD}" if run.is_dir() else "is not a folder"
        fail(f"--run {run} {problem}. Name the --output of a longshard train.")
    return parse_record(run / RECORD) or fail(f"{run / RECORD} is damaged, or not one that this longshard wrote.")


def _choose_step(run: Path, step: int | None) -> int:
    if not (kept := kept_checkpoints(run)):
        is_finished = (run / "model/config.json").is_file()
        advice = f" To export its finished model for a server, pass --model {run / 'model'} in place of --run."
        fail(
            f"{run} has no checkpoint. A run saves one every --save-every steps, and on SIGTERM."
            + (advice if is_finished else "")
        )
    if step is not None and step not in kept:
        fail(f"{run} has no checkpoint of step {step}. {describe_kept(run)}")
    return max(kept) if step is None else step


def _check_output(output: Path, run: Path) -> None:
    if any(output.resolve().is_relative_to((run / name).resolve()) for name in ("model", "adapter", "checkpoints")):
        fail(f"--output {output} is where the run itself writes, and would be replaced. Choose another folder.")
    _check_writable(output)


def _check_writable(output: Path) -> None:
    check_empty_output(output)
    existing = next(folder for folder in (output.resolve(), *output.resolve().parents) if folder.exists())
    if not os.access(existing, os.W_OK):
        fail(f"--output {output} cannot be written, because you may not write to {existing}.")


def _choose_model(run: Path, record: dict[str, Any], given: str | None) -> str:
    if record["settings"].get(MODEL_DIGEST) == PRESET:
        if given not in (None, PRESET):
            fail(f"{run} began with the preset, not with {given}. Leave --model out.")
        return PRESET
    if given:
        check_model(expand_home(given))
        return expand_home(given)
    if not (recorded := record.get("model")):
        fail(f"{run} has not recorded where the model that it began with is. Name that with --model.")
    if _has_moved(recorded):
        fail(f"The model that the run began with is no longer in {recorded}. Name its new place with --model.")
    return str(recorded)


def _has_moved(recorded: str) -> bool:
    """Tell whether a recorded folder is gone. The record has a folder's absolute path, and a hub name as it is."""
    return Path(recorded).is_absolute() and not Path(recorded).is_dir()


def _read_template(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        fail(f"--chat-template {file} cannot be read: {error}")
