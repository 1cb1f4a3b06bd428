"""Run one layer of each kind through the executor, forward and backward, and keep the results for all meshes."""

from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel

from longshard.dsa import Pools
from longshard.dsa.internal import LayerPolicy, Mixer, SoftmaxMixer
from longshard.dtensor import UserError
from longshard.models import Layer, spec_of
from longshard.models.internal import rms_norm
from longshard.moe.internal import gate_of_experts
from longshard.train.internal import ForwardPass, LayerForward
from longshard.train.stages import Stage

from .allocations import FIRST_CHUNK, SECOND_CHUNK, Allocation, Allocations, Bytes, Moment, Step
from .stand_ins import OneRowSource, RoutedExperts, ShapeSelector, attend, convolve, linear_mixer, stand_in

_SCALAR = 8


class Setting(NamedTuple):
    """All that a measurement depends on. Most meshes have the same."""

    kind: Hashable
    """The kind of layer."""
    itemsize: int
    topk: int
    """The keys that a query selects, or 0 if attention is dense."""
    policy: LayerPolicy
    """Its `chunk_tokens` must be `FIRST_CHUNK` or `None`."""
    in_two_chunks: bool
    splits_experts: bool


class Measurement(NamedTuple):
    """What a layer allocates outside its kernels and collectives."""

    saved: list[Allocation]
    """What stays from its forward to its backward, including its input if it saves that."""
    peaks: Mapping[Moment, Sequence[Bytes]]
    """What it holds, including what it has saved and the gradient of its output."""
    recomputes_experts: bool
    """Whether a recomputation needs the routed experts' output."""
    activation_values: float
    """The values that the routed experts' activation saves, for each value of its result."""


class Specimens:
    """A copy of a model on the meta device, in which all layers of one kind are the same module.

    Args:
        model: A model that is not parallelized.
        stage: The stage, which decides what trains.
        kinds: The kind of each layer.
    """

    def __init__(self, model: PreTrainedModel, stage: Stage, kinds: Sequence[Hashable]) -> None:
        self._spec, self._stage, self._kinds = spec_of(model.config), stage, list(dict.fromkeys(kinds))
        self._measurements: dict[Setting, Measurement] = {}
        # `deepcopy` takes what is in this map in place of the originals, so it copies no weight.
        copies: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
        for name, weight in model.named_parameters():
            copies[id(weight)] = nn.Parameter(weight.detach().to("meta"), weight.requires_grad and stage.trains(name))
        layers = [layer.module for layer in self._spec.layers(model)]
        for layer, kind in zip(layers, kinds, strict=True):
            copies[id(layer)] = deepcopy(layers[kinds.index(kind)], copies)
        self._model = deepcopy(model, copies)

    def measure(self, setting: Setting) -> Measurement:
        """Measure a layer, unless it has been measured in this setting.

        Raises:
            UserError: If the model's code does not run on meta tensors.
        """
        if setting not in self._measurements:
            try:
                with torch.inference_mode(False), torch.enable_grad():
                    self._measurements[setting] = self._measure(setting)
            except NotImplementedError as error:
                raise UserError(
                    f"The plan runs layers on meta tensors, but those of {self._spec.model_type} need values. Give the "
                    f"spec's `forwards` a replacement that does without them. torch says: {error}"
                ) from error
        return self._measurements[setting]

    def _measure(self, setting: Setting) -> Measurement:
        tokens, model = FIRST_CHUNK + SECOND_CHUNK * setting.in_two_chunks, self._as_in_training(setting.itemsize)
        spec = self._spec
        layer = spec.layers(model)[self._kinds.index(setting.kind)]  # torch lists a repeated module only once
        forward = LayerForward(0, layer, spec)
        (example, *args), kwargs = self._arguments(model, layer.module, tokens)
        weight_sizes = {weight.numel() for weight in layer.module.parameters()}
        allocations = Allocations(weight_sizes, in_two_chunks=setting.in_two_chunks)
        experts = RoutedExperts(allocations, layer.moe, are_split=setting.splits_experts) if layer.moe else None
        one_pass = _Pass(setting, self._mixer(layer, setting, allocations, tokens), allocations)
        if (ngrams := layer.ngrams) is not None:
            width, trains = ngrams.lookups * ngrams.table.embedding_dim, ngrams.table.weight.requires_grad
            one_pass.ngram_embeddings[0] = example.new_empty(1, tokens, width).requires_grad_(trains)
        if spec.shared_topk_argument and setting.topk:  # an earlier layer has allocated these
            slots = setting.topk // (layer.pattern.size if isinstance(layer.pattern, Pools) else 1)
            kwargs[spec.shared_topk_argument] = example.new_empty(1, tokens, 1, slots, dtype=torch.int32)

        with allocations:
            # Stand-ins for the rest of the model make the input, and the gradient of the output.
            start = example.new_empty((), requires_grad=True)
            hidden = stand_in(allocations, Step.PARTS, torch.empty_like(example), [start], [])
            result = forward(hidden, *args, forward_pass=cast(ForwardPass, one_pass), **kwargs)
            output = result[0] if isinstance(result, tuple) else result
            total = stand_in(allocations, Step.PARTS, output.new_empty(()), [output], [])
            del hidden, result, output, one_pass.own_mixer
            saved = [each for each in allocations.live.values() if each.size > _SCALAR]
            if self._stage.trains_model:
                allocations.in_backward = True
                torch.autograd.backward([total, *one_pass.losses])
        return Measurement(
            saved,
            allocations.peaks(),
            experts is not None and experts.is_output_recomputed,
            _activation_values(layer.moe.experts) if layer.moe else 0,
        )

    def _as_in_training(self, itemsize: int) -> nn.Module:
        """Copy the model, with the dtypes that FSDP computes in, and the forwards that `parallelize` puts in."""
        model, spec = deepcopy(self._model), self._spec
        fp32 = set(chain.from_iterable(module.parameters() for module in spec.fp32_parts(model)))
        for name, weight in model.named_parameters():
            is_fp32 = itemsize == 4 or weight in fp32 or spec.is_fp32_parameter(name)
            weight.data = weight.data.to(torch.float32 if is_fp32 else torch.bfloat16)
        replacements = {spec.rms_norm_class or "": rms_norm, **spec.forwards}
        for module in model.modules():
            if (function := replacements.get(type(module).__name__)) is not None:
                vars(module).setdefault("forward", partial(function, module))
        return cast(nn.Module, model.train())

    def _arguments(self, model: nn.Module, wanted: nn.Module, tokens: int) -> tuple[Sequence[Any], dict[str, Any]]:
        """Run the decoder with layers that do nothing, to find the arguments that it gives one of them."""
        spec = self._spec
        calls: dict[nn.Module, tuple[Sequence[Any], dict[str, Any]]] = {}

        def record(layer: nn.Module, *args: Any, **kwargs: Any) -> object:
            calls.setdefault(layer, (args, kwargs))
            return (args[0], None) if spec.shared_topk_argument else args[0]

        for layer in spec.layers(model):
            vars(layer.module)["forward"] = partial(record, layer.module)
        ids = torch.empty(1, tokens, dtype=torch.int64, device="meta")
        with torch.no_grad(), Allocations((), in_two_chunks=False):
            spec.decoder(model)(ids, attention_mask=spec.unused_mask(), position_ids=ids, use_cache=False)
        return calls[wanted]

    def _mixer(self, layer: Layer, setting: Setting, allocations: Allocations, tokens: int) -> Mixer:
        if layer.is_linear:
            return linear_mixer(allocations)
        sizes, has_indexer = self._spec.sizes(self._model.config), layer.indexer is not None
        return SoftmaxMixer(
            source=OneRowSource(allocations, tokens, layer.pattern),
            selector=ShapeSelector(allocations, setting.topk, sizes),
            selects=has_indexer and setting.topk > 0,
            dense=not setting.topk,
            has_loss=has_indexer and self._stage.trains_indexers,
            attend=partial(attend, allocations, (sizes.heads, sizes.output // sizes.heads)),
        )


class _Pass:
    """Stands for the `ForwardPass` of a model with one layer."""

    host_store, replay, token_share = None, None, 1.0

    def __init__(self, setting: Setting, mixer: Mixer, allocations: Allocations) -> None:
        self.policies, self.own_mixer = [setting.policy], mixer
        self.losses: list[Tensor] = []
        self.ngram_embeddings, self.convolve = dict[int, Tensor](), partial(convolve, allocations)

    def mixer(self, *_: object) -> Mixer:
        return self.own_mixer

    def attach_loss(self, _number: int, output: Tensor, loss: Tensor) -> Tensor:
        self.losses += [loss] if loss.requires_grad else []
        return output

    def report_selection(self, *_: object) -> None:
        pass


def _activation_values(experts: nn.Module) -> float:
    """Count what the experts' activation saves. Experts of an unknown layout count as having a gated SiLU."""
    if (activation := gate_of_experts(experts)) is None:
        return 3
    saved: dict[object, int] = {}

    def count(tensor: Tensor) -> None:
        saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()

    with saved_tensors_hooks(count, lambda _: torch.empty(0)):
        result = activation(torch.empty(1, 2, device="meta", requires_grad=True))
    return sum(saved.values()) / result.nbytes
