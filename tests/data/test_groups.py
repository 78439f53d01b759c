"""A split keeps together a video's frames, copies and near-duplicates, and nothing else."""

import io
import itertools
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import d2lite
from d2lite.data import near_duplicates
from d2lite.data.annotations.configuring import load_for_config
from d2lite.data.annotations.groups import (
    group_keys,
    original_of,
    related_images,
    splittable_keys,
    video_of,
)
from d2lite.data.near_duplicates import duplicate_groups, nearest_duplicates, signatures
from d2lite.engine.checking import check_dataset
from tests.data.exports import photos, put, scene, yolo
from tests.data.test_identity import sides
from tests.helpers import train

HASH = "40b663b7e7cf5159cd6cd3e0d8dd28cb"


def save(name, picture, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    picture.save(name, **options)
    return name


def frames(*clips, count=25):
    return [f"{clip}_frame{number:06}.png" for clip in clips for number in range(count)]


@pytest.mark.parametrize(
    ("name", "video", "original"),
    [
        ("day1/clip 2_frame000012.jpg", "clip 2", None),
        ("images/frame_000012.PNG", "", None),
        ("clip0_frame_0012_rgb.jpg", "clip0", None),
        ("clipFrame0012.jpg", "clip", None),
        ("DoorFrame1.jpg", None, None),
        ("Frame7.jpg", "", None),
        ("stack_page000003.png", "stack", None),
        ("drone.mp4#t=1.25.jpg", "drone", None),
        (f"IMG_4_MOV-0012_jpg.rf.{HASH}.jpg", "IMG_4", "IMG_4_MOV-0012_jpg"),
        (f"clip_frame000012_jpg.rf.{HASH}.jpg", "clip", "clip_frame000012_jpg"),
        (f"IMG_0747_png.rf.{HASH}.jpg", None, "IMG_0747_png"),
        ("IMG_0747.jpg", None, None),
        ("mainframe1.jpg", None, None),
        ("frame_12_of_a_bike.jpg", None, None),
    ],
)
def test_what_a_name_says(name, video, original):
    assert (video_of(name), original_of(name)) == (video, original)


def test_changed_copies_join_their_original_and_other_photos_do_not():
    picture, exif = scene("a").resize((320, 240)), Image.Exif()
    exif[0x0112] = 6
    deep = np.asarray(picture.convert("L")).astype(np.uint16) * 4 + 3000
    copies = [
        save("a.png", picture),
        save("small.jpg", picture.resize((100, 100)), quality=40),
        save("bright.webp", ImageEnhance.Brightness(picture).enhance(0.7)),
        save("shifted.png", picture.crop((4, 3, 320, 240))),
        save("turned.jpg", picture.transpose(Image.Transpose.ROTATE_90), exif=exif),
        save("palette.gif", picture),
        str(put("deep.tif", deep)),
    ]
    barred = [save(f"bars{n}.png", ImageOps.pad(scene(n), (80, 120))) for n in range(20)]
    photos("flat1.png", "flat2.jpg")
    others = [*barred, "flat1.png", "flat2.jpg", str(put("broken.jpg", "x")), "absent.jpg"]
    groups = duplicate_groups(signatures(copies + others))
    assert groups.tolist() == [0] * len(copies) + list(range(len(copies), len(groups)))


def test_a_large_set_is_searched_in_blocks_and_no_pair_is_missed():
    random = np.random.default_rng(0)
    originals = random.integers(0, 200, (1500, 256), np.uint8)
    copies = originals + random.integers(0, 55, originals.shape, np.uint8)
    assert 2 * len(originals) > near_duplicates._ALL_PAIRS
    assert duplicate_groups(np.concatenate([originals, copies])).tolist() == [*range(1500)] * 2
    assert nearest_duplicates(copies, originals[:1000]).tolist() == [*range(1000), *[-1] * 500]
    assert nearest_duplicates(copies[:2], originals[:0]).tolist() == [-1, -1]
    assert not duplicate_groups(originals[[0] * 3000]).any()


def test_a_pan_with_no_telling_names_is_one_group():
    wide = scene("wide", (400, 60))
    pan = [save(f"{zlib.crc32(bytes(x))}.png", wide.crop((x, 0, x + 80, 60))) for x in range(150)]
    keys = group_keys([*pan, save("other.png", scene("other"))])
    assert sorted(Counter(keys).values()) == [1, 150]


@pytest.mark.parametrize(
    ("name", "groups"),
    [("img{}", 1), ("img{}0", 1), ("{}_left", 1), (f"img{{}}_png.rf.{HASH}", 1), ("{0}_{0}", 20)],
)
def test_neighbours_in_a_numbered_series_need_less_likeness(name, groups):
    wide = scene("wide", (400, 60))
    shots = [
        save(f"{name.format(n)}.png", wide.crop((2 * n, 0, 2 * n + 80, 60))) for n in range(20)
    ]
    assert len(set(group_keys(shots))) == groups
    assert len(related_images(shots[:10], shots[10:])) == (groups == 1)


def test_an_original_belongs_with_roboflows_copies_of_it():
    names = [save(name, scene(name)) for name in ("a.jpg", "b.jpg", f"a_jpg.rf.{HASH}.jpg")]
    first, other, copy = group_keys(names)
    assert first == copy != other
    assert [each.first.name for each in related_images(names[:2], names[2:])] == ["a.jpg"]


@pytest.mark.parametrize("seed", range(6))
def test_each_video_is_on_one_side_and_stays_there(seed):
    clips = [f"clip{number}" for number in range(12)]

    def videos(names):
        return [{video_of(name) for name in side} for side in sides(names, split_seed=seed)]

    training, val = videos(frames(*clips[:4], count=5))
    assert not training & val and len(val) in (1, 2)
    assert videos(frames(*clips[:4], count=7)[1:] + frames(clips[0], count=1)) == [training, val]
    now_train, now_val = videos(frames(*clips, count=5))
    assert not now_train & now_val
    assert training <= now_train or len(val) == 2  # half of the set is the most that is held out


def test_frames_that_name_no_video_are_known_by_their_folder():
    training, val = sides([f"task{t}/frame_{n:06}.png" for t in range(5) for n in range(4)])
    assert not {name[:5] for name in training} & {name[:5] for name in val}


def test_roboflows_copies_take_the_side_of_their_original_whenever_they_come():
    def copies(*numbers):
        return [f"p{photo}_jpg.rf.{n}{HASH[1:]}.png" for photo in range(30) for n in numbers]

    before, after = (
        [{original_of(name) for name in side} for side in sides(names)]
        for names in (copies(5), copies(1, 5, 9))
    )
    assert before == after and [len(side) for side in after] == [20, 10]


def test_near_duplicates_that_come_later_take_the_side_of_the_first():
    names = [f"IMG_{number:02}.png" for number in range(30)]
    for number, name in enumerate(names):
        save(f"set/{name}", scene(name))
        for later in (f"Copy of {name}", f"IMG_{number + 50}.png", f"z/{number}.png"):
            file = io.BytesIO()
            scene(name).save(file, "JPEG", quality=40 + len(later))
            put(f"set/{later}", file.getvalue())
    before = sides(names)
    assert before == sides(names, split_by="content")  # a lone photo has the side of its bytes

    def with_copies(side):
        numbers = [names.index(name) for name in sorted(side)]
        later = (f"Copy of {names[n]}|IMG_{n + 50}.png|z/{n}.png".split("|") for n in numbers)
        return [*sorted(side), *(name for three in later for name in three)]

    assert sides(with_copies(names)) == [set(with_copies(side)) for side in before]
    assert sides(with_copies(names), split_by="content") != sides(with_copies(names))


@pytest.mark.parametrize("kind", ["smaller copy", "copy with no tags", "later shot", "still"])
def test_a_name_that_sorts_first_does_not_make_a_new_image_its_groups_first(kind):
    def taken(second):
        exif = Image.Exif()
        exif.get_ifd(0x8769)[0x9003] = f"2024:05:31 12:00:0{second}"
        return exif

    picture = scene("a")
    old = save("clip_frame000001.jpg" if kind == "still" else "photo.jpg", picture, exif=taken(1))
    sizes = {"smaller copy": (60, 45), "still": (160, 120)}
    tags = {} if kind == "copy with no tags" else {"exif": taken(1 + (kind == "later shot"))}
    new = save("0.jpg", picture.resize(sizes.get(kind, picture.size)), quality=50, **tags)
    assert group_keys([new, old]) == group_keys([old]) * 2


@pytest.mark.parametrize("seed", range(4))
def test_one_video_is_cut_in_long_stretches_that_do_not_move(seed, log):
    names = frames("clip", count=130)
    _, val = sides(names[:100], split_seed=seed)
    cuts = sum((a in val) != (b in val) for a, b in itertools.pairwise(names[:100]))
    assert len(val) in (20, 40) and cuts <= len(val) / 10
    assert "frames of one video" in log.text
    keys = [splittable_keys([f"set/{name}" for name in each]) for each in (names[:100], names)]
    assert keys[0] == keys[1][:100] and len(set(keys[0])) == 5


@pytest.mark.parametrize("seed", range(8))
def test_a_video_that_is_most_of_a_set_is_trained_on(seed):
    video = frames("clip", count=30)
    training, val = sides([*video, *(f"{n}.png" for n in range(6))], split_seed=seed)
    assert val and set(video) <= training


@pytest.mark.slow
@pytest.mark.parametrize("resumes", [True, False])
def test_a_runs_training_images_stay_there_whatever_joins_them(cfg, resumes):
    names = [f"photo{number}.png" for number in range(10)]
    for name in names:
        save(f"set/{name}", scene(name))
    trained, _ = sides(names)
    options = "DATASETS.TRAIN set@train DATASETS.TEST set@val MODEL.MASK_ON false"
    train(cfg, f"{options} SOLVER.MAX_ITER 1")
    for name in names:  # each comes first by its name, and so decides its group's side
        save(f"set/{name[5:]}", scene(name).resize((80, 59)).resize((80, 60)))
    assert sides(names + [name[5:] for name in names])[1] & trained
    weights = f"{cfg.OUTPUT_DIR}/model_final.pth"
    start = "" if resumes else f"MODEL.WEIGHTS {weights}"
    train(cfg, f"{options} SOLVER.MAX_ITER 2 {start}", resume=resumes)
    records = load_for_config(d2lite.load(weights).cfg, "set@train").records
    now = {Path(each["file_name"]).name for each in records}
    assert trained | {name[5:] for name in trained} <= now


def test_check_shows_the_relatives_across_an_exports_own_splits():
    training = ["a", "twin", "clip_frame000001", f"b_jpg.rf.{HASH}", "frame_1"]
    val = ["c", "twin", "clip_frame000002", f"b_jpg.rf.0{HASH[1:]}", "frame_2", "near"]
    for split, names in (("train", training), ("val", val), ("test", ["late"])):
        yolo(f"set/{split}/images", f"set/{split}/labels", names)
    for name in ("train/images/twin", "val/images/twin", "val/images/c"):
        save(f"set/{name}.jpg", scene(Path(name).name))
    save("set/train/images/a.jpg", scene("a"))
    save("set/val/images/near.jpg", scene("a").resize((60, 45)))
    save("set/test/images/late.jpg", scene("c"), quality=30)
    put("set/data.yaml", "names: [widget]")
    shown = []
    found = check_dataset("set", show=shown.append)
    assert [(a.stem[:6], b.stem[:6], relation) for a, b, relation in found.related_images] == [
        ("b_jpg.", "b_jpg.", "Roboflow's copies of one photo"),
        ("clip_f", "clip_f", "frames of one video"),
        ("a", "near", "near-duplicates"),
        ("c", "late", "near-duplicates"),
    ]
    text = "".join(shown)
    assert "1 image in two splits" in text and "4 images with a close relative" in text
    assert "set/val/images/near.jpg ~ set/train/images/a.jpg" in text


def test_real_photos_that_look_alike_are_not_grouped(data):
    def sizes(pattern):
        keys = group_keys(sorted(map(str, data.glob(pattern))))
        return len(keys), len(set(keys)), max(Counter(keys).values())

    assert sizes("nuclei/*/*.png") == (100, 100, 1)
    assert sizes("thermal/*/*.jpg") == (320, 287, 6)  # it was filmed, and has neighbouring frames
