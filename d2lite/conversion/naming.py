"""Names for the copies of images from several folders, which then share one."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from ..data.annotations.groups import video_of


def unique_stems(files: Sequence[str]) -> list[str]:
    """Returns each file's name without its suffix. Namesakes get their folder's name in front.

    So do frames that name no video, since only their folders tell two videos apart.
    """

    def folded(name: str) -> str:  # as macOS and Windows compare names
        return unicodedata.normalize("NFC", name).casefold()

    paths = _with_video_names([PurePath(file.replace("\\", "/")) for file in files])
    counts = Counter(folded(path.stem) for path in paths)
    taken, last_number, stems = set(counts), Counter[str](), []
    for path in paths:
        stem = path.stem
        if counts[folded(stem)] > 1 or stem.startswith("."):  # readers pass over hidden files
            stem = wanted = f"{path.parent.name}_{stem}".lstrip(".")
            while folded(stem) in taken:
                last_number[wanted] += 1
                stem = f"{wanted}_{last_number[wanted] + 1}"
            taken.add(folded(stem))
        stems.append(stem)
    return stems


def _with_video_names(paths: list[PurePath]) -> list[PurePath]:
    """task1/images/frame_000.png becomes task1_images_frame_000.png, if there is a task2."""
    frames = {path for path in paths if video_of(path.name) == ""}
    folders = {path.parent.parts for path in frames}
    if len(folders) < 2:
        return paths
    depth = next(n for n in itertools.count(1) if len({f[-n:] for f in folders}) == len(folders))

    def renamed(path: PurePath) -> PurePath:
        names = (part for part in path.parts[-depth - 1 :] if part.strip("./"))
        return path.with_name("_".join(names))

    return [renamed(path) if path in frames else path for path in paths]
