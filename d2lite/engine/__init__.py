"""Launching, training and predicting."""

from ..distributed.launch import DEFAULT_TIMEOUT, launch
from ..utils.compat import also_importable_from
from . import hooks
from .arguments import default_argument_parser
from .data_parallel import create_ddp_model
from .hooks import (
    BestCheckpointer,
    CallbackHook,
    EarlyStopping,
    EMAHook,
    EvalHook,
    HookBase,
    IterationTimer,
    LossEvalHook,
    LRScheduler,
    PeriodicCheckpointer,
    PeriodicWriter,
)
from .loop import TrainerBase
from .predictor import DefaultPredictor
from .recipe import config_from_args
from .setup import default_setup, default_writers
from .simple_trainer import AMPTrainer, SimpleTrainer
from .trainer import DefaultTrainer

__all__ = [
    "DEFAULT_TIMEOUT",
    "AMPTrainer",
    "BestCheckpointer",
    "CallbackHook",
    "DefaultPredictor",
    "DefaultTrainer",
    "EMAHook",
    "EarlyStopping",
    "EvalHook",
    "HookBase",
    "IterationTimer",
    "LRScheduler",
    "LossEvalHook",
    "PeriodicCheckpointer",
    "PeriodicWriter",
    "SimpleTrainer",
    "TrainerBase",
    "config_from_args",
    "create_ddp_model",
    "default_argument_parser",
    "default_setup",
    "default_writers",
    "hooks",
    "launch",
]

also_importable_from(__name__, "launch")
