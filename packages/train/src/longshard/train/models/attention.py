"""Context-parallel latent attention with its indexer, in place of a stock attention module's `forward`.

Queries stay on their rank. The keys travel compressed, and attention runs on them as they are: the key expansion is
folded into the queries, and the value expansion is applied to the output.
"""

import torch
from torch import Tensor

from longshard import kernels
from longshard.collectives import start_gather

from . import stock
from .families import Family
from .forward_pass import ForwardPass, Operands
from .rope import Angles, rotate_pairs


class ParallelAttention:
    def __init__(self, module: stock.Attention, family: Family) -> None:
        self._module = module
        self._family = family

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
        module, stage, ranges = self._module, call.stage, call.layout.key_ranges
        selects = stage.attends_sparsely or call.observer is not None
        indexer = module.indexer if selects or stage.trains_indexers else None

        # The order matters: backward, too, overlaps only the work between a gather's start and its wait.
        if indexer is not None:
            index_keys = start_gather([self._index_key(indexer, hidden.detach(), angles)], call.layout)
        keys = start_gather(self._keys(hidden, angles), call.layout)
        query_latent = module.q_a_layernorm(module.q_a_proj(hidden))
        if indexer is not None:
            index_query, weights = self._index_query(indexer, hidden.detach(), query_latent.detach(), angles)
            index = (index_query, index_keys.wait()[0], weights)
            if selects:
                indices = kernels.lightning_indexer(*index, topk=indexer.index_topk, key_ranges=ranges)
        expand_key, expand_value = self._expansions(hidden)
        query, query_rope = self._queries(query_latent, expand_key, angles)
        latent, key_rope = keys.wait()

        rope, scale = (query_rope, key_rope), module.scaling
        if call.observer is not None and indices is not None:
            call.observer(Operands(query, latent, *rope, scale), indices)
        if stage.attends_sparsely and indices is not None:
            mixed, top, total = kernels.sparse_attention(
                query, latent, latent, indices, *rope, scale=scale, key_ranges=ranges
            )
        else:
            mixed, top, total = kernels.dense_attention(query, latent, latent, *rope, scale=scale, key_ranges=ranges)
        output = module.o_proj(torch.einsum("bsnr,rnv->bsnv", mixed, expand_value).flatten(2))

        if indexer is not None and stage.trains_indexers:
            if stage.attends_sparsely and indices is not None:
                loss = kernels.sparse_indexer_loss(
                    query, latent, *index, indices, top, total, *rope, scale=scale, key_ranges=ranges
                )
            else:
                stats = (top, total, *kernels.indexer_softmax_stats(*index, key_ranges=ranges))
                loss = kernels.dense_indexer_loss(query, latent, *index, *stats, scale, *rope, key_ranges=ranges)
            output = call.attach_loss(module.layer_idx, output, loss)
        return output, indices

    def _keys(self, hidden: Tensor, angles: Angles) -> list[Tensor]:
        module = self._module
        joined = module.kv_a_proj_with_mqa(hidden)[:, :, None]
        latent, rope = joined.split([module.kv_lora_rank, module.qk_rope_head_dim], -1)
        return [module.kv_a_layernorm(latent).to(joined.dtype), rotate_pairs(rope, angles)]

    def _expansions(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """`[rank, heads, _]` each: from the latent to every head's key, and to its value."""
        module = self._module
        # Called on the identity rather than read, so that whatever wraps or hooks the projection takes effect.
        matrix = module.kv_b_proj(torch.eye(module.kv_lora_rank, dtype=like.dtype, device=like.device))
        key, value = matrix.unflatten(1, (module.num_heads, -1)).split([module.qk_nope_head_dim, module.v_head_dim], 2)
        return key, value

    def _queries(self, query_latent: Tensor, expand_key: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        module = self._module
        heads = module.q_b_proj(query_latent).unflatten(2, (module.num_heads, -1))
        plain, rope = heads.split([module.qk_nope_head_dim, module.qk_rope_head_dim], -1)
        return torch.einsum("bsnd,rnd->bsnr", plain, expand_key), rotate_pairs(rope, angles)

    def _index_key(self, indexer: stock.Indexer, hidden: Tensor, angles: Angles) -> Tensor:
        key = indexer.wk(hidden)
        return self._family.rotate_indexer(indexer.k_norm(key).to(key.dtype)[:, :, None], angles)

    def _index_query(
        self, indexer: stock.Indexer, hidden: Tensor, query_latent: Tensor, angles: Angles
    ) -> tuple[Tensor, Tensor]:
        """The indexer's queries, and its head weights with both of its scales in them."""
        query = self._family.rotate_indexer(indexer.wq_b(query_latent).unflatten(2, (indexer.n_heads, -1)), angles)
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
        weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
        return query, weights * (indexer.softmax_scale * indexer.n_heads**-0.5)
