"""Running a model over a dataset, and scoring it."""

from ..utils.compat import refusing
from .coco_evaluation import COCOEvaluator
from .evaluator import DatasetEvaluator, DatasetEvaluators, inference_context, inference_on_dataset
from .testing import print_csv_format, verify_results
from .validation_loss import validation_loss

__all__ = [
    "COCOEvaluator",
    "DatasetEvaluator",
    "DatasetEvaluators",
    "inference_context",
    "inference_on_dataset",
    "print_csv_format",
    "validation_loss",
    "verify_results",
]

__getattr__ = refusing(
    __name__,
    "CityscapesInstanceEvaluator",
    "CityscapesSemSegEvaluator",
    "COCOPanopticEvaluator",
    "LVISEvaluator",
    "PascalVOCDetectionEvaluator",
    "RotatedCOCOEvaluator",
    "SemSegEvaluator",
)
