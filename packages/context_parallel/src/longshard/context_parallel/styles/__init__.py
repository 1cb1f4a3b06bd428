"""The hooks behind every style, and the styles for dense attention."""
