"""Mixtures of experts: splitting them over ranks, their load, and the routers' loss."""
