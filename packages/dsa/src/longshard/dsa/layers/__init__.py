"""The executor, which runs a decoder layer in whole or in chunks. It knows nothing of attention."""
