"""Rewrites "CVAT for video 1.1", which lists each object's frames, as each frame's objects."""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from ...runtime.errors import UserError
from ...runtime.wording import number_list, some_of
from ..annotations.cleaner import BadValue, Faults, Report, reading
from ..images import IMAGE_SUFFIXES, image_size
from .files import files_under

_FRAME_NAME = re.compile(r"frame_(\d+)", re.IGNORECASE)
_CORNERS = ("xtl", "ytl", "xbr", "ybr")
_FOR_IMAGES = 'export it in the format "CVAT for images 1.1"'


def frames_as_images(file: Path, root: Element, folder: Path, report: Report) -> list[Element]:
    """Returns an <image> with its shapes for each frame, named by its path from `folder`."""
    tracks = root.findall("track")
    if root.find("image") is not None:
        raise UserError(f"{file} has both tracks and images, unlike CVAT's. Export it again.")
    if len(root.findall("meta/project/tasks/task")) > 1:
        raise UserError(
            f"{file} has the tracks of several tasks, and does not say which image is which frame."
            f"\nExport each task and give each as a source, or {_FOR_IMAGES}."
        )
    with reading(file, "meta"):
        paths = _frames_in(file, root, folder)
        size = {key: root.findtext(f"meta//original_size/{key}", "") for key in ("width", "height")}
    if not all(size.values()):
        size = dict(zip(size, map(str, image_size(next(iter(paths.values()))))))
    frames = {
        number: Element("image", {"name": path.relative_to(folder).as_posix(), **size})
        for number, path in paths.items()
    }
    absent, numbers = set(), list(frames)
    has_keyframes_only = False
    with Faults() as faults:
        for track in tracks:
            with faults.of(file, f"track {track.get('id')}"):
                has_keyframes_only |= _skips_frames(track, numbers)
    with Faults() as faults:
        for track in tracks:
            with faults.of(file, f"track {track.get('id')}"):
                for number, shape in _visible_shapes(track, numbers, has_keyframes_only, report):
                    if number in frames:
                        frames[number].append(shape)
                    else:
                        absent.add(number)
    if absent:
        raise UserError(
            f"{file} has shapes in frames that {folder} lacks: {number_list(absent):.200}.\n"
            "Restore them. They are numbered from 0, as in frame_000000.png."
        )
    return list(frames.values())


def _frames_in(file: Path, root: Element, folder: Path) -> dict[int, Path]:
    """The images by their frame number, in order, less those outside the task's range."""
    first, last = (root.findtext(f"meta//{key}_frame") for key in ("start", "stop"))
    step = re.search(r"step\s*=\s*(\d+)", root.findtext("meta//frame_filter") or "")
    in_task = range(int(first or 0), int(last or 2**62) + 1, int(step[1]) if step else 1)
    paths: dict[int, Path] = {}
    for path in files_under(folder, *IMAGE_SUFFIXES):
        match = _FRAME_NAME.fullmatch(path.stem)
        if match and int(match[1]) in in_task and paths.setdefault(int(match[1]), path) != path:
            raise UserError(
                f"{some_of([paths[int(match[1])], path])} are both frame {int(match[1])} of {file}."
                f"\nName the folder of its own frames: {file}::IMAGE_FOLDER"
            )
    if not paths:
        raise UserError(
            f"{file} holds tracks, but {folder} has no frames such as frame_000000.png.\n"
            'Export the task with "Save images" on, or make the frames from its video:\n'
            "  ffmpeg -i VIDEO -fps_mode passthrough -start_number 0 images/frame_%06d.png\n"
            f"If the task was made of photos, {_FOR_IMAGES}."
        )
    return dict(sorted(paths.items()))


def _visible_shapes(
    track: Element, frames: Sequence[int], has_keyframes_only: bool, report: Report
) -> Iterator[tuple[int, Element]]:
    """Each frame in which a track is in the picture, with its shape and the track's label."""
    shared = {key: track.attrib[key] for key in ("label", "group_id") if key in track.attrib}
    shapes = _shapes_of(track)
    for shape, following in itertools.zip_longest(shapes, shapes[1:]):
        if _is_outside(shape):
            continue
        shape.attrib |= shared
        yield _frame_of(shape), shape
        start = bisect.bisect_right(frames, _frame_of(shape))
        if following is not None:
            for number in frames[start : bisect.bisect_left(frames, _frame_of(following))]:
                report.note("boxes between keyframes, interpolated", f"frame {number}")
                yield number, _between(shape, following, number)
        elif has_keyframes_only:  # CVAT shows a track until it is marked as outside
            for number in frames[start:]:
                report.note("boxes after a track's last keyframe, left in place", f"frame {number}")
                yield number, shape


def _shapes_of(track: Element) -> list[Element]:
    return sorted((each for each in track if each.tag != "attribute"), key=_frame_of)


def _skips_frames(track: Element, frames: Sequence[int]) -> bool:
    """Whether a visible track has no shape for some frame between two of its own."""
    return any(
        bisect.bisect_right(frames, _frame_of(shape)) < bisect.bisect_left(frames, _frame_of(after))
        for shape, after in itertools.pairwise(_shapes_of(track))
        if not _is_outside(shape)
    )


def _frame_of(shape: Element) -> int:
    return int(shape.attrib["frame"])


def _is_outside(shape: Element) -> bool:
    points = shape.findall("points") if shape.tag == "skeleton" else []
    return shape.get("outside") == "1" or (bool(points) and all(map(_is_outside, points)))


def _between(before: Element, after: Element, frame: int) -> Element:
    """CVAT writes every frame. A file of keyframes alone has its boxes move in a straight line."""
    if any(each.tag != "box" or float(each.get("rotation") or 0) for each in (before, after)):
        raise BadValue(
            "it skips frames, and only upright boxes are interpolated. Export it from CVAT again"
        )
    share = (frame - _frame_of(before)) / (_frame_of(after) - _frame_of(before))
    ends = ((key, float(before.attrib[key]), float(after.attrib[key])) for key in _CORNERS)
    return Element("box", before.attrib | {key: str(a + share * (b - a)) for key, a, b in ends})
