"""The replacement for an attention module's `forward`. It runs the spec's steps in `context_parallel_attention`."""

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
from .indexer_gradients import DetachedIndexSteps
from .state import ParallelState


class ParallelAttention:
    """Decides, from the stage and the batch, whether this layer selects keys and whether its indexer has a loss."""

    def __init__(self, number: int, layer: Layer, state: ParallelState) -> None:
        self._number = number
        self._module = layer.attention
        self._indexer = layer.indexer
        self._pattern = layer.pattern
        self._spec = state.spec

    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: object,
        forward_pass: ForwardPass | None = None,
        attention_override: Callable[[Tensor], Tensor] | None = None,
        **others: object,
    ) -> tuple[Tensor | None, ...]:
        """Run attention on this rank's tokens.

        Args:
            hidden_states: The module's input, `[1, n, hidden size]`.
            position_embeddings: The rotary embedding's output for these tokens.
            forward_pass: The state of this call of the model.
            attention_override: A function of `hidden_states` to run instead, from a layer that works in chunks.
            **others: transformers' other arguments. Only an earlier layer's selection is read.

        Returns:
            What transformers' module returns: the output, `None` for the probabilities and, if layers share their
            selections, the top-k indices.

        Raises:
            UserError: If the module is called outside a call of the whole model.
        """
        if forward_pass is None:
            raise UserError("Call a parallelized model as a whole, with the result of shard_batch.")
        stage, shared_argument = forward_pass.stage, self._spec.shared_topk_argument
        if attention_override is not None:  # a layer that works in chunks runs its attention itself
            return attention_override(hidden_states), None, *[None] * bool(shared_argument)
        has_indexer, sparse = self._indexer is not None, forward_pass.attends_sparsely(self._pattern)
        selects = has_indexer and (sparse or forward_pass.observer is not None)
        given_indices = forward_pass.kept_selection(self._number) if has_indexer else others.get(shared_argument or "")
        if has_indexer and forward_pass.attention:
            given_indices = forward_pass.window(self._pattern, hidden_states.device)

        steps = self._spec.attention(self._module, hidden_states, position_embeddings)
        attend = partial(
            context_parallel_attention,
            layout=forward_pass.layout,
            pattern=self._pattern,
            topk=forward_pass.topk if selects else None,
            topk_indices=given_indices if isinstance(given_indices, Tensor) else None,
            local_indices=True,
            check_indices=False,
            dense=not sparse,
            refetcher=forward_pass.refetcher,
            observer=forward_pass.observer,
        )
        has_loss = has_indexer and stage.trains_indexers
        # While only the indexers train, a layer's output matters only to later layers, so recomputing the layer alone
        # can skip attention.
        skips = not stage.trains_model and forward_pass.is_recomputed_alone(tree_leaves(position_embeddings)[0])
        skipped = AttentionResult(torch.zeros_like(hidden_states), None, None) if skips else None
        if has_loss and forward_pass.is_checkpointed(self._number):
            output, loss, indices = self._checkpointed_with_loss(attend, steps, skipped, forward_pass)
        elif skipped is not None and not has_loss:
            output, loss, indices = skipped
        else:
            output, loss, indices = attend(steps, indexer_loss=has_loss)
        if selects and indices is not None:
            forward_pass.keep_selection(self._number, indices)
        forward_pass.report_selection(self._number, indices)
        if loss is not None:
            output = forward_pass.attach_loss(self._number, output, loss)
        return (output, None, indices) if shared_argument else (output, None)

    # If compiled, forward and recomputation would be different graphs, which save different tensors.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _checkpointed_with_loss(
        self,
        attend: Callable[..., AttentionResult],
        steps: AttentionSteps,
        skipped: AttentionResult | None,
        forward_pass: ForwardPass,
    ) -> AttentionResult:
        """Run a checkpointed layer's forward, which computes the indexer loss, or its recomputation, which does not.

        `skipped` is the placeholder to return for attention's result, if the recomputation does not need that.
        """
        detached = DetachedIndexSteps(with_pooling(steps, visible_keys(forward_pass.layout, self._pattern)))
        if (kept := forward_pass.indexer_gradients.pop(self._number, None)) is not None:
            if skipped is None:
                return attend(detached)._replace(indexer_loss=detached.attach_gradients(kept))
            detached.keys()
            detached.queries()
            return skipped._replace(indexer_loss=detached.attach_gradients(kept))

        gradients: list[IndexOperands] = []
        result = attend(detached, indexer_loss=True, on_index_gradients=gradients.append)
        assert result.indexer_loss is not None and self._indexer is not None  # noqa: PT018
        kept = detached.gradients_to_keep(result.indexer_loss, gradients[0], self._indexer, forward_pass.token_share)
        if kept is None:
            return result._replace(indexer_loss=detached.attach_operand_gradients(result.indexer_loss, gradients[0]))
        forward_pass.indexer_gradients[self._number] = kept
        return result._replace(indexer_loss=detached.attach_gradients(kept))
