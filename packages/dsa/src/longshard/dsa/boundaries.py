"""The boundaries of the three DSA modules. Queries stay where they are, and the key side is gathered."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from longshard.context_parallel import Boundary, Gather, Heads, Role, Visit, with_items

from .cache import DSASequenceReplicateCache
from .lifted import lifted, returned, shard_gradient, total_loss

_CACHED = ("key", "key_rope")


class DSABoundary(Boundary):
    """As it is, the indexer's."""

    def __init__(self, gather: Gather, roles: Sequence[Role], use_local_output: bool) -> None:
        super().__init__(gather.mesh, roles, {role.name: gather for role in roles if role.key_side})
        self._gather = gather
        self._use_local_output = use_local_output

    def heads(self, visit: Visit) -> Heads:
        return Heads.AS_THEY_ARE if visit.layout is None else Heads.WHOLE

    def check(self, visit: Visit) -> None:
        rope = next((role for role in self.roles if role.name == "key_rope"), None)
        if rope and "query_rope" in visit.operands and visit.call.find(rope) is None:
            raise ValueError("The call has a query_rope but no key_rope. Set key_rope_index or key_rope_kwarg_name.")

    def enter(self, visit: Visit, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return lifted(visit, tensors, self.mesh)

    def leave(self, visit: Visit, output: object) -> object:
        local = self._is_local(visit)
        result: object = tree_map_only(DTensor, lambda tensor: returned(tensor, visit, local), output)
        return result

    def _is_local(self, visit: Visit) -> bool:
        return self._use_local_output or visit.layout is not None


class AttentionBoundary(DSABoundary):
    def __init__(
        self,
        gather: Gather,
        roles: Sequence[Role],
        use_local_output: bool,
        cache: DSASequenceReplicateCache | None,
        share_key_value: bool,
    ) -> None:
        super().__init__(gather, roles, use_local_output)
        self._cache = cache
        self._compared = False
        if share_key_value:
            self.twins["value"] = "key"

    def heads(self, visit: Visit) -> Heads:
        return Heads.AS_THEY_ARE if visit.layout is None else Heads.LIKE_THE_QUERY

    def admit(self, visit: Visit) -> dict[str, Tensor]:
        if self._cache:
            self._cache.begin()
            visit.cleanup.callback(self._cache.clear)
        return super().admit(visit)

    def check(self, visit: Visit) -> None:
        super().check(visit)
        key, value = visit.operands.get("key"), visit.operands.get("value")
        if not self.twins or key is None or value is None or key.given is value.given:
            return
        alike = (key.kind, key.arrived, key.shape, key.given.dtype) == (
            value.kind,
            value.arrived,
            value.shape,
            value.given.dtype,
        )
        # Comparing the values waits for the device, so only the first call does.
        mine = [t.to_local() if isinstance(t, DTensor) else t for t in (key.given.detach(), value.given.detach())]
        if not alike or not (self._compared or torch.equal(*mine)):
            raise ValueError("share_key_value=True declares key and value equal, but they differ. Turn it off.")

    def enter(self, visit: Visit, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        self._compared = True
        for name in _CACHED:
            if self._cache and name in visit.operands:
                self._cache.slots[name].keep(visit, name, self._gather)
        return super().enter(visit, tensors)

    def leave(self, visit: Visit, output: object) -> object:
        output = super().leave(visit, output)
        if self._cache:
            visit.cleanup.pop_all()  # the call succeeded, so the interval stays open for the loss
            self._cache.release_after([leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)])
        return output


class LossBoundary(DSABoundary):
    def __init__(
        self, gather: Gather, roles: Sequence[Role], use_local_output: bool, cache: DSASequenceReplicateCache | None
    ) -> None:
        super().__init__(gather, roles, use_local_output)
        self._cache = cache
        for name in _CACHED:
            if cache and name in self.sources:
                self.sources[name].append(cache.slots[name])

    def heads(self, visit: Visit) -> Heads:
        return Heads.WHOLE

    def admit(self, visit: Visit) -> dict[str, Tensor]:
        if self._cache:
            visit.cleanup.callback(self._cache.clear)
        return super().admit(visit)

    def leave(self, visit: Visit, output: object) -> object:
        if not self._is_local(visit):
            return super().leave(visit, output)
        if not isinstance(output, tuple | list) or len(output) in (0, 2, 3):
            return total_loss(output, self.mesh)
        items, loss = list(output), 0 if len(output) == 1 else 3
        for place, name in enumerate(("query_indexer", "key_indexer", "weights")[:loss]):
            if isinstance(gradient := items[place], Tensor) and (operand := visit.operands.get(name)):
                items[place] = shard_gradient(gradient, operand, self.layout_of(visit, operand))
        items[loss] = total_loss(items[loss], self.mesh)
        return super().leave(visit, with_items(output, items))
