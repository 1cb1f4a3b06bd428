"""What it takes to run a computation again in backward, a part at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.checkpoint import get_device_states, set_device_states

from longshard.kernels.backend import wide_dtype


class GradientSums:
    """The parameters' gradients over several backward passes, summed in fp32 or wider."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._sums: dict[int, Tensor] = {}
        self._retained: set[Node] = set()

    def retain(self, tensors: Iterable[Tensor]) -> None:
        """Keep these tensors' graph until their own `backward`. Others may share a part, such as a fused projection."""
        self._retained.update(node for node in graph_nodes(tensors) if node.next_functions)

    def add(self, number: int, gradient: Tensor) -> None:
        if number in self._sums:
            self._sums[number].add_(gradient)
        else:
            self._sums[number] = gradient.to(wide_dtype(gradient), copy=True)

    def backward(
        self, outputs: Sequence[Tensor], d_outputs: Sequence[Tensor], inputs: Sequence[Tensor] = ()
    ) -> Sequence[Tensor | None]:
        """Add the parameters' gradients to their sums, and return those of `inputs`, with `None` for an unused one."""
        pairs = [pair for pair in zip(outputs, d_outputs, strict=True) if pair[0].requires_grad]
        if not pairs:
            return [None] * len(inputs)
        outputs, d_outputs = zip(*pairs, strict=True)
        is_their_own = all(output.grad_fn in self._retained for output in outputs)
        retains = not is_their_own and not self._retained.isdisjoint(graph_nodes(outputs))
        found = torch.autograd.grad(outputs, [*inputs, *self._parameters], d_outputs, retains, allow_unused=True)
        for number, gradient in enumerate(found[len(inputs) :]):
            if gradient is not None:
                self.add(number, gradient)
        return found[: len(inputs)]

    def take(self) -> list[Tensor | None]:
        """Each parameter's sum in its own dtype, or `None` if it has had no gradient."""
        return [self._sums.pop(n).to(p.dtype) if n in self._sums else None for n, p in enumerate(self._parameters)]


def graph_nodes(tensors: Iterable[Tensor]) -> list[Node]:
    """The autograd nodes that a backward from these tensors would reach, each once."""
    nodes = list(dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None))
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def uncached_autocast(device: torch.device) -> AbstractContextManager[object]:
    """The present autocast, to enter now or later. Its cache would hand out weights that were cast without a graph."""
    kind = device.type
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False)


def same_conditions(tensor: Tensor) -> Callable[[], AbstractContextManager[None]]:
    """Returns a maker of contexts with the present autocast and random state, on the CPU and on `tensor`'s device."""
    kind, autocast = tensor.device.type, uncached_autocast(tensor.device)
    host_state, (devices, device_states) = torch.get_rng_state(), get_device_states(tensor)

    @contextmanager
    def conditions() -> Iterator[None]:
        with torch.random.fork_rng(devices, device_type=kind), autocast:
            torch.set_rng_state(host_state)
            if devices:
                set_device_states(devices, device_states, device_type=kind)
            yield

    return conditions
