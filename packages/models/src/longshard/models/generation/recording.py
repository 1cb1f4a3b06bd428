"""Record the keys that indexers select and the experts that routers choose, so that training can replay them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from longshard.dtensor import UserError

from ..registry import spec_of
from ..sizes import Sizes
from ..spec import Layer

_IDS, KEYS, EXPERTS = "input_ids", "selected_keys", "routed_experts"


def choice_shapes(sizes: Sizes, layers: Sequence[Layer]) -> dict[str, tuple[int, ...]]:
    """Return the shape of one token's choices, under the batch's key for each kind that the model makes."""
    indexers, routers = (sum(getattr(layer, part) is not None for layer in layers) for part in ("indexer", "moe"))
    shapes = {
        KEYS: (indexers, sizes.key_heads if sizes.block_size else 1, sizes.topk // sizes.keys_per_choice),
        EXPERTS: (routers, sizes.experts_per_token),
    }
    return {name: shape for name, shape in shapes.items() if shape[0]}


def ascending(numbers: Tensor) -> Tensor:
    """Sort each row of choices, with its -1 last, as the kernels want it."""
    last = torch.iinfo(numbers.dtype).max
    ordered = numbers.masked_fill(numbers == -1, last).sort(-1).values
    return ordered.masked_fill_(ordered == last, -1)


class ChoiceRecorder:
    """A context that records a model's choices of keys and experts while it generates.

    In bf16, rounding makes training choose otherwise than generation did, and their log-probabilities then differ
    widely. A parallelized model makes the recorded choices if its batch has them.

    ```python
    with ChoiceRecorder(model) as recorder:
        ids = model.generate(**prompts)
    batch = {"input_ids": ids, "labels": labels, "attention_mask": mask, **recorder.choices(ids)}
    ```

    Args:
        model: What `from_pretrained` or `longshard.train.gather_model` returned. Its rows may be padded on the left.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._spec, self._hooks = model, spec_of(model.config), ExitStack()
        self._sizes, self._layers = self._spec.sizes(model.config), self._spec.layers(model)
        self._shapes = choice_shapes(self._sizes, self._layers)
        self._calls: list[tuple[int, dict[str, Tensor]]] = []
        """The first column of each call of the decoder, and its tokens and choices, `[rows, new tokens, ...]`."""
        self._found: dict[str, list[Tensor]] = {}
        self._first, self._ids, self._padding = 0, torch.empty(0), torch.empty(0)

    def __enter__(self) -> Self:
        decoder, keep = self._spec.decoder(self._model), self._hooks.enter_context
        keep(decoder.register_forward_pre_hook(self._begin, with_kwargs=True))
        keep(decoder.register_forward_hook(self._end))
        for layer in self._layers:
            if layer.indexer is not None and self._spec.stores_indexers_apart:
                keep(layer.attention.register_forward_pre_hook(self._ask_for_selection, with_kwargs=True))
            elif layer.indexer is not None:
                keep(layer.indexer.register_forward_hook(self._read_indexer))
            if layer.moe is not None:
                keep(layer.moe.router.register_forward_hook(self._read_router))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def choices(self, input_ids: Tensor) -> dict[str, Tensor]:
        """Return the choices of the last generation, as keys for a batch.

        Args:
            input_ids: What `generate` returned, `[rows, columns]`: the prompts and their completions.

        Returns:
            Those of two keys that the model has, on the host and in the narrowest dtype that holds them.
                `selected_keys`, `[rows, columns, indexers, key heads, slots]`, has the numbers of the selected tokens,
                blocks, pools or entries, counted from the row's first real token. Only blocks have several key heads.
                `routed_experts` is `[rows, columns, MoE layers, experts per token]`. A token has -1 in all slots if it
                had no choice to make, or did not run, as the last one does not.

        Raises:
            UserError: If the model has not run on exactly these rows, as in a beam search.
        """
        ids, (rows, columns) = input_ids.cpu(), input_ids.shape
        largest = {KEYS: columns // self._sizes.keys_per_choice, EXPERTS: self._sizes.experts}
        found = {
            name: torch.full((rows, columns, *shape), -1, dtype=_narrowest(largest[name]), device="cpu")
            for name, shape in self._shapes.items()
        }
        seen = torch.full_like(ids, -1)
        for first, call in self._calls:  # a later call replaces the drafts of an earlier one
            for name, whole in (found | {_IDS: seen}).items() if len(call[_IDS]) == rows else ():
                whole[:, first : first + call[name].shape[1]] = call[name][:, : max(0, columns - first)]
        if not torch.equal(seen[:, :-1], ids[:, :-1]):
            raise UserError(
                "The model has not run on these tokens while it was recorded. Pass all that generate returned, with "
                "the prompts. A beam search and a cache from an earlier call cannot be recorded."
            )
        for whole in found.values():
            whole[seen != ids] = -1
        return found

    def _begin(self, _decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids, mask, cache = args[0] if args else kwargs.get(_IDS), kwargs.get("attention_mask"), kwargs.get("cache")
        if ids is None or not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
            raise UserError("Choices are recorded only for input_ids, with a mask of [rows, columns] or none.")
        self._ids, self._first = ids, 0 if cache is None else int(cache.get_seq_length())
        self._found = {name: [] for name in self._shapes}
        if self._first == 0:
            self._calls.clear()
        if mask is not None and ids.shape[1] > 1 and (mask.int().diff(dim=1) < 0).any():
            raise UserError("Choices are recorded only for rows that are padded on the left.")
        self._padding = ids.new_zeros(len(ids)) if mask is None else mask.int().argmax(1)

    def _end(self, *_: object) -> None:
        stacked = {name: torch.stack(layers, 2).cpu() for name, layers in self._found.items()}
        self._calls.append((self._first, stacked | {_IDS: self._ids.cpu()}))

    def _add(self, name: str, choices: Tensor, largest: int) -> None:
        choices = choices.to(_narrowest(largest))
        # A prompt's would fill the device. A single token's stay there, so that the host waits only once for them.
        self._found[name].append(choices.cpu() if self._ids.shape[1] > 1 else choices)

    def _read_router(self, _router: nn.Module, _args: object, results: Sequence[Tensor]) -> None:
        self._add(EXPERTS, results[2].unflatten(0, self._ids.shape), self._sizes.experts)

    def _ask_for_selection(self, _attention: nn.Module, args: object, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"on_selection": self._read_added_indexer}

    def _read_added_indexer(self, rows: Tensor | None, cached: int) -> None:
        dropped = self._first + self._ids.shape[1] - cached  # by the cache of a sliding window
        self._add_keys(rows if rows is None or not dropped else (rows + dropped).masked_fill_(rows < 0, -1))

    def _read_indexer(self, _indexer: nn.Module, _args: object, result: Any) -> None:
        """Each of transformers' indexers has a format of its own."""
        sizes = self._sizes
        if sizes.block_size:
            self._add_keys(result[0].transpose(1, 2) * sizes.block_size)
        else:  # a pool comes as all its tokens, and the tail after the pools
            self._add_keys(result[:, :, None, : sizes.topk : sizes.keys_per_choice])

    def _add_keys(self, columns: Tensor | None) -> None:
        """Take the first column of each selected unit, `[rows, new tokens, key heads, slots]`, or `None` for all."""
        sizes, (rows, new), (_, heads, slots) = self._sizes, self._ids.shape, self._shapes[KEYS]
        largest = (self._first + new) // sizes.keys_per_choice
        if columns is None:
            return self._add(KEYS, self._ids.new_full((rows, new, heads, slots), -1), largest)
        padding = self._padding.to(columns.device)[:, None, None, None]
        seen = torch.arange(self._first + 1, self._first + new + 1, device=columns.device)[:, None, None] - padding
        offsets = columns if sizes.index_rate > 1 else columns - padding  # entries are made of real tokens alone
        is_choice = (columns >= 0) & (seen // sizes.index_rate > sizes.topk)
        if sizes.pool_size:
            is_choice &= offsets + sizes.pool_size <= seen
        numbers = (offsets // sizes.keys_per_choice).masked_fill_(~is_choice, -1)
        return self._add(KEYS, pad(numbers, (0, slots - numbers.shape[3]), value=-1), largest)


def _narrowest(largest: int) -> torch.dtype:
    return next(dtype for dtype in (torch.int8, torch.int16, torch.int32) if largest <= torch.iinfo(dtype).max)
