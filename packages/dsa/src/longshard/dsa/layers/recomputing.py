"""Helpers for recomputing a layer in backward, one part at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

from longshard.collectives import in_backward
from longshard.context_parallel.internal import hidden_from_selective_checkpoint
from longshard.kernels.backend import accumulation_dtype


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call_in_forward_only(callback: Callable[..., object], *args: object) -> None:
    """Call a user's callback, unless a checkpoint is recomputing. The checkpoint does not see what it computes."""
    if not in_backward():
        with hidden_from_selective_checkpoint(), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            callback(*args)


@contextmanager
def own_graph() -> Iterator[None]:
    """Record a graph that will be differentiated at once, and hide it from an enclosing activation checkpoint."""
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        yield


class GradientSums:
    """The parameters' gradients over several backward passes, summed in fp32 or wider."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._sums: dict[int, Tensor] = {}
        self._retained: set[Node] = set()
        self.retains_all = False
        """Whether every graph stays usable for as long as its tensors live."""

    def retain(self, tensors: Iterable[Tensor]) -> None:
        """Keep these tensors' graph until their own `backward`. Others may share a part, such as a fused projection."""
        self._retained.update(node for node in _graph_nodes(tensors) if node.next_functions)

    def _add(self, number: int, gradient: Tensor) -> None:
        """Add a gradient to the sum of the parameter at index `number`."""
        if number in self._sums:
            self._sums[number].add_(gradient)
        else:
            self._sums[number] = gradient.to(accumulation_dtype(gradient), copy=True)

    def backward(
        self, outputs: Sequence[Tensor], d_outputs: Sequence[Tensor | None], inputs: Sequence[Tensor] = ()
    ) -> Sequence[Tensor | None]:
        """Add the parameters' gradients to their sums, and return those of `inputs`, with `None` for an unused one."""
        pairs = [(each, d) for each, d in zip(outputs, d_outputs, strict=True) if each.requires_grad and d is not None]
        if not pairs or not (inputs or self._parameters):
            return [None] * len(inputs)
        outputs, given = zip(*pairs, strict=True)
        all_retained = all(output.grad_fn in self._retained for output in outputs)
        retain_graph = self.retains_all or not (all_retained or self._retained.isdisjoint(_graph_nodes(outputs)))
        gradients = torch.autograd.grad(outputs, [*inputs, *self._parameters], given, retain_graph, allow_unused=True)
        for number, gradient in enumerate(gradients[len(inputs) :]):
            if gradient is not None:
                self._add(number, gradient)
        return gradients[: len(inputs)]

    def take(self) -> list[Tensor | None]:
        """Return each parameter's sum in the parameter's dtype, or `None` if it has had no gradient, and reset."""
        return [self._sums.pop(n).to(p.dtype) if n in self._sums else None for n, p in enumerate(self._parameters)]


def _graph_nodes(tensors: Iterable[Tensor]) -> list[Node]:
    """Return the autograd nodes that a backward from these tensors would reach, each once."""
    nodes = list(dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None))
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def uncached_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return the current autocast without its cache, which would hand out weights that were cast without a graph."""
    if not torch.amp.is_autocast_available(device_type := device.type):  # as on the meta device
        return nullcontext()
    return torch.autocast(
        device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type), cache_enabled=False
    )


def capture_recompute_context(tensor: Tensor) -> Callable[[], AbstractContextManager[None]]:
    """Return a function whose context restores the current autocast and random state, also on `tensor`'s device."""
    device_type, autocast = tensor.device.type, uncached_autocast(tensor.device)
    host_state, (devices, device_states) = torch.get_rng_state(), get_device_states(tensor)

    @contextmanager
    def recompute_context() -> Iterator[None]:
        with torch.random.fork_rng(devices, device_type=device_type), autocast:
            torch.set_rng_state(host_state)
            if devices:
                set_device_states(devices, device_states, device_type=device_type)
            yield

    return recompute_context
