#!/usr/bin/env python
"""Measures `d2lite select` against random choice, by hiding the labels of real sets.

    python tools/measure_selection.py $D2LITE_TEST_DATA --seeds 5

For each seed, a first box detector learns from a few random photos. Each strategy then adds as
many again from the rest, with their true labels, and the first model is fine-tuned on both.
Both second models are scored on the validation images, and on those with the photos that neither
strategy added. A run that has ended is not repeated.
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

from scipy import stats
from tabulate import tabulate

import d2lite

STRATEGIES = ("random", "select")
FIRST_STEPS, SECOND_STEPS = 200, 150
CHEAP = {
    "MODEL.MASK_ON": False,
    "INPUT.SCALE_JITTER.WINDOW": 192,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.CHECKPOINT_PERIOD": 1000,
    "DATALOADER.NUM_WORKERS": 0,
    "TEST.EVAL_PERIOD": 0,
    "TEST.LOSS_PERIOD": 0,
    "TEST.SAVE_BEST": False,
}

Image = dict[str, Any]  # as COCO lists it, with its "objects"


class RealSet(NamedTuple):
    """Where a set's train.json and val.json and its photos are, and how it is used."""

    labels: str
    photos: str
    count: int  # photos in each round
    pool: int  # the most to choose from
    side: int  # the short side of the model's input


SETS = {
    "nuclei": RealSet("nuclei", "nuclei", count=8, pool=67, side=320),
    "balloon": RealSet("balloon", "balloon", count=8, pool=53, side=320),
    "thermal": RealSet("thermal_coco", "thermal", count=15, pool=100, side=512),
}


def read_split(data: Path, real: RealSet, split: str) -> tuple[list[Image], list[Any]]:
    """Returns the images and the categories, without the regions that are marked DontCare."""
    content = json.loads((data / real.labels / f"{split}.json").read_text())
    categories = [each for each in content["categories"] if each["name"] != "DontCare"]
    images = {each["id"]: each | {"objects": []} for each in content["images"]}
    for each in content["annotations"]:
        if any(each["category_id"] == category["id"] for category in categories):
            images[each["image_id"]]["objects"].append(each)
    for image in images.values():
        image["file_name"] = str(data.absolute() / real.photos / split / image["file_name"])
    return list(images.values()), categories


def write_split(path: Path, images: list[Image], categories: list[Any]) -> Path:
    """Writes a COCO file, and returns its path."""
    content = {
        "images": [{k: v for k, v in each.items() if k != "objects"} for each in images],
        "annotations": [each for image in images for each in image["objects"]],
        "categories": categories,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def trial(data: Path, real: RealSet, seed: int, strategy: str, folder: Path) -> dict[str, float]:
    """Returns the second model's box AP, and the number of objects that were added for it."""
    if (done := folder / f"{strategy}.json").exists():
        return json.loads(done.read_text())
    started = time.process_time()
    images, categories = read_split(data, real, "train")
    random.Random(seed).shuffle(images)
    labelled, pool = images[: real.count], images[real.count :][: real.pool]
    export = write_split(folder / "first.labels.json", labelled, categories)
    first = folder / "first" / "model_final.pth"
    if not first.exists():
        settings = {"SOLVER.MAX_ITER": FIRST_STEPS, "INPUT.MIN_SIZE_TEST": real.side, "SEED": seed}
        unscored = {"DATASETS.TRAIN": [str(export)], "DATASETS.TEST": []}
        d2lite.train(export, output=first.parent, overrides=CHEAP | settings | unscored)

    added = pool[: real.count]
    if strategy == "select":
        by_path = {each["file_name"]: each for each in pool}
        picks = d2lite.select(
            first, list(by_path), data=export, count=real.count, output=folder / "picks", bf16=True
        )
        added = [by_path[each.path] for each in picks]
    both = folder / f"{strategy}_labels"
    write_split(both / "train.json", labelled + added, categories)
    write_split(both / "val.json", *read_split(data, real, "val"))
    run = d2lite.train(
        both,
        output=folder / strategy,
        config_file=first.with_name("config.yaml"),
        overrides={"MODEL.WEIGHTS": str(first), "SOLVER.MAX_ITER": SECOND_STEPS},
    )
    result = {"AP": run.scores["bbox"]["AP"], "objects": sum(len(i["objects"]) for i in added)}
    done.write_text(json.dumps(result))
    print(f"TRIAL {folder.name} {strategy}: {result}, {time.process_time() - started:.0f} CPU s")
    return result


def scores_on_unseen(data: Path, real: RealSet, folder: Path) -> dict[str, float]:
    """Returns each second model's box AP on all the images that neither was trained on."""
    if (done := folder / "unseen.json").exists():
        return json.loads(done.read_text())
    labels = (json.loads((folder / f"{each}_labels/train.json").read_text()) for each in STRATEGIES)
    seen = {image["file_name"] for each in labels for image in each["images"]}
    (train, categories), (val, _) = (read_split(data, real, each) for each in ("train", "val"))
    unseen = [each for each in train if each["file_name"] not in seen]
    sources = [
        write_split(folder / "unseen" / f"{name}_val.json", images, categories)
        for name, images in (("given", val), ("rest", unseen))
    ]
    models = (folder / each / "model_final.pth" for each in STRATEGIES)
    report = d2lite.evaluate(*models, data=sources, output=folder / "comparison")
    scores = {s: each["scores"]["bbox"]["value"] for s, each in zip(STRATEGIES, report["models"])}
    done.write_text(json.dumps(scores))
    return scores


def table_row(name: str, results: dict[str, list[dict[str, float]]], key: str) -> list[str]:
    """Each strategy's mean of `key`, and the 95% interval of the paired difference."""
    scores = {strategy: [each[key] for each in own] for strategy, own in results.items()}
    cells = [f"{statistics.mean(own):.1f}" for own in scores.values()]
    wins = sum(ours > other for ours, other in zip(scores["select"], scores["random"]))
    low, high = stats.ttest_rel(scores["select"], scores["random"]).confidence_interval()
    objects = (statistics.mean(each["objects"] for each in own) for own in results.values())
    gain = f"{(low + high) / 2:+.1f} ({low:+.1f} to {high:+.1f})"
    return [name, key, *cells, gain, str(wins), " and ".join(f"{each:.0f}" for each in objects)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of the real sets")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--output", type=Path, default="output/selection")
    args = parser.parse_args()

    results: dict[str, Any] = {name: {each: [] for each in STRATEGIES} for name in args.sets}
    for seed in range(1, args.seeds + 1):
        for name, by_strategy in results.items():
            folder = args.output / f"{name}-{seed}"
            trials = {each: trial(args.data, SETS[name], seed, each, folder) for each in STRATEGIES}
            for strategy, score in scores_on_unseen(args.data, SETS[name], folder).items():
                by_strategy[strategy].append(trials[strategy] | {"AP on unseen": score})
    rows = [table_row(*each, key) for each in results.items() for key in ("AP", "AP on unseen")]
    headers = ["", "", "Random", "Select", "Gain", "Wins", "Objects added"]
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    main()
