"""Building blocks of models."""

from torch.nn import BatchNorm2d, ConvTranspose2d, Linear
from torch.nn.functional import interpolate

from ..utils.compat import also_importable_from
from .conv import CNNBlockBase, Conv2d
from .norm import FrozenBatchNorm2d, NaiveSyncBatchNorm, get_norm
from .ops import batched_nms, cat, cross_entropy, nms, nonzero_tuple, paste_masks_in_image
from .roi_align import ROIAlign, roi_align
from .running_average import RunningAverage
from .shape_spec import ShapeSpec

__all__ = [
    "BatchNorm2d",
    "CNNBlockBase",
    "Conv2d",
    "ConvTranspose2d",
    "FrozenBatchNorm2d",
    "Linear",
    "NaiveSyncBatchNorm",
    "ROIAlign",
    "RunningAverage",
    "ShapeSpec",
    "batched_nms",
    "cat",
    "cross_entropy",
    "get_norm",
    "interpolate",
    "nms",
    "nonzero_tuple",
    "paste_masks_in_image",
    "roi_align",
]

also_importable_from(__name__, "batch_norm", "blocks", "mask_ops", "nms", "wrappers")
