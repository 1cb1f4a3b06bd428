"""Shard a batch over the context-parallel (CP) ranks, and gather per-token results back into its shape."""

from collections.abc import Iterable, Mapping
from typing import NotRequired, TypedDict, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from longshard.collectives import start_gather
from longshard.collectives.internal import version_of
from longshard.dtensor import SequenceLayout, UserError, mesh_device, to_device

from ..meshes import check_mesh
from .agreement import MicroBatchSize, StepTotals, compare_batches
from .documents import IGNORED_LABEL, Documents, read_documents
from .token_keys import FOR_THE_HEAD

_FEW_LABELS = 0.75


# This is not a dataclass, because FSDP2 copies the dataclasses among a module's arguments.
class BatchShard:
    """What the model and `unshard` need to know about a micro-batch, besides this rank's tokens."""

    def __init__(
        self, mesh: DeviceMesh, layout: SequenceLayout, documents: Documents, totals: StepTotals, size: MicroBatchSize
    ) -> None:
        self.mesh = mesh
        self.layout = layout
        self.flat_indices = documents.flat_indices
        self.batch_shape = documents.batch_shape
        self._documents = documents
        self.totals = totals
        self.longest_document = size.longest_document
        """The longest document of this micro-batch on any data rank. It decides which modules run, so it is global."""
        self.most_tokens = max(1, -(-size.tokens // layout.mesh.size()))
        """The largest number of tokens that any rank has in this micro-batch."""
        self.share = size.total_tokens / max(1, totals.tokens)
        """This micro-batch's share of the step's tokens."""
        self.real = to_device((layout.positions < len(documents.flat_indices)).long(), mesh_device(mesh))
        """`[n]`, with 1 for a real token, and 0 for the filler of a rank that would otherwise have no token."""
        self.choices = {name: self._own_choices(values) for name, values in documents.choices.items()}
        """This rank's rows of the batch's choices to replay, `[n, ...]` on the host."""
        self.labels = None if documents.targets is None else self.own(documents.targets, IGNORED_LABEL)
        self._labels_version = None if self.labels is None else version_of(self.labels)

    def own(self, values: Tensor, filler: int) -> Tensor:
        """Return this rank's part of the documents' `[tokens, ...]`, as `[1, n, ...]` on the device."""
        return to_device(self._with_fillers(values, filler)[self.layout.positions][None], self.real.device)

    def labelled_rows(self, labels: Tensor) -> Tensor | None:
        """List the labelled tokens without waiting for the device, if they are few and the labels are unchanged."""
        is_unchanged = (
            labels is self.labels and version_of(labels) == self._labels_version and not labels.is_inference()
        )
        if not is_unchanged or self._documents.targets is None:
            return None
        targets = self._with_fillers(self._documents.targets, IGNORED_LABEL)[self.layout.positions]
        rows = (targets != IGNORED_LABEL).nonzero()[:, 0]
        # Picking them out copies their hidden states, which pays only if it saves much of the head's work.
        return to_device(rows, labels.device) if len(rows) <= _FEW_LABELS * len(targets) else None

    def history(self, tokens: int) -> Tensor:
        """Return `[1, n, tokens]`: each token's id and the earlier ones, latest first, or -1 before its document."""
        sources = self.layout.positions[:, None] - torch.arange(tokens, device="cpu")
        ids = self._with_fillers(self._documents.input_ids, 0)[sources.clamp_min(0)]
        return to_device(ids.masked_fill_(sources < self.layout.key_ranges[:, :1], -1)[None], self.real.device)

    def lookahead(self) -> tuple[Tensor, Tensor]:
        """Return the id and the target of each token's successor, `[1, n]`. Without one, they are 0 and none."""
        documents = self._documents
        assert documents.targets is not None
        pairs = (documents.input_ids, 0), (documents.targets, IGNORED_LABEL)
        ids, targets = (self.own(documents.one_further(values, filler), filler) for values, filler in pairs)
        return ids, targets

    def _own_choices(self, values: Tensor) -> Tensor:
        places = self._with_fillers(self.flat_indices, -1)[self.layout.positions]
        # A rank that has a filler has no other token.
        return values[places] if places[0] >= 0 else torch.full((1, *values.shape[1:]), -1, device="cpu")

    def _with_fillers(self, values: Tensor, filler: int) -> Tensor:
        return pad(values, (0, 0) * (values.ndim - 1) + (0, self.layout.length - len(values)), value=filler)

    def to(self, *_args: object, **_kwargs: object) -> "BatchShard":
        """Do nothing, so that a loop can call `to` on every value of a batch. The tensors are on the device already."""
        return self


class MicroBatch(TypedDict):
    """The keyword arguments of a parallelized model. The tensors are `[1, n, ...]`, and already shifted."""

    input_ids: Tensor
    position_ids: Tensor
    labels: NotRequired[Tensor]
    score_ids: NotRequired[Tensor]
    support_ids: NotRequired[Tensor]
    temperature: NotRequired[Tensor]
    shard: BatchShard


def shard_batch(batch: Mapping[str, object], mesh: DeviceMesh) -> MicroBatch:
    """Pack a Hugging Face batch into one sequence, and return this rank's part of it.

    Padding is dropped, the labels are shifted inside each document, and the tokens are balanced over the
    context-parallel (CP) group. Every rank must make this call, and the ranks of one CP group must pass the same batch.

    Args:
        batch: `input_ids` of `[rows, columns]`. It may also have `labels` (unshifted, with -100 for none),
            `attention_mask`, `position_ids` and `seq_idx` of that shape, and `cu_seq_lens_q`. Each row begins a new
            document, and the last three keys can mark more. `score_ids` and `support_ids` of `[rows, columns, ids]`
            and `temperature` of `[rows, columns]` are for the head, in the columns of the labels. `selected_keys`
            and `routed_experts` are choices to replay, as `longshard.models.ChoiceRecorder` returns them.
        mesh: The mesh that the model was parallelized on.

    Returns:
        The keyword arguments of a parallelized model, on this rank's device. `input_ids`, `position_ids` and, if the
        batch has them, `labels` are `[1, n]` for this rank's `n` tokens. The head's keys are passed on likewise.
        `shard` describes the layout, and holds the choices.

    Raises:
        UserError: On every rank, if any rank's batch is malformed, has an unknown key, or differs from that of the
            other ranks in its CP group.
    """
    return shard_microbatches([batch], mesh)[0]


def shard_microbatches(batches: Iterable[Mapping[str, object]], mesh: DeviceMesh) -> list[MicroBatch]:
    """Shard the batches of one optimizer step, for gradient accumulation.

    Every rank must make this call, with the same number of batches.

    Args:
        batches: The step's batches, each as `shard_batch` takes it.
        mesh: The mesh that the model was parallelized on.

    Returns:
        One micro-batch for each batch, as `shard_batch` returns it. Their losses add up to the mean over the whole
        step, so do not divide them by the number of micro-batches.

    Raises:
        UserError: On every rank, if `shard_batch` would refuse a batch, or the ranks have different numbers of batches.
    """
    check_mesh(mesh)
    try:
        read, problem = [read_documents(batch) for batch in batches], None
    except ValueError as error:
        read, problem = [], str(error)  # raised below on every rank; raising it here would leave the others waiting
    totals, sizes = compare_batches(read, problem, mesh)
    return [_shard_documents(documents, mesh, totals, size) for documents, size in zip(read, sizes, strict=True)]


def unshard(tensor: Tensor, micro: MicroBatch) -> Tensor:
    """Gather a per-token tensor back into the batch's shape.

    Every rank must make this call. The result is differentiable. If all ranks of a CP group compute the same loss from
    it, the gradients are those of that one loss. The losses of different data ranks are summed.

    Args:
        tensor: Values for this rank's `n` tokens, `[1, n, ...]`, such as the model's `log_probs` or `logits`.
        micro: The micro-batch that the tensor was computed from.

    Returns:
        The values for the whole batch, `[rows, columns, ...]`, with zeros at padding.

    Raises:
        UserError: If `tensor` does not have this rank's number of tokens.
    """
    shard = micro["shard"]
    positions = shard.layout.positions
    if tensor.shape[:2] != (1, len(positions)):
        raise UserError(f"unshard takes this rank's tokens, [1, {len(positions)}, ...], not {list(tensor.shape)}.")
    (gathered,) = start_gather([tensor.detach()], shard.layout, dim=1).wait()
    # Only this rank's tokens are differentiable, so backward takes a slice and exchanges nothing.
    tokens = gathered[0].index_copy(0, to_device(positions, tensor.device), tensor[0])[: len(shard.flat_indices)]
    rows, columns = shard.batch_shape
    padded = tensor.new_zeros(rows * columns, *tensor.shape[2:])
    padded.index_copy_(0, to_device(shard.flat_indices, tensor.device), tokens)
    return padded.view(rows, columns, *tensor.shape[2:])


def _shard_documents(documents: Documents, mesh: DeviceMesh, totals: StepTotals, size: MicroBatchSize) -> MicroBatch:
    # transformers' experts raise without tokens, so a rank without any gets a filler: an unlabelled document of one
    # token, which adds to neither loss.
    tokens, cp = len(documents.input_ids), mesh["cp"]
    fillers = max(0, cp.size() - tokens)
    layout = SequenceLayout.balanced(tokens + fillers, cp, documents.lengths + [1] * fillers)
    shard = BatchShard(mesh, layout, documents, totals, size)
    tensors = {"input_ids": shard.own(documents.input_ids, 0), "position_ids": shard.own(documents.position_ids, 0)}
    tensors |= {} if shard.labels is None else {"labels": shard.labels}
    for name, values in documents.for_the_head.items():
        tensors[name] = shard.own(documents.one_further(values, FOR_THE_HEAD[name]), FOR_THE_HEAD[name])
    return cast(MicroBatch, {**tensors, "shard": shard})
