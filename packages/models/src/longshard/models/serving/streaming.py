"""Run a model that does not fit in memory. A layer is read just before it runs, and an expert when it is chosen."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longshard.storage import Item

from ..attention.indexer import has_added_indexers
from ..generation.decoding import use_added_indexers
from ..registry import spec_of
from ..rope import keep_frequencies_exact
from .weights import Weights, whole


class _StoredExperts:
    """Takes the place of a parameter that holds all of a layer's experts. transformers' eager code only indexes it."""

    def __init__(self, item: Item) -> None:
        self._item = item

    def __getitem__(self, expert: Tensor) -> Tensor:
        return whole(self._item.parts[int(expert)])


@torch.no_grad()
def streamed_logits(model: PreTrainedModel, weights: Weights, ids: Tensor, last: int) -> Tensor:
    """Run a model sparsely on the CPU, in fp32.

    Args:
        model: A model on the meta device. It is of no further use afterwards.
        weights: Its tensors.
        ids: The tokens, `[S]`.
        last: How many of the last positions get logits.

    Returns:
        The logits, `[last, vocabulary]`.
    """
    config = model.config
    spec = spec_of(config)
    for rotary in spec.rotaries(model):
        keep_frequencies_exact(rotary, config)
    if spec.stores_indexers_apart and has_added_indexers(config):
        use_added_indexers(model)
    tables = {layer.ngrams.table for layer in spec.layers(model) if layer.ngrams}
    for name, table in model.named_modules():
        if table in tables:
            empty = table.weight.detach()
            del table.weight
            table.weight = empty  # no longer a parameter, so that it is not read with its layer
            table.forward = partial(_look_up, weights[f"{name}.weight"])
    if fused := [name for name, item in weights.items() if item.parts]:
        model.set_experts_implementation("eager")
    for name in fused:
        path, _, own_name = name.rpartition(".")
        delattr(experts := model.get_submodule(path), own_name)
        setattr(experts, own_name, _StoredExperts(weights[name]))

    layers = model.get_submodule(spec.paths.layers)
    units = {*spec.decoder(model).children(), *layers.children(), spec.head(model)} - {layers}
    for path, module in model.named_modules():
        if module in units:
            _read_while_running(module, path, weights)
    logits: Tensor = model.eval()(ids[None], use_cache=False, logits_to_keep=last).logits
    return logits[0]


def _look_up(table: Item, rows: Tensor) -> Tensor:
    """Read only the wanted rows of a table of n-gram embeddings, which is far larger than a layer."""
    distinct, places = rows.unique(return_inverse=True)
    return torch.cat([table.read(slice(row, row + 1)) for row in distinct.tolist()]).float()[places]


def _read_while_running(module: nn.Module, path: str, weights: Weights) -> None:
    empty = module.state_dict()

    def read(*_: object) -> None:
        module.load_state_dict({name: whole(weights[f"{path}.{name}"]) for name in empty}, assign=True)

    def free(*_: object) -> None:
        module.load_state_dict(empty, assign=True)

    module.register_forward_pre_hook(read)
    module.register_forward_hook(free)
