"""The `forward` of an attention module: the model type's steps, run by `context_parallel_attention`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from longshard.dsa import AttentionResult, AttentionSteps, IndexOperands, context_parallel_attention, visible_keys
from longshard.dsa.pooling import with_pooling
from longshard.dtensor import UserError
from longshard.dtensor.torch_private import tree_leaves
from longshard.models import Layer

from .forward_pass import ForwardPass
from .indexer_gradients import TappedSteps
from .state import ParallelState


class ParallelAttention:
    """Decides, from the stage and the batch, whether this layer selects keys and whether its indexer has a loss."""

    def __init__(self, number: int, layer: Layer, state: ParallelState) -> None:
        self._number = number
        self._module = layer.attention
        self._indexer = layer.indexer
        self._pattern = layer.pattern
        self._spec = state.spec
        self._topk = state.sizes.topk

    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: object,
        forward_pass: ForwardPass | None = None,
        instead: Callable[[Tensor], Tensor] | None = None,
        **others: object,
    ) -> tuple[Tensor | None, ...]:
        if forward_pass is None:
            raise UserError("Call a parallelized model as a whole, with the result of shard_batch.")
        stage, shared_argument = forward_pass.stage, self._spec.shared_topk_argument
        if instead is not None:  # a layer that works in chunks runs its attention itself
            return instead(hidden_states), None, *[None] * bool(shared_argument)
        has_indexer, sparse = self._indexer is not None, forward_pass.attends_sparsely(self._topk, self._pattern)
        selects = has_indexer and (sparse or forward_pass.observer is not None)
        given = forward_pass.kept_selection(self._number) if has_indexer else others.get(shared_argument or "")

        steps = self._spec.attention(self._module, hidden_states, position_embeddings)
        attend = partial(
            context_parallel_attention,
            layout=forward_pass.layout,
            pattern=self._pattern,
            topk=self._topk if selects else None,
            topk_indices=given if isinstance(given, Tensor) else None,
            local_indices=True,
            check_indices=False,
            dense=not sparse,
            refetcher=forward_pass.refetcher,
            observer=forward_pass.observer,
        )
        has_loss = has_indexer and stage.trains_indexers
        # While only the indexers train, no gradient depends on a layer's output but the later layers'.
        skips = not stage.trains_model and forward_pass.is_recomputed_alone(tree_leaves(position_embeddings)[0])
        skipped = AttentionResult(torch.zeros_like(hidden_states), None, None) if skips else None
        if has_loss and forward_pass.is_checkpointed(self._number):
            output, loss, indices = self._with_one_loss(attend, steps, skipped, forward_pass)
        elif skipped is not None and not has_loss:
            output, loss, indices = skipped
        else:
            output, loss, indices = attend(steps, indexer_loss=has_loss)
        if selects and indices is not None:
            forward_pass.keep_selection(self._number, indices)
        if loss is not None:
            output = forward_pass.attach_loss(self._number, output, loss)
        return (output, None, indices) if shared_argument else (output, None)

    # Traced, forward and recomputation would be different graphs, which save different tensors.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _with_one_loss(
        self,
        attend: Callable[..., AttentionResult],
        steps: AttentionSteps,
        skipped: AttentionResult | None,
        forward_pass: ForwardPass,
    ) -> AttentionResult:
        """A checkpointed layer's forward, which computes the loss, or its recomputation, which does not.

        `skipped` stands in for attention's result, if the recomputation has no use for that.
        """
        tapped = TappedSteps(with_pooling(steps, visible_keys(forward_pass.layout, self._pattern)))
        if (kept := forward_pass.indexer_gradients.pop(self._number, None)) is not None:
            if skipped is None:
                return attend(tapped)._replace(indexer_loss=tapped.tie(kept))
            tapped.keys()
            tapped.queries()
            return skipped._replace(indexer_loss=tapped.tie(kept))

        gradients: list[IndexOperands] = []
        result = attend(tapped, indexer_loss=True, on_index_gradients=gradients.append)
        assert result.indexer_loss is not None and self._indexer is not None  # noqa: PT018
        kept = tapped.to_keep(result.indexer_loss, gradients[0], self._indexer, forward_pass.token_share)
        if kept is None:
            return result._replace(indexer_loss=tapped.tie_operands(result.indexer_loss, gradients[0]))
        forward_pass.indexer_gradients[self._number] = kept
        return result._replace(indexer_loss=tapped.tie(kept))
