"""CVAT for video 1.1."""

import pytest

from d2lite.data.detection_utils import corners_of
from tests.data.exports import BOX, load, notes, photos, put
from tests.helpers import refused

SIZE = "<original_size><width>80</width><height>60</height></original_size>"


def box(frame, outside=0, shift=0):
    corners = f'xtl="{20 + shift}" ytl="15" xbr="{60 + shift}" ybr="45"'
    return f'<box frame="{frame}" outside="{outside}" {corners}/>'


def track(*shapes, label="widget", more=""):
    return f'<track id="0" label="{label}" {more}>{"".join(shapes)}</track>'


def export(*tracks, frames=range(4), meta=f"<task>{SIZE}</task>", folder="images"):
    photos(*(f"set/{folder}/frame_{number:06}.PNG" for number in frames))
    put("set/annotations.xml", f"<annotations><meta>{meta}</meta>{''.join(tracks)}</annotations>")


def boxes(name="set"):
    return [[corners_of(each) for each in record["annotations"]] for record in load(name).records]


def test_an_object_is_in_the_frames_where_it_is_not_outside():
    polygon = '<polygon frame="3" outside="0" points="1,1;9,1;9,9"/>'
    export(track(box(0), box(1, outside=1), box(3)), track(polygon, label="nut"))
    assert boxes() == [[BOX], [], [], [BOX, [1, 1, 9, 9]]]
    dataset = load("set")
    assert dataset.classes == ("nut", "widget") and dataset.stats.images[1].is_background


def test_frames_outside_the_task_are_not_backgrounds():
    span = (
        "<start_frame>2</start_frame><stop_frame>6</stop_frame><frame_filter>step=2</frame_filter>"
    )
    export(track(box(2), box(4), box(6, 1)), frames=range(9), meta=f"<job>{span}</job>", folder="f")
    assert boxes("set::set/f") == [[BOX], [BOX], []]


def test_boxes_move_in_a_line_between_keyframes():
    export(track(box(0), box(3, shift=9)))
    assert [each[0] for [each] in boxes()] == [20, 23, 26, 29]
    assert "interpolated: 2" in notes("set")


def test_a_box_stays_after_the_last_of_its_keyframes():
    export(track(box(0), box(2, shift=4)))
    assert [each[0] for [each] in boxes()] == [20, 22, 24, 24]
    export(track(box(0), box(2, outside=1)), track(box(1, shift=5)))
    assert list(map(len, boxes())) == [1, 2, 1, 1]
    export(track(box(0), box(1)))  # CVAT lists every frame, and a job's tracks end with the job
    assert boxes() == [[BOX], [BOX], [], []]


def test_a_skeleton_whose_points_are_all_outside_is_absent():
    def skeleton(frame, outside):
        points = (f'<points label="{n}" outside="{outside}" points="{n},{n}"/>' for n in (2, 8))
        return f'<skeleton frame="{frame}">{"".join(points)}</skeleton>'

    export(track(skeleton(0, 0), skeleton(1, 1)), frames=range(2))
    assert boxes() == [[[2, 2, 8, 8]], []] and load("set").stats.images[1].is_background


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([box(0)], {"frames": ()}, "ffmpeg -i VIDEO"),
        ([box(0), box(1)], {"frames": (1, 2)}, "frames that set/images lacks: 0"),
        ([box("x")], {}, "track 0: a value has the wrong form"),
        ([f'<polygon frame="{n}" points="1,1;9,1;9,9"/>' for n in (0, 2)], {}, "skips frames"),
        ([box(0)], {"meta": "<project><tasks><task/><task/></tasks></project>"}, "several tasks"),
    ],
)
def test_what_cannot_be_matched_to_frames_is_refused(shapes, options, message):
    export(track(*shapes), **options)
    with refused(message):
        load("set")
