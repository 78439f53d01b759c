"""The job that `d2lite select` runs: score the photos, pick some, and write the model's guesses."""

import functools
import itertools
import json
import logging
import os
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..data.annotations.opening import Data, open_dataset
from ..data.datasets.predicted import read_inputs
from ..distributed.launch.launcher import launch
from ..inference.formats import FORMATS, format_names
from ..inference.job import OWNER, predict, settings_key
from ..inference.journal import Entry, Journal, key_of, records_folder
from ..inference.loading import check_threshold, load, model_path
from ..inference.model import Model
from ..inference.result import Result
from ..inference.resumable import doing_once
from ..inference.sources import Source
from ..runtime import comm, progress
from ..runtime.errors import UserError
from ..runtime.files import StrPath, write_text
from ..runtime.output_folder import OutputFolder, explaining_write_errors, local_folder
from ..runtime.spreadsheets import csv_text
from ..runtime.wording import count_of, indented_lines, some_of
from ..utils.logger import ensure_logger
from . import strategy
from .candidates import Labelled, find_candidates

logger = logging.getLogger(__name__)

_COMMAND, _TABLE = "select", "selection.csv"
_RARE = 1.5  # a class weight from which the reason mentions it


@dataclass(frozen=True)
class Pick:
    """A photo that `d2lite.select` picked.

    Args:
        path: the photo's absolute path.
        reason: why it was picked, in a sentence or two.
    """

    path: str
    reason: str


def select(
    model: StrPath,
    inputs: StrPath | Sequence[StrPath],
    *,
    data: Data | None = None,
    count: int = 20,
    output: StrPath = "selected",
    formats: str | Sequence[str] = "labelme",
    num_gpus: int = 1,
    **options: Any,
) -> list[Pick]:
    """Picks the photos to label next, and writes the model's guesses, as `d2lite select` does.

    No pick is a near-duplicate of another, or of a labelled photo. If the job is stopped, the same
    call continues it.

        for pick in d2lite.select("output/model_final.pth", "photos/", data="export", count=20):
            print(pick.path, pick.reason)

    Args:
        model: a checkpoint, Detectron2's weights, or a .safetensors, .pt2 or .onnx file.
        inputs: the photos to choose from: one or more files, folders and globs.
        data: the photos that are labelled already, in all their splits: a path, a registered name,
            or a list of them. Leave it out only if there are none.
        count: the number of photos to pick.
        output: the folder to write to.
        formats: as for `d2lite.predict`.
        num_gpus: the number of workers that share the photos. With no GPU they use the CPU.
        options: the keyword arguments of `d2lite.load`. `score_threshold` and `refine_masks` change
            the guesses that are written, and no pick.

    Returns:
        The picks, best first. There are fewer than `count` only if no other photo is distinct.
    """
    ensure_logger()
    if count < 1:
        raise UserError(f"the count is {count}. Give the number of photos to pick: --count 20")
    model, folder = model_path(model), local_folder(output, "--output")
    formats = format_names(formats)
    if "mot" in formats:
        raise UserError("--format mot holds a video's tracks, and select picks photos.")
    check_threshold(options.get("score_threshold"))
    dataset = None if data is None else open_dataset(data)
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    photos, signatures = find_candidates(given, dataset, folder)
    labelled = Labelled.of(dataset) if dataset else Labelled()
    job = _Job(model, options, photos, signatures, labelled, count, folder, formats)
    picks: list[Pick] = launch(_run, num_gpus, args=(job,))
    predict(model, [each.path for each in picks], output=folder, formats=formats, **options)
    lines = indented_lines(f"{os.path.relpath(each.path)}: {each.reason}" for each in picks)
    table = OutputFolder(folder, _COMMAND).path_for(_TABLE)
    logger.info("Picked %s, with the reasons in %s:%s", count_of(len(picks), "photo"), table, lines)
    return picks


@dataclass(frozen=True)
class _Job:
    model: str
    options: dict[str, Any]  # for `load`
    photos: list[Source]
    signatures: np.ndarray
    labelled: Labelled
    count: int
    output: Path
    formats: tuple[str, ...]


def _run(job: _Job) -> list[Pick]:
    """What every rank does. Rank 0 also picks, and writes the table."""
    ensure_logger()
    options: dict[str, Any] = {**job.options, "score_threshold": None, "refine_masks": False}
    model = load(job.model, **options)
    settings = settings_key(model, options)
    trained = model.info.trained_images.resolved().among(each.digest for each in job.photos)
    photos = {key_of(each.digest): each for each in job.photos if each.digest not in trained}
    labels = [(each.objects, os.path.basename(each.file_name)) for each in job.labelled.sample]
    request = {"key": key_of(settings, list(photos), labels), "count": job.count}
    _refuse_other_picks(job.output, request)
    _check_guesses(job, model)

    picks, score = [], functools.partial(_score, model)
    with doing_once(score, photos, job.output, _COMMAND, settings, "Scoring photos") as journal:
        if comm.get_rank() == 0:
            with progress.phase("picking photos"):
                picks = _pick(job, model, journal)
                _write_table(job, picks)
                with explaining_write_errors(job.output):
                    write_text(_request_file(job.output), json.dumps(request))
    return comm.broadcast(picks)


def _check_guesses(job: _Job, model: Model) -> None:
    """Refuses what writing the guesses would, before all the photos are scored."""
    model = load(job.model, **job.options) if job.options.get("refine_masks") else model
    for name in job.formats:
        FORMATS[name].check(OutputFolder(job.output, OWNER), model, [])


def _request_file(output: Path) -> Path:
    return records_folder(output, _COMMAND) / "request.json"


def _refuse_other_picks(output: Path, request: dict[str, Any]) -> None:
    """Earlier picks may have been checked, so they cannot go. Left there, they would be mixed in.

    A higher count is safe, since its first picks are the same.
    """
    record = _request_file(output)
    earlier = json.loads(record.read_bytes()) if record.is_file() else {}
    is_same = earlier.get("key") == request["key"] and earlier["count"] <= request["count"]
    if read_inputs(output) and not is_same:
        raise UserError(
            f"{output} holds other picks or predictions, which you may have corrected, and the "
            "new ones would be mixed with them.\nGive another --output."
        )


def _score(model: Model, photos: list[Source]) -> Generator[Entry | None, None, None]:
    with closing(model.stream(photos, lambda photo: model.read(photo.path))) as outcomes:
        for photo, result in outcomes:
            if isinstance(result, Result) and result.image is not None:
                yield {
                    "uncertain": strategy.uncertainty_by_class(result),
                    "appearance": strategy.appearance(result.image).round(3).tolist(),
                    "blank": strategy.blank_shade(result.image),
                }
            else:
                logger.warning("Passing over %s: %s", os.path.basename(photo.path), result)
                yield None


def _pick(job: _Job, model: Model, journal: Journal) -> list[Pick]:
    weights = strategy.class_weights(job.labelled.objects_by_class)
    rows, uncertainties, blanks = [], [], Counter[int]()
    appearances = np.empty((len(job.photos), strategy.APPEARANCE_LENGTH), np.float32)
    for row, photo in enumerate(job.photos):
        if entry := journal.find(key_of(photo.digest)):
            if (shade := entry.get("blank")) is not None:  # signatures tell nothing of these
                blanks[shade] += 1
                if blanks[shade] > 1:
                    continue
            appearances[row], counts = entry["appearance"], entry["uncertain"]
            uncertainties.append(sum(weights.get(name, 1) * counts[name] for name in counts))
            rows.append(row)
    if repeats := blanks.total() - len(blanks):
        logger.info("Blank photos that repeat another are left out: %s.", f"{repeats:,}")
    if not rows:
        raise UserError(
            "there is no photo to pick: each is labelled, was trained on, is a near-duplicate of a "
            "labelled photo, or cannot be read.\nName a folder of new photos."
        )
    labelled = job.labelled.appearances(model)
    order = strategy.best_first(
        np.array(uncertainties), appearances[rows], job.signatures[rows], labelled
    )
    picks = []
    for choice in itertools.islice(order, job.count):
        photo = job.photos[rows[choice.row]]
        uncertain = (journal.find(key_of(photo.digest)) or {})["uncertain"]
        picks.append(Pick(photo.path, _reason(choice, uncertain, weights)))
    if len(picks) < job.count:
        logger.warning("Only %s can be picked: no other is new.", count_of(len(picks), "photo"))
    return picks


def _reason(choice: strategy.Choice, uncertain: dict[str, float], weights: dict[str, float]) -> str:
    names = sorted(uncertain, key=uncertain.__getitem__, reverse=True)
    facts = []
    if count := round(sum(uncertain.values())):
        facts.append(f"the model is unsure of {count_of(count, 'guess')} ({some_of(names, 3)})")
    if rare := [name for name in names if weights.get(name, 1) >= _RARE]:
        facts.append(f"there are few labels of {some_of(rare, 3)}")
    if choice.is_novel:
        facts.append("nothing labelled or picked looks like it")
    if choice.similar:
        facts.append(f"it stands for {count_of(choice.similar, 'similar photo')}")
    text = "; ".join(facts) or "it adds most variety among the photos that are left"
    return f"{text[0].upper()}{text[1:]}."


def _write_table(job: _Job, picks: Sequence[Pick]) -> None:
    paths = {each.path for each in picks}
    names = {each.path: each.shared_path for each in job.photos if each.path in paths}
    rows = [(rank, names[each.path], each.reason) for rank, each in enumerate(picks, 1)]
    text = csv_text([("rank", "file_name", "reason"), *rows])
    OutputFolder(job.output, _COMMAND).write_text(_TABLE, text)
