"""Read a Hugging Face batch as a sequence of documents without padding."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from longshard.dtensor import UserError

from .token_keys import CHOICES, FOR_THE_HEAD, check_head_values, read_token_keys

IGNORED_LABEL = -100

_USED_KEYS = ("input_ids", "labels", "attention_mask", "position_ids", "cu_seq_lens_q", "seq_idx")
# Collators and tokenizers add these, and none changes what these models compute.
_IGNORED_KEYS = ("cu_seq_lens_k", "max_length_q", "max_length_k", "token_type_ids", "special_tokens_mask", "length")


@dataclass(frozen=True)
class Documents:
    """The tokens of a batch without padding, row after row. The tensors are on the host, and most are `[tokens]`."""

    input_ids: Tensor
    position_ids: Tensor
    targets: Tensor | None
    """The label of the next token in the same document."""
    flat_indices: Tensor
    """Each token's index in the flattened batch."""
    lengths: list[int]
    batch_shape: tuple[int, int]
    has_gaps: bool
    """Whether the mask hides a token between two others of one document."""
    for_the_head: dict[str, Tensor]
    """The batch's keys of `FOR_THE_HEAD`, `[tokens, ...]`, not yet shifted."""
    choices: dict[str, Tensor]
    """Its `CHOICES`. They are too large to copy, so they still have the padding: `[rows * columns, ...]`."""

    def one_further(self, values: Tensor, filler: int) -> Tensor:
        """Give each token the value of the next one in its document, and the last token `filler`."""
        ends = torch.tensor(self.lengths, dtype=torch.int64, device="cpu").cumsum(0)
        return values.roll(-1, 0).index_fill_(0, ends - 1, filler)

    def digest(self) -> str:
        """Return a hash that is equal for equal batches."""
        digest = hashlib.sha256(repr((self.lengths, self.batch_shape)).encode())
        for tensor in (self.input_ids, self.position_ids, self.flat_indices, self.targets, *self.for_the_head.values()):
            digest.update(b"" if tensor is None else tensor.numpy().tobytes())
        return digest.hexdigest()


def read_documents(batch: Mapping[str, object]) -> Documents:
    """Drop padding, find where documents begin, and shift the labels inside each."""
    given = _tensors(batch)
    rows, columns = given["input_ids"].shape
    mask = given.get("attention_mask", torch.ones_like(given["input_ids"]))
    if ((mask != 0) & (mask != 1)).any():
        raise UserError(
            "attention_mask may hold only 0 and 1. Mark packed documents with restarting position_ids or cu_seq_lens_q."
        )
    flat_indices = mask.flatten().nonzero()[:, 0]
    unpadded = {name: tensor.flatten()[flat_indices] for name, tensor in given.items() if name != "cu_seq_lens_q"}

    begins = _changes(flat_indices // max(1, columns))
    if "seq_idx" in unpadded:
        begins |= _changes(unpadded["seq_idx"])
    if "cu_seq_lens_q" in given:
        begins |= _changes(
            torch.searchsorted(_checked_bounds(given["cu_seq_lens_q"], rows * columns), flat_indices, right=True)
        )
    if "position_ids" in unpadded:
        restarts = unpadded["position_ids"].diff(prepend=unpadded["position_ids"][:1]) <= 0
        if ("cu_seq_lens_q" in given or "seq_idx" in given) and (restarts & ~begins).any():
            raise UserError("position_ids restart inside a document of cu_seq_lens_q or seq_idx. Make them agree.")
        begins |= restarts

    starts = begins.nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([len(flat_indices)]))
    # As in transformers, a masked token in the middle of a document still takes a position.
    position_ids = unpadded.get("position_ids", flat_indices - flat_indices[starts].repeat_interleave(lengths))
    targets = unpadded["labels"].masked_fill(begins, IGNORED_LABEL).roll(-1) if "labels" in unpadded else None
    if (unpadded["input_ids"] < 0).any():
        raise UserError(f"input_ids holds {int(unpadded['input_ids'].min())}, which is no token id.")
    if targets is not None and ((targets < 0) & (targets != IGNORED_LABEL)).any():
        raise UserError(f"A label must be a token id, or {IGNORED_LABEL} to leave it out.")
    has_gaps = bool(((flat_indices.diff() > 1) & ~begins[1:]).any())
    more = read_token_keys(batch, given["input_ids"].shape)
    for_the_head = {name: more[name][flat_indices] for name in FOR_THE_HEAD if name in more}
    check_head_values(for_the_head, None if targets is None else targets.roll(1))
    return Documents(
        input_ids=unpadded["input_ids"],
        position_ids=position_ids,
        targets=targets,
        flat_indices=flat_indices,
        lengths=lengths.tolist(),
        batch_shape=(rows, columns),
        has_gaps=has_gaps,
        for_the_head=for_the_head,
        choices={name: more[name] for name in CHOICES if name in more},
    )


def _changes(values: Tensor) -> Tensor:
    """Mark the values that differ from the one before. The first is always marked."""
    return values.diff(prepend=values[:1] - 1) != 0


def _checked_bounds(bounds: Tensor, total: int) -> Tensor:
    if bounds.ndim != 1 or len(bounds) == 0 or bounds[0] != 0 or bounds[-1] != total or (bounds.diff() < 0).any():
        raise UserError(f"cu_seq_lens_q must be one row that rises from 0 to the {total} entries of input_ids.")
    return bounds


def _tensors(batch: Mapping[str, object]) -> dict[str, Tensor]:
    if not isinstance(batch, Mapping) or batch.get("input_ids") is None:
        raise UserError("A batch must be a mapping with input_ids, as a Hugging Face collator makes.")
    if "shard" in batch:
        raise UserError("This batch is already sharded. Pass it to the model.")
    known = (*_USED_KEYS, *FOR_THE_HEAD, *CHOICES)
    if unknown := [name for name, value in batch.items() if value is not None and name not in known + _IGNORED_KEYS]:
        raise UserError(f"The batch holds {', '.join(unknown)}, which would be lost. It may hold {', '.join(known)}.")
    tensors = {}
    for name in _USED_KEYS:
        if (value := batch.get(name)) is None:
            continue
        if not isinstance(value, Tensor):
            raise UserError(f'{name} must be a tensor, not a {type(value).__name__}. Use return_tensors="pt".')
        if value.is_floating_point() and (name != "attention_mask" or (value != value.round()).any()):
            raise UserError(f"{name} must hold integers, not {value.dtype}.")
        tensors[name] = value.to("cpu", torch.int64)
    shape = tensors["input_ids"].shape
    if len(shape) != 2:
        raise UserError(f"input_ids must be [rows, columns], not {list(shape)}.")
    if "position_ids" in tensors and tensors["position_ids"].shape == (1, shape[1]):
        tensors["position_ids"] = tensors["position_ids"].expand(shape)
    for name, tensor in tensors.items():
        if name != "cu_seq_lens_q" and tensor.shape != shape:
            raise UserError(f"{name} is {list(tensor.shape)}, but input_ids is {list(shape)}.")
    return tensors
