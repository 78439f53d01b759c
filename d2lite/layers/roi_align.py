"""RoIAlign.

It is linear, and separable into rows and columns. On the CPU each region is therefore two small
matrix products, which is several times faster than torchvision's kernel, above all in backward.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..utils import vision_ops


def roi_align(
    input: torch.Tensor,
    boxes: Any,
    output_size: int | tuple[int, int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> torch.Tensor:
    """torchvision.ops.roi_align: from (N, C, H, W) and (R, 5) rows of image, x0, y0, x1, y1."""
    if not input.is_cpu or not isinstance(boxes, torch.Tensor):
        options = (output_size, spatial_scale, sampling_ratio, aligned)
        return vision_ops.roi_align(input, boxes, *options)
    bins_y, bins_x = (output_size, output_size) if isinstance(output_size, int) else output_size
    x0, y0, x1, y1 = (boxes.detach()[:, 1:] * spatial_scale - 0.5 * aligned).unbind(1)
    shortest = 0.0 if aligned else 1.0
    rows = _axis_weights(y0, (y1 - y0).clamp(min=shortest), bins_y, input.shape[2], sampling_ratio)
    cols = _axis_weights(x0, (x1 - x0).clamp(min=shortest), bins_x, input.shape[3], sampling_ratio)
    with torch.autocast("cpu", enabled=False):
        pixels = input.to(rows.dtype).permute(0, 2, 3, 1).contiguous()
        pooled = _SeparablePool.apply(pixels, boxes[:, 0].long(), rows, cols)
    return pooled.permute(0, 3, 1, 2).to(input.dtype)


def _axis_weights(
    starts: torch.Tensor, lengths: torch.Tensor, bins: int, cells: int, sampling_ratio: int
) -> torch.Tensor:
    """(R, bins, cells): how much each cell along one axis adds to each bin."""
    bin_size = (lengths / bins)[:, None, None]
    samples = torch.full_like(bin_size, sampling_ratio) if sampling_ratio > 0 else bin_size.ceil()
    sample = torch.arange(int(samples.max()) if len(samples) else 0)
    per_bin = samples.clamp(min=1)
    at = starts[:, None, None] + torch.arange(bins)[:, None] * bin_size
    at = at + (sample + 0.5) * bin_size / per_bin
    share = ((sample < samples) & (at >= -1) & (at <= cells)) / per_bin
    at = at.clamp(0, cells - 1)
    below = at.long()
    weights = starts.new_zeros(len(starts), bins, cells)
    weights.scatter_add_(2, below, share * (1 - (at - below)))
    return weights.scatter_add_(2, (below + 1).clamp(max=cells - 1), share * (at - below))


def _spans(weights: torch.Tensor) -> Iterator[slice]:
    """For each region, the cells that have any weight."""
    used = (weights.sum(1) > 0).byte()
    first, stop = used.argmax(1), used.shape[1] - used.flip(1).argmax(1)
    return map(slice, first.tolist(), (stop * used.amax(1)).clamp(min=1).tolist())


class _SeparablePool(torch.autograd.Function):
    """From (N, H, W, C) to (R, bins_y, bins_x, C)."""

    @staticmethod
    def forward(
        ctx: Any, pixels: torch.Tensor, images: torch.Tensor, rows: torch.Tensor, cols: torch.Tensor
    ) -> torch.Tensor:
        ctx.shape = pixels.shape
        ctx.regions = [
            ((image, ys, xs), row_weights[:, ys], col_weights[:, xs])
            for image, ys, xs, row_weights, col_weights in zip(
                images.tolist(), _spans(rows), _spans(cols), rows, cols
            )
        ]
        bins_y, channels = rows.shape[1], pixels.shape[3]
        pooled = pixels.new_empty(len(rows), bins_y, cols.shape[1], channels)
        for out, (window, row_weights, col_weights) in zip(pooled, ctx.regions):
            strips = (row_weights @ pixels[window].flatten(1)).view(bins_y, -1, channels)
            torch.bmm(col_weights.expand(bins_y, -1, -1), strips, out=out)
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        to_pixels = gradient.new_zeros(ctx.shape)
        for of_region, (window, row_weights, col_weights) in zip(
            gradient.contiguous(), ctx.regions
        ):
            strips = torch.bmm(col_weights.T.expand(len(of_region), -1, -1), of_region)
            to_pixels[window].flatten(1).addmm_(row_weights.T, strips.flatten(1))
        return to_pixels, None, None, None


class ROIAlign(nn.Module):
    """`roi_align` as a layer. `aligned` puts pixel centres at half-integers."""

    def __init__(
        self, output_size: Any, spatial_scale: float, sampling_ratio: int, aligned: bool = True
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: torch.Tensor, rois: torch.Tensor) -> torch.Tensor:
        rois = rois.to(torch.promote_types(input.dtype, torch.float32))
        options = (self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        return roi_align(input, rois, *options)
