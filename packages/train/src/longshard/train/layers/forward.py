"""The `forward` of a decoder layer and of its attention. They hand transformers' modules to the executor."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from longshard.dsa.layers.executor import run_layer
from longshard.dsa.layers.layer import LayerCall, LayerPolicy
from longshard.dtensor import UserError
from longshard.dtensor.torch_private import tree_map_only
from longshard.fully_shard.fsdp2 import call_as_one
from longshard.models import Layer, LayerParts, ModelSpec
from longshard.models.transformers_private import custom_checkpoint, without_checkpoint

from .compiling import Compiled, Compiler
from .forward_pass import ForwardPass

_WHOLE_MODEL = "Call a parallelized model as a whole, with the result of shard_batch."


class LayerForward:
    """Replaces the `forward` of a decoder layer, and that of its attention.

    Args:
        number: The layer's index.
        layer: The layer and its submodules.
        spec: The spec of the model's type.
    """

    def __init__(self, number: int, layer: Layer, spec: ModelSpec) -> None:
        self.number, self.layer, self._spec = number, layer, spec
        self.parts = spec.parts(layer.module)
        self._patched: Callable[..., Any] | None = vars(layer.module).get("forward")  # by another library
        self._compiler: Compiler | None = None
        vars(layer.module).update(forward=self, compile=self.compile)
        vars(layer.attention)["forward"] = self._attention

    def compile(self, **options: Any) -> None:
        """Replace the layer's `compile`, and take the same options. It compiles the per-token parts."""
        self._compiler = Compiler(**options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden_states: Tensor, *, forward_pass: ForwardPass | None = None, **arguments: Any) -> Any:
        """Take the arguments of the layer's own `forward`, and return what it would."""
        if forward_pass is None:
            raise UserError(_WHOLE_MODEL)
        shared = self._spec.shared_topk_argument
        earlier = arguments.pop(shared, None) if shared else None  # so that backward does not hold it
        run = partial(self._run, forward_pass, arguments, earlier)
        if checkpoint := custom_checkpoint(self.layer.module):
            output, indices = checkpoint(run, hidden_states)
        else:
            output, indices = run(hidden_states)
        return (output, indices) if shared else output

    def _run(
        self, forward_pass: ForwardPass, arguments: Mapping[str, Any], earlier: Tensor | None, hidden: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        policy, mixer = forward_pass.policies[self.number], forward_pass.mixer(self.layer, earlier)

        def run(hidden: Tensor) -> Tensor:
            call = self._call(arguments, hidden.shape[:2], forward_pass.token_share)
            output, loss = run_layer(call, mixer, policy, hidden)
            return output if loss is None else forward_pass.attach_loss(self.number, output, loss)

        store = forward_pass.host_store if policy.recomputes or policy.loss_in_forward else None
        with store.saving() if store else nullcontext():
            output = call_as_one(run, hidden, self._called_as_one(policy, has_loss=mixer.has_loss))
        forward_pass.report_selection(self.number, self.layer, mixer.choices)
        return output, mixer.choices

    def _called_as_one(self, policy: LayerPolicy, *, has_loss: bool) -> list[nn.Module]:
        """List the modules that the executor calls in chunks, or differentiates during forward."""
        layer = self.layer
        if policy.chunk_tokens is None:
            return list(layer.attention.modules()) if has_loss and policy.loss_in_forward else []
        whole = set(layer.moe.block.modules() if layer.moe and not policy.chunks_after else ())
        return [module for module in list(layer.module.modules())[1:] if module not in whole]

    def _call(self, arguments: Mapping[str, Any], shape: torch.Size, loss_factor: float) -> LayerCall:
        layer, parts = self.layer, cast(LayerParts, self._compiled(self.parts))

        def sliced(values: Any, rows: slice) -> Any:
            """Slice the tensors whose shapes begin with `[B, S]`: positions, token ids and rotary angles."""
            if rows == slice(0, shape[1]):
                return values
            return tree_map_only(Tensor, lambda each: each[:, rows] if each.shape[:2] == shape else each, values)

        def steps(normed: Tensor, rows: slice) -> object:
            angles = sliced(arguments["position_embeddings"], rows)
            return self._compiled(self._spec.attention(layer.attention, normed, angles))

        def whole(hidden: Tensor, mix: Callable[[Tensor], Tensor]) -> Tensor:
            if self.parts is None:
                return self._own_forward(hidden, **arguments, mix=mix)
            normed, *carried = parts.before(hidden)
            attention = layer.module.get_submodule(self._spec.paths.attention)
            return parts.after(hidden, attention(hidden_states=normed, **arguments, mix=mix)[0], carried, arguments)

        return LayerCall(
            before=lambda hidden, _rows: parts.before(hidden),
            steps=steps,
            after=lambda hidden, mixed, carried, rows: parts.after(hidden, mixed, carried, sliced(arguments, rows)),
            whole=whole,
            parameters=_trained(layer.module),
            loss_parameters=_trained(layer.indexer) if layer.indexer is not None else [],
            loss_factor=loss_factor,
        )

    def _compiled(self, target: object) -> object:
        return target if self._compiler is None else Compiled(target, self._compiler)

    def _own_forward(self, hidden: Tensor, **arguments: Any) -> Tensor:
        module = self.layer.module
        with without_checkpoint(module):
            result = (self._patched or partial(type(module).forward, module))(hidden, **arguments)
        return cast(Tensor, result[0] if self._spec.shared_topk_argument else result)

    def _attention(
        self, hidden_states: Tensor, *_: object, mix: Callable[[Tensor], Tensor] | None = None, **_others: object
    ) -> tuple[Tensor | None, ...]:
        """Run the mixer. The other results stand for transformers' probabilities and any shared top-k indices."""
        if mix is None:
            raise UserError(_WHOLE_MODEL)
        return (mix(hidden_states), None, None) if self._spec.shared_topk_argument else (mix(hidden_states), None)


def _trained(module: nn.Module) -> list[Tensor]:
    """List the parameters that train, as far as FSDP has gathered them."""
    return [each for each in module.parameters() if each.requires_grad and not isinstance(each, DTensor)]
