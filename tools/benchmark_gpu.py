#!/usr/bin/env python
"""Times a Mask R-CNN R50-FPN training step at full size, beside torchvision's, in fp32 and bf16.

Both start from random weights, on the same two images, with 1,000 proposals and 512 samples each.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from side_by_side import plausible_weights
from tabulate import tabulate
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from d2lite import model_zoo
from d2lite.modeling import build_model
from d2lite.structures import BitMasks, Boxes, Instances, PolygonMasks

Step = tuple[torch.nn.Module, Callable[[], dict[str, torch.Tensor]]]


def make_batch(short_side: int) -> list[dict[str, Any]]:
    size, batch = (short_side, short_side * 4 // 3), []
    for _ in range(2):
        corners = (torch.rand(7, 4) * 0.4 + torch.tensor([0, 0, 0.45, 0.45])) * short_side
        triangles = [[[x0, y0, x1, y0, x1, y1]] for x0, y0, x1, y1 in corners.tolist()]
        truth = Instances(size, gt_boxes=Boxes(corners), gt_classes=torch.randint(80, (7,)))
        truth.gt_masks = PolygonMasks(triangles)
        batch.append(
            {"image": torch.randint(256, (3, *size), dtype=torch.uint8), "instances": truth}
        )
    return batch


def ours(batch: list[dict[str, Any]], device: str) -> Step:
    cfg = model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml")
    cfg.MODEL.DEVICE, cfg.MODEL.RESNETS.STRIDE_IN_1X1 = device, False
    model = build_model(cfg)
    plausible_weights(model)
    return model, lambda: model(batch)


def torchvisions(batch: list[dict[str, Any]], device: str) -> Step:
    size = batch[0]["image"].shape[1:]
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    for name, buffer in backbone.named_buffers():
        if name.endswith("bn3.weight"):
            buffer.fill_(0.2)  # keeps activations in range
    model = MaskRCNN(backbone, 81, min_size=size[0], rpn_post_nms_top_n_train=1000).to(device)
    targets = [
        {
            "boxes": truth.gt_boxes.tensor.to(device),
            "labels": truth.gt_classes.to(device) + 1,
            "masks": BitMasks.from_polygon_masks(truth.gt_masks, *size).tensor.byte().to(device),
        }
        for truth in (each["instances"] for each in batch)
    ]
    return model, lambda: model([each["image"].to(device) / 255 for each in batch], targets)


def milliseconds(step: Step, device: str, is_bf16: bool, repeats: int) -> float:
    model, forward = step
    optimizer, seconds = torch.optim.SGD(model.parameters(), 0, momentum=0.9), []
    for _ in range(2 * repeats):  # the first half warms up
        started = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=is_bf16):
            losses = forward()
        sum(losses.values()).backward()
        optimizer.step()
        getattr(torch, device).synchronize()
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds[repeats:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--short-side", type=int, default=800)
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    torch.manual_seed(0)
    batch, rows = make_batch(args.short_side), []
    for precision in ("fp32", "bf16"):
        theirs, own = (
            milliseconds(build(batch, args.device), args.device, precision == "bf16", args.repeats)
            for build in (torchvisions, ours)
        )
        rows.append((precision, theirs, own, theirs / own))
    print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU")
    print(tabulate(rows, ["", "torchvision ms", "d2lite ms", "ratio"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
