"""The tables of the DSA styles: which tensors each takes, and where it looks for them by default."""

from collections.abc import Mapping
from typing import NamedTuple

from longshard.context_parallel import Role


class ArgumentSpec(NamedTuple):
    """The position and the keyword under which a style looks for a role's tensor."""

    position: int | None
    keyword: str | None = None


INDEXER = {"query": ArgumentSpec(0), "key": ArgumentSpec(1), "weights": ArgumentSpec(2)}
ATTENTION = {
    "query": ArgumentSpec(0),
    "key": ArgumentSpec(1),
    "value": ArgumentSpec(2),
    "topk": ArgumentSpec(3),
    "query_rope": ArgumentSpec(4, "query_rope"),
    "key_rope": ArgumentSpec(5, "key_rope"),
}
_LOSS_POSITIONS = {
    # role: (sparse, dense)
    "query": (0, 0),
    "key": (1, 1),
    "query_indexer": (2, 2),
    "key_indexer": (3, 3),
    "weights": (4, 4),
    "topk": (5, None),
    "softmax_max": (6, 5),
    "softmax_sum": (7, 6),
    "softmax_max_indexer": (None, 7),
    "softmax_sum_indexer": (None, 8),
    "query_rope": (8, 10),
    "key_rope": (9, 11),
}
LOSSES = {
    variant: {name: ArgumentSpec(positions[column]) for name, positions in _LOSS_POSITIONS.items()}
    for column, variant in enumerate(("sparse", "dense"))
}

_KEY_SIDE = ("key", "value", "key_rope", "key_indexer")
_REQUIRED = ("query", "key", "value", "key_indexer")


def make_role(name: str, spec: ArgumentSpec, table: Mapping[str, ArgumentSpec], seq_dim: int) -> Role:
    """Build the role `name` of `table`, with the position and keyword that the user chose in `spec`."""
    # The loss's index query has heads of its own, which say nothing about the attention query's.
    index_side = "indexer" in name or (name == "weights" and "query_indexer" in table)
    head_dims: tuple[int, ...] = () if index_side or name == "topk" else (seq_dim + 1,)
    if name.startswith("softmax"):
        head_dims, seq_dim = head_dims and (seq_dim, seq_dim + 2), seq_dim + 1
    configured = any(chosen not in (None, default) for chosen, default in zip(spec, table[name], strict=True))
    required = name in _REQUIRED or configured
    return Role(name, *spec, seq_dim, head_dims, key_side=name in _KEY_SIDE, required=required, positive="sum" in name)
