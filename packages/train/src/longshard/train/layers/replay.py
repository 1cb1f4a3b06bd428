"""Replay the choices that a batch carries, in place of those of the indexers and the routers.

A batch numbers each token's keys from the start of its document, so its choices hold on any mesh and in any packing.
They stay on the host, and a layer uploads its own when it needs them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from longshard.collectives import agree
from longshard.dsa import visible_keys
from longshard.dsa.internal import GivenKeys, with_tails
from longshard.dtensor import UserError, mesh_device, to_device
from longshard.models import Layer
from longshard.models.internal import ascending, choice_shapes
from longshard.moe.internal import choosing

from ..batches.sharding import BatchShard
from ..stages import Stage
from ..state import ParallelState


class Replay:
    """The choices of one micro-batch, for this rank's tokens.

    Args:
        shard: This rank's part of the micro-batch.
        state: The parallelized model's settings.
        layers: The decoder's layers.
    """

    def __init__(self, shard: BatchShard, state: ParallelState, layers: Sequence[Layer]) -> None:
        self._shard, self._state, self._layers = shard, state, layers
        self._sizes, self._device = state.sizes, mesh_device(state.mesh)
        self._keys = self._by_layer("selected_keys", [each for each in layers if each.indexer is not None])
        self._experts = self._by_layer("routed_experts", [each for each in layers if each.moe is not None])

    def _by_layer(self, name: str, layers: Sequence[Layer]) -> dict[object, Tensor]:
        given = self._shard.choices[name].unbind(1) if name in self._shard.choices else ()
        return {layer.module: own for layer, own in zip(layers, given, strict=False)}

    def check(self, stage: Stage) -> None:
        """Raise `UserError` on every rank unless the model could have made these choices. The host waits for that."""
        shapes = choice_shapes(self._sizes, self._layers)
        for name, given in self._shard.choices.items():
            if name not in shapes:
                lacking = "indexers" if name == "selected_keys" else "routers"
                raise UserError(f"The batch has {name}, but this model has no {lacking}. Take that key out.")
            if given.shape[1:] != shapes[name]:
                raise UserError(
                    f"For this model, {name} must be [rows, columns, {', '.join(map(str, shapes[name]))}], not [rows, "
                    f"columns, {', '.join(map(str, given.shape[1:]))}]. Its third dimension counts only the layers "
                    f"that have {'an indexer' if name == 'selected_keys' else 'experts'}."
                )
        if self._keys and not stage.attends_sparsely:
            raise UserError("The batch has selected_keys, but this call attends densely. Pass replay=False.")
        problems, faults = zip(*self._faults(), strict=True)
        wrong, problem = torch.stack(faults).nonzero(), None
        if len(wrong):
            kind, token = wrong[0].tolist()
            place = self._shard.flat_indices[self._shard.layout.positions[token]]
            row, column = divmod(int(place), self._shard.batch_shape[1])
            problem = problems[kind].format(f"row {row}, column {column}")
        agree(self._state.group, {"the call": "forward with choices"}, problem=problem)

    def _faults(self) -> Iterator[tuple[str, Tensor]]:
        """Yield a message for each layer's choices, and whether it applies to each token."""
        sizes = self._sizes
        for number, layer in enumerate(self._layers):
            if layer.module in self._keys:
                _, low, high = self._numbering(layer, slice(None))
                yield (
                    f"selected_keys is impossible at {{}}, in layer {number}. A token selects as many distinct keys as "
                    "it can among those that it sees, numbered from the start of its document. The other slots are -1.",
                    _is_impossible(self._upload(self._keys[layer.module]), low, high),
                )
            if layer.module in self._experts:
                chosen = self._upload(self._experts[layer.module])[:, None]
                yield (
                    f"routed_experts is impossible at {{}}, in layer {number}. A token takes {sizes.experts_per_token} "
                    f"distinct experts from 0 to {sizes.experts - 1}, or has -1 in all slots.",
                    _is_impossible(chosen, chosen.new_zeros(1, 1, 1), chosen.new_full((1, 1, 1), sizes.experts)),
                )

    def keys(self, layer: Layer) -> Callable[[slice], GivenKeys] | None:
        """Return what a layer's mixer takes as `replay`."""
        return partial(self._given_keys, layer) if layer.module in self._keys else None

    def experts(self, layer: Layer, tokens: slice) -> AbstractContextManager[None]:
        """Return a context in which a layer's router makes the given choices for these tokens."""
        if layer.moe is None or layer.module not in self._experts:
            return nullcontext()
        return choosing(layer.moe.router, self._upload(self._experts[layer.module][tokens]), self._sizes.experts)

    def _given_keys(self, layer: Layer, tokens: slice) -> GivenKeys:
        given, sizes = self._keys[layer.module][tokens], self._sizes
        numbers, (first_row, _, _) = ascending(self._upload(given)).int(), self._numbering(layer, tokens)
        indices = (first_row + numbers * sizes.keys_per_choice).masked_fill_(numbers < 0, -1)[None].contiguous()
        if sizes.pool_size:
            indices = with_tails(indices, self._ranges(layer)[tokens], sizes.pool_size)
        return GivenKeys(indices, (given.flatten(1) < 0).all(1).nonzero()[:, 0])

    def _numbering(self, layer: Layer, tokens: slice) -> tuple[Tensor, ...]:
        """Return the fetched row where each query's document begins, and the numbers `[low, high)` that it may select.

        Each is int32 `[tokens, 1, 1]`.
        """
        sizes, (start, end) = self._sizes, self._ranges(layer)[tokens].T
        seen = (self._shard.layout.position_ids[tokens] + 1).int() // sizes.index_rate
        # A query may select the block that it is in, but only complete pools.
        high = -(-seen // sizes.block_size) if sizes.block_size else seen // sizes.keys_per_choice
        found = torch.stack([end - seen, (start - end + seen) // sizes.keys_per_choice, high])
        return to_device(found[..., None, None], self._device).unbind()

    def _ranges(self, layer: Layer) -> Tensor:
        ranges: Tensor = visible_keys(self._shard.layout, layer.pattern).key_ranges
        return ranges[:, :2]

    def _upload(self, choices: Tensor) -> Tensor:
        return to_device(choices.contiguous(), self._device).long()


def _is_impossible(numbers: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Mark the tokens of `[tokens, heads, slots]` that are neither all -1, nor a full choice from `[low, high)`."""
    ordered = ascending(numbers)
    used = ordered != -1
    is_outside = used & ((ordered < low) | (ordered >= high))
    is_repeated = used[..., 1:] & (ordered.diff(dim=-1) == 0)
    is_short = used.sum(-1, keepdim=True) != (high - low).clamp_max(numbers.shape[-1])
    return torch.cat([is_outside, is_repeated, is_short], -1).flatten(1).any(1) & used.flatten(1).any(1)
