"""Give a module's `scaled_dot_product_attention` the mask that its queries have in the whole, packed sequence.

With gathered keys, `is_causal=True` would take this rank's first query for the sequence's first token.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.overrides import TorchFunctionMode

from longshard.dtensor import SequenceLayout, UserError

from ..calls.view import OWN_MASK_MESSAGE
from ..torch_private import in_function_forward, saved_tensors_pack_hook

_ATTENTION = (
    functional.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)


class GlobalMask(TorchFunctionMode):
    """While active, makes torch's attention causal by global position, and keeps it within documents.

    Args:
        layout: The layout of the queries that the module sees.
        refuse_masks: Whether an `attn_mask` is an error.
    """

    def __init__(self, layout: SequenceLayout, *, refuse_masks: bool) -> None:
        super().__init__()
        self._layout, self._refuse_masks = layout, refuse_masks
        self._outer_state = _recording_state()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (self._attend if func in _ATTENTION else func)(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        attend: Callable[..., Tensor] = partial(functional.scaled_dot_product_attention, dropout_p=dropout_p, **options)
        if attn_mask is not None and self._refuse_masks:
            raise UserError(OWN_MASK_MESSAGE)
        if query.shape[-2] == 0:
            # The result is empty but depends on all three inputs, so that this rank joins their backward collectives.
            return query @ key[..., :1, :, :].mT @ value[..., :1, :, :] if key.ndim > 2 else query @ key.mT @ value
        documents = self._layout.assignment.documents
        if not is_causal and (attn_mask is not None or len(documents) == 1):
            return attend(query, key, value, attn_mask)
        self._check_call(query, key, attn_mask)

        keys, values, outputs = key.split(documents, -2), value.split(documents, -2), []
        runs = list(_runs(self._layout, is_causal))
        for rows, (_, document, visible) in zip(query.split([size for size, *_ in runs], -2), runs, strict=True):
            pair = (keys[document][..., :visible, :], values[document][..., :visible, :])
            outputs.append(_attend_lower_right(attend, rows, *pair) if is_causal else attend(rows, *pair))
        return torch.cat(outputs, -2)

    def _check_call(self, query: Tensor, key: Tensor, attn_mask: Tensor | None) -> None:
        expected = (len(self._layout.positions), self._layout.length)
        if (query.shape[-2], key.shape[-2]) != expected or attn_mask is not None:
            raise UserError(
                f"Causal or packed attention must take all {expected[0]} queries and {expected[1]} keys of the module "
                f"in one call without attn_mask, not {query.shape[-2]} and {key.shape[-2]}."
            )
        if _recording_state() != self._outer_state:
            raise UserError(
                "Attention is checkpointed inside the styled module, and would be recomputed without the style's "
                "mask. Checkpoint the module, or something around it."
            )


def _recording_state() -> tuple[object, bool]:
    """Return a value that changes inside `checkpoint`, which sets saved-tensor hooks or runs in a `Function`."""
    hook = saved_tensors_pack_hook()
    return hook if hook and "checkpoint" in hook.__module__ else None, in_function_forward()


def _runs(layout: SequenceLayout, causal: bool) -> Iterator[tuple[int, int, int | None]]:
    """Yield, for each run of queries in one document, its size, the document, and the keys its last query sees."""
    positions, ends = layout.positions, layout.positions.new_tensor(layout.assignment.documents).cumsum(0)
    documents = torch.searchsorted(ends, positions, right=True)
    breaks = (documents.diff() != 0) | ((positions.diff() != 1) & causal)
    lasts = torch.cat([breaks.nonzero()[:, 0], positions.new_tensor([len(positions) - 1])])
    sizes = lasts.diff(prepend=lasts.new_tensor([-1])).tolist()
    visible = (layout.position_ids[lasts] + 1).tolist() if causal else [None] * len(sizes)
    return zip(sizes, documents[lasts].tolist(), visible, strict=True)


def _attend_lower_right(attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute causal attention for the last tokens of the keys, without a `queries x keys` mask in memory."""
    queries, keys = query.shape[-2], key.shape[-2]
    if queries == keys:
        return attend(query, key, value, is_causal=True)
    if query.is_cuda:
        # torch takes the two lengths for the sizes of a tensor, and would ask the host for 8 bytes for each pair.
        mask = causal_lower_right(1, 1)
        mask.seq_len_q, mask.seq_len_kv = queries, keys
        return attend(query, key, value, mask)
    # With the queries reversed, the mask depends on row + column only, so it is a view of one vector.
    diagonals = torch.cat([query.new_zeros(keys), query.new_full((queries - 1,), -torch.inf)])
    return attend(query.flip(-2), key, value, diagonals.as_strided((queries, keys), (1, 1))).flip(-2)
