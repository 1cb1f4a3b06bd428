"""`longshard plan`: project a step's memory, traffic and time from a model's config."""
