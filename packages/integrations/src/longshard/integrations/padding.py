"""How padding and labels count, where a trainer's batch says something else than `shard_batch` would make of it."""

from collections.abc import Mapping
from typing import Any
from warnings import warn

from torch import Tensor

from longshard.train.internal import IGNORED_LABEL


def unmask_last_label(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Keep the first padding token of a row if it has a label, which is how many scripts teach a model to stop.

    Other labels on padding are predicted from padding, which a parallelized model does not compute.
    """
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if not (isinstance(mask, Tensor) and isinstance(labels, Tensor) and mask.ndim == 2 and mask.shape == labels.shape):
        return batch  # `shard_batch` says what is wrong, if anything is
    real = mask != 0
    if not (labelled_padding := ~real & (labels != IGNORED_LABEL)).any():
        return batch
    follows_the_text = (real.cumsum(1) == real.sum(1, keepdim=True)) & real.roll(1, 1)
    if (labelled_padding & ~follows_the_text).any():
        warn(f"Labels on padding are left out of the loss. Set them to {IGNORED_LABEL}.", stacklevel=1)
    return {**batch, "attention_mask": mask.masked_fill(labelled_padding & follows_the_text, 1)}


def with_predicted_labels(batch: Any) -> Any:
    """Return the batch without the labels that no token predicts: on padding, and on a document's first token."""
    if not isinstance(batch, Mapping) or not isinstance(labels := batch.get("labels"), Tensor):
        return batch
    mask, positions = unmask_last_label(batch).get("attention_mask"), batch.get("position_ids")
    if isinstance(mask, Tensor) and mask.shape == labels.shape:
        labels = labels.masked_fill((mask == 0) | (mask.cumsum(-1) == 1), IGNORED_LABEL)
    if isinstance(positions, Tensor) and positions.shape == labels.shape:
        labels = labels.masked_fill(positions == 0, IGNORED_LABEL)
    return {**batch, "labels": labels}


def count_tokens(batch: Any) -> int:
    """Count a batch's tokens without padding. The result is 0 for a batch that `compute_loss` has yet to build."""
    if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), Tensor):
        return 0
    mask = unmask_last_label(batch).get("attention_mask")
    return int(mask.count_nonzero()) if isinstance(mask, Tensor) else ids.numel()
