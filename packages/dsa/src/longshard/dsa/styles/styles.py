"""The DSA styles: for the indexer, for sparse attention and for the indexer's loss, each also with handoffs."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from longshard.context_parallel import BoundaryStyle, Gather, ProbeOption, Role
from longshard.dtensor import UserError, context_mesh

from .boundaries import AttentionBoundary, DSABoundary, LossBoundary
from .cache import DSASequenceReplicateCache
from .roles import ATTENTION, INDEXER, LOSSES, ArgumentSpec, make_role

Module = TypeVar("Module", bound=nn.Module)

_SEQ_DIMS = {"BSND": 1, "TND": 0}


class _DSAStyle(BoundaryStyle):
    repr_options: ClassVar[tuple[str, ...]] = ("layout", "mode", "use_local_output")

    def __init__(
        self,
        table: Mapping[str, ArgumentSpec],
        specs: Mapping[str, tuple[int | Literal["auto"] | None, str | None]],
        layout: str,
        mode: str,
        use_local_output: bool,
        probe: ProbeOption,
    ) -> None:
        if layout.upper() not in _SEQ_DIMS:
            raise UserError(f"layout must be {' or '.join(_SEQ_DIMS)}, not {layout!r}.")
        if mode != "colossal":
            raise UserError(f'mode must be "colossal", not {mode!r}: the DSA kernels need whole heads.')
        self.layout, self.mode, self.use_local_output = layout.upper(), mode, use_local_output
        self.seq_dim = _SEQ_DIMS[self.layout]
        self.probe, self._table = probe, table
        for name, (index, keyword) in specs.items():
            position = table[name].position if index == "auto" else index
            if position is not None and not (isinstance(position, int) and position >= 0):
                raise UserError(f"{name}_index cannot be {index!r}. It is a position that counts from 0, or None.")
            if keyword is not None and not isinstance(keyword, str):
                raise UserError(f"{name}_kwarg_name cannot be {keyword!r}. It is a string, or None.")
            setattr(self, f"{name}_index", position)
            setattr(self, f"{name}_kwarg_name", keyword)

    def apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        return self._install(module, device_mesh)

    @abstractmethod
    def _boundary(self, gather: Gather, roles: list[Role]) -> DSABoundary: ...

    def _install(self, module: Module, device_mesh: DeviceMesh, **handoffs: nn.Module | None) -> Module:
        specs = {
            name: ArgumentSpec(getattr(self, f"{name}_index"), getattr(self, f"{name}_kwarg_name"))
            for name in self._table
        }
        roles = [
            make_role(name, spec, self._table, self.seq_dim) for name, spec in specs.items() if spec != (None, None)
        ]
        self._boundary(Gather(context_mesh(device_mesh), self.seq_dim), roles).install(module, handoffs, self.probe)
        return module


class DSAIndexerContextParallel(_DSAStyle):
    """Makes an indexer, `module(query, key, weights)`, context-parallel. The key is gathered.

    Each tensor of the call is a *role*, which the style finds by its keyword or else by its position. A role whose
    position and keyword are both `None` is left alone. Shapes are those of `"BSND"`.

    Args:
        layout: `"BSND"` for tensors `[batch, tokens, heads, width]`, or `"TND"` for tensors without a batch dimension.
        mode: Only `"colossal"` is supported: queries stay on their rank, and keys are gathered.
        use_local_output: Whether to return plain tensors instead of DTensors.
        query_index: The position of the indexer's query, `[B, S, I, D]`.
        key_index: The position of the indexer's key, `[B, S, 1, D]`.
        weights_index: The position of the head weights, `[B, S, I]`.
        query_kwarg_name: The keyword of the query.
        key_kwarg_name: The keyword of the key.
        weights_kwarg_name: The keyword of the head weights.
        probe: Whether the first call checks that the module gives the same result sharded and whole. It may also be a
            function that takes a short `SequenceLayout`, and returns the module's other arguments for it, by name.

    Raises:
        UserError: If an option has an invalid value.
    """

    def __init__(
        self,
        *,
        layout: str = "BSND",
        mode: str = "colossal",
        use_local_output: bool = False,
        query_index: int | None = 0,
        key_index: int | None = 1,
        weights_index: int | None = 2,
        query_kwarg_name: str | None = None,
        key_kwarg_name: str | None = None,
        weights_kwarg_name: str | None = None,
        probe: ProbeOption = True,
    ) -> None:
        specs = {
            "query": (query_index, query_kwarg_name),
            "key": (key_index, key_kwarg_name),
            "weights": (weights_index, weights_kwarg_name),
        }
        super().__init__(INDEXER, specs, layout, mode, use_local_output, probe)

    def _boundary(self, gather: Gather, roles: list[Role]) -> DSABoundary:
        return DSABoundary(gather, roles, self.use_local_output)


class DSASparseAttentionContextParallel(_DSAStyle):
    """Makes attention, `module(query, key, value, topk, query_rope, key_rope)`, context-parallel.

    The key, the value and the rope key are gathered. `DSAIndexerContextParallel` explains roles and the common options.

    Args:
        layout: `"BSND"` or `"TND"`.
        mode: `"colossal"`.
        use_local_output: Whether to return plain tensors.
        shared_replicate_cache: The layer's cache, through which the loss reuses these gathers.
        share_key_value: Whether the key and the value are equal, so that one buffer serves both. It needs a cache.
        query_index: The position of the query, `[B, S, N, D]`.
        key_index: The position of the key, `[B, S, G, D]`.
        value_index: The position of the value, `[B, S, G, V]`.
        topk_index: The position of the top-k indices, `[B, S, 1, topk]`.
        query_rope_index: The position of the rope query, `[B, S, N, R]`.
        key_rope_index: The position of the rope key, `[B, S, G, R]`.
        query_kwarg_name: The keyword of the query.
        key_kwarg_name: The keyword of the key.
        value_kwarg_name: The keyword of the value.
        topk_kwarg_name: The keyword of the top-k indices.
        query_rope_kwarg_name: The keyword of the rope query.
        key_rope_kwarg_name: The keyword of the rope key.
        probe: How the first call checks the module.
    """

    repr_options = (*_DSAStyle.repr_options, "share_key_value")

    def __init__(
        self,
        *,
        layout: str = "BSND",
        mode: str = "colossal",
        use_local_output: bool = False,
        shared_replicate_cache: DSASequenceReplicateCache | None = None,
        share_key_value: bool = False,
        query_index: int | None = 0,
        key_index: int | None = 1,
        value_index: int | None = 2,
        topk_index: int | None = 3,
        query_rope_index: int | None = 4,
        key_rope_index: int | None = 5,
        query_kwarg_name: str | None = None,
        key_kwarg_name: str | None = None,
        value_kwarg_name: str | None = None,
        topk_kwarg_name: str | None = None,
        query_rope_kwarg_name: str | None = "query_rope",
        key_rope_kwarg_name: str | None = "key_rope",
        probe: ProbeOption = True,
    ) -> None:
        specs = {
            "query": (query_index, query_kwarg_name),
            "key": (key_index, key_kwarg_name),
            "value": (value_index, value_kwarg_name),
            "topk": (topk_index, topk_kwarg_name),
            "query_rope": (query_rope_index, query_rope_kwarg_name),
            "key_rope": (key_rope_index, key_rope_kwarg_name),
        }
        super().__init__(ATTENTION, specs, layout, mode, use_local_output, probe)
        if share_key_value and shared_replicate_cache is None:
            raise UserError("share_key_value=True needs shared_replicate_cache=DSASequenceReplicateCache().")
        self.shared_replicate_cache, self.share_key_value = shared_replicate_cache, share_key_value

    def _boundary(self, gather: Gather, roles: list[Role]) -> DSABoundary:
        return AttentionBoundary(
            gather, roles, self.use_local_output, self.shared_replicate_cache, self.share_key_value
        )


class DSAIndexerLossContextParallel(_DSAStyle):
    """Makes a module with the arguments of `sparse_indexer_loss` or `dense_indexer_loss` context-parallel.

    The key, the index key and the rope key are gathered. The module returns a loss that is summed over its queries:
    alone, as `(loss, ...)`, or as `(d_query_index, d_key_index, d_weights, loss, ...)`. With local outputs, the loss is
    the total over the ranks, and `d_key_index` is summed over them and cut to this rank's shard.

    `DSAIndexerContextParallel` explains roles and the common options. A position of `"auto"` means the role's position
    in the operator of `loss_variant`.

    Args:
        layout: `"BSND"` or `"TND"`.
        mode: `"colossal"`.
        use_local_output: Whether to return plain tensors.
        loss_variant: `"sparse"` or `"dense"`, for the operator whose arguments the module takes.
        shared_replicate_cache: The layer's cache, which holds attention's gathers.
        query_index: The position of attention's query, `[B, S, N, D]`.
        key_index: The position of attention's key, `[B, S, G, D]`.
        query_indexer_index: The position of the indexer's query, `[B, S, I, D]`.
        key_indexer_index: The position of the indexer's key, `[B, S, 1, D]`.
        weights_index: The position of the indexer's head weights, `[B, S, I]`.
        topk_index: The position of the top-k indices, `[B, S, 1, topk]`. Only the sparse loss has them.
        softmax_max_index: The position of attention's row maxima, `[B, G, S, N / G]`.
        softmax_sum_index: The position of attention's row sums, `[B, G, S, N / G]`.
        softmax_max_indexer_index: The position of the indexer's row maxima. Only the dense loss has them.
        softmax_sum_indexer_index: The position of the indexer's row sums. Only the dense loss has them.
        query_rope_index: The position of the rope query, `[B, S, N, R]`.
        key_rope_index: The position of the rope key, `[B, S, G, R]`.
        query_kwarg_name: The keyword of attention's query.
        key_kwarg_name: The keyword of attention's key.
        query_indexer_kwarg_name: The keyword of the indexer's query.
        key_indexer_kwarg_name: The keyword of the indexer's key.
        weights_kwarg_name: The keyword of the head weights.
        topk_kwarg_name: The keyword of the top-k indices.
        softmax_max_kwarg_name: The keyword of attention's row maxima.
        softmax_sum_kwarg_name: The keyword of attention's row sums.
        softmax_max_indexer_kwarg_name: The keyword of the indexer's row maxima.
        softmax_sum_indexer_kwarg_name: The keyword of the indexer's row sums.
        query_rope_kwarg_name: The keyword of the rope query.
        key_rope_kwarg_name: The keyword of the rope key.
        probe: How the first call checks the module.
    """

    repr_options = (*_DSAStyle.repr_options, "loss_variant")

    def __init__(
        self,
        *,
        layout: str = "BSND",
        mode: str = "colossal",
        use_local_output: bool = False,
        loss_variant: str = "sparse",
        shared_replicate_cache: DSASequenceReplicateCache | None = None,
        query_index: int | None = 0,
        key_index: int | None = 1,
        query_indexer_index: int | None = 2,
        key_indexer_index: int | None = 3,
        weights_index: int | None = 4,
        topk_index: int | Literal["auto"] | None = "auto",
        softmax_max_index: int | Literal["auto"] | None = "auto",
        softmax_sum_index: int | Literal["auto"] | None = "auto",
        softmax_max_indexer_index: int | Literal["auto"] | None = "auto",
        softmax_sum_indexer_index: int | Literal["auto"] | None = "auto",
        query_rope_index: int | Literal["auto"] | None = "auto",
        key_rope_index: int | Literal["auto"] | None = "auto",
        query_kwarg_name: str | None = None,
        key_kwarg_name: str | None = None,
        query_indexer_kwarg_name: str | None = None,
        key_indexer_kwarg_name: str | None = None,
        weights_kwarg_name: str | None = None,
        topk_kwarg_name: str | None = None,
        softmax_max_kwarg_name: str | None = None,
        softmax_sum_kwarg_name: str | None = None,
        softmax_max_indexer_kwarg_name: str | None = None,
        softmax_sum_indexer_kwarg_name: str | None = None,
        query_rope_kwarg_name: str | None = None,
        key_rope_kwarg_name: str | None = None,
        probe: ProbeOption = True,
    ) -> None:
        if loss_variant.lower() not in LOSSES:
            raise UserError(f"loss_variant must be {' or '.join(LOSSES)}, not {loss_variant!r}.")
        self.loss_variant, self.shared_replicate_cache = loss_variant.lower(), shared_replicate_cache
        specs: dict[str, tuple[int | Literal["auto"] | None, str | None]] = {
            "query": (query_index, query_kwarg_name),
            "key": (key_index, key_kwarg_name),
            "query_indexer": (query_indexer_index, query_indexer_kwarg_name),
            "key_indexer": (key_indexer_index, key_indexer_kwarg_name),
            "weights": (weights_index, weights_kwarg_name),
            "topk": (topk_index, topk_kwarg_name),
            "softmax_max": (softmax_max_index, softmax_max_kwarg_name),
            "softmax_sum": (softmax_sum_index, softmax_sum_kwarg_name),
            "softmax_max_indexer": (softmax_max_indexer_index, softmax_max_indexer_kwarg_name),
            "softmax_sum_indexer": (softmax_sum_indexer_index, softmax_sum_indexer_kwarg_name),
            "query_rope": (query_rope_index, query_rope_kwarg_name),
            "key_rope": (key_rope_index, key_rope_kwarg_name),
        }
        super().__init__(LOSSES[self.loss_variant], specs, layout, mode, use_local_output, probe)
        self.stats_seq_dim = self.seq_dim + 1
        """The dimension of the tokens in the softmax statistics."""

    def _boundary(self, gather: Gather, roles: list[Role]) -> DSABoundary:
        return LossBoundary(gather, roles, self.use_local_output, self.shared_replicate_cache)


class AsyncDSAIndexerContextParallel(DSAIndexerContextParallel):
    """A `DSAIndexerContextParallel` whose gather overlaps with compute.

    It takes the same options. Each gather starts when its *handoff* returns, which is the module that produces the
    tensor. Roles and styles that name the same handoff share one gather.
    """

    def apply(self, module: Module, device_mesh: DeviceMesh, *, key_handoff: nn.Module | None = None) -> Module:
        """Register the style's hooks on a module and on its handoffs. Every rank of the mesh must make this call.

        Args:
            module: The module to style.
            device_mesh: The CP mesh. If it has several dimensions, its `"cp"` dimension is used, or else all its ranks.
            key_handoff: The module that produces the key. Without one, the gather starts at `module`.

        Returns:
            `module`.

        Raises:
            UserError: If the module has a style already, or a handoff is not a module.
        """
        return self._install(module, device_mesh, key=key_handoff)


class AsyncDSASparseAttentionContextParallel(DSASparseAttentionContextParallel):
    """A `DSASparseAttentionContextParallel` with handoffs, as in `AsyncDSAIndexerContextParallel`."""

    def apply(
        self,
        module: Module,
        device_mesh: DeviceMesh,
        *,
        key_handoff: nn.Module | None = None,
        value_handoff: nn.Module | None = None,
        key_rope_handoff: nn.Module | None = None,
    ) -> Module:
        """Style and return a module, as `AsyncDSAIndexerContextParallel.apply` does.

        Args:
            module: The module to style.
            device_mesh: The CP mesh.
            key_handoff: The module that produces the key.
            value_handoff: The module that produces the value.
            key_rope_handoff: The module that produces the rope key.
        """
        return self._install(module, device_mesh, key=key_handoff, value=value_handoff, key_rope=key_rope_handoff)


class AsyncDSAIndexerLossContextParallel(DSAIndexerLossContextParallel):
    """A `DSAIndexerLossContextParallel` with handoffs, as in `AsyncDSAIndexerContextParallel`."""

    def apply(
        self,
        module: Module,
        device_mesh: DeviceMesh,
        *,
        key_handoff: nn.Module | None = None,
        key_indexer_handoff: nn.Module | None = None,
        key_rope_handoff: nn.Module | None = None,
    ) -> Module:
        """Style and return a module, as `AsyncDSAIndexerContextParallel.apply` does.

        Args:
            module: The module to style.
            device_mesh: The CP mesh.
            key_handoff: The module that produces the key.
            key_indexer_handoff: The module that produces the index key.
            key_rope_handoff: The module that produces the rope key.
        """
        return self._install(
            module, device_mesh, key=key_handoff, key_indexer=key_indexer_handoff, key_rope=key_rope_handoff
        )
