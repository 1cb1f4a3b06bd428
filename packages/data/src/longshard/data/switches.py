"""The columns that turn the training of a whole row on or off."""

from collections import Counter

from .columns import Row
from .errors import DataError

_WEIGHTS = ("weight", "loss_weight", "sample_weight", "train", "training", "trainable")
_MASKS = ("loss_mask", "step_loss_mask")
_SKIPPED_IF = {"loss": False, "masked": True}
"""Corpora also use these names for a score and for redacted text, so only a Boolean counts as a switch."""
_NAMES = frozenset(spell(name) for name in (*_WEIGHTS, *_MASKS, *_SKIPPED_IF) for spell in (str, str.title, str.upper))
_SPELLINGS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1, "": None}
"""A CSV file holds only text."""


def is_trained(row: Row, document_columns: tuple[str, ...], notes: Counter[str], *, strict: bool) -> bool:
    """Read a row's switches, such as a `weight` of 0 or 1.

    Args:
        row: The row.
        document_columns: The columns that hold its document. They are never switches.
        notes: Counts the rows that are skipped, and the values that are ignored.
        strict: Whether a value that is neither on nor off is refused. Otherwise it is counted and ignored.

    Returns:
        False if a switch turns the row off.

    Raises:
        DataError: If `strict` is set and the row asks for a weighting that training does not apply.
    """
    if _NAMES.isdisjoint(row):
        return True
    for column in sorted(_NAMES.intersection(row).difference(document_columns)):
        name, value = column.lower(), row[column]
        if name in _SKIPPED_IF:
            value = {"true": True, "false": False}.get(value.strip().lower()) if isinstance(value, str) else value
            value = int(value is not _SKIPPED_IF[name])
        elif isinstance(value, str):
            value = _SPELLINGS.get(value.strip().lower(), value)
        if value == 0:
            notes[f"rows are skipped because their {name!r} turns them off"] += 1
            return False
        if value in (1, None) or (column == "loss_mask" and _holds_token_ids(row, document_columns[0])):
            continue
        if strict:
            raise DataError(
                f"its {column!r} is {str(value)[:40]}, but a row can only be trained (1) or skipped (0). To weight "
                "rows, put them in separate files and pass --data-weights. To skip single answers, give those "
                "messages a 'weight' of 0. To ignore all values but 0, name the column to train on with --text-column."
            )
        notes[f"rows have a {column!r} that is ignored"] += 1
    return True


def _holds_token_ids(row: Row, column: str) -> bool:
    """Tell whether the row's document is token ids, for which `loss_mask` has an entry per token."""
    value = row[column]
    return column.lower() == "input_ids" or (isinstance(value, list) and isinstance(value[0], int))
