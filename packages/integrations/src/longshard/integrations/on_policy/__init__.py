"""TRL's trainers that learn from the model's own answers."""

from .distillation import DistillationTrainer
from .reinforcement import GRPOTrainer, RLOOTrainer

__all__ = ["DistillationTrainer", "GRPOTrainer", "RLOOTrainer"]
