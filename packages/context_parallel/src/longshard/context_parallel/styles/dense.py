"""Context parallelism for dense attention: Ulysses, Colossal, and the hybrids between them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import zip_longest

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from longshard.collectives import start_gather
from longshard.dtensor import SequenceLayout, UserError, context_mesh, lift

from ..calls.arguments import Role, with_items
from ..calls.context import CallContext
from ..calls.heads import HeadShard
from ..calls.operands import HeadPolicy, OperandKind, sum_gradient_over_tp
from ..checks.probe import ProbeOption
from ..transfers.collective import Collective, Gather, UlyssesAllToAll
from .boundary import Boundary
from .masking import GlobalMask
from .style import BoundaryStyle, Module

_NAMES = ("query", "key", "value")


class ContextParallel(BoundaryStyle):
    """Makes a module that computes attention from a query, a key and a value context-parallel.

    Groups of `ulysses_degree` adjacent ranks exchange tokens for heads in an all-to-all, and keys and values are
    gathered across the groups. The module sees plain tensors. Its first output comes back with this rank's tokens.

    Args:
        seq_dim: The dimension of the tokens, in the three inputs and in the first output.
        head_dim: The dimension of the heads.
        ulysses_degree: The number of ranks in a group. `None` means all ranks (Ulysses), and 1 means that keys and
            values are only gathered (Colossal). It must divide the query's and the key's heads.
        qkv_indices: The positions of the query, the key and the value in the module's call.
        qkv_kwarg_names: Their keywords, which take precedence over the positions.
        use_local_output: Whether to return a plain tensor even if the query is a DTensor.
        probe: Whether the first call checks that the module gives the same result sharded and whole. It may also be a
            function that takes a short `SequenceLayout`, and returns the module's other arguments for it, by name.

    Raises:
        UserError: If `seq_dim` equals `head_dim`, the degree is below 1, or an input has no position and no keyword.
    """

    repr_options = ("seq_dim", "head_dim", "ulysses_degree", "use_local_output")

    def __init__(
        self,
        seq_dim: int = 1,
        head_dim: int = 2,
        ulysses_degree: int | None = None,
        qkv_indices: Sequence[int | None] = (0, 1, 2),
        qkv_kwarg_names: Sequence[str | None] = (),
        use_local_output: bool = False,
        *,
        probe: ProbeOption = True,
    ) -> None:
        if seq_dim == head_dim:
            raise UserError(f"seq_dim and head_dim must differ, and both are {seq_dim}.")
        if ulysses_degree is not None and ulysses_degree < 1:
            raise UserError(f"ulysses_degree must be None or at least 1, not {ulysses_degree}.")
        locations = [*zip_longest(qkv_indices, qkv_kwarg_names)]
        if len(locations) != len(_NAMES) or (None, None) in locations:
            raise UserError("qkv_indices or qkv_kwarg_names must say where each of query, key and value is passed.")
        self.seq_dim, self.head_dim, self.ulysses_degree = seq_dim, head_dim, ulysses_degree
        self.qkv_indices, self.qkv_kwarg_names = tuple(qkv_indices), tuple(qkv_kwarg_names)
        self.use_local_output, self.probe = use_local_output, probe

    def apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        """Register the style's hooks on a module. Every rank of the mesh must make this call.

        Args:
            module: The attention module.
            device_mesh: The CP mesh. If it has several dimensions, its `"cp"` dimension is used, or else all its ranks.

        Returns:
            `module`.

        Raises:
            UserError: If the module has a style already, or the degree does not divide the number of ranks.
        """
        return self._install(module, device_mesh, {})

    def _install(self, module: Module, device_mesh: DeviceMesh, handoffs: Mapping[str, nn.Module | None]) -> Module:
        _DenseBoundary(self, context_mesh(device_mesh)).install(module, handoffs, self.probe)
        return module


class AsyncContextParallel(ContextParallel):
    """A `ContextParallel` whose collectives overlap with compute. It takes the same options.

    Each tensor's first collective starts when its *handoff* returns. That is the last module that changes the tensor,
    so it comes after RoPE.
    """

    def apply(
        self,
        module: Module,
        device_mesh: DeviceMesh,
        *,
        q_proj: nn.Module | None = None,
        k_proj: nn.Module | None = None,
        v_proj: nn.Module | None = None,
    ) -> Module:
        """Register the style's hooks on a module and on its handoffs. Every rank of the mesh must make this call.

        Args:
            module: The attention module.
            device_mesh: The CP mesh. If it has several dimensions, its `"cp"` dimension is used, or else all its ranks.
            q_proj: The module that produces the query. Without one, the query's collective starts at `module`.
            k_proj: The module that produces the key.
            v_proj: The module that produces the value.

        Returns:
            `module`.

        Raises:
            UserError: If the module has a style already, a handoff is not a module, or the degree does not divide the
                number of ranks.
        """
        return self._install(module, device_mesh, {"query": q_proj, "key": k_proj, "value": v_proj})


class _DenseBoundary(Boundary):
    returns_tokens = True

    def __init__(self, style: ContextParallel, mesh: DeviceMesh) -> None:
        degree = style.ulysses_degree or mesh.size()
        if mesh.size() % degree:
            raise UserError(f"ulysses_degree={degree} does not divide the {mesh.size()} CP ranks. Choose a divisor.")
        locations = zip_longest(_NAMES, style.qkv_indices, style.qkv_kwarg_names)
        roles = [
            Role(name, index, keyword, style.seq_dim, (style.head_dim,), key_side=name != "query", required=True)
            for name, index, keyword in locations
        ]
        self._ulysses = UlyssesAllToAll(mesh, style.seq_dim, style.head_dim, degree) if degree > 1 else None
        collectives: dict[str, Collective] = dict.fromkeys(_NAMES[1:], Gather(mesh, style.seq_dim))
        if self._ulysses:
            self._ulysses.submeshes()
            self.ulysses_heads = HeadShard(mesh.get_local_rank() % degree, degree)
            collectives = dict.fromkeys(_NAMES, self._ulysses)
        super().__init__(mesh, roles, collectives)
        self._use_local_output = style.use_local_output

    def head_policy(self, context: CallContext) -> HeadPolicy:
        return HeadPolicy.MATCH_QUERY

    def check(self, context: CallContext) -> None:
        if "query" not in context.operands or "key" not in context.operands:
            raise UserError("The query and the key must be tensors. Check qkv_indices and qkv_kwarg_names.")
        if self._ulysses and any(operand.kind is OperandKind.REPLICATED for operand in context.operands.values()):
            raise UserError("A Replicate() key or value needs ulysses_degree=1. Otherwise pass this rank's shard.")

    def run_collectives(self, context: CallContext) -> dict[str, Tensor]:
        tensors = super().run_collectives(context)
        if self._ulysses and self._ulysses.degree < self.mesh.size():
            names, keys = list(tensors)[1:], self.module_layout(self.layout_of(context, context.operands["key"]))
            tensors.update(
                zip(names, start_gather([tensors[n] for n in names], keys, context.query.seq_dim).wait(), strict=True)
            )
        return tensors

    def prepare_inputs(self, context: CallContext, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        queries = self.module_layout(self.layout_of(context, context.query))
        for location, _ in context.arguments.layouts():
            context.arguments[location] = queries
        tensors = {name: sum_gradient_over_tp(context.operands[name], t, context.query) for name, t in tensors.items()}
        context.cleanup.enter_context(self.masking(context, queries))
        return tensors

    def masking(self, context: CallContext, queries: SequenceLayout) -> AbstractContextManager[object]:
        if queries.mesh.size() == 1 and len(queries.assignment.documents) == 1:
            return nullcontext()
        return GlobalMask(queries, refuse_masks=self.needs_layout_for_masks(context))

    def needs_layout_for_masks(self, context: CallContext) -> bool:
        return context.layout is None and self.ulysses_heads.count < self.mesh.size()

    def outputs_to_compare(self, output: object) -> tuple[list[Tensor], Tensor | None]:
        return super().outputs_to_compare(output[:1] if isinstance(output, tuple | list) else output)

    def prepare_outputs(self, context: CallContext, output: object) -> object:
        context.cleanup.close()
        if isinstance(output, tuple | list) and output:
            return with_items(output, [self._restore_output(context, output[0]), *output[1:]])
        return self._restore_output(context, output)

    def module_layout(self, layout: SequenceLayout) -> SequenceLayout:
        return self._ulysses.gather_layout(layout) if self._ulysses else layout

    def _restore_output(self, context: CallContext, output: object) -> Tensor:
        query, layout = context.query, self.layout_of(context, context.query)
        tokens = len(self.module_layout(layout).positions)
        if not isinstance(output, Tensor) or output.shape[query.seq_dim :][:1] != (tokens,):
            raise UserError(
                f"The module's first output must be a tensor with the query's {tokens} tokens in dimension "
                f"{query.seq_dim}. Transpose it back inside the module."
            )
        if self._ulysses:
            output = self._ulysses.inverse(output, layout)
        if self._use_local_output or query.kind is OperandKind.PLAIN:
            return output
        if query.kind is OperandKind.SHARDED:
            return lift(output, self.mesh, query.seq_dim, layout.length)
        assert query.tp is not None
        # The output's heads may have been flattened, so its size over the TP ranks is not the query's.
        return query.tp._replace(shape=[size * query.tp.mesh.size() for size in output.shape]).wrap(output)
