"""The operators as a model needs them: on the compressed keys and the matrices that expand them.

They equal the others on expanded keys, or on absorbed queries, and hold neither in memory whole. Shapes, `key_ranges`
and `backend` are as in `operators.py`, and `C` is the latent's width. Without `topk_indices` they are dense.
"""

from torch import Tensor

from .arguments import Call
from .backend import Attention, Expansions, Indexer, Shape
from .choice import running
from .latent.problem import expansion_pays


def latent_attention(
    query: Tensor,
    latent: Tensor,
    key_expansion: Tensor,
    value_expansion: Tensor,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    *,
    scale: float,
    topk_indices: Tensor | None = None,
    key_ranges: Tensor | None = None,
    return_lse: bool = False,
    return_target: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, ...]:
    """Attention in which head `n` has the keys `latent @ key_expansion[:, n]`, and its values likewise.

    query `[B, S, N, D]`, latent `[B, T, 1, C]`, key_expansion `[C, N, D]`, value_expansion `[C, N, V]`. Returns the
    output `[B, S, N, V]`, and the statistics `[B, 1, S, N]`.
    """
    call = Call(query, latent)
    attention = call.attention(query, latent, query_rope, key_rope, scale, latent=True)
    indices, ranges = call.keys(topk_indices, key_ranges)
    expansions = _expansions(call, attention, key_expansion, value_expansion, indices)
    if return_target and indices is None:
        raise ValueError("Only sparse attention returns a target. Pass topk_indices too, or no return_target.")
    shape = _shape("attention", attention, expansions, None, indices)._replace(lse=return_lse, target=return_target)
    with running(backend, shape, ranges) as kernels:
        outputs = kernels.latent_attention(attention, expansions, indices, ranges, return_target)
        return call.attention_result(outputs, return_lse)


def latent_indexer_loss(
    query: Tensor,
    latent: Tensor,
    key_expansion: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    *,
    scale: float,
    topk_indices: Tensor | None = None,
    key_ranges: Tensor | None = None,
    head_weights: Tensor | None = None,
    target: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The sparse or the dense indexer loss, with the statistics of `latent_attention` for the same arguments."""
    call = Call(query, latent)
    attention = call.attention(query, latent, query_rope, key_rope, scale, latent=True).detach()
    indexer, (indices, ranges) = call.indexer(query_index, key_index, weights), call.keys(topk_indices, key_ranges)
    teacher = call.teacher(attention, (softmax_max, softmax_sum), head_weights, target, indices)
    expansions = _expansions(call, attention, key_expansion.detach(), None, indices)
    shape = _shape("indexer_loss", attention, expansions, indexer, indices).taught_by(teacher)
    with running(backend, shape, ranges) as kernels:
        return kernels.latent_indexer_loss(attention, expansions, teacher, indexer, indices, ranges)


def _expansions(
    call: Call, attention: Attention, key: Tensor, value: Tensor | None, indices: Tensor | None
) -> Expansions:
    (queries, _, width), rank, rope = attention.query.shape, attention.key.shape[2], attention.key_rope.shape[2]
    key = call.expansion("key_expansion", key, attention, width)
    value = key[..., :0] if value is None else call.expansion("value_expansion", value, attention, None)
    return Expansions(key, value, indices is None and expansion_pays(queries, rank, rope, width, value.shape[2]))


def _shape(
    operator: str, attention: Attention, expansions: Expansions, indexer: Indexer | None, indices: Tensor | None
) -> Shape:
    """Of the kernel that runs on each piece."""
    kind, topk = ("dense", 0) if indices is None else ("sparse", indices.shape[1])
    shape = Shape.of(f"{kind}_{operator}", attention, indexer=indexer, topk=topk)
    if not expansions.applied:
        return shape
    _, heads, width = expansions.key.shape
    return shape._replace(key_heads=heads, width=width, value=expansions.value.shape[2] or None, in_blocks=True)
