"""What a style lets its module see. Real calls and the probe both follow this description."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from longshard.dtensor import SequenceLayout
from longshard.dtensor.internal import tree_leaves

from .arguments import Arguments
from .context import CallContext
from .heads import ALL_HEADS, HeadShard
from .operands import Operand

OWN_MASK_MESSAGE = (
    "The module's keys are gathered and it uses a mask of its own, but nothing says where its queries lie. Let it call "
    "scaled_dot_product_attention with is_causal and without attn_mask; or pass it a SequenceLayout, and make the mask "
    "from layout.key_ranges; or use ulysses_degree=None."
)


class ModuleView:
    """Says which queries and heads a styled module sees, in what form, and what its outputs mean."""

    mesh: DeviceMesh
    """The 1-D CP mesh."""
    ulysses_heads: HeadShard = ALL_HEADS
    """The part of the caller's heads that the module sees."""
    returns_tokens = False
    """Whether every output in `outputs_to_compare` must have the query's tokens in the query's dimension."""

    def layout_of(self, context: CallContext, operand: Operand) -> SequenceLayout:
        """Return the call's layout, or else a contiguous one with the sizes of `operand` on the ranks."""
        return context.layout or SequenceLayout.of_sizes(operand.sizes, self.mesh)

    def module_layout(self, layout: SequenceLayout) -> SequenceLayout:
        """Return the layout of the queries that the module sees, given the caller's `layout`."""
        return layout

    def set_head_shards(self, context: CallContext, arguments: Arguments) -> None:
        """Replace each `HeadShard` in `arguments` by its part that the module sees in this call."""
        for location, heads in arguments.head_shards().items():
            arguments[location] = heads.subdivide(context.tp_heads).subdivide(self.ulysses_heads)

    def passes_dtensors(self, context: CallContext) -> bool:
        """Return whether the module receives DTensors in this call."""
        return False

    def masking(self, context: CallContext, queries: SequenceLayout) -> AbstractContextManager[object]:
        """Return the context manager that must be active while the module runs on the layout `queries`."""
        return nullcontext()

    def needs_layout_for_masks(self, context: CallContext) -> bool:
        """Return whether to refuse a mask, because nothing in this call says where the module's queries lie."""
        return False

    def outputs_to_compare(self, output: object) -> tuple[list[Tensor], Tensor | None]:
        """Return what a probe compares: the outputs that may have a row for each query, and the loss, if any."""
        return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)], None

    def sums_loss(self, context: CallContext) -> bool:
        """Return whether the caller gets the sum of the ranks' losses."""
        return False
