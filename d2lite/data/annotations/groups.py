"""The images that a split keeps together: a video's frames, copies, and near-duplicates."""

import bisect
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..identity import cached_for_files, file_digests
from ..images import MAX_PIXELS, UnreadableImage
from ..images.reading import open_stored
from ..near_duplicates import (
    duplicate_groups,
    join_groups,
    nearest_duplicates,
    signatures,
    similarities,
)

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{20,}")
_FRAME = re.compile(
    r"""(?P<video>.*?)
    (?: (?:(?<![a-z])frame|(?-i:Frame(?=\d{3})))[-_ ]?  # clip_frame000012, or CVAT's frame_000012
        (?:\d{3,}[-_ .].*|\d+)  # a padded number may have a suffix, as in frame_0012_rgb
      | _page\d{6}  # a stack's page, from d2lite
      | [._](?:mp4|mov|avi|mkv|webm|m4v|wmv|mpg|mts)(?:[-_]|\#t=)[\d.]+  # from Roboflow and VoTT
    )(?:_(?:jpe?g|png))*""",
    re.IGNORECASE | re.VERBOSE,
)
_NUMBERED = re.compile(r"(.*?)(\d{1,18})(\D*)")
_NEXT_SHOT = 0.6  # the similarity that is enough between 0010.jpg and the next, such as 0020.jpg
_STRETCH = 20  # the fewest consecutive images in a stretch, in a group that has several of those


def original_of(file: str) -> str | None:
    """Returns "a_jpg" for a_jpg.rf.HASH.jpg, as Roboflow names a.jpg and its augmented copies."""
    match = _ROBOFLOW_COPY.fullmatch(_stem_of(file))
    return match[1] if match else None


def originals_of(files: Sequence[str]) -> list[str | None]:
    """Returns each file's `original_of`. An a.jpg whose copies are among them gets theirs."""
    originals = list(map(original_of, files))
    copied = set(originals)
    plain = (re.sub(r"\.(?=\w+$)", "_", os.path.basename(file)) for file in files)
    return [own or (name if name in copied else None) for own, name in zip(originals, plain)]


def video_of(file: str) -> str | None:
    """Returns the video that a frame's name mentions, "" if it names none, or None for a photo."""
    match = _FRAME.fullmatch(_given_name(file))
    return match["video"].rstrip("-_. ") if match else None


def _stem_of(file: str) -> str:
    return os.path.splitext(os.path.basename(file))[0]


def _given_name(file: str) -> str:
    return original_of(file) or _stem_of(file)


def _video_key(file: str) -> str | None:
    """Frames that name no video, such as frame_000012.png, are of one if they share a folder."""
    video = video_of(file)
    return os.path.dirname(file) + "/" if video == "" else video


def own_keys(files: Sequence[str]) -> list[str]:
    """Returns the key of each image when it is alone: its video, its original or its digest."""
    return [
        f"video {video}" if (video := video_of(file)) else photo
        for file, photo in zip(files, _photo_keys(files))
    ]


def _photo_keys(files: Sequence[str]) -> list[str]:
    """A key that only the copies of one picture share."""
    return [
        original_of(file) or digest or os.path.basename(file)
        for file, digest in zip(files, file_digests(files))
    ]


def group_keys(files: Sequence[str]) -> list[str]:
    """Returns a key for each image. Those with one key belong on one side of a split.

    A group has the `own_keys` of its first image, so it keeps its key as later ones join it.
    The first is in the folder that is listed first, and there is the likeliest to be the oldest.
    """
    folders = {folder: n for n, folder in enumerate(dict.fromkeys(map(os.path.dirname, files)))}
    order = sorted(files, key=lambda file: (folders[os.path.dirname(file)], len(file), file))
    keys, looks = own_keys(order), signatures(order)
    groups = duplicate_groups(looks)
    names = [f"{os.path.dirname(file)}/{_given_name(file)}" for file in order]
    join_groups(groups, *_consecutive_shots(names, looks, names, looks))
    for shared in (keys, file_digests(order), originals_of(order), list(map(_video_key, order))):
        _join_equal(groups, shared)
    # Only a group whose members have different keys depends on which of them is first.
    mixed = {group for group, key in zip(groups.tolist(), keys) if key != keys[group]}
    rows = [row for row, group in enumerate(groups.tolist()) if group in mixed]
    ages = cached_for_files((order[row] for row in rows), _seniority, "ages", "Dating images")
    ranks = ((folders[os.path.dirname(order[row])], age, row) for row, age in zip(rows, ages))
    first = {groups[row]: row for *_, row in sorted(ranks, reverse=True)}
    key_of = {file: keys[first.get(group, group)] for file, group in zip(order, groups.tolist())}
    return [key_of[file] for file in files]


def _seniority(file: str) -> str:
    """A text that sorts a video's frames first, then larger pictures, then those taken earlier.

    Copies are seldom larger than their original. A file's own times are lost when it is copied.
    """
    if video_of(file) or "://" in file:
        return "0"
    try:
        with open_stored(file) as stored:
            return f"1 {MAX_PIXELS - stored.size[0] * stored.size[1]:012} {stored.taken_at or 'z'}"
    except UnreadableImage:
        return "2"


def _consecutive_shots(
    names: Sequence[str], looks: np.ndarray, other_names: Sequence[str], other_looks: np.ndarray
) -> np.ndarray:
    """(2, P): pairs of rows that look much alike, and follow each other in a numbered series."""

    def series_in(names: Sequence[str]) -> dict[tuple[str, str], list[tuple[int, int]]]:
        series = defaultdict(list)
        for row, match in enumerate(map(_NUMBERED.fullmatch, names)):
            if match:
                series[match[1], match[3]].append((int(match[2]), row))
        return {name: sorted(shots) for name, shots in series.items()}

    found, other_series = [], series_in(other_names)
    for name, shots in series_in(names).items():
        others = other_series.get(name, [])
        for number, row in shots:
            before, after = (bisect.bisect_left(others, (n, 0)) for n in (number, number + 1))
            neighbours = others[max(before - 1, 0) : before] + others[after : after + 1]
            found += [(row, other) for _, other in neighbours]
    pairs = np.array(found, int).reshape(-1, 2).T
    return pairs[:, similarities(looks[pairs[0]], other_looks[pairs[1]]) > _NEXT_SHOT]


def _join_equal(groups: np.ndarray, values: Sequence[Hashable]) -> None:
    """Joins the groups of rows that have one value, unless it is empty."""
    first_rows: dict[Hashable, int] = {}
    partners = [first_rows.setdefault(v, row) if v else row for row, v in enumerate(values)]
    join_groups(groups, np.arange(len(values)), np.array(partners, int))


class RelatedImages(NamedTuple):
    """Two images that belong on one side of a split, and the `relation` that says why."""

    first: Path
    second: Path
    relation: str


def related_images(firsts: Sequence[str], seconds: Sequence[str]) -> list[RelatedImages]:
    """Returns a pair for each of `seconds` that has a relative, but no twin, among `firsts`."""
    looks, first_looks = signatures(seconds), signatures(firsts)
    nearest = nearest_duplicates(looks, first_looks)
    stems, first_stems = (list(map(_given_name, files)) for files in (seconds, firsts))
    rows, partners = _consecutive_shots(stems, looks, first_stems, first_looks)
    nearest[rows] = partners
    original = dict(zip([*firsts, *seconds], originals_of([*firsts, *seconds])))
    originals = {original[file]: file for file in firsts if original[file]}
    videos = {_video_key(file): file for file in firsts if _video_key(file)}
    twins, pairs = set(file_digests(firsts)), []
    for file, digest, row in zip(seconds, file_digests(seconds), nearest.tolist()):
        relatives = {
            "Roboflow's copies of one photo": originals.get(original[file] or ""),
            "near-duplicates": firsts[row] if row >= 0 else None,
            "frames of one video": videos.get(_video_key(file)),
        }
        found = [RelatedImages(Path(f), Path(file), why) for why, f in relatives.items() if f]
        pairs += [] if digest in twins else found[:1]
    return pairs


def splittable_keys(files: Sequence[str]) -> list[str]:
    """Returns `group_keys`, but with a group of over half of the set cut up."""
    return with_stretches(files, group_keys(files), 0.5)


def with_stretches(files: Sequence[str], keys: list[str], largest_share: float) -> list[str]:
    """Cuts the largest group into stretches of consecutive images, if it is too large to keep.

    That is for a set of one video, or from one fixed camera. Copies of a picture stay together.
    """
    [(largest, size)] = Counter(keys).most_common(1)
    if size <= largest_share * len(files):
        return keys
    members = sorted((f for f, key in zip(files, keys) if key == largest), key=_natural_order)
    photo_of = dict(zip(members, _photo_keys(members)))
    photos = list(dict.fromkeys(photo_of.values()))
    shortest = _STRETCH if len(photos) >= 2 * _STRETCH else max(len(photos) // 5, 1)
    stretch_of, start = dict[str, str](), 0
    while start < len(photos):
        # Later stretches are longer, so a long video has few cuts, and none moves as it grows.
        end = start + max(shortest, start // 4)
        stretch_of |= dict.fromkeys(photos[start:end], photos[start])
        start = end
    return [stretch_of[photo_of[f]] if f in photo_of else key for f, key in zip(files, keys)]


def _natural_order(file: str) -> list[str]:
    """Sorts frame9 before frame10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", file)]
