"""Make the experts of tiny models work in many chunks."""

from longshard.moe.parallel import counts


def limit_chunks(pairs):
    """Set the chunks' size. It lasts for the rest of the process, so call it only on ranks that a test has started."""
    counts.chunk_pairs = lambda *_, **__: pairs
