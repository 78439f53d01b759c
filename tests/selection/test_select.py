"""`d2lite select`, with a model whose detections are known."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from d2lite.checkpoint.trained_images import ModelInfo, TrainedImages
from d2lite.data.annotations.opening import open_dataset
from d2lite.data.identity import file_digest
from d2lite.inference import job as predicting
from d2lite.selection import job
from tests.commands import D2LITE, run
from tests.helpers import refused, train, write_json
from tests.inference.scripted import ChannelModel, save, visible_files


def photo(seed):
    """Dark blotches of its own, with a red object."""
    blotches = np.random.default_rng(seed).integers(0, 120, (8, 8, 3), np.uint8)
    pixels = np.array(Image.fromarray(blotches).resize((64, 48), Image.Resampling.BILINEAR))
    pixels[4:10, 4:10, 0] = 255
    return pixels


def label(path, *photos):
    images = [
        {"id": number, "file_name": str(Path(each).absolute()), "width": 64, "height": 48}
        for number, each in enumerate(photos, 1)
    ]
    objects = [
        {"id": each["id"], "image_id": each["id"], "category_id": 1, "bbox": [4, 4, 6, 6]}
        for each in images
    ]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    return write_json(path, {"images": images, "annotations": objects, "categories": categories})


@pytest.fixture
def select(monkeypatch):
    """Selects in this process among six photos, and returns the picks' reasons by their names."""
    for seed in range(6):
        save(f"photos/{seed}.png", photo(seed))

    def call(inputs="photos", model=None, **options):
        for module, own in ((job, model or ChannelModel(0.05)), (predicting, ChannelModel())):
            monkeypatch.setattr(module, "launch", lambda function, workers, args: function(*args))
            monkeypatch.setattr(module, "load", lambda *args, own=own, **kwargs: own)
        picks = job.select("model.pth", inputs, **{"output": "out", **options})
        return {Path(each.path).stem: each.reason for each in picks}

    return call


def test_the_picks_are_a_dataset_of_the_models_guesses_with_a_table_of_reasons(select):
    picks = select(count=2)
    pairs = [f"labelme/{name}.{kind}" for name in sorted(picks) for kind in ("json", "png")]
    assert visible_files("out") == [*pairs, "labelme/labels.txt", "selection.csv"]
    rows = list(csv.DictReader(Path("out/selection.csv").read_text().splitlines()))
    assert [(Path(row["file_name"]).stem, row["reason"]) for row in rows] == list(picks.items())
    for source in ("out", "out/labelme"):
        assert open_dataset(source).summary()["objects_by_class"] == {"cat": 2}


def test_the_reason_names_the_uncertain_objects_and_a_rare_class(select):
    pixels = photo(7)
    pixels[20:26, 20:26, 1] = pixels[30:36, 40:46, 2] = 255
    save("photos/dog.png", pixels)
    data = label("old.json", *(save(f"old/{seed}.png", photo(seed)) for seed in range(10, 16)))
    reason = select(data=data)["dog"]
    # Two cats of 0.9 and 0.8 count as 0.05 and 0.26, and a dog of 0.7 as 0.59.
    assert "unsure of 1 guess (dog, cat)" in reason and "few labels of dog" in reason


def test_no_labelled_photo_or_near_duplicate_is_picked_in_any_split(select, log):
    label("export/train.json", "photos/0.png")
    label("export/val.json", save("old/held_out.jpg", photo(1), quality=70))
    Image.open("photos/2.png").resize((128, 96)).save("photos/2_large.jpg")
    shutil.copy("photos/3.png", "photos/3_copy.png")
    assert sorted(name[0] for name in select(data="export")) == ["2", "3", "4", "5"]
    assert "labelled already: 1, near-duplicates of labelled photos: 1, exact copies: 1" in log.text
    assert "Only 4 photos can be picked" in log.text


def test_a_photo_that_the_model_trained_on_is_not_picked_even_without_data(select):
    model = ChannelModel()
    model.info = ModelInfo(model.cfg, TrainedImages.with_digests([file_digest("photos/4.png")]))
    assert sorted(select(model=model)) == ["0", "1", "2", "3", "5"]


def test_a_stopped_job_continues_and_picks_the_same(select):
    with pytest.raises(KeyboardInterrupt):
        select(model=ChannelModel(fail_at=4), count=3)
    model = ChannelModel()
    assert select(model=model, count=3) == select(count=3, output="other")
    assert model.images_seen == 2


def test_a_higher_count_adds_picks_and_keeps_corrections(select):
    first = select(count=2)
    corrected = Path(f"out/labelme/{next(iter(first))}.json")
    corrected.write_text(json.dumps(json.loads(corrected.read_text()) | {"shapes": []}))
    assert list(select(count=4))[:2] == list(first)
    assert json.loads(corrected.read_text())["shapes"] == []
    assert len(list(Path("out/labelme").glob("*.png"))) == 4


@pytest.mark.parametrize("change", ["count", "model", "photos"])
def test_other_picks_are_not_mixed_into_a_folder(select, change):
    select(count=3)
    before, model = visible_files("out"), ChannelModel()
    if change == "model":
        model.digest = "1" * 64
    if change == "photos":
        save("photos/new.png", photo(9))
    with refused("holds other picks.*another --output"):
        select(model=model, count=2 if change == "count" else 3)
    assert visible_files("out") == before and model.images_seen == 0


def test_an_unreadable_photo_is_named_and_passed_over(select, log):
    Path("photos/broken.jpg").write_text("no picture")
    assert len(select()) == 6 and "Passing over broken.jpg" in log.text


def test_a_file_name_stays_text_in_the_table(select):
    select(save("=1+1é.png", photo(9)))
    assert "1,'=1+1é.png," in Path("out/selection.csv").read_text("utf-8-sig")


def test_requests_that_cannot_be_met_are_refused(select):
    with refused("the count is 0"):
        select(count=0)
    with refused("no photo to pick"):
        select("photos/0.png", data=label("old.json", "photos/0.png"))
    with refused("gone.png"):
        select(data=label("moved.json", "photos/0.png", "gone.png"))
    Path("clip.mp4").write_bytes(b"0")
    with refused("is a video"):
        select("clip.mp4")


@pytest.mark.matrix
def test_two_workers_pick_what_one_does(cfg, shapes):
    train(cfg, "SOLVER.MAX_ITER 1")
    for seed in range(5):
        save(f"photos/{seed}.png", photo(seed))
    command = D2LITE, "select output/model_final.pth photos --count 3 --data", shapes
    assert "Picked 3 photos" in run(*command, "--output one")
    run(*command, "--output two --num-gpus 2")
    assert Path("one/selection.csv").read_text() == Path("two/selection.csv").read_text()


def test_blank_frames_of_one_shade_are_one_photo(select):
    random = np.random.default_rng(0)
    for number in range(3):
        save(f"photos/black{number}.png", np.zeros((480 + number, 640, 3), np.uint8))
        save(f"photos/night{number}.png", random.integers(0, 6, (480, 640, 3), np.uint8))
    save("photos/grey.png", np.full((480, 640, 3), 120, np.uint8))
    sky = np.full((1080, 1920, 3), 120, np.uint8)
    sky[500:508, 900:908] = 90
    save("photos/drone.png", sky)
    picks = select(count=20)
    assert len(picks) == 9 and {*"012345", "grey", "drone"} <= picks.keys()


@pytest.mark.parametrize(("format", "message"), [("mot", "picks photos"), ("semantic", "is for")])
def test_a_format_that_cannot_be_written_is_refused_before_scoring(select, format, message):
    with refused(message):
        select(formats=format)
    assert not Path("out").exists()
