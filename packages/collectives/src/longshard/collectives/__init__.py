"""Differentiable collectives that overlap with compute, in forward and in backward."""

from .gather import start_gather
from .pending import Pending

__all__ = ["Pending", "start_gather"]
