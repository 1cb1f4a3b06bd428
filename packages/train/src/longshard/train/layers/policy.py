"""Decide how a layer is split, and what it saves or recomputes. Training and `longshard plan` both ask here."""

from dataclasses import dataclass

from longshard.dsa.internal import LayerPolicy

from ..stages import Stage

_CPU_TOKENS, _ACCELERATOR_TOKENS = 4096, 8192


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What decides the policies of one forward pass. It is the same on all ranks."""

    stage: Stage
    tokens: int
    """The most tokens that any rank has."""
    longest_document: int
    on_cpu: bool
    offloads: bool
    """Whether what the layers save moves to the host."""
    scales_loss: bool = False
    """Whether it computes in fp16. The indexers' gradients then need the loss scale, which forward does not know."""
    evaluates: bool = False
    """Whether it only evaluates. It then has nothing to recompute, and needs no checkpoints to run in chunks."""

    @property
    def chunk_tokens(self) -> int:
        """The tokens in one chunk. Those that fit into two chunks are not split."""
        # Each chunk makes one pass over all the keys that it sees. On a CPU that cost matters, so longer documents get
        # larger chunks.
        size = max(_CPU_TOKENS, self.longest_document // 32) if self.on_cpu else _ACCELERATOR_TOKENS
        return size if self.tokens > 2 * size else self.tokens


@dataclass(frozen=True, kw_only=True)
class LayerTraits:
    """What decides the policy of one layer."""

    checkpointed: bool
    has_parts: bool
    """Whether it can be split at attention. Otherwise it can only run whole."""
    has_indexer: bool
    has_entries: bool
    """Whether its attention has a `KeyPattern`."""
    splits_experts: bool
    streams: int


def layer_policy(work: Workload, layer: LayerTraits) -> LayerPolicy:
    """Choose the policy that holds least memory without repeating more than checkpointing asks for."""
    if not (layer.checkpointed or work.evaluates):
        return LayerPolicy(differentiates=work.stage.trains_model)
    repeats_loss = work.scales_loss and work.stage.trains_indexers and layer.has_indexer
    differentiates = work.stage.trains_model and not work.evaluates
    # Split experts take all tokens at once, so attention in chunks must save its output. With one residual stream,
    # that doubles what the layer saves.
    saves_too_much = layer.splits_experts and differentiates and layer.streams == 1
    chunks_help = work.offloads or (work.chunk_tokens < work.tokens and not saves_too_much)
    return LayerPolicy(
        differentiates=differentiates,
        recomputes=differentiates or repeats_loss,
        loss_in_forward=not repeats_loss,
        chunk_tokens=work.chunk_tokens if chunks_help and layer.has_parts and not repeats_loss else None,
        chunks_after=not layer.splits_experts,
        # Recomputing attention over a window and entries is faster than copying its large output to the host.
        offloads=work.offloads,
        keeps_kernel_results=work.offloads and not layer.has_entries,
    )
