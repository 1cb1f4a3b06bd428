"""Rows that are tokens already."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .chats import Labelled
from .columns import Row, decoded
from .errors import DataError

IGNORED_LABEL = -100
"""The label of a token that is not predicted, as in transformers."""
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def read_token_ids(row: Row, column: str) -> Iterator[Labelled]:
    """Read a row of token ids, without its padding. Restarting `position_ids` and `seq_lengths` split it."""
    ids = np.asarray(decoded(row[column], column))
    if ids.ndim != 1 or ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= 2**31:
        raise DataError(f"{column!r} must be a list of token ids, or of messages.")

    def per_token(name: str, default: NDArray[np.int64]) -> NDArray[np.int64]:
        values = default if (given := decoded(row.get(name), name)) is None else np.asarray(given)
        if values.shape != ids.shape or values.dtype.kind not in "ib":
            raise DataError(f"{name!r} must hold an integer for each of the {len(ids)} tokens.")
        return values

    labels, ones = per_token("labels", ids), np.ones_like(ids)
    real, trained = per_token("attention_mask", ones) != 0, labels != IGNORED_LABEL
    if (labels != ids)[real & trained].any():
        raise DataError(f"each label must be its own token's id, or {IGNORED_LABEL}. Do not shift the labels.")
    if not real.any():
        raise DataError("its attention_mask leaves no token.")
    for name in _LOSS_MASKS:
        trained &= per_token(name, ones) != 0
    lengths = np.asarray(decoded(row.get("seq_lengths"), "seq_lengths") or [len(ids)])
    if (
        lengths.ndim != 1
        or lengths.dtype.kind != "i"
        or lengths.min() < 0
        or lengths.sum() not in (len(ids), real.sum())
    ):
        raise DataError(f"'seq_lengths' must be a list of lengths that add up to the {len(ids)} tokens.")
    documents = np.repeat(np.arange(len(lengths)), lengths)
    begins = np.diff(documents[real] if len(documents) == len(ids) else documents) != 0
    starts = np.flatnonzero(begins | (np.diff(per_token("position_ids", np.arange(len(ids)))[real]) <= 0)) + 1
    return zip(np.split(ids[real].astype(np.int32), starts), np.split(trained[real], starts), strict=True)
