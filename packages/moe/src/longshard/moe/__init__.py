"""Mixtures of experts: splitting them over ranks, their load, and the routers' loss."""

from .block import MoE
from .load import LoadCounter, balance_routers
from .matmuls import experts_forward
from .parallel.counts import chunk_pairs
from .parallel.splitting import ExpertParallel
from .router_loss import RouterLoss

__all__ = ["ExpertParallel", "LoadCounter", "MoE", "RouterLoss", "balance_routers", "chunk_pairs", "experts_forward"]
