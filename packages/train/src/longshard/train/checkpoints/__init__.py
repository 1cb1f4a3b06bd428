"""What a run's checkpoints hold. `longshard.storage` writes and reads their files."""
