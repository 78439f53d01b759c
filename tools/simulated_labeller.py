#!/usr/bin/env python
"""Stands in for a person in the tutorial's second round, with a set whose labels are all known.

python tools/simulated_labeller.py start SET    writes labelled/, and photos/ with no labels
python tools/simulated_labeller.py correct SET  puts the true labels in selected/labelme
"""

import argparse
from pathlib import Path

from d2lite.conversion.naming import unique_stems
from d2lite.conversion.writing import LabelmeWriter, copy_image, write_labelme
from d2lite.data.annotations.opening import open_dataset, open_splits
from d2lite.runtime.output_folder import OutputFolder

FIRST, UNLABELLED = 20, 100  # photos


def start(data: str) -> None:
    """Labels the first photos and the validation images, and leaves some others unlabelled."""
    splits = open_splits(data)
    train = splits["train"]
    count = min(FIRST, len(train.records) // 2)
    labelled = {"train": train.subset(range(count)), "val": splits["val"]}
    LabelmeWriter(OutputFolder("labelled", "labeller"), labelled).write()
    others = train.subset(range(len(train.records))[count : count + UNLABELLED])
    stems = unique_stems([image.file_name for image in others.stats.images])
    for stem, record in zip(stems, others.records):
        copy_image(record, OutputFolder("photos", "labeller"), stem)
    print(f"Labelled {count} photos for training, and left {len(stems)} in photos/.")


def correct(data: str) -> None:
    """Saves the true labels over the model's guesses, as labelme would."""
    truth, guesses = open_dataset(data), open_dataset("selected/labelme")
    for digest, image in zip(guesses.digests, guesses.stats.images):
        photo = Path(image.file_name)
        photo.with_suffix(".json").unlink()
        record = truth.records[truth.digests.index(digest)]
        write_labelme(record, OutputFolder(photo.parent, "labeller"), photo.name, truth.classes)
    print(f"Corrected {len(guesses.records)} photos.")


if __name__ == "__main__":
    steps = {"start": start, "correct": correct}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=steps)
    parser.add_argument("data", help="labelled images in any format")
    args = parser.parse_args()
    steps[args.step](args.data)
