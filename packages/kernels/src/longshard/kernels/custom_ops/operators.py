"""Assemble a `Backend` from a backend's plain kernel functions."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from typing_extensions import override

from ..backend import (
    AttentionInputs,
    AttentionOutputs,
    Backend,
    BlockBudget,
    BlockIndexerInputs,
    DeltaInputs,
    DeltaRule,
    Expansions,
    IndexerInputs,
    PoolInputs,
    SoftmaxStats,
    Teacher,
)
from ..block_problems import BlockKernels, BlockLossProblem, BlockProblem
from ..latent import absorbed, expanded, hybrid
from ..latent.problem import Form, LatentProblem
from ..pooled_loss import PoolKernels, pooled_loss
from ..problems import ForwardResults, Kernels, Passes, PassesFor
from ..short_documents import routed
from .attention import AttentionCall, register_attention
from .blocks import register_block_attention, register_block_loss, register_block_selection
from .latent import register_latent
from .losses import loss_problem, register_loss
from .selection import ComputeStats, Select, register_selection, register_stats


class DenseAttentionOperators:
    """The part of a `Backend` that runs dense attention, also on a latent, as `torch.library` custom operators.

    Args:
        prefix: The start of the operators' names, which must differ between backends.
        dense: The kernels of dense attention.
    """

    masks = False
    """Whether sparse attention runs short documents on the dense kernels, under a mask."""
    _needs_ranges = False

    def __init__(self, prefix: str, dense: Passes) -> None:
        self._dense = register_attention(f"{prefix}dense_attention", dense, sparse=False)
        self._latent = {}
        forms: list[Form] = ["dense", "expanded"]
        for form, module in zip(forms, (absorbed, expanded), strict=True):
            passes = partial(module.forward, dense), partial(module.backward, dense)
            self._latent[form] = register_latent(f"{prefix}{form}_latent_attention", form, *passes)

    def dense_attention(self, attention: AttentionInputs, value: Tensor, ranges: Tensor) -> AttentionOutputs:
        """Attend with the dense kernels."""
        return _outputs(self._dense(_call(attention, value, ranges)), with_target=False)

    def latent_attention(
        self,
        attention: AttentionInputs,
        expansions: Expansions,
        indices: Tensor | None,
        ranges: Tensor | None,
        with_target: bool,
    ) -> AttentionOutputs:
        """Attend in the absorbed or the expanded form, one piece at a time."""
        indices_or_ranges = ranges if indices is None else indices
        assert indices_or_ranges is not None
        problem = LatentProblem(
            query=attention.query,
            query_rope=attention.query_rope,
            latent=attention.key,
            key_rope=attention.key_rope,
            key_expansion=expansions.key,
            value_expansion=expansions.value,
            indices_or_ranges=indices_or_ranges,
            scale=attention.scale,
            with_target=with_target,
            ranges=ranges if indices is not None and (self.masks or self._needs_ranges) else None,
        )
        return _outputs(self._latent[_form(expansions, indices)](problem), with_target)


class CustomOperators(DenseAttentionOperators, Backend):
    """A `Backend` whose operators are `torch.library` custom operators.

    Args:
        prefix: The start of the operators' names, which must differ between backends.
        select: The indexer's top-k kernel.
        softmax_stats: The kernel of the indexer's softmax statistics.
        sparse: The kernels of sparse attention and its loss.
        dense: The kernels of dense attention and its loss.
        masked: Sparse attention on the dense kernels, if the backend has that. See `short_documents.py`.
        blocks: The kernels of the block operators, if the backend has those.
        pools: The kernels of the pooled loss, if the backend has those.
        delta_rule: The gated delta rule, already differentiable, if the backend has it.
    """

    def __init__(
        self,
        prefix: str,
        select: Select,
        softmax_stats: ComputeStats,
        sparse: Kernels,
        dense: Kernels,
        masked: PassesFor | None = None,
        blocks: BlockKernels | None = None,
        pools: PoolKernels | None = None,
        delta_rule: DeltaRule | None = None,
    ) -> None:
        super().__init__(prefix, dense.passes)
        self.masks, self._needs_ranges = masked is not None, sparse.needs_ranges
        self._select = register_selection(f"{prefix}lightning_indexer", select)
        self._index_stats = register_stats(f"{prefix}indexer_softmax_stats", softmax_stats)
        passes = sparse.passes if masked is None else routed(sparse.passes, masked)
        self._sparse = register_attention(f"{prefix}sparse_attention", passes, sparse=True)
        if masked is None:
            latent = partial(absorbed.forward, sparse.passes), partial(absorbed.backward, sparse.passes)
        else:
            latent = partial(hybrid.forward, sparse.passes, masked), partial(hybrid.backward, sparse.passes, masked)
        self._latent["sparse"] = register_latent(
            f"{prefix}sparse_latent_attention", "sparse", *latent, keeps_output=sparse.keeps_output
        )
        self._sparse_loss = register_loss(f"{prefix}sparse_indexer_loss", sparse.loss)
        self._dense_loss = register_loss(f"{prefix}dense_indexer_loss", dense.loss)
        self._latent_loss = {
            "sparse": register_loss(f"{prefix}sparse_latent_indexer_loss", partial(absorbed.loss, sparse.loss)),
            "dense": register_loss(f"{prefix}dense_latent_indexer_loss", partial(absorbed.loss, dense.loss)),
            "expanded": register_loss(f"{prefix}expanded_latent_indexer_loss", partial(expanded.loss, dense)),
        }
        self._delta_rule = delta_rule
        if pools is not None:
            self._pooled_loss = register_loss(f"{prefix}pooled_indexer_loss", partial(pooled_loss, pools))
        if blocks is not None:
            self._select_blocks = register_block_selection(f"{prefix}block_indexer", blocks)
            self._block_attention = register_block_attention(f"{prefix}block_attention", blocks)
            self._block_loss = register_block_loss(f"{prefix}block_indexer_loss", blocks)

    @override
    def delta_rule(
        self, inputs: DeltaInputs, initial: Tensor | None, lengths: Sequence[int], with_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        assert self._delta_rule is not None
        return self._delta_rule(inputs, initial, lengths, with_state)

    @override
    def lightning_indexer(self, indexer: IndexerInputs, ranges: Tensor, topk: int) -> Tensor:
        return self._select(indexer, ranges, topk)

    @override
    def sparse_attention(
        self, attention: AttentionInputs, value: Tensor, indices: Tensor, ranges: Tensor | None, with_target: bool
    ) -> AttentionOutputs:
        ranges = ranges if self.masks or self._needs_ranges else None
        return _outputs(self._sparse(_call(attention, value, indices, with_target, ranges)), with_target)

    @override
    def sparse_indexer_loss(
        self,
        attention: AttentionInputs,
        teacher: Teacher,
        indexer: IndexerInputs,
        indices: Tensor,
        ranges: Tensor | None,
    ) -> Tensor:
        ranges = ranges if self._needs_ranges else None
        return self._sparse_loss(loss_problem(attention, teacher, indexer, ranges=ranges, indices=indices))

    @override
    def indexer_softmax_stats(self, indexer: IndexerInputs, ranges: Tensor) -> SoftmaxStats:
        return self._index_stats(indexer, ranges)

    @override
    def dense_indexer_loss(
        self,
        attention: AttentionInputs,
        teacher: Teacher,
        indexer: IndexerInputs,
        index_stats: SoftmaxStats,
        ranges: Tensor,
    ) -> Tensor:
        return self._dense_loss(loss_problem(attention, teacher, indexer, ranges=ranges, index_stats=index_stats))

    @override
    def block_indexer(self, indexer: BlockIndexerInputs, ranges: Tensor, budget: BlockBudget) -> Tensor:
        return self._select_blocks(indexer, ranges, budget)

    @override
    def block_attention(
        self, attention: AttentionInputs, value: Tensor, indices: Tensor, ranges: Tensor, block_size: int
    ) -> AttentionOutputs:
        problem = BlockProblem(attention.query, attention.key, value, indices, ranges, attention.scale, block_size)
        return _outputs(self._block_attention(problem), with_target=False)

    @override
    def block_indexer_loss(
        self,
        attention: AttentionInputs,
        stats: SoftmaxStats,
        indexer: BlockIndexerInputs,
        indices: Tensor | None,
        ranges: Tensor,
        block_size: int,
    ) -> Tensor:
        problem = BlockLossProblem(
            index_query=indexer.query,
            index_key=indexer.key,
            with_gradients=torch.is_grad_enabled() and any(tensor.requires_grad for tensor in indexer),
            query=attention.query,
            key=attention.key,
            indices=indices,
            ranges=ranges,
            row_max=stats.max,
            row_sum=stats.sum,
            scale=attention.scale,
            block_size=block_size,
        )
        return self._block_loss(problem)

    @override
    def pooled_indexer_loss(
        self,
        attention: AttentionInputs,
        expansions: Expansions | None,
        stats: SoftmaxStats,
        indexer: IndexerInputs,
        ranges: Tensor,
        pools: PoolInputs,
    ) -> Tensor:
        problem = loss_problem(
            attention,
            Teacher(stats),
            indexer,
            ranges=ranges,
            index_stats=self._index_stats(indexer, pools.ranges),
            expansion=None if expansions is None else expansions.key,
        )
        return self._pooled_loss(problem._replace(pool_ranges=pools.ranges, pool_size=pools.size))

    @override
    def latent_indexer_loss(
        self,
        attention: AttentionInputs,
        expansions: Expansions,
        teacher: Teacher,
        indexer: IndexerInputs,
        indices: Tensor | None,
        ranges: Tensor | None,
    ) -> Tensor:
        if teacher.target is not None:  # nothing has to be absorbed
            return self._sparse_loss(loss_problem(attention, teacher, indexer, indices=indices))
        if indices is None:
            assert ranges is not None
            index_stats = self._index_stats(indexer, ranges)
        else:
            index_stats, ranges = None, ranges if self._needs_ranges else None
        problem = loss_problem(
            attention,
            teacher,
            indexer,
            ranges=ranges,
            indices=indices,
            index_stats=index_stats,
            expansion=expansions.key,
        )
        return self._latent_loss[_form(expansions, indices)](problem)


def _form(expansions: Expansions, indices: Tensor | None) -> Form:
    return "sparse" if indices is not None else "expanded" if expansions.should_expand else "dense"


def _call(
    attention: AttentionInputs,
    value: Tensor,
    indices_or_ranges: Tensor,
    with_target: bool = False,
    ranges: Tensor | None = None,
) -> AttentionCall:
    query, key, query_rope, key_rope, scale = attention
    own_value = None if value is key else value
    return AttentionCall(query, query_rope, key, key_rope, own_value, indices_or_ranges, scale, with_target, ranges)


def _outputs(results: ForwardResults, with_target: bool) -> AttentionOutputs:
    return AttentionOutputs(
        results.output, SoftmaxStats(results.row_max, results.row_sum), results.target if with_target else None
    )
