"""What DefaultTrainer checks before the first step."""

import logging
import tempfile
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..checkpoint.file_format import to_plain
from ..config import CfgNode
from ..data.checks import check_labels
from ..data.configuring import configure_datasets
from ..data.loading import CleanDataset, load_dataset
from ..data.train_loader import TrainLoader
from ..evaluation import validation_loss
from ..evaluation.testing import flatten_results_dict
from ..layers import NaiveSyncBatchNorm
from ..solver.lr_scheduler import StepSchedule
from ..utils import comm
from ..utils.dry_run import dry_run
from ..utils.errors import UserError, suggest
from .agreement import check_same_everywhere
from .hooks import EvalHook, LossEvalHook
from .hooks.scores import ScoreWatcher
from .schedule import changed

if TYPE_CHECKING:
    from .trainer import DefaultTrainer

logger = logging.getLogger(__name__)


def take_device(name: str) -> None:
    """Makes "cuda:1" the current device, which is the one that is seeded and waited for."""
    device = torch.device(name)
    if device.type != "cuda" or device.index is None or not torch.cuda.is_available():
        return
    if comm.get_world_size() > 1 and device.index != torch.cuda.current_device():
        raise UserError(
            f"MODEL.DEVICE is {name}, but each worker has a GPU of its own.\n"
            "Use MODEL.DEVICE cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(device)


def check_datasets(cfg: CfgNode) -> list[CleanDataset]:
    """Reads every set, and checks it against the model and the other ranks. A collective."""
    names = (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)
    configure_datasets(cfg, names)
    datasets, facts = [load_dataset(name) for name in names], {}
    for position, dataset in enumerate(datasets):
        is_train = position < len(cfg.DATASETS.TRAIN)
        check_labels(cfg, dataset, is_train)
        label = f"TRAIN[{position}]" if is_train else f"TEST[{position - len(cfg.DATASETS.TRAIN)}]"
        sizes = dataset.describe_size()
        facts[f"DATASETS.{label}"] = f"{sizes}, checksum {dataset.census.fingerprint}"
    check_same_everywhere("datasets", {"classes": cfg.MODEL.CLASS_NAMES, **facts})
    return datasets


def needs_equal_shares(model: nn.Module) -> bool:
    """SyncBN is a collective in each micro-batch, so every rank must have as many."""
    layers = (
        module
        for module in model.modules()
        if isinstance(module, NaiveSyncBatchNorm | nn.SyncBatchNorm)
    )
    return any(layer.training for layer in layers)


def check_setup(trainer: "DefaultTrainer") -> None:
    loader, workers = trainer.data_loader, comm.get_world_size()
    if (
        isinstance(loader, TrainLoader)
        and len(loader.cut) % workers
        and needs_equal_shares(trainer.model)
    ):
        raise UserError(
            f"SyncBN needs as many micro-batches on each worker, "
            f"but {len(loader.cut)} are shared by {workers}.\n"
            "Change SOLVER.MICRO_BATCH_SIZE or SOLVER.IMS_PER_BATCH, or use GN or FrozenBN."
        )
    if not (isinstance(loader, TrainLoader) and loader.is_planned):
        logger.warning(
            "With a loader or sampler of your own, a resumed run sees the images in another order."
        )
    if trainer.cfg.MODEL.WEIGHTS and not trainer.weights_source:
        logger.warning("The trainer has not loaded MODEL.WEIGHTS. Call trainer.resume_or_load().")
    if not isinstance(trainer.scheduler, StepSchedule):
        logger.warning(
            "With a scheduler of your own, a resumed run restores its state, "
            "and ignores a changed BASE_LR or STEPS."
        )
    to_plain(trainer.state_dict()["hooks"], "the state of hook ")


def rehearse_evaluation(trainer: "DefaultTrainer", test: Any) -> None:
    """Runs each evaluation on one batch, and checks that the metrics to be watched come of it."""
    hooks, metrics = trainer._hooks, set()
    evaluates = any(isinstance(hook, EvalHook) for hook in hooks)
    with tempfile.TemporaryDirectory() as scratch, dry_run():
        if evaluates and trainer.cfg.DATASETS.TEST:
            cfg = changed(trainer.cfg, {"OUTPUT_DIR": scratch, "DATALOADER.NUM_WORKERS": 0})
            metrics |= set(flatten_results_dict(test(cfg, trainer.model)))
        for hook in hooks:
            if isinstance(hook, LossEvalHook):
                metrics |= set(hook.as_metrics(validation_loss(hook.model, hook.loader)))
    # A hook or a `test` of the user's may put any metric, so then only a near miss is refused.
    may_be_theirs = any(hook.is_users for hook in hooks) or trainer.test != test
    for watcher in (hook for hook in hooks if isinstance(hook, ScoreWatcher)):
        is_training_metric = watcher.metric.startswith(("total_loss", "loss_"))
        hint = suggest(watcher.metric, metrics)
        is_near_miss = watcher.metric.casefold() in map(str.casefold, metrics)
        if (
            watcher.metric not in metrics
            and not is_training_metric
            and (is_near_miss or not may_be_theirs)
        ):
            raise UserError(
                f"{type(watcher).__name__} watches {watcher.metric!r}, which no evaluation gives. "
                f"{hint or 'Set DATASETS.TEST.'}\n"
                "Set TEST.METRIC. For validation_loss, also set TEST.LOSS_PERIOD."
            )
