"""List the tensors that a model's folder must hold, and check that it does."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longshard.dtensor import UserError
from longshard.kernels.internal import Packing, packings_of
from longshard.storage import row_chunks

from ..layers.prediction import PREDICTION, prediction_layer_of
from ..multimodal import Multimodal, TextModelSpec, stored_key
from ..registry import spec_of
from ..spec import ModelSpec, is_adapter, plain_name
from ..transformers_private import key_renamings, renamed
from .weight_files import WeightFiles


class StoredTensor(NamedTuple):
    """One tensor on disk, and its place in the model. An expert's tensor is a part of a fused parameter."""

    key: str
    """Its key in the safetensors files."""
    name: str
    """The name that its parameter or buffer has in a model without adapters."""
    shape: tuple[int, ...]
    tensor: Tensor
    """The parameter or buffer that holds it."""
    expert: int | None = None
    """For a routed expert's tensor, its index in dimension 0 of the fused parameter."""
    first_row: int = 0
    """Where its rows begin among those of its parameter, or of its expert, which may join several projections."""
    fused: bool = False
    """Whether the stored key holds all the experts, of which this is one."""
    packing: Packing | None = None
    """The layout of `tensor`, if that is packed."""


def named_tensors(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Yield the state dict's items, under the names that they have without checkpointing or compile wrappers."""
    return ((name.replace("_orig_mod.", ""), tensor) for name, tensor in model.state_dict(keep_vars=True).items())


def packings_in(model: nn.Module) -> dict[str, Packing]:
    """Return the layouts of a model's packed parameters, by the names that those have without any wrappers."""
    paths = ((plain_name(path.replace("._orig_mod", "")), module) for path, module in model.named_modules())
    return {f"{path}.{name}": packing for path, module in paths for name, packing in packings_of(module).items()}


def stored_tensors(
    model: PreTrainedModel, present: Collection[str] = (), multimodal: Multimodal | None = None
) -> list[StoredTensor]:
    """List a model's tensors as a folder holds them. A tied weight comes once, and adapters are left out.

    Args:
        model: The model. It may be on the meta device, sharded or adapted.
        present: The keys of an existing folder. Some writers keep the experts fused, or a tied weight's second name,
            or spell the keys in another of the ways that transformers reads.
        multimodal: The kind of folder, if it is to hold the model inside a multimodal one. `present` shows that too.
    """
    if isinstance(spec := spec_of(model.config), TextModelSpec) and any(map(spec.multimodal.is_in_decoder, present)):
        multimodal = spec.multimodal
    listed = list(_under_keys(model, multimodal, lambda key: key if key in present else None))
    if not present or all(stored.key in present for stored in listed):
        return listed
    rules = key_renamings(spec.model_type)

    def as_loaded(key: str) -> str:
        if multimodal:
            return multimodal.loaded_name(key)
        # A key may lack the prefix. Some rules match only without it, and others only with it.
        prefix = f"{model.base_model_prefix}."
        return renamed(prefix + renamed(key.removeprefix(prefix), rules), rules)

    spellings = {as_loaded(key): key for key in present}
    return list(_under_keys(model, multimodal, lambda key: key if key in present else spellings.get(as_loaded(key))))


def _under_keys(
    model: PreTrainedModel, multimodal: Multimodal | None, find: Callable[[str], str | None]
) -> Iterator[StoredTensor]:
    """Yield the stored tensors. `find` maps one of the spec's keys to the folder's spelling of it, or to `None`."""
    spec, aliases = spec_of(model.config), defaultdict(list)
    for name, tensor in named_tensors(model):
        if not is_adapter(name):
            aliases[tensor].append(plain_name(name))
    key_of, packings = partial(_key_of, spec, multimodal, model.config.num_hidden_layers), packings_in(model)
    split_keys = {**spec.split_keys(model.config), **(multimodal.split_keys if multimodal else {})}

    def split(whole: StoredTensor, names: list[str]) -> Iterator[StoredTensor]:
        total, size = whole.shape[0], -(-whole.shape[0] // len(names))
        for first, key in zip(range(0, total, size), map(key_of, names), strict=False):
            shape = min(size, total - first), *whole.shape[1:]
            yield whole._replace(key=find(key) or key, shape=shape, first_row=first)

    for tensor, names in aliases.items():
        name, found = names[0], next(filter(None, (find(key_of(name)) for name in names)), None)
        shape = (*tensor.shape[:-1], packings[name].columns) if name in packings else tuple(tensor.shape)
        whole = StoredTensor(found or key_of(name), name, shape, tensor, packing=packings.get(name))
        module, _, own_name = name.rpartition(".")
        siblings = next((names for suffix, names in split_keys.items() if module.endswith(f".{suffix}")), None)
        if (parts := spec.expert_projections(name)) is not None:
            is_apart = find(key_of(f"{module}.0.{parts[0]}.weight"))
            for expert in range(whole.shape[0]):
                one = whole._replace(shape=whole.shape[1:], expert=expert)
                if found or ((multimodal or spec).stores_experts_fused and not is_apart):
                    yield one._replace(fused=True)
                else:
                    yield from split(one, [f"{module}.{expert}.{part}.weight" for part in parts])
        elif siblings and not found:
            yield from split(whole, [f"{module.rpartition('.')[0]}.{part}.{own_name}" for part in siblings])
        else:
            yield whole


def with_experts_apart(
    model: PreTrainedModel, listed: list[StoredTensor], multimodal: Multimodal | None
) -> list[StoredTensor]:
    """Give each expert's projections keys of their own, if transformers can load the model from such keys."""
    spec, result = spec_of(model.config), []
    if spec.stores_experts_fused and (multimodal or spec).stores_experts_fused:
        return listed
    for stored in listed:
        if not stored.fused:
            result.append(stored)
            continue
        parts, module = spec.expert_projections(stored.name) or (), stored.key.rpartition(".")[0]
        shape = (rows := stored.shape[0] // len(parts)), *stored.shape[1:]
        for number, part in enumerate(parts):
            key = f"{module}.{stored.expert}.{part}.weight"
            result.append(stored._replace(key=key, shape=shape, first_row=number * rows, fused=False))
    return result


def _key_of(spec: ModelSpec, multimodal: Multimodal | None, layers: int, name: str) -> str:
    """Return a tensor's key. That of a prediction layer's is made from the key that one more layer would have."""
    if spec.prediction is None or (inner := name.removeprefix(f"{PREDICTION}.")) == name:
        return stored_key(spec, multimodal, name)
    start, stored = next(item for item in spec.prediction.stored_prefixes.items() if inner.startswith(item[0]))
    rest, number = inner.removeprefix(start), f"layers.{layers}."
    decoder, _, in_layer = stored_key(spec, multimodal, f"{spec.paths.layers}.{layers}.{rest}").partition(number)
    return stored.format(layer=decoder + number, decoder=decoder) + (in_layer if start == "layer." else rest)


def check_weights(
    model: PreTrainedModel, files: WeightFiles, *, is_new: Callable[[str], bool] = lambda _name: False
) -> None:
    """Check that the files hold exactly the model's tensors, in the right shapes.

    Args:
        model: The model. It may be on the meta device, sharded or adapted.
        files: The folder's weights.
        is_new: Tells by its name whether a tensor is about to be added, as the indexers are to a dense folder.

    Raises:
        UserError: If a tensor is missing, unexpected or of another shape, a hash router's table is invalid, or an
            adapter lies beside the weights.
    """
    check_no_adapter(files)
    if prediction_layer_of(model) and not any(map(files.is_prediction_layer, files.entries)):
        raise UserError(f"{files.folder} has no layer for multi-token prediction. Leave the weight of its loss at 0.")
    listed = [each for each in stored_tensors(model, files.entries) if not is_new(each.name)]
    wanted = {stored.key: (len(stored.tensor), *stored.shape) if stored.fused else stored.shape for stored in listed}
    found = {key: entry.shape for key, entry in files.entries.items() if key in wanted or not files.is_carried(key)}
    spec = spec_of(model.config)
    head = stored_key(spec, files.multimodal, f"{spec.paths.head}.weight")
    embedding = next(stored.key for stored in listed if stored.name == f"{spec.paths.embedding}.weight")
    lines = [f"The weights in {files.folder} do not match its config.json.", *files.contradictions()]
    if head in found and head not in wanted:  # some writers store a tied weight under both its names
        if _are_equal(files, head, embedding):
            del found[head]
        else:
            lines.append('The head differs from the embedding. To keep both, set "tie_word_embeddings": false.')
    problems = {
        "Missing": sorted(wanted.keys() - found),
        "Unexpected": sorted(found.keys() - wanted),
        "Wrong shape": [
            f"{key} is {list(found[key])}, not {list(shape)}"
            for key, shape in wanted.items()
            if found.get(key, shape) != shape
        ],
    }
    if any(problems.values()):
        for problem, keys in problems.items():
            lines += [f"{problem} ({len(keys)}): {'; '.join(keys[:8])}{'; ...' * (len(keys) > 8)}"] if keys else []
        raise UserError("\n".join(lines))
    for stored in listed:
        if stored.name.rpartition(".")[2] == spec.routing_table:
            _check_routing_table(files, stored.key, spec.sizes(model.config).experts)


def check_no_adapter(files: WeightFiles) -> None:
    """Refuse an adapter beside the weights. transformers would apply it, and longshard's loader would leave it out."""
    if (files.folder / "adapter_config.json").exists():
        raise UserError(
            f"{files.folder} holds an adapter beside the model. Merge it, or move it to a folder of its own."
        )


def _check_routing_table(files: WeightFiles, key: str, experts: int) -> None:
    table = files.read(key, slice(0, files.entries[key].shape[0]))
    if table.is_floating_point():  # bf16 has no odd numbers above 256
        raise UserError(f"{key} in {files.folder} lists experts, but is stored as {table.dtype}, not as integers.")
    if len(wrong := table[(table < 0) | (table >= experts)]):
        raise UserError(f"{key} in {files.folder} lists expert {int(wrong[0])}, and the model has {experts}.")


def _are_equal(files: WeightFiles, key: str, other: str) -> bool:
    shape = files.entries[key].shape
    return shape == files.entries[other].shape and all(
        torch.equal(files.read(key, rows), files.read(other, rows)) for rows in row_chunks(range(shape[0]), shape)
    )
