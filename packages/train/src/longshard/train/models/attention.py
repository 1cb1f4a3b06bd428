"""Context-parallel latent attention with its indexer, in place of a stock attention module's `forward`.

Queries stay on their rank. The keys travel compressed, and only the kernels expand them.
"""

import torch
from torch import Tensor

from longshard import kernels
from longshard.collectives import start_gather

from . import stock
from .families import Family
from .forward_pass import ForwardPass, Operands
from .refetch import with_sharded_key_gradient
from .rope import Angles, rotate_pairs


class ParallelAttention:
    def __init__(self, module: stock.Attention, family: Family, topk: int) -> None:
        self._module = module
        self._family = family
        self._topk = topk

    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: Angles,
        attention_mask: object,
        prev_topk_indices: Tensor | None = None,
        **_unused: object,
    ) -> tuple[Tensor | None, ...]:
        if not isinstance(attention_mask, ForwardPass):
            raise ValueError("Call a parallelized model as a whole, with the result of shard_batch.")
        output, indices = self._attend(hidden_states, position_embeddings, attention_mask, prev_topk_indices)
        return (output, None, indices) if self._family.passes_topk_on else (output, None)

    def _attend(
        self, hidden: Tensor, angles: Angles, call: ForwardPass, indices: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        module, indexer, ranges = self._module, self._module.indexer, call.layout.key_ranges
        # Where no document is longer than top-k, every key is chosen, and dense attention is the cheaper way to that.
        sparse = call.stage.attends_sparsely and call.longest_document > self._topk
        trains, selects = call.stage.trains_indexers, sparse or call.observer is not None
        if indexer is not None:
            indices = call.earlier_choice(module.layer_idx)
        indexer = indexer if trains or (selects and indices is None) else None

        # The order matters: backward, too, overlaps only the work between a gather's start and its wait.
        if indexer is not None:
            own_index_key = self._index_key(indexer, hidden.detach(), angles)
            index_keys = start_gather([own_index_key], call.layout)
        own_keys = self._keys(hidden, angles)
        keys = start_gather(own_keys, call.layout)
        query_latent = module.q_a_layernorm(module.q_a_proj(hidden))
        (query, query_rope), expansions = self._queries(query_latent, angles), self._expansions(query_latent)
        if indexer is not None:
            index_query, weights = self._index_query(indexer, hidden.detach(), query_latent.detach(), angles)
            index = (index_query, index_keys.wait()[0], weights)
            if selects and indices is None:
                indices = kernels.lightning_indexer(*index, topk=self._topk, key_ranges=ranges)
                call.keep_choice(module.layer_idx, indices)
        latent, key_rope = keys.wait()
        operands = Operands(query, latent, *expansions, query_rope, key_rope)

        if call.observer is not None and indices is not None:
            call.observer(operands, module.scaling, indices)
        chosen = indices if sparse else None
        with call.refetcher.dropping(own_keys, keys):
            heads, top, total = kernels.latent_attention(
                *operands, scale=module.scaling, topk_indices=chosen, key_ranges=ranges
            )
        output = module.o_proj(heads.flatten(2))

        def loss_of(index_query: Tensor, index_key: Tensor, weights: Tensor) -> Tensor:
            tensors = (query, latent, expansions[0], index_query, index_key, weights, top, total, query_rope, key_rope)
            return kernels.latent_indexer_loss(*tensors, scale=module.scaling, topk_indices=chosen, key_ranges=ranges)

        if indexer is not None and trains:
            if call.refetcher.active:
                loss = with_sharded_key_gradient(loss_of, index, own_index_key, call.layout)
            else:
                loss = loss_of(*index)
            output = call.attach_loss(module.layer_idx, output, loss)
        return output, indices

    def _keys(self, hidden: Tensor, angles: Angles) -> list[Tensor]:
        module = self._module
        joined = module.kv_a_proj_with_mqa(hidden)[:, :, None]
        latent, rope = joined.split([module.kv_lora_rank, module.qk_rope_head_dim], -1)
        return [module.kv_a_layernorm(latent).to(joined.dtype), rotate_pairs(rope, angles)]

    def _expansions(self, like: Tensor) -> tuple[Tensor, Tensor]:
        module = self._module
        # Called on the identity rather than read, so that whatever wraps or hooks the projection takes effect.
        identity = torch.eye(module.kv_lora_rank, dtype=like.dtype, device=like.device)
        expansions = module.kv_b_proj(identity).unflatten(1, (module.num_heads, -1))
        to_key, to_value = expansions.split([module.qk_nope_head_dim, module.v_head_dim], 2)
        return to_key, to_value

    def _queries(self, query_latent: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        module = self._module
        heads = module.q_b_proj(query_latent).unflatten(2, (module.num_heads, -1))
        query, query_rope = heads.split([module.qk_nope_head_dim, module.qk_rope_head_dim], -1)
        # A copy, so that backward does not keep the rope part twice.
        return query.contiguous(), rotate_pairs(query_rope, angles)

    def _index_key(self, indexer: stock.Indexer, hidden: Tensor, angles: Angles) -> Tensor:
        return self._family.rotate_indexer(indexer.k_norm(indexer.wk(hidden))[:, :, None], angles)

    def _index_query(
        self, indexer: stock.Indexer, hidden: Tensor, query_latent: Tensor, angles: Angles
    ) -> tuple[Tensor, Tensor]:
        """The indexer's queries, and its head weights with both of its scales in them."""
        query = self._family.rotate_indexer(indexer.wq_b(query_latent).unflatten(2, (indexer.n_heads, -1)), angles)
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
        weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
        return query, weights * (indexer.softmax_scale * indexer.n_heads**-0.5)
