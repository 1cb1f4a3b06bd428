"""The run that `--output` may hold already, and the inputs that it has fixed for all later starts."""

import datetime
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from longshard.data import DataError
from longshard.dtensor import UserError
from longshard.models.internal import configured_router_loss_weight, has_added_indexers
from longshard.train.internal import check_router_loss

from ..options import Packing
from .inputs import Inputs
from .options import IndexerWarmup, TrainOptions
from .record import RECORD, TOKENS_DIGEST, parse_record


def with_packing(options: TrainOptions) -> TrainOptions:
    """Fill in the default of `--packing`: that of the run in `--output`, or else `whole`."""
    earlier = read_record(options.output)
    stored = earlier["settings"]["--packing"] if earlier and has_begun(options.output) else Packing.WHOLE
    return replace(options, packing=Packing(options.packing or stored))


def with_indexer_warmup(options: TrainOptions, inputs: Inputs) -> TrainOptions:
    """Fill in the default of `--indexer-warmup`: that of the run in `--output`, or else what suits the indexers."""
    earlier, are_added = read_record(options.output), has_added_indexers(inputs.model.config)
    usual = IndexerWarmup.RETRIEVAL if are_added else IndexerWarmup.PLAIN
    stored = earlier["settings"]["--indexer-warmup"] if earlier and has_begun(options.output) else usual
    if options.indexer_warmup is IndexerWarmup.RETRIEVAL and not are_added:
        raise UserError("--indexer-warmup retrieval is for indexers that longshard convert has added. Leave it out.")
    return replace(options, indexer_warmup=IndexerWarmup(options.indexer_warmup or stored))


def with_router_loss(options: TrainOptions, inputs: Inputs) -> TrainOptions:
    """Fill in the default of `--router-loss-weight`: that of the run in `--output`, or else the model's own."""
    earlier, config = read_record(options.output), inputs.model.config
    own = configured_router_loss_weight(config)
    stored = earlier["settings"].get("--router-loss-weight") if earlier and has_begun(options.output) else own
    weight = (stored or 0.0) if options.router_loss_weight is None else options.router_loss_weight
    if options.router_loss_weight:
        check_router_loss(config, "--router-loss-weight")
    if options.router_loss_per_layer and not weight:
        raise UserError("--router-loss-per-layer needs a --router-loss-weight above 0.")
    return replace(options, router_loss_weight=weight)


def read_inputs(options: TrainOptions) -> Inputs:
    """Read the inputs on the date, and at the hub's commits, of the run in `--output`. A new run takes today's."""
    earlier, today = read_record(options.output), datetime.date.today()
    if not (earlier and has_begun(options.output)):
        return Inputs.read(options, today, {})
    revisions = earlier.get("revisions", {})
    if date := earlier.get("date"):
        return Inputs.read(options, datetime.date.fromisoformat(date), revisions)
    with suppress(DataError):  # a run without a date is read as it was then, until its data changes
        if (inputs := Inputs.read(options, None, revisions)).digest == earlier["settings"].get(TOKENS_DIGEST):
            return inputs
    return Inputs.read(options, today, revisions)


def has_begun(folder: Path) -> bool:
    """Tell whether the folder's run has made a step. One that has not, say for lack of memory, has nothing to lose."""
    log = folder / "metrics.jsonl"
    kept = (folder / name for name in ("checkpoints", "model", "adapter"))
    return any(path.exists() for path in kept) or (log.exists() and log.stat().st_size > 0)


def read_record(folder: Path) -> dict[str, Any]:
    """Return the folder's `run.json`, or nothing if it is free for a new run. Raises `UserError` if it is neither."""
    if (file := folder / RECORD).exists():
        if record := parse_record(file):
            return record
        raise UserError(f"{file} is not one that this longshard wrote. Choose another --output.")
    # A scheduler or a redirection may have put its log here already, and the user a --config.
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    if not all(re.fullmatch(r"\..*|.*\.(log|out|err|ya?ml)|lost\+found|run\.json", name) for name in names):
        raise UserError(f"{folder} holds files that belong to no run. Choose another --output.")
    return {}
