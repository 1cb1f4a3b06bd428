"""The styles, which make a user's own DSA modules context-parallel, and the operators on DTensors."""
