"""`d2lite convert` writes what training would see, and says what a format cannot hold."""

import json
import shutil
from pathlib import Path

import numpy as np
import pycocotools.mask as coco_mask
import pytest
from PIL import Image
from pycocotools.coco import COCO

import d2lite
from d2lite.cli.convert import main
from d2lite.conversion.naming import unique_stems
from d2lite.data.annotations.opening import open_splits
from d2lite.data.detection_utils import corners_of
from d2lite.data.images import image_size
from d2lite.structures.rle import encode_rle, polygons_to_rle
from tests.data.exports import BOX, coco, files, load, objects, photos, put, yolo
from tests.helpers import refused

FORMATS = ["coco", "yolo", "labelme"]
SQUARE = [20, 15, 60, 15, 60, 45, 20, 45]


def contents(dataset):
    """The classes and the boxes in each image, by its digest."""
    return {
        digest: sorted(
            (dataset.classes[each["category_id"]], [round(v, 2) for v in corners_of(each)])
            for each in record["annotations"]
        )
        for digest, record in zip(dataset.digests, dataset.records)
    }


def one_image(*annotations, **category):
    photos("set/a.png")
    content = json.loads(coco("set/labels.json", ["a.png"], category).read_text())
    box = {"image_id": 0, "category_id": 1, "bbox": [20, 15, 40, 30]}
    content["annotations"] = [box | {"id": n} | each for n, each in enumerate(annotations)]
    return put("set/labels.json", content)


def widgets(folder, stems):
    yolo(f"{folder}/images", f"{folder}/labels", stems)
    put(f"{folder}/data.yaml", "train: images\nnames: [widget]")


@pytest.mark.parametrize("format", FORMATS)
def test_the_written_set_is_the_source_with_its_splits(shapes, format):
    done, before = d2lite.convert(shapes, "out", format=format), open_splits(shapes)
    assert done.images == {"train": 14, "val": 5}
    for split, dataset in open_splits("out").items():
        assert sorted(dataset.classes) == sorted(before[split].classes)
        assert contents(dataset).keys() == contents(before[split]).keys()
        for digest, found in contents(dataset).items():
            names, boxes = zip(*found) if found else ((), ())
            assert list(names) == [name for name, _ in contents(before[split])[digest]]
            assert np.allclose(boxes, [box for _, box in contents(before[split])[digest]], atol=1)
        assert dataset.stats.with_mask == before[split].stats.with_mask


def test_the_command_merges_maps_and_keeps_the_held_out_share(log):
    widgets("first", "abcdefghij")
    photos("second/x.png", "second/y.png")
    shutil.copy("first/images/a.jpg", "second/again.jpg")
    coco("second/labels.json", ["x.png", "y.png", "again.jpg"], {"name": "gadget"})
    main(["first", "second", "--classes", "part=widget+gadget", "--output", "out", "--format=coco"])
    before = open_splits(["first", "second"])
    for split, dataset in open_splits("out").items():
        assert contents(dataset) == {key: [("part", BOX)] for key in before[split].digests}
        oracle = COCO(f"out/annotations/instances_{split}.json")
        assert len(oracle.anns) == len(oracle.imgs) == len(dataset.records)
    assert len(files("out@train") + files("out@val")) == 12 and "Wrote out: train" in log.text


def test_coco_keeps_partial_labels_and_the_others_say_that_they_do_not():
    widgets("first", "abcde")
    photos("second/x.png", "third/y.png")
    coco("second/labels.json", ["x.png"], {"name": "gadget"})
    coco("third/labels.json", ["y.png"], {"name": "DontCare"})
    sources, whole = ["first", "second", "third"], {"DATASETS.VAL_FRACTION": 0}

    def lost(format):
        options = {"format": format, "ignore_classes": "DontCare", "overrides": whole}
        return d2lite.convert(sources, format, **options).lost

    assert sorted(lost("coco").values()) == [1, 7]
    a, *_, x, y = load("coco").records
    assert (a["unlabelled_classes"], x["unlabelled_classes"]) == ([1], [0])
    assert [corners_of(each) for each in y["ignored_regions"]] == [BOX]
    assert lost("yolo") == {
        "images that say nothing about a class, which is now background": 6,
        "images with no label that fits, left out as no background": 1,
    }
    assert list(lost("labelme").values()) == [7]
    again = load("labelme")
    assert [corners_of(each) for each in again.records[-1]["ignored_regions"]] == [BOX]
    assert again.classes == ("widget", "gadget")


def test_a_damaged_region_to_ignore_is_refused():
    content = json.loads(one_image({}).read_text())
    damaged = {"bbox": [1, 1, 9, 9], "segmentation": {"size": [60, 80], "counts": [5, 5]}}
    content["images"][0]["ignored_regions"] = [damaged]
    with refused("RLE mask is damaged"):
        load(put("set/labels.json", content))


@pytest.mark.parametrize(
    ("format", "losses", "count"),
    [
        ("coco", [], 5),
        ("yolo", ["boxes with no mask", "crowds", "masks in several parts", "painted masks"], 4),
        ("labelme", ["crowds", "painted masks"], 4),
    ],
)
def test_each_kind_of_mask_survives_or_is_named(format, losses, count, log):
    ring = np.zeros((60, 80), bool)
    ring[15:45, 20:60] = True
    ring[25:35, 30:50] = False
    parts = [[20, 15, 30, 15, 30, 45, 20, 45], [50, 15, 60, 15, 60, 45, 50, 45]]
    masks = [[SQUARE], parts, encode_rle(ring)]
    source = one_image(
        *({"segmentation": m} for m in masks), {"bbox": [1, 1, 9, 9]}, {"iscrowd": 1}
    )
    done = d2lite.convert(source, "out", format=format)
    assert done.images == {"train": 1}
    assert len(done.lost) == len(losses) and all(map(str.startswith, sorted(done.lost), losses))
    assert ("cannot hold" in log.text) == bool(losses)
    written = load("out").records[0]["annotations"]
    assert len(written) == count
    for before, after in zip(masks, (each["segmentation"] for each in written)):
        pair = [m if isinstance(m, dict) else polygons_to_rle(m, 60, 80) for m in (before, after)]
        assert coco_mask.iou(pair[:1], pair[1:], [0]).item() >= 0.99


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_poses_keep_their_visibility_and_their_pairs(format):
    points = {"keypoints": [30, 20, 2, 40, 20, 1, 0, 0, 0], "segmentation": [SQUARE]}
    source = one_image(points, {"bbox": [1, 1, 9, 9]}, keypoints=["left_eye", "right_eye", "nose"])
    assert len(d2lite.convert(source, "out", format=format).lost) == (format == "yolo")
    dataset = load("out")
    written = np.reshape(dataset.records[0]["annotations"][0]["keypoints"], (3, 3))
    assert np.allclose(written[:2], [[30.5, 20.5, 2], [40.5, 20.5, 1]]) and written[2, 2] == 0
    assert len(dataset.metadata["keypoint_flip_map"]) == 1 and dataset.stats.objects == 2


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
@pytest.mark.parametrize("stored", [(80, 60), (60, 80)])
def test_a_turned_photo_still_fits_its_labels_and_loses_its_tags(suffix, stored):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "a camera"
    coco("set/labels.json", [f"a.{suffix}"])
    Image.new("RGB", stored).save(f"set/a.{suffix}", exif=exif)
    d2lite.convert("set", "out", format="yolo")
    copy = Path(f"out/images/train/a.{suffix}")
    assert image_size(copy) == (80, 60) and objects("out") == [("widget", BOX)]
    assert b"a camera" not in copy.read_bytes()


def test_a_second_conversion_replaces_the_first_unless_it_was_corrected():
    widgets("set", "abcdefgh")
    d2lite.convert("set", "out", format="dota")
    d2lite.convert("set", "out", format="labelme")
    assert list(Path("out").rglob("*.txt")) == [Path("out/labels.txt")]
    put("out/README.txt", "mine")
    Path("set/images/a.jpg").unlink()
    done = d2lite.convert("set", "out", format="yolo", overrides={"DATASETS.SPLIT_SEED": 3})
    assert len(list(Path("out").rglob("*.jpg"))) == sum(done.images.values()) == 7
    assert not list(Path("out").rglob("*.json")) and Path("out/README.txt").exists()
    corrected = put(next(Path("out/labels/train").glob("*.txt")), "0 0.1 0.1 0.1 0.1")
    before = sorted(Path("out").rglob("*"))
    with refused(f"were edited since: {corrected}"):
        d2lite.convert("set", "out")
    assert sorted(Path("out").rglob("*")) == before


def test_what_would_lose_or_mix_files_is_refused():
    widgets("set", "abcd")
    d2lite.convert("set", "out")
    for source, output in (("set", "set"), ("set", "set/coco"), ("out", "out"), ("out", ".")):
        with refused("one within the other"):
            d2lite.convert(source, output)
    shutil.copy("out/annotations/instances_train.json", "edited.json")
    with refused("holds the images"):
        d2lite.convert("edited.json::out/images/train", "out")
    with refused("cannot be found"):
        d2lite.convert(coco("lost/labels.json", ["a.jpg", "b.jpg"]), "out")
    with refused("format 'voc'"):
        d2lite.convert("set", "out", format="voc")
    assert len(files("out@train") + files("out@val")) == 4


def test_one_split_is_written_as_that_split(shapes):
    assert d2lite.convert(f"{shapes}@val", "out").images == {"val": 5}


def test_namesakes_get_names_of_their_own():
    names = ["a/1.jpg", "b/1.jpg", "b/1.png", "c/a_1.jpg", "c/X.jpg", "c/x.png", ".y.jpg", "2.jpg"]
    assert unique_stems(names) == ["a_1_2", "b_1", "b_1_2", "a_1", "c_X", "c_x_2", "_.y", "2"]


def test_frames_that_name_no_video_keep_their_folders_apart():
    frames = [f"{task}/images/frame_{n:06}.png" for task, n in zip("aab", (0, 1, 0))]
    wanted = ["a_images_frame_000000", "a_images_frame_000001", "b_images_frame_000000"]
    assert unique_stems(frames) == wanted
    assert unique_stems([f"/home/{each[0]}/{each}" for each in frames]) == wanted
    assert unique_stems(frames[:2]) == ["frame_000000", "frame_000001"]


@pytest.mark.parametrize("format", FORMATS)
def test_the_classes_are_read_back_in_the_order_that_was_asked_for(shapes, format):
    flags = ["--classes", "angular=square+triangle,circle", "--format", format, "--output", "out"]
    main(["--data", str(shapes), *flags])
    assert open_splits("out")["train"].classes == ("angular", "circle")
    with refused("all with --data, or all without"):
        main([str(shapes), "--data", "out", *flags])
