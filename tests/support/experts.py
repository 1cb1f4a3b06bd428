"""Make the experts of tiny models work in many chunks."""

from longshard.collectives import expert_counts


def limit_chunks(pairs):
    """For the rest of this process, so only on ranks that a test has started."""
    expert_counts.chunk_pairs = lambda *_, **__: pairs
