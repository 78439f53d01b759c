"""Several sources as one dataset, and the class map."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import d2lite
from d2lite.config import get_cfg
from d2lite.config.class_map import groups_of, to_entries
from d2lite.config.data_flags import class_overrides
from d2lite.config.node import from_dict, to_dict
from d2lite.data import DatasetCatalog, MetadataCatalog
from d2lite.data.annotations.merging import (
    HELD_OUT_RELATIVES,
    MOVED_COPIES,
    REPEATED_PHOTOS,
    split_in_name,
)
from d2lite.data.annotations.opening import (
    name_to_evaluate,
    open_dataset,
    open_splits,
    read_options,
    train_and_test_names,
)
from d2lite.data.annotations.reader import ReadOptions
from d2lite.data.annotations.store import load_dataset
from d2lite.data.datasets import register_dataset
from d2lite.engine import default_argument_parser
from d2lite.inference.loading import override_words
from d2lite.runtime.output_folder import OutputFolder
from d2lite.structures import BoxMode
from tests.data.exports import BOX, coco, labelme, load, photos, put, scene, voc, yolo
from tests.helpers import refused


def folder(name, **labels):
    """A labelme folder with a photo for each keyword, whose value lists its objects' classes."""
    for stem, classes in labels.items():
        photos(f"{name}/{stem}.jpg")
        labelme(f"{name}/{stem}.json", f"{stem}.jpg", *classes.split())
    return name


def labels(dataset):
    return {
        Path(record["file_name"]).stem: " ".join(
            sorted(dataset.classes[each["category_id"]] for each in record["annotations"])
        )
        for record in dataset.records
    }


def unlabelled(dataset):
    return {
        Path(each["file_name"]).stem: [dataset.classes[i] for i in each["unlabelled_classes"]]
        for each in dataset.records
        if "unlabelled_classes" in each
    }


def options(classes=None, ignored=None, *more):
    return read_options([*class_overrides(classes, ignored), *more])


def split_export():
    for split, stems in (("train", "ab"), ("valid", "c"), ("test", "d")):
        yolo(f"first/{split}/images", f"first/{split}/labels", stems)
    put(
        "first/data.yaml", "names: [cat]\ntrain: train/images\nval: valid/images\ntest: test/images"
    )
    return "first"


def register(name, stem, classes, **metadata):
    photos(f"{stem}.jpg")
    one = {"bbox": BOX, "bbox_mode": BoxMode.XYXY_ABS, "category_id": max(len(classes) - 1, 0)}
    DatasetCatalog.register(name, lambda: [{"file_name": f"{stem}.jpg", "annotations": [one]}])
    MetadataCatalog.get(name).set(thing_classes=classes, **metadata)
    return name


def test_sources_of_any_kind_merge_by_class_name():
    voc("voc", "e", name="Dog")
    photos("coco/f.jpg")
    coco("coco/labels.json", ["f.jpg"], {"name": "dog"})
    sources = [split_export(), Path("voc"), "coco/", register("mine", "g", ["bird", "cat"])]
    whole = open_dataset(sources)
    assert whole.classes == ("cat", "Dog", "bird")
    assert labels(whole) == {**dict.fromkeys("abcdg", "cat"), "e": "Dog", "f": "Dog"}
    assert len({record["image_id"] for record in whole.records}) == 7
    assert len(set(whole.category_ids)) == 3
    sides = {split: "".join(labels(each)) for split, each in open_splits(sources).items()}
    assert sides == {"train": "abefg", "val": "c", "test": "d"}


def test_a_corrected_photo_has_the_later_labels_and_keeps_its_side():
    split_export()
    folder("fixes", w="cat", x="dog", y="dog dog2", z="dog")
    for old, new in (("train/images/a", "x"), ("valid/images/c", "y"), ("test/images/d", "z")):
        shutil.copy(f"first/{old}.jpg", f"fixes/{new}.jpg")
    splits = open_splits(["first", "fixes"])
    assert labels(splits["train"]) == {"b": "cat", "w": "cat", "x": "dog"}
    assert labels(splits["val"]) == {"y": "dog dog2"}
    assert labels(splits["test"]) == {"z": "dog"}
    assert open_dataset(["first", "fixes"]).report.counts[REPEATED_PHOTOS] == 3
    assert labels(open_dataset(["fixes", "first"])) == dict.fromkeys("wabcd", "cat")
    assert labels(load(name_to_evaluate(["first", "fixes"], ReadOptions()))).keys() == set("wxyz")


def test_unsplit_sources_are_split_together_and_each_photo_keeps_its_side():
    folder("old", **{f"p{n}": "cat" for n in "abcdefghijklmnopqrst"})
    splits = open_splits(["old", folder("a + b", one="cat")])
    assert labels(splits["val"]).keys() - {"one"} == labels(load("old@val")).keys()
    assert len(splits["train"].records) + len(splits["val"].records) == 21
    assert splits["train"].name == "(old + a + b)@train"


def test_a_new_near_duplicate_of_a_held_out_photo_is_not_trained_on():
    sources = [folder("val", a="cat"), folder("new", b="cat", c="cat", d="cat", e="cat")]
    for seed, name in zip((0, 0, 1, 2, 3), ("val/a", "new/b", "new/c", "new/d", "new/e")):
        Image.fromarray(np.asarray(scene(seed))).resize((80, 60)).save(
            f"{name}.jpg", quality=ord(name[-1]) - 10
        )
    splits = open_splits(sources)
    assert ["".join(labels(each)) for each in splits.values()] == ["cde", "ab"]
    assert splits["train"].report.counts[HELD_OUT_RELATIVES] == 1


def test_a_new_photo_goes_with_its_likeness_where_an_export_has_split_its_group():
    clip = [f"clip_frame{number:06}" for number in range(8)]
    for name, stems in (("set/train", clip[:2]), ("set/val", clip[2:3]), ("new", clip[3:])):
        folder(name, **dict.fromkeys(stems, "cat"))
        for stem in stems:
            scene(stem).save(f"{name}/{stem}.jpg")
    scene(clip[2]).save(f"new/{clip[7]}.jpg", quality=40)
    scene(clip[0]).save(f"new/{clip[6]}.jpg", quality=40)
    assert list(labels(open_splits(["set", "new"])["val"])) == [clip[2], clip[7]]


def test_a_long_new_video_is_held_out_whole_if_the_export_holds_out_its_frames():
    clip = [f"clip_frame{number:06}" for number in range(30)]
    folder("set/train", a="cat"), folder("set/val", **{clip[0]: "cat"})
    splits = open_splits(["set", folder("new", b="cat", **dict.fromkeys(clip[1:], "cat"))])
    assert [list(labels(each)) for each in splits.values()] == [["a", "b"], clip]


def test_a_source_that_is_named_as_held_out_is_the_validation_set():
    sources = [register("cats_train", "a", ["cat"]), register("cats_val", "b", ["cat"])]
    [train], [val] = train_and_test_names([*sources, folder("more", c="cat")], ReadOptions())
    assert (list(labels(load(train))), list(labels(load(val)))) == (["a", "c"], ["b"])
    assert MetadataCatalog.get(train).thing_classes == ["cat"]


def test_only_a_name_that_is_a_splits_says_a_split():
    names = (
        "val_photos valid/labels.json cats_test test2017.json test_drive my_test/a.json a.json::val"
    )
    assert list(map(split_in_name, names.split())) == ["val", "val", "test", "test", *[None] * 3]


def test_a_registered_export_keeps_its_splits_and_metadata():
    register_dataset("pets", split_export(), metadata={"keypoint_names": ["nose"]})
    [train], [val] = train_and_test_names("pets", ReadOptions())
    assert (list(labels(load(train))), list(labels(load(val)))) == (["a", "b"], ["c"])
    assert MetadataCatalog.get(train).keypoint_names == ["nose"]
    assert list(labels(load(name_to_evaluate("pets", ReadOptions())))) == ["c"]


def test_sources_that_cannot_be_merged_are_refused():
    folder("pets", a="cat dog")
    with refused("--data mnie does not exist.*Did you mean 'mine'"):
        open_dataset([register("mine", "b", []), "mnie"])
    with refused("mine does not name its classes"):
        open_dataset(["pets", "mine"])
    points = [register(name, name, ["cat"], keypoint_names=[name]) for name in ("nose", "tail")]
    with refused("the keypoint_names of tail"):
        open_dataset(points)


def test_a_source_says_nothing_about_a_class_that_it_never_labels():
    sources = [folder("people", a="person"), folder("cars", b="car", c="truck")]
    put("empty/e.json", {"shapes": [], "imagePath": "e.jpg"})
    photos("empty/e.jpg")
    expected = {"a": ["car", "truck"], "b": ["person"], "c": ["person"]}
    assert unlabelled(open_dataset([*sources, "empty"])) == expected
    complete = options(None, None, "DATASETS.FULLY_LABELLED", "cars/")
    assert unlabelled(open_dataset(sources, complete)) == {"a": ["car", "truck"]}
    assert unlabelled(open_dataset(sources, options("truck,it=person+car"))) == {"a": ["truck"]}
    reordered = load("(people + cars)", classes=("truck", "bus", "car", "person"))
    assert unlabelled(reordered) == {**expected, "a": ["truck", "car"]}


def test_a_converted_set_still_says_nothing_about_a_class_when_it_is_merged_again():
    d2lite.convert([folder("cats", a="cat", b="cat"), folder("dogs", c="dog")], "pets")
    sources = ["pets", folder("birds", d="bird")]
    gaps = unlabelled(open_dataset(sources))
    assert (gaps["a"], gaps["c"]) == (["dog", "bird"], ["cat", "bird"])
    complete = options(None, None, "DATASETS.FULLY_LABELLED", "pets")
    assert list(unlabelled(open_dataset(sources, complete))) == ["d"]


def test_evaluating_knows_what_a_source_labels_in_its_other_splits():
    folder("first/train", a="cat dog"), folder("first/val", b="cat")
    scored = name_to_evaluate(["first", folder("second", c="dog")], ReadOptions())
    assert unlabelled(load(scored)) == {"c": ["cat"]}


def test_test_images_stay_test_images_beside_validation_ones():
    folder("second/train", e="cat"), folder("second/test", f="cat")

    def splits(*sources):
        return {name: "".join(labels(each)) for name, each in open_splits(sources).items()}

    assert splits(split_export(), "second") == {"train": "abe", "val": "c", "test": "df"}
    assert splits("second") == {"train": "e", "val": "f"}
    assert splits("first@val", "first@test") == {"val": "c", "test": "d"}


def test_roboflows_copies_take_the_split_that_the_first_source_gave_their_photo():
    def copies(version, *stems):
        return {f"{stem}_jpg.rf.{version:032}": "cat" for stem in stems}

    folder("v1/train", a="cat", **copies(1, "b")), folder("v1/valid", c="cat", **copies(1, "d"))
    folder("v2/train", **copies(2, "a", "c", "d")), folder("v2/valid", **copies(2, "b", "e"))
    assert not open_splits(["v1", "v2"])["val"].report.counts[MOVED_COPIES]  # no pixel agrees
    for version, split in ((1, "valid"), (2, "train")):
        [stem] = copies(version, "d")
        scene("d").save(f"v{version}/{split}/{stem}.jpg", quality=70 + version)
    splits = open_splits(["v1", "v2", folder("v3", **copies(3, "a", "c"))])
    stems = {name: "".join(sorted(s[0] for s in labels(each))) for name, each in splits.items()}
    assert stems == {"train": "aaabb", "val": "cccdde"}
    assert splits["val"].report.counts[MOVED_COPIES] == 3


def test_corrected_predictions_do_say_that_a_class_is_absent():
    sources = [folder("old", a="cat dog"), folder("guesses", b="cat")]
    put("guesses/labels.txt", "cat\ndog\n")
    assert unlabelled(open_dataset(sources)) == {"b": ["dog"]}
    pixels = Path("guesses/b.jpg").read_bytes()
    Path("guesses/b.jpg").unlink()
    with OutputFolder(Path("guesses"), "predict").writing("b.jpg") as file:
        file.write(pixels)
    assert unlabelled(open_dataset(sources)) == {}


def test_labels_txt_gives_the_classes_and_their_order():
    folder("set", a="cat zebra ant")
    point = {"label": "nose", "shape_type": "point", "points": [[1, 1]]}
    photos("set/b.jpg")
    put("set/b.json", {"shapes": [point], "imagePath": "b.jpg"})
    put(
        "set/labels.txt", "\ufeff__ignore__\r\n_background_\r\nzebra \r\n\r\ndog\r\nCat\r\nnose\r\n"
    )
    assert load("set").classes == ("zebra", "dog", "cat", "ant")


def test_classes_are_kept_renamed_merged_and_ignored():
    folder("street", a="person car truck", b="tree", c="DontCare Vehicle")
    dataset = open_dataset("street", options("vehicle=car+truck,walker=Person", "dontcare"))
    assert dataset.classes == ("vehicle", "walker")
    assert labels(dataset) == {"a": "vehicle vehicle walker", "b": "", "c": "vehicle"}
    assert [each["bbox"] for each in dataset.records[2]["ignored_regions"]] == [BOX]
    assert dataset.report.counts["objects of 'tree', which --classes leaves out"] == 1
    assert "DontCare" not in open_dataset("street", options(None, "DontCare")).classes
    assert labels(open_dataset("street", options("car=tree,tree=car")))["b"] == "car"


@pytest.mark.parametrize(
    ("classes", "ignored", "message"),
    [
        ("vehicle=car+truk", None, "'truk', which is not a class.*Did you mean 'truck'"),
        ({"car": "vehicle"}, None, "'vehicle', which is not a class.*NEW=OLD"),
        ({"car": "vehicle", "truck": "vehicle"}, None, "the new name first"),
        ("a=car,b=car", None, "'car' in only one"),
        ("vehicle=", None, "takes classes such as"),
        (None, "DontCare", "--ignore-classes names 'DontCare'"),
        ("car", "car", "Keep it in one"),
    ],
)
def test_a_wrong_class_map_is_refused(classes, ignored, message):
    with refused(message):
        open_dataset(folder("street", a="car truck"), options(classes, ignored))


def test_a_class_is_ignored_by_the_name_that_a_models_class_map_gave_it():
    mapped = ReadOptions(class_map=("cat", "pet=dog+bird"), ignore_classes=("pet",))
    [record] = load_dataset(folder("set", a="cat dog bird"), mapped).records
    assert (len(record["annotations"]), len(record["ignored_regions"])) == (1, 2)


def test_every_way_to_write_a_class_map_gives_the_same():
    wanted, mapping = ("person", "vehicle=car+truck"), {"person": None, "vehicle": ["car", "truck"]}
    configs = [get_cfg() for _ in range(6)]
    configs[0].DATASETS.CLASS_MAP = mapping
    configs[1].merge_from_list(override_words({"DATASETS": {"CLASS_MAP": mapping}}))
    configs[2].merge_from_list(["DATASETS.CLASS_MAP=person, vehicle = car + truck"])
    words = default_argument_parser().parse_args(["--classes", ",".join(wanted)]).opts
    configs[3].merge_from_list(words)
    text = "DATASETS:\n  CLASS_MAP:\n    person:\n    vehicle: [car, truck]"
    configs[4].merge_from_file(put("mapping.yaml", text))
    configs[5].merge_from_file(put("dumped.yaml", configs[0].dump()))
    assert {cfg.DATASETS.CLASS_MAP for cfg in (*configs, from_dict(to_dict(configs[0])))} == {
        wanted
    }


def test_a_class_name_may_hold_the_signs_of_a_class_map():
    groups = {"C++": ("C++",), "T, any": ("CD4+", "a+b", "x=1"), "1": ("007",)}
    assert groups_of(to_entries(to_entries(groups))) == groups
    assert groups_of(to_entries("C++,T=CD4++CD8+")) == {"C++": ("C++",), "T": ("CD4+", "CD8+")}


def test_data_may_be_repeated_and_a_scripts_own_flag_stays_its_own():
    parser = default_argument_parser()
    assert parser.parse_args(["--data", "a"]).data == "a"
    assert parser.parse_args(["--data", "a", "--data", "b", "--data", "c"]).data == ["a", "b", "c"]
    parser.add_argument("--classes", type=int)
    assert parser.parse_args(["--classes", "3"]).opts == []
