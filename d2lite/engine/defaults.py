"""The default trainer and its companions, at Detectron2's import path."""

from .arguments import default_argument_parser
from .data_parallel import create_ddp_model
from .predictor import DefaultPredictor
from .setup import default_setup, default_writers
from .trainer import DefaultTrainer

__all__ = [
    "DefaultPredictor",
    "DefaultTrainer",
    "create_ddp_model",
    "default_argument_parser",
    "default_setup",
    "default_writers",
]
