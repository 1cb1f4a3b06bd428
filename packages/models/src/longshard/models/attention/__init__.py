"""The steps of each form of attention, and the indexer that `convert` adds."""
