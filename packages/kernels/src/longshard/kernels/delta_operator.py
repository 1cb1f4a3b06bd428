"""The gated delta rule, which is the linear attention of Qwen3.5, Kimi-Linear and GLM's hybrids."""

from collections.abc import Sequence

from torch import Tensor

from .arguments import CallContext, require_count
from .backend import CallKind
from .choice import dispatch


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    lengths: Sequence[int] | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Run each head's state, a `[D, V]` matrix, along the tokens of each sequence.

    Each token does the following, in this order:

        state = exp(log_decay)[:, None] * state
        state = state + beta * outer(key, value - key @ state)
        output = query @ state

    Args:
        query: `[B, S, G, D]`, already normalized and scaled.
        key: `[B, S, G, D]`, already normalized. The state can grow without bound if `beta * |key|²` exceeds 2.
        value: `[B, S, N, V]`. `G` must divide `N`, and head `n` uses the query and the key `n // (N // G)`.
        log_decay: `[B, S, N]` for each head, or `[B, S, N, D]` for each of a key's channels. It is at most 0.
        beta: `[B, S, N]`: how far a token replaces what the state holds for its key.
        lengths: The positive lengths of the `L` sequences that are packed into each row. `None` means one sequence.
        initial_state: `[B, L, N, D, V]`: the state before each sequence, in fp32, or in fp64 for fp64 inputs. `None`
            means zeros.
        return_state: Whether to return the state after each sequence.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        The output `[B, S, N, V]`, and the final states in the form of `initial_state`, or `None`. Both are
        differentiable in all six tensors.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    call = CallContext(query, key)
    inputs = call.delta(query, key, value, log_decay, beta)
    rows, tokens = query.shape[:-3], query.shape[-3]
    lengths = [tokens] if lengths is None else list(lengths)
    for length in lengths:
        require_count("A sequence's length", length, 1)
    if not inputs.value.numel() or not inputs.key.numel():
        raise ValueError(f"The key {list(key.shape)} and the value {list(value.shape)} must not be empty.")
    if sum(lengths) != tokens:
        raise ValueError(f"The lengths add up to {sum(lengths)}, but a row has {tokens} tokens.")
    initial = None if initial_state is None else call.states(initial_state, inputs, len(lengths))
    with dispatch(backend, CallKind.of_delta(inputs), None) as kernels:
        output, final = kernels.delta_rule(inputs, initial, lengths * rows.numel(), bool(return_state))
    return output.view(value.shape), None if final is None else final.unflatten(0, (*rows, len(lengths)))
