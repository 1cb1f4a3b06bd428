"""The `forward` of a decoder layer and of its attention. They hand transformers' modules to the executor."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from longshard.dsa.internal import LayerCall, LayerPolicy, Mix, Mixer, SoftmaxMixer, run_layer
from longshard.dtensor import UserError
from longshard.dtensor.internal import tree_leaves, tree_map_only
from longshard.fully_shard.internal import call_as_one
from longshard.models import Layer, LayerParts, ModelSpec
from longshard.models.internal import checkpoint_function, without_checkpoint

from .compiling import Compiled, Compiler
from .forward_pass import ForwardPass
from .user_settings import DEFAULT_CHECKPOINT, checkpoint_of, has_user_hook, is_opaque

_WHOLE_MODEL = "Call a parallelized model as a whole, with the result of shard_batch."


class LayerForward:
    """Replaces the `forward` of a decoder layer, and that of its attention.

    Args:
        number: The layer's index.
        layer: The layer and its submodules.
        spec: The spec of the model's type.
    """

    def __init__(self, number: int, layer: Layer, spec: ModelSpec) -> None:
        self.number, self.layer, self.spec = number, layer, spec
        self.parts = spec.parts(layer.module)
        self.patched: Callable[..., Any] | None = vars(layer.module).get("forward")  # by another library
        self.compiler: Compiler | None = None
        vars(layer.module).update(forward=self, compile=self.compile)
        vars(layer.attention)["forward"] = _attention_forward
        if layer.ngrams is not None:
            vars(layer.ngrams.module)["forward"] = _ngram_forward

    def compile(self, **options: Any) -> None:
        """Replace the layer's `compile`, and take the same options. It compiles the per-token parts."""
        self.compiler = Compiler(self.layer.module, **options)
        if (moe := self.layer.moe) is not None:  # its shapes depend on the routing
            vars(moe.block)["forward"] = torch.compiler.disable(moe.block.forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self, hidden_states: Tensor, *args: Any, forward_pass: ForwardPass | None = None, **kwargs: Any
    ) -> Any:
        """Take the arguments of the layer's own `forward`, and return what it would."""
        if forward_pass is None:
            raise UserError(_WHOLE_MODEL)

        def run(hidden: Tensor) -> Any:
            return _Call(self, forward_pass, args, dict(kwargs)).run(hidden)

        module, store = self.layer.module, forward_pass.host_store
        has_own_checkpoint = torch.is_grad_enabled() and is_opaque(module)
        with (
            store.saving()
            if store and (has_own_checkpoint or forward_pass.policies[self.number].offloads)
            else nullcontext()
        ):
            return checkpoint_function(module)(run, hidden_states) if has_own_checkpoint else run(hidden_states)


def _attention_forward(*args: Any, mix: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """Replace attention's `forward`. Its layer hands it `mix`, which runs this call's mixer."""
    if mix is None:
        raise UserError(_WHOLE_MODEL)
    return mix(*args, **kwargs)


def _ngram_forward(
    hidden_states: Tensor, *_: Any, add_ngrams: Callable[[Tensor], Tensor] | None = None, **__: Any
) -> Tensor:
    """Replace the `forward` of the n-gram embeddings. Their layer hands them `add_ngrams`, which has the lookups."""
    if add_ngrams is None:
        raise UserError(_WHOLE_MODEL)
    return add_ngrams(hidden_states)


class _Call:
    """One call of a layer. It presents transformers' modules and arguments as the executor's `LayerCall`."""

    def __init__(
        self, forward: LayerForward, forward_pass: ForwardPass, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._forward, self._forward_pass, self._args, self._kwargs = forward, forward_pass, args, kwargs
        self._layer, self._spec = forward.layer, forward.spec
        # A compiled graph would not notice a hook that is added later.
        self._compiler = None if forward.compiler is None or has_user_hook(self._layer.module) else forward.compiler
        self._other_results: tuple[Any, ...] | None = None
        """What the layer's own `forward` has returned after the hidden states, if it returns a tuple."""

    def run(self, hidden: Tensor) -> Any:
        number, forward_pass, shared = self._forward.number, self._forward_pass, self._spec.shared_topk_argument
        policy, mixer = self._policy(), forward_pass.mixer(self._layer)
        has_parts = self._forward.parts is not None
        if has_parts and shared:
            self._reuse(mixer, self._kwargs.pop(shared, None))  # it is taken out, so that backward does not hold it

        def run(hidden: Tensor) -> Tensor:
            call = LayerCall(
                before=lambda hidden: self._parts().before(hidden),
                steps=lambda normed, rows: self._steps(normed, self._sliced(shape, rows).get("position_embeddings")),
                after=partial(self._after, shape),
                whole=partial(self._whole, mixer),
                checkpoint=checkpoint_of(self._layer.module),
                parameters=_trained(self._layer.module),
                is_compiled=self._compiler is not None,
                loss_factor=forward_pass.token_share,
            )
            output, loss = run_layer(call, mixer, policy, self._with_ngrams(hidden, policy))
            return output if loss is None else forward_pass.attach_loss(number, output, loss)

        shape = hidden.shape[:2]
        output = call_as_one(run, hidden, self._called_as_one(policy, has_loss=mixer.has_loss))
        forward_pass.report_selection(number, self._layer, mixer.choices)
        others = (mixer.choices,) if has_parts and shared else self._other_results
        return output if others is None else (output, *others)

    def _policy(self) -> LayerPolicy:
        """Return the layer's policy. Chunks have neither a checkpoint's options, nor gradients for other arguments."""
        policy = self._forward_pass.policies[self._forward.number]
        if policy.chunk_tokens is None or not policy.recomputes:
            return policy
        differentiable = any(isinstance(each, Tensor) and each.requires_grad for each in tree_leaves(self._kwargs))
        has_options = checkpoint_of(self._layer.module) is not DEFAULT_CHECKPOINT
        return replace(policy, chunk_tokens=None) if differentiable or has_options else policy

    def _with_ngrams(self, hidden: Tensor, policy: LayerPolicy) -> Tensor:
        """Add the layer's n-gram embeddings to its input, unless its own `forward` will."""
        if (ngrams := self._layer.ngrams) is None or self._forward.parts is None:
            return hidden
        add = partial(ngrams.module, **self._ngram_arguments())
        with torch.set_grad_enabled(has_graph := torch.is_grad_enabled() and policy.differentiates):
            term: Tensor = (
                checkpoint_of(self._layer.module)(add, hidden) if has_graph and policy.recomputes else add(hidden)
            )
        return hidden + term

    def _ngram_arguments(self) -> dict[str, Any]:
        if (ngrams := self._layer.ngrams) is None:
            return {}
        embeddings = self._forward_pass.ngram_embeddings[self._forward.number]
        return {"add_ngrams": partial(ngrams.added, embeddings=embeddings, convolve=self._forward_pass.convolve)}

    def _reuse(self, mixer: Mixer, earlier: Tensor | None) -> None:
        """Give softmax attention without an indexer the selection of an earlier layer."""
        if isinstance(mixer, SoftmaxMixer) and self._layer.indexer is None:
            mixer.choices = earlier

    def _called_as_one(self, policy: LayerPolicy, *, has_loss: bool) -> list[nn.Module]:
        """List the modules that the executor calls in chunks, or that backward enters through the indexer's loss."""
        layer = self._layer
        if policy.chunk_tokens is None:
            return list(layer.attention.modules()) if has_loss else []
        whole = set(layer.moe.block.modules() if layer.moe and not policy.chunks_after else ())
        return [module for module in list(layer.module.modules())[1:] if module not in whole]

    def _parts(self) -> LayerParts:
        return cast(LayerParts, self._compiled(self._forward.parts))

    def _steps(self, normed: Tensor, angles: object) -> object:
        if self._layer.is_linear and self._spec.linear_attention is not None:
            return self._compiled(self._spec.linear_attention(self._layer.attention, normed))
        return self._compiled(self._spec.attention(self._layer.attention, normed, angles))

    def _compiled(self, target: object) -> object:
        return target if self._compiler is None else Compiled(target, self._compiler)

    def _sliced(self, shape: torch.Size, rows: slice) -> Mapping[str, Any]:
        """Slice the arguments whose shapes begin with `shape`, `[B, S]`: positions, token ids and rotary angles."""
        sliced = tree_map_only(Tensor, lambda each: each[:, rows] if each.shape[:2] == shape else each, self._kwargs)
        return cast(Mapping[str, Any], sliced)

    def _replaying(self, rows: slice) -> AbstractContextManager[None]:
        replay = self._forward_pass.replay
        return nullcontext() if replay is None else replay.experts(self._layer, rows)

    def _after(
        self, shape: torch.Size, hidden: Tensor, mixed: Tensor, carried: Sequence[Tensor], rows: slice
    ) -> Tensor:
        with self._replaying(rows):
            return self._parts().after(hidden, mixed, carried, self._sliced(shape, rows))

    def _whole(self, mixer: Mixer, hidden: Tensor, mix: Mix) -> Tensor:
        with self._replaying(slice(None)):
            has_parts = self._forward.parts is not None
            return self._by_parts(hidden, mix) if has_parts else self._by_own_forward(mixer, hidden, mix)

    def _by_parts(self, hidden: Tensor, mix: Mix) -> Tensor:
        def attend(hidden_states: Tensor, position_embeddings: object = None, **_others: object) -> object:
            output = mix(partial(self._steps, hidden_states, position_embeddings))
            return output if self._layer.is_linear else (output, None)  # as transformers' modules return it

        def mixed() -> Tensor:
            result = self._spec.attention_of(self._layer.module)(hidden_states=entered.pop(0), **kwargs, mix=attend)
            return cast(Tensor, result if self._layer.is_linear else result[0])

        parts, kwargs = self._parts(), self._kwargs
        # No variable holds attention's input or its output, so each is freed as early as in transformers' layer.
        entered = list(parts.before(hidden))
        return parts.after(hidden, mixed(), entered, kwargs)

    def _by_own_forward(self, mixer: Mixer, hidden: Tensor, mix: Mix) -> Tensor:
        module, shared = self._layer.module, self._spec.shared_topk_argument

        def attend(hidden_states: Tensor, position_embeddings: object = None, *_: object, **others: Any) -> object:
            self._reuse(mixer, others.get(shared or ""))
            output = mix(partial(self._steps, hidden_states, position_embeddings))
            if self._layer.is_linear:
                return output
            return (output, None, mixer.choices) if shared else (output, None)

        own_forward = self._forward.patched or partial(type(module).forward, module)
        with without_checkpoint(module):
            result = own_forward(hidden, *self._args, **self._kwargs, **self._ngram_arguments(), mix=attend)
        if not isinstance(result, tuple):
            return cast(Tensor, result)
        self._other_results = result[1:]
        return cast(Tensor, result[0])


def _trained(module: nn.Module) -> list[Tensor]:
    """List the parameters that train, as far as FSDP has gathered them."""
    return [each for each in module.parameters() if each.requires_grad and not isinstance(each, DTensor)]
