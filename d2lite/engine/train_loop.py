"""The plain trainers, at Detectron2's import path."""

from .hooks import HookBase
from .loop import TrainerBase
from .simple_trainer import AMPTrainer, SimpleTrainer

__all__ = ["AMPTrainer", "HookBase", "SimpleTrainer", "TrainerBase"]
