"""One call of a styled module: its arguments, how its tensors are distributed, and what the module sees of them."""
