"""The `longshard` command."""

from .command import app

__all__ = ["app"]
