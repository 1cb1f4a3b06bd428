"""The boundaries of the three DSA modules. Queries stay on their rank, and the key-side tensors are gathered."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from longshard.context_parallel import Boundary, CallContext, Gather, HeadPolicy, Role, with_items
from longshard.dtensor import UserError
from longshard.dtensor.internal import tree_leaves, tree_map_only

from .cache import DSASequenceReplicateCache
from .conversion import caller_output, module_inputs, shard_gradient, total_loss

_CACHED = ("key", "key_rope")


class DSABoundary(Boundary):
    """Gathers the key-side roles. The indexer uses this class, and attention and the loss extend it."""

    def __init__(self, gather: Gather, roles: Sequence[Role], use_local_output: bool) -> None:
        super().__init__(gather.mesh, roles, {role.name: gather for role in roles if role.key_side})
        self._gather = gather
        self._use_local_output = use_local_output

    def head_policy(self, context: CallContext) -> HeadPolicy:
        """Keep sharded heads if the module gets DTensors, and otherwise gather them, since the indexer sums them."""
        return HeadPolicy.KEEP if context.layout is None else HeadPolicy.GATHER

    def check(self, context: CallContext) -> None:
        """Refuse a call with a rope query, in which the rope key cannot be found and would stay ungathered."""
        rope = next((role for role in self.roles if role.name == "key_rope"), None)
        if rope and "query_rope" in context.operands and context.arguments.find(rope) is None:
            raise UserError("The call has a query_rope but no key_rope. Set key_rope_index or key_rope_kwarg_name.")

    def prepare_inputs(self, context: CallContext, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Wrap the roles as DTensors, unless the call has a layout."""
        return module_inputs(context, tensors, self.mesh)

    def passes_dtensors(self, context: CallContext) -> bool:
        """Return whether the call has no layout."""
        return context.layout is None

    def prepare_outputs(self, context: CallContext, output: object) -> object:
        """Convert each DTensor in the output to a local tensor, or move it back to the TP mesh."""
        local = self._is_local(context)
        result: object = tree_map_only(DTensor, lambda tensor: caller_output(tensor, context, local), output)
        return result

    def _is_local(self, context: CallContext) -> bool:
        return self._use_local_output or context.layout is not None


class AttentionBoundary(DSABoundary):
    """The boundary of sparse or dense attention. It fills the cache, if there is one."""

    def __init__(
        self,
        gather: Gather,
        roles: Sequence[Role],
        use_local_output: bool,
        cache: DSASequenceReplicateCache | None,
        share_key_value: bool,
    ) -> None:
        super().__init__(gather, roles, use_local_output)
        self._cache = cache
        self._compared = False
        if share_key_value:
            self.aliases["value"] = "key"

    def head_policy(self, context: CallContext) -> HeadPolicy:
        """Keep sharded heads sharded, since attention treats each head separately."""
        return HeadPolicy.KEEP if context.layout is None else HeadPolicy.MATCH_QUERY

    def run_collectives(self, context: CallContext) -> dict[str, Tensor]:
        """Empty the cache, and gather the keys. The cache is emptied again if the call fails."""
        if self._cache:
            self._cache.begin()
            context.cleanup.callback(self._cache.clear)
        return super().run_collectives(context)

    def check(self, context: CallContext) -> None:
        """Also check that the key and the value are equal, if `share_key_value` says so."""
        super().check(context)
        key, value = context.operands.get("key"), context.operands.get("value")
        if not self.aliases or key is None or value is None or key.argument is value.argument:
            return
        same_form = (key.kind, key.input_tp, key.shape, key.argument.dtype) == (
            value.kind,
            value.input_tp,
            value.shape,
            value.argument.dtype,
        )
        # Comparing the values waits for the device, so only the first call does.
        local_values = [
            t.to_local() if isinstance(t, DTensor) else t for t in (key.argument.detach(), value.argument.detach())
        ]
        if not same_form or not (self._compared or torch.equal(*local_values)):
            raise UserError("share_key_value=True declares key and value equal, but they differ. Turn it off.")

    def prepare_inputs(self, context: CallContext, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Also store the gathers of the key and the rope key in the cache."""
        self._compared = True
        for name in _CACHED:
            if self._cache and name in context.operands:
                self._cache.slots[name].store(context, name, self._gather)
        return super().prepare_inputs(context, tensors)

    def prepare_outputs(self, context: CallContext, output: object) -> object:
        """Also tie the cached buffers to the outputs, so that they are freed even if no loss follows."""
        output = super().prepare_outputs(context, output)
        if self._cache:
            context.cleanup.pop_all()  # the call has succeeded, so the cache stays filled for the loss
            self._cache.release_after([leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)])
        return output


class LossBoundary(DSABoundary):
    """The boundary of the indexer loss. It reuses attention's gathers from the cache, if there is one."""

    def __init__(
        self, gather: Gather, roles: Sequence[Role], use_local_output: bool, cache: DSASequenceReplicateCache | None
    ) -> None:
        super().__init__(gather, roles, use_local_output)
        self._cache = cache
        for name in _CACHED:
            if cache and name in self.stores:
                self.stores[name].append(cache.slots[name])

    def head_policy(self, context: CallContext) -> HeadPolicy:
        """Gather sharded heads, since the loss's target is a mean over all heads."""
        return HeadPolicy.GATHER

    def run_collectives(self, context: CallContext) -> dict[str, Tensor]:
        """Gather or reuse the keys. The cache is emptied when the call ends."""
        if self._cache:
            context.cleanup.callback(self._cache.clear)
        return super().run_collectives(context)

    def prepare_outputs(self, context: CallContext, output: object) -> object:
        """With local outputs, sum the loss over the ranks, and shard any gradients that are returned with it."""
        if not self._is_local(context):
            return super().prepare_outputs(context, output)
        if not isinstance(output, tuple | list) or not output:
            return total_loss(output, self.mesh)
        items, loss = list(output), _loss_position(output)
        for position, name in enumerate(("query_indexer", "key_indexer", "weights")[:loss]):
            if isinstance(gradient := items[position], Tensor) and (operand := context.operands.get(name)):
                items[position] = shard_gradient(gradient, operand, self.layout_of(context, operand))
        items[loss] = total_loss(items[loss], self.mesh)
        return super().prepare_outputs(context, with_items(output, items))

    def outputs_to_compare(self, output: object) -> tuple[list[Tensor], Tensor | None]:
        """Return all tensors in the output, and the scalar loss among them."""
        loss = output[_loss_position(output)] if isinstance(output, tuple | list) and output else output
        return super().outputs_to_compare(output)[0], loss if isinstance(loss, Tensor) and loss.numel() == 1 else None

    def sums_loss(self, context: CallContext) -> bool:
        """Return whether the outputs are local."""
        return self._is_local(context)


def _loss_position(outputs: Sequence[object]) -> int:
    """Return 3 for a vendor kernel's `(d_query_index, d_key_index, d_weights, loss, ...)`, and 0 otherwise."""
    return 0 if len(outputs) < 4 or (isinstance(outputs[0], Tensor) and outputs[0].ndim == 0) else 3
