"""`convert --masks-from-boxes`, with a stand-in for SAM whose masks are known."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile

import d2lite
from d2lite.conversion import masks_from_boxes
from d2lite.data.annotations.opening import open_dataset
from d2lite.structures.rle import decode_rle
from tests.commands import D2LITE, run
from tests.helpers import write_json
from tests.inference.sam import BrightOutliner, discs, iou, save_tiny_sam
from tests.inference.scripted import save

BOX, TRIANGLE = [10, 10, 20, 20], [[40, 5, 55, 5, 40, 20]]
CORNERS = [[10, 10, 30, 10, 30, 30, 10, 30]]
DIAMOND = {"segmentation": [[20, 10, 30, 20, 20, 30, 10, 20]], "rbox": [20, 20, 14, 14, 45]}


def picture(number=0):
    image = discs((40, 60), [[10, 10, 30, 30]])
    image[-1, : number + 1] = 50
    return image


def export(*objects, images=1, suffix="png"):
    """Each image has a disc in BOX, and is labelled with all the `objects`."""
    entries = [
        {"id": n, "file_name": f"{n}.{suffix}", "width": 60, "height": 40} for n in range(images)
    ]
    for number in range(images):
        save(f"export/{number}.{suffix}", picture(number))
    labels = [{"image_id": n, "category_id": 1, **each} for n in range(images) for each in objects]
    labels = [{"id": number, **each} for number, each in enumerate(labels, 1)]
    categories = [{"id": 1, "name": "=disc"}]
    write_json(
        "export/labels.json", {"images": entries, "annotations": labels, "categories": categories}
    )


def written():
    return json.loads(Path("out/annotations/instances_train.json").read_text())


@pytest.fixture
def convert(monkeypatch):
    """Converts in this process, and returns the number of images that SAM looked at."""
    monkeypatch.setattr(masks_from_boxes, "launch", lambda function, workers, args: function(*args))

    def call(fail_at=None, **options):
        outliner = BrightOutliner(fail_at)
        monkeypatch.setattr(masks_from_boxes, "Outliner", lambda source: outliner)
        options = {"masks_from_boxes": True, "overrides": "DATASETS.VAL_FRACTION 0", **options}
        d2lite.convert("export", "out", **options)
        return outliner.views_seen

    return call


def test_only_objects_with_nothing_but_a_box_are_outlined(convert):
    crowd = {"bbox": [0, 0, 60, 40], "iscrowd": 1}
    export({"bbox": BOX}, {"bbox": [40, 5, 15, 15], "segmentation": TRIANGLE}, crowd)
    convert()
    boxed, drawn, crowd = written()["annotations"]
    mask = decode_rle(boxed["segmentation"])
    assert iou(mask, picture()[..., 0] > 127) > 0.97
    assert (boxed["bbox"], boxed["area"], boxed["mask_score"]) == (BOX, mask.sum(), 0.9)
    assert drawn["segmentation"] == TRIANGLE
    assert "mask_score" not in drawn and "mask_score" not in crowd


@pytest.mark.parametrize("polygon", [{"segmentation": CORNERS}, DIAMOND])
def test_a_box_that_was_exported_as_a_polygon_of_its_corners_is_outlined(convert, polygon):
    export({"bbox": BOX, **polygon})
    convert()
    assert written()["annotations"][0]["area"] == pytest.approx(np.pi * 100, rel=0.03)


@pytest.mark.parametrize(
    ("format", "file", "text"),
    [
        ("coco", "annotations/instances_train.json", "Model-labelled masks"),
        ("yolo", "data.yaml", "Model-labelled masks"),
        ("labelme", "train/0.json", "a model's mask"),
    ],
)
def test_each_format_says_that_the_masks_are_a_models_and_reads_back(convert, format, file, text):
    export({"bbox": BOX})
    convert(format=format)
    assert text in Path("out", file).read_text()
    (each,) = open_dataset("out").records[0]["annotations"]
    assert each["area"] == pytest.approx(np.pi * 100, rel=0.05)


@pytest.mark.parametrize("format", ["coco", "labelme"])
def test_a_later_conversion_still_says_which_masks_are_a_models(convert, format):
    export({"bbox": BOX}, {"bbox": [40, 5, 15, 15], "segmentation": TRIANGLE})
    convert(format=format)
    Path("out").rename("outlined")
    d2lite.convert("outlined", "out")
    assert "Model-labelled" in written()["info"]["description"]
    assert [each.get("mask_score") for each in written()["annotations"]] == [0.9, None]
    assert Path("out/mask_scores.csv").exists()


@pytest.mark.parametrize(
    ("format", "lost"), [("labelme", "oriented boxes, left out"), ("dota", "masks, left out")]
)
def test_a_format_with_no_room_for_both_an_oriented_box_and_its_mask(convert, format, lost, log):
    export({"bbox": BOX, **DIAMOND})
    convert(format=format)
    assert lost in log.text


def test_the_least_certain_masks_are_listed_first_until_the_masks_are_gone(convert, log):
    export({"bbox": BOX}, {"bbox": [40, 5, 15, 15]})
    convert()
    rows = list(csv.reader(Path("out/mask_scores.csv").read_text().splitlines()))
    assert rows[1] == ["0", "train", "0", "'=disc", "40", "5", "55", "20"] and rows[2][0] == "0.9"
    assert "0.00  train/0: =disc at x 40, y 5" in log.text
    convert(masks_from_boxes=False)
    assert not Path("out/mask_scores.csv").exists()


def test_a_stopped_job_continues_and_later_ones_outline_only_what_changed(convert):
    export({"bbox": BOX}, images=4)
    with pytest.raises(KeyboardInterrupt):
        convert(fail_at=3)
    assert convert() == 1
    assert convert(format="yolo") == 0
    save("export/2.png", picture(9))
    assert convert() == 1
    assert len(written()["annotations"]) == 4


def test_an_image_of_12_bits_is_stretched_for_sam(convert):
    export({"bbox": BOX}, suffix="tif")
    tifffile.imwrite("export/0.tif", picture()[..., 0].astype(np.uint16) * 4 + 100)
    convert()
    assert written()["annotations"][0]["area"] == pytest.approx(np.pi * 100, rel=0.03)


def test_a_set_with_no_box_to_outline_does_not_claim_a_models_masks(convert, log):
    export({"bbox": [40, 5, 15, 15], "segmentation": TRIANGLE})
    assert convert() == 0 and "no box to outline" in log.text
    assert "Model" not in written()["info"]["description"]


@pytest.mark.long
def test_two_workers_share_the_images():
    export({"bbox": BOX}, images=3)
    flags = "--masks-from-boxes --num-gpus 2 --sam-model", save_tiny_sam()
    output = run(D2LITE, "convert export DATASETS.VAL_FRACTION 0 --output out", *flags)
    assert "A model drew 3 masks" in output
    shares = sorted(Path("out/.d2lite-convert").glob("*.jsonl"))
    assert [len(each.read_text().splitlines()) for each in shares] == [2, 1]
