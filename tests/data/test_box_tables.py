"""CSV files with a row for each box."""

import pytest

from d2lite.data import datasets
from tests.data.exports import BOX, files, load, notes, objects, photos, put, stems
from tests.helpers import refused

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax"
ROW = "a.jpg,80,60,widget,20,15,60,45"


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}\n{ROW}\n",
        f"\ufeff{HEADER}\r\n\r\n{ROW}\r\n,,,,,,,\r\n\x1a",
        f"{HEADER}\r{ROW}\r{HEADER}\r",
        f"sep=;\nMy labels\n{HEADER}\n{ROW}".replace(",", ";").replace(";20;", ";20,0;"),
        f"{HEADER}\n{ROW}".replace(",", "\t"),
        ',"Label", X Min ,y_min,XMAX,ymax,File Name,notes,\n0,"widget",2E1,15.0,60,45,a.jpg,"a, b"',
        "a.jpg,20,15,60,45,widget",
        f"{HEADER}\nC:\\photos\\a.jpg,0,0,widget,20,15,60,45",
    ],
)
def test_a_table_as_people_save_it(text):
    photos("set/a.jpg")
    put("set/boxes.csv", text.encode())
    assert objects("set") == objects("set/boxes.csv") == [("widget", BOX)]


def test_roboflows_splits_and_its_images_with_no_row():
    photos("set/train/a.jpg", "set/train/b.jpg", "set/train/c.jpg", "set/valid/d.jpg")
    put(
        "set/train/_annotations.csv",
        f"{HEADER}\n{ROW}\n\na.jpg,80,60,007,1,2,3,4\nc.jpg,80,60,,,,,",
    )
    put("set/valid/_annotations.csv", "d.jpg,20,15,60,45,widget")
    assert (stems("set@train"), stems("set@val")) == ("abc", "d")
    assert objects("set@train") == [("007", [1, 2, 3, 4]), ("widget", BOX)]
    assert [each.is_background for each in load("set@train").stats.images] == [False, True, True]
    assert "no row, taken to hold no object: 1 (first: b.jpg)" in notes("set@train")


def test_other_tables_use_only_the_images_that_they_list():
    photos("set/images/a.jpg", "set/images/b.jpg", "set/images/unlabelled.jpg")
    put("set/train_labels.csv", f"{HEADER}\n{ROW}")
    put("set/val_labels.csv", f"{HEADER}\nb{ROW[1:]}")
    put("set/detections.csv", f"{HEADER},score\n{ROW},0.3")
    assert (files("set@train"), files("set@val")) == (["set/images/a.jpg"], ["set/images/b.jpg"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.jpg,80,60,widget,20,15,60", "line 2: it has 7 cells"),
        ("a.jpg,80,60,nut, small,20,15,60,45", "line 2: it has 9 cells"),
        ("a.jpg,80,60,widget,20,,60,45", "line 2: its ymin is ''"),
        ("a.jpg,80,60,widget,20,nan,60,45", "its ymin is 'nan'"),
        ('a.jpg,80,60,widget,20,15,"1,200",45', "may mark thousands or decimals"),
        (f"{ROW}\na.jpg,40,30,widget,1,2,3,4", "line 3: an earlier row gives a.jpg another width"),
        ("a.jpg,80,60,widget,0.1,0.1,0.5,0.5", "shares of the image"),
        (f"{ROW}\nTotal,80,60,,20,15,60,45", "line 3: 'Total' is not an image's name"),
        ("", "is empty"),
    ],
)
def test_a_bad_row_is_named(rows, message):
    photos("set/a.jpg")
    put("set/_annotations.csv", f"{HEADER}\n{rows}")
    with refused(message):
        load("set")


def test_a_class_that_was_typed_in_two_ways():
    photos("set/a.jpg")
    names = ("wing nut", "wing\xa0nut", "Wing nut")
    put("set/boxes.csv", "\n".join(f"a.jpg,{n},1,9,9,{name}" for n, name in enumerate(names)))
    assert load("set").classes == ("Wing nut", "wing nut") and "letter case" in notes("set")


def test_a_reader_of_the_users_keeps_its_tables(monkeypatch):
    class Mine(datasets.DatasetReader):
        def find(self, path):
            return {"": path} if path.suffix == ".csv" else {}

        def read(self, location, image_root):
            return datasets.RawDataset("mine", [{"width": 1, "height": 1}], ["mine"])

    monkeypatch.setitem(datasets.DATASET_READER_REGISTRY._obj_map, "Mine", Mine)
    assert load(put("boxes.csv", f"{HEADER}\n{ROW}")).classes == ("mine",)


@pytest.mark.parametrize(("title", "name"), [("Class ID", "7"), ("kind", "object")])
def test_another_column_gives_the_class_or_is_named_as_unused(title, name, log):
    photos("set/a.jpg")
    put("set/boxes.csv", f"image,{title},xmin,ymin,xmax,ymax\na.jpg,7,20,15,60,45")
    assert objects("set") == [(name, BOX)]
    assert ("rename it: kind" in log.text) == (name == "object")


def test_a_column_called_name_is_not_guessed_at():
    photos("set/a.jpg")
    put("set/boxes.csv", "image,name,xmin,ymin,xmax,ymax\na.jpg,oak_1,20,15,60,45")
    with refused("Rename it to class, or remove it"):
        load("set")


def test_two_spellings_of_a_path_are_one_image():
    photos("set/a.jpg")
    put("set/boxes.csv", f"{HEADER}\n{ROW.replace('20', '9')}\n./{ROW}")
    assert [len(each["annotations"]) for each in load("set").records] == [2]
