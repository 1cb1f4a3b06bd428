"""From a batch to this rank's tokens, and back."""

from collections.abc import Iterable, Mapping
from typing import NotRequired, TypedDict

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from longshard.collectives import start_gather
from longshard.dtensor import SequenceLayout, UserError, mesh_device, to_device

from ..meshes import check_mesh
from .agreement import Extent, Totals, compare_batches
from .documents import IGNORED_LABEL, Documents, read_documents


# Not a dataclass: FSDP2 copies those among a module's arguments.
class BatchShard:
    """What the model and `unshard` need to know about a micro-batch, besides this rank's tokens."""

    def __init__(
        self, mesh: DeviceMesh, layout: SequenceLayout, documents: Documents, totals: Totals, extent: Extent
    ) -> None:
        self.mesh = mesh
        self.layout = layout
        self.cells = documents.cells
        self.batch_shape = documents.batch_shape
        self.totals = totals
        self.longest_document = extent.longest_document
        """In this micro-batch, on any data rank. What decides which modules run must be the same on all ranks."""
        self.most_tokens = max(1, -(-extent.tokens // layout.mesh.size()))
        """Of the fullest rank in this micro-batch, likewise."""
        self.real = to_device((layout.positions < len(documents.cells)).long(), mesh_device(mesh))
        """`[n]`: 0 for a filler."""

    def to(self, *_args: object, **_kwargs: object) -> "BatchShard":
        """Loops move every value of a batch to the device. What needs to be there is already."""
        return self


class MicroBatch(TypedDict):
    """The keyword arguments of a parallelized model. The tensors are `[1, n]`, and the labels already shifted."""

    input_ids: Tensor
    position_ids: Tensor
    labels: NotRequired[Tensor]
    shard: BatchShard


def shard_batch(batch: Mapping[str, object], mesh: DeviceMesh) -> MicroBatch:
    """Pack a Hugging Face batch into one sequence, and cut out this rank's tokens. Every rank calls this.

    Args:
        batch: `input_ids` of `[rows, columns]`, and optionally unshifted `labels`, `attention_mask`, `position_ids`,
            `cu_seq_lens_q` and `seq_idx`. The ranks of one CP group pass the same batch.
        mesh: The model's mesh.

    Returns:
        The keyword arguments of a parallelized model.

    Raises:
        UserError: On every rank, if any rank's batch is malformed or differs from its CP group's.
    """
    return shard_microbatches([batch], mesh)[0]


def shard_microbatches(batches: Iterable[Mapping[str, object]], mesh: DeviceMesh) -> list[MicroBatch]:
    """As `shard_batch`, for the batches of one optimizer step.

    Args:
        batches: The step's batches. Every rank passes the same number.
        mesh: The model's mesh.

    Returns:
        One micro-batch for each. Their losses add up to the mean over the whole step.

    Raises:
        UserError: As `shard_batch`, and if the ranks' numbers of batches differ.
    """
    check_mesh(mesh)
    try:
        read, problem = [read_documents(batch) for batch in batches], None
    except ValueError as error:
        read, problem = [], str(error)  # raised below on every rank; raising it here would leave the others waiting
    totals, extents = compare_batches(read, problem, mesh)
    return [_cut(documents, mesh, totals, extent) for documents, extent in zip(read, extents, strict=True)]


def unshard(tensor: Tensor, micro: MicroBatch) -> Tensor:
    """Gather a per-token tensor back into the batch's shape. Every rank calls this.

    A loss that the ranks of a CP group all compute from the result counts once. Data ranks add up.

    Args:
        tensor: `[1, n, ...]`, for this rank's tokens.
        micro: The micro-batch that it was computed from.

    Returns:
        `[rows, columns, ...]`, with zeros at padding.

    Raises:
        UserError: If `tensor` does not have this rank's number of tokens.
    """
    shard = micro["shard"]
    positions = shard.layout.positions
    if tensor.shape[:2] != (1, len(positions)):
        raise UserError(f"unshard takes this rank's tokens, [1, {len(positions)}, ...], not {list(tensor.shape)}.")
    (whole,) = start_gather([tensor.detach()], shard.layout, dim=1).wait()
    # Only this rank's tokens are differentiable, so backward takes a slice and exchanges nothing.
    tokens = whole[0].index_copy(0, to_device(positions, tensor.device), tensor[0])[: len(shard.cells)]
    rows, columns = shard.batch_shape
    cells = tensor.new_zeros(rows * columns, *tensor.shape[2:])
    return cells.index_copy_(0, to_device(shard.cells, tensor.device), tokens).view(rows, columns, *tensor.shape[2:])


def _cut(documents: Documents, mesh: DeviceMesh, totals: Totals, extent: Extent) -> MicroBatch:
    # transformers' experts raise without tokens. A filler, an unlabelled document of one token, adds to neither loss.
    tokens, cp = len(documents.input_ids), mesh["cp"]
    fillers = max(0, cp.size() - tokens)
    layout = SequenceLayout.balanced(tokens + fillers, cp, documents.lengths + [1] * fillers)

    def mine(values: Tensor, filler: int) -> Tensor:
        return to_device(layout.shard(pad(values, (0, fillers), value=filler), 0)[None], mesh_device(mesh))

    micro = MicroBatch(
        input_ids=mine(documents.input_ids, 0),
        position_ids=mine(documents.position_ids, 0),
        shard=BatchShard(mesh, layout, documents, totals, extent),
    )
    if documents.targets is not None:
        micro["labels"] = mine(documents.targets, IGNORED_LABEL)
    return micro
