#!/usr/bin/env python
"""Measures `convert --masks-from-boxes` on real sets, by hiding their masks.

    python tools/measure_masks_from_boxes.py $D2LITE_TEST_DATA
    python tools/measure_masks_from_boxes.py $D2LITE_TEST_DATA --train 1 2 --steps 600

The first compares the masks with the true ones, on the validation images. The second trains on
balloon with each kind of mask, and scores both models on the true masks. Nothing is done twice.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask as coco_mask
from tabulate import tabulate

import d2lite
from d2lite.structures.rle import polygons_to_rle

SETS = {
    "balloon": ("balloon/{}.json", "balloon/{}"),
    "coco50": ("coco50/annotations/instances_{}2017.json", "coco50/{}2017"),
    "nuclei": ("nuclei/{}.json", "nuclei/{}"),
}
QUICK = {"DATALOADER.NUM_WORKERS": 0, "TEST.EVAL_PERIOD": 0, "TEST.LOSS_PERIOD": 0}

Coco = dict[str, Any]


def true_labels(data: Path, name: str, split: str, step: int = 1) -> Coco:
    """Returns every `step`th image of a split, with absolute paths and without crowds."""
    labels, photos = (data.absolute() / each.format(split) for each in SETS[name])
    content = json.loads(labels.read_text())
    content["images"] = sorted(content["images"], key=lambda image: image["file_name"])[::step]
    for image in content["images"]:
        image["file_name"] = str(photos / image["file_name"])
    ids = {image["id"] for image in content["images"]}
    objects = (each for each in content["annotations"] if each["image_id"] in ids)
    content["annotations"] = [each for each in objects if not each.get("iscrowd")]
    return content


def write(path: Path, content: Coco) -> Path:
    """Writes a COCO file, and returns its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def outlined(truth: Coco, folder: Path) -> Coco:
    """Returns the same labels, with the masks that d2lite makes from their boxes."""
    boxes = [
        {key: each[key] for key in ("id", "image_id", "category_id", "bbox")}
        for each in truth["annotations"]
    ]
    source = write(folder / "boxes" / "labels.json", truth | {"annotations": boxes})
    whole = {"DATASETS.VAL_FRACTION": 0}
    d2lite.convert(source, folder / "masks", masks_from_boxes=True, overrides=whole)
    made = json.loads((folder / "masks/annotations/instances_train.json").read_text())
    by_place = dict(zip(places(made), made["annotations"]))
    masks = (by_place[place]["segmentation"] for place in places(truth))
    return truth | {"annotations": [box | {"segmentation": m} for box, m in zip(boxes, masks)]}


def places(content: Coco) -> list[tuple[Any, ...]]:
    """Each object's image and box, which a conversion keeps."""
    stems = {image["id"]: Path(image["file_name"]).stem for image in content["images"]}
    return [(stems[each["image_id"]], *each["bbox"]) for each in content["annotations"]]


def mean_ious(truth: Coco, made: Coco) -> np.ndarray:
    """The mean IoU with the true masks of the filled boxes, and of the masks that were made."""
    sizes, ious = {each["id"]: (each["height"], each["width"]) for each in truth["images"]}, []
    for true, own in zip(truth["annotations"], made["annotations"]):
        size, mask = sizes[true["image_id"]], true["segmentation"]
        mask = mask if isinstance(mask, dict) else polygons_to_rle(mask, *size)
        (box,) = coco_mask.frPyObjects(np.array([true["bbox"]], float), *size)
        ious.append(coco_mask.iou([box, own["segmentation"]], [mask], [0])[:, 0])
    return np.mean(ious, axis=0)


def compare_masks(data: Path, names: list[str], step: int, output: Path) -> None:
    """Prints each set's IoU."""
    rows = []
    for name in names:
        truth, started = true_labels(data, name, "val", step), time.process_time()
        made = outlined(truth, output / f"{name}_val")
        images, seconds = len(truth["images"]), time.process_time() - started
        counts = images, len(truth["annotations"])
        rows.append([name, *counts, *mean_ious(truth, made), seconds / images])
    headers = ["", "Images", "Objects", "Filled box", "SAM", "CPU s an image"]
    print(tabulate(rows, headers, "github", floatfmt=".3f"))


def compare_training(data: Path, seeds: list[int], steps: int | None, output: Path) -> None:
    """Prints the mask AP of the default recipe on balloon, with each kind of mask."""
    truth = true_labels(data, "balloon", "train")
    kinds = {"true": truth, "from_boxes": outlined(truth, output / "balloon_train")}
    print("IoU of the training masks, as boxes and outlined:", mean_ious(*kinds.values()))
    length = {"SOLVER.MAX_ITER": steps} if steps else {}
    for seed in seeds:
        for kind, labels in kinds.items():
            write(output / kind / "train.json", labels)
            write(output / kind / "val.json", true_labels(data, "balloon", "val"))
            run = d2lite.train(
                output / kind,
                output=output / f"{kind}-{seed}",
                overrides={**QUICK, **length, "SEED": seed},
                resume=True,
            )
            print(f"Mask AP with seed {seed}, {kind}: {run.scores['segm']['AP']:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of the real sets")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--every", type=int, default=1, help="2 takes every second image")
    parser.add_argument("--train", nargs="+", type=int, metavar="SEED")
    parser.add_argument("--steps", type=int, help="in place of the recipe's")
    parser.add_argument("--output", type=Path, default="output/masks_from_boxes")
    args = parser.parse_args()
    if args.train:
        compare_training(args.data, args.train, args.steps, args.output)
    else:
        compare_masks(args.data, args.sets, args.every, args.output)


if __name__ == "__main__":
    main()
