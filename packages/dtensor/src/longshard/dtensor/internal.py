"""What the other layers use beyond the public names. It may change in any release."""

from .mesh import own_process_group
from .torch_private import tree_leaves, tree_map, tree_map_only, unflatten_mesh

__all__ = ["own_process_group", "tree_leaves", "tree_map", "tree_map_only", "unflatten_mesh"]
